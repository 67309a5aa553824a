// Folders that appear whole or not at all.
#pragma once

#include <filesystem>
#include <functional>

namespace kerf {

/// Lets `fill` write a new folder beside `folder`, then puts that in its place. What a killed
/// process left of an earlier attempt is removed first.
void writeFolder(const std::filesystem::path &folder,
                 const std::function<void(const std::filesystem::path &)> &fill);

/// Refuses at once what would fill the disk later.
void requireSpace(const std::filesystem::path &folder, int64_t bytes);

} // namespace kerf
