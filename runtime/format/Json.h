// JSON as Python writes it.
#pragma once

#include "format/Mesh.h"

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace kerf {

using Json = nlohmann::json;

/// Parses one object. It may follow a byte order mark, and a bare Infinity, -Infinity or NaN
/// becomes a string of that name. Errors name `origin`.
Json parseJsonObject(std::string_view text, const std::string &origin);

Json readJsonObject(const std::filesystem::path &path);

nlohmann::ordered_json toJson(const Mesh &mesh);
/// Nothing unless it is a valid mesh.
std::optional<Mesh> readMesh(const Json &json);

/// Refuses the small text file that a clone without Git LFS has in place of the content.
void rejectLfsPointer(std::string_view start, const std::string &origin);

} // namespace kerf
