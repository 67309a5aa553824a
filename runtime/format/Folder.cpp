#include "format/Folder.h"

#include "format/Error.h"
#include "format/File.h"
#include "format/Numbers.h"

#include <fcntl.h>
#include <memory>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kerf {
namespace {

/// In a folder that is being written. Its writer holds a lock on it.
constexpr const char *kMarkFile = ".kerf-unfinished";

using Lock = std::unique_ptr<FILE, int (*)(FILE *)>;

/// Null if the file is missing or in use.
Lock lock(const fs::path &path, const char *mode) {
  Lock file(std::fopen(path.c_str(), mode), std::fclose);
  if (file && ::flock(::fileno(file.get()), LOCK_EX | LOCK_NB) != 0)
    file.reset();
  return file;
}

void removeAbandoned(const fs::path &parent, const std::string &prefix) {
  std::error_code ignored;
  for (const fs::directory_entry &entry : fs::directory_iterator(parent, ignored))
    if (entry.path().string().starts_with(prefix) && lock(entry.path() / kMarkFile, "r+e"))
      fs::remove_all(entry.path(), ignored);
}

/// Leaves what was at `to`, if anything, at `from`.
void swapIntoPlace(const fs::path &from, const fs::path &to) {
  if (!fs::exists(to)) {
    fs::rename(from, to);
  } else if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) != 0) {
    // Some file systems, NFS among them, cannot exchange.
    fs::path aside = from.string() + ".old";
    fs::rename(to, aside);
    fs::rename(from, to);
    fs::rename(aside, from);
  }
}

/// Gives `staged` the mode and group of the folder that it will replace.
void prepareToReplace(const fs::path &destination, const fs::path &staged) {
  struct statx old{};
  if (::statx(AT_FDCWD, destination.c_str(), 0, STATX_MODE | STATX_GID, &old) != 0)
    return;
  if (old.stx_attributes & STATX_ATTR_MOUNT_ROOT)
    fail(ErrorCode::InvalidArgument, destination.string(),
         " is a mount point, which cannot be replaced in one step; name a folder inside it");
  // Only a member can give a folder to a group; for others it stays in their own.
  std::ignore = ::chown(staged.c_str(), static_cast<uid_t>(-1), old.stx_gid);
  ::chmod(staged.c_str(), old.stx_mode | S_IRWXU);
}

/// A shell whose folder was replaced would be left in a deleted one. So that one, now at `old`,
/// gets links to the new files and its place back.
void restoreWorkingFolder(const fs::path &old, const fs::path &destination) {
  std::error_code error;
  if (!fs::equivalent(old, ".", error))
    return;
  for (const fs::path &entry : std::vector<fs::path>(fs::directory_iterator(old), {}))
    fs::remove_all(entry, error);
  using Option = fs::copy_options;
  fs::copy(destination, old, Option::recursive | Option::copy_symlinks | Option::create_hard_links,
           error);
  if (!error)
    swapIntoPlace(old, destination);
}

} // namespace

void writeFolder(const fs::path &folder, const std::function<void(const fs::path &)> &fill) {
  fs::path staged;
  std::error_code ignored;
  try {
    fs::path destination = fs::weakly_canonical(fs::absolute(folder));
    if (!destination.has_filename())
      destination = destination.parent_path();
    std::string prefix = destination.string() + ".partial-";
    removeAbandoned(destination.parent_path(), prefix);
    fs::create_directories(destination.parent_path());
    // Threads, and processes in other containers, may have the same process id.
    for (int64_t number = ::getpid(); staged.empty(); ++number)
      if (fs::create_directory(cat(prefix, number)))
        staged = cat(prefix, number);
    Lock held = lock(staged / kMarkFile, "we");
    prepareToReplace(destination, staged);
    fill(staged);
    fs::remove(staged / kMarkFile);
    swapIntoPlace(staged, destination);
    restoreWorkingFolder(staged, destination);
  } catch (const fs::filesystem_error &error) {
    fs::remove_all(staged, ignored);
    fail(ErrorCode::InvalidArgument, "cannot write ", folder.string(), ": ",
         error.code().message());
  } catch (...) {
    fs::remove_all(staged, ignored);
    throw;
  }
  fs::remove_all(staged, ignored);
}

void requireSpace(const fs::path &folder, int64_t bytes) {
  std::error_code unknown;
  fs::space_info space = fs::space(folder, unknown);
  if (!unknown && space.capacity > 0 && space.available < static_cast<uintmax_t>(bytes))
    fail(ErrorCode::InvalidArgument, "the weights need ", formatBytes(bytes), " on the disk of ",
         folder.parent_path().string(), ", which has ",
         formatBytes(static_cast<int64_t>(space.available)), " free");
}

} // namespace kerf
