// The one way in which Kerf writes a result: beside its destination, and then moved there.
#pragma once

#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

namespace kerf {

/// A private folder `NAME.partial-N`, which is removed with this object. If the process is killed,
/// the next Scratch of that name removes it. It throws filesystem_error.
class Scratch {
public:
  explicit Scratch(const std::filesystem::path &name);
  Scratch(const Scratch &) = delete;
  Scratch &operator=(const Scratch &) = delete;
  ~Scratch();

  const std::filesystem::path &path() const { return folder; }

private:
  std::filesystem::path folder;
  std::unique_ptr<FILE, int (*)(FILE *)> lock{nullptr, std::fclose};
};

/// Removes what killed processes left in `folder`, of outputs of any name.
void removeAbandonedOutputs(const std::filesystem::path &folder);

/// A file or a folder that takes the place of `destination` whole or not at all. It follows links,
/// and keeps the owner and the permissions of what it replaces.
class Output {
public:
  explicit Output(std::filesystem::path destination);

  /// Where to create it.
  const std::filesystem::path &path() const { return staged; }
  void commit();

private:
  std::filesystem::path given, destination, staged;
  std::unique_ptr<Scratch> scratch;
};

/// Runs `work`, and turns a filesystem_error into an Error that names `path`.
void writingTo(const std::filesystem::path &path, const std::function<void()> &work);

/// Refuses a path that `writeFile` could not write, before the work whose result it is to hold.
void checkWritable(const std::filesystem::path &path);

/// Writes `parts` one after another, as an Output. A device or a pipe is written to directly.
void writeFile(const std::filesystem::path &path, const std::vector<std::string_view> &parts);

/// Lets `fill` write the files of a new folder, as an Output.
void writeFolder(const std::filesystem::path &folder,
                 const std::function<void(const std::filesystem::path &)> &fill);

/// Refuses at once what would fill the disk later.
void requireSpace(const std::filesystem::path &folder, int64_t bytes);

} // namespace kerf
