// JSON as Python writes it.
#pragma once

#include "format/Mesh.h"

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace kerf {

using Json = nlohmann::json;

/// The most values in a file of settings, and in a list of tensors. A parsed value takes about a
/// hundred bytes, however short its text.
constexpr int64_t kMaxSettings = 1 << 20, kMaxListed = 1 << 23;

/// Parses one object. It may follow a byte order mark, and a bare Infinity, -Infinity or NaN
/// becomes a string of that name. Errors name `origin`.
Json parseJsonObject(std::string_view text, const std::string &origin,
                     int64_t maxValues = kMaxSettings);

Json readJsonObject(const std::filesystem::path &path, int64_t maxValues = kMaxSettings);

nlohmann::ordered_json toJson(const Mesh &mesh);
/// Nothing unless it is a valid mesh.
std::optional<Mesh> readMesh(const Json &json);

/// Refuses the small text file that a clone without Git LFS has in place of the content.
void rejectLfsPointer(std::string_view start, const std::string &origin);

} // namespace kerf
