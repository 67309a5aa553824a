#include "support/Output.h"

#include "support/Error.h"
#include "support/File.h"
#include "support/Numbers.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kerf {
namespace {

constexpr const char *kInfix = ".partial-";
/// In a scratch folder, from first to last. Its owner holds a lock on it.
constexpr const char *kMarkFile = ".kerf-unfinished";
/// In a scratch folder: holds what is being replaced, where two paths cannot be exchanged.
constexpr const char *kAsideFolder = ".kerf-replaced";

[[noreturn]] void failWith(int error, const fs::path &path) {
  throw fs::filesystem_error("write", path, {error, std::generic_category()});
}

[[noreturn]] void refuse(const fs::path &path, std::string_view why) {
  fail(ErrorCode::InvalidArgument, "cannot write ", path.string(), ": ", why);
}

bool isTaken(FILE *mark) {
  return ::flock(::fileno(mark), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

std::vector<fs::path> listFolder(const fs::path &folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    paths.push_back(entry->path());
  return paths;
}

/// The mark goes last, so that a process that is killed in here leaves something recognisable.
void removeScratch(const fs::path &folder) {
  std::error_code error;
  for (const fs::path &old : listFolder(folder / kAsideFolder)) {
    if (fs::path home = folder.parent_path() / old.filename(); !isListed(home))
      fs::rename(old, home, error);
    if (error)
      return;
  }
  for (const fs::path &entry : listFolder(folder))
    if (entry.filename() != kMarkFile)
      fs::remove_all(entry, error);
  fs::remove(folder / kMarkFile, error);
  fs::remove(folder, error);
}

/// An empty `name` stands for any.
void removeAbandoned(const fs::path &parent, const std::string &name) {
  for (const fs::path &entry : listFolder(parent)) {
    std::string own = entry.filename().string();
    size_t infix = own.rfind(kInfix);
    struct stat status{};
    if (infix == std::string::npos || !(name.empty() || own.substr(0, infix) == name) ||
        ::lstat(entry.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != ::geteuid())
      continue;
    std::unique_ptr<FILE, int (*)(FILE *)> mark(std::fopen((entry / kMarkFile).c_str(), "r+e"),
                                                std::fclose);
    if (!mark)
      ::rmdir(entry.c_str()); // Only if it is empty: its owner died before making the mark.
    else if (::flock(::fileno(mark.get()), LOCK_EX | LOCK_NB) == 0)
      removeScratch(entry);
  }
}

/// Those in /proc, where /dev/stdout leads, stand for open files and not for names.
bool isDescriptor(const fs::path &link) {
  struct statfs system{};
  return ::statfs(link.parent_path().c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// Unlike fs::canonical, it also follows a link to a file that does not exist yet.
fs::path followLinks(const fs::path &given) {
  constexpr int kMaxLinks = 40;
  fs::path path = fs::absolute(given);
  for (int links = 0; links < kMaxLinks; ++links) {
    while (!path.has_filename() && path.has_relative_path())
      path = path.parent_path();
    if (!fs::is_symlink(fs::symlink_status(path)))
      return fs::weakly_canonical(path);
    if (isDescriptor(path))
      return path;
    path = path.parent_path() / fs::read_symlink(path);
  }
  failWith(ELOOP, given);
}

bool isStream(const fs::path &path) {
  std::error_code ignored;
  return fs::is_other(path, ignored) || fs::is_symlink(followLinks(path), ignored);
}

void copyAccess(const fs::path &from, const fs::path &to) {
  struct stat old{};
  if (::stat(from.c_str(), &old) != 0)
    return;
  // Only root can give a file away, and only a member to a group. Another group gets no rights
  // that everybody lacks.
  std::ignore = ::chown(to.c_str(), old.st_uid, static_cast<gid_t>(-1));
  if (::chown(to.c_str(), static_cast<uid_t>(-1), old.st_gid) != 0)
    old.st_mode &= ~S_IRWXG | (old.st_mode & S_IRWXO) << 3;
  constexpr const char *kAcl = "system.posix_acl_access";
  std::vector<char> acl(XATTR_SIZE_MAX);
  if (ssize_t size = ::getxattr(from.c_str(), kAcl, acl.data(), acl.size()); size > 0)
    ::setxattr(to.c_str(), kAcl, acl.data(), size, 0);
  ::chmod(to.c_str(), old.st_mode | (S_ISDIR(old.st_mode) ? S_IRWXU : 0));
}

/// Leaves what was at `to` at `from`, which is in a scratch folder.
void exchange(const fs::path &from, const fs::path &to) {
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) == 0)
    return;
  // Some file systems, NFS among them, cannot exchange. removeScratch undoes a half-done one.
  fs::path aside = from.parent_path() / kAsideFolder / to.filename();
  fs::create_directory(aside.parent_path());
  fs::rename(to, aside);
  fs::rename(from, to);
  fs::rename(aside, from);
}

/// A shell whose folder was replaced would be left in a deleted one. So that one, now at `old`,
/// gets links to the new files and its place back.
void restoreWorkingFolder(const fs::path &old, const fs::path &destination) {
  std::error_code error;
  if (!fs::equivalent(old, ".", error))
    return;
  for (const fs::path &entry : listFolder(old))
    fs::remove_all(entry, error);
  using Option = fs::copy_options;
  fs::copy(destination, old, Option::recursive | Option::copy_symlinks | Option::create_hard_links,
           error);
  if (!error)
    exchange(old, destination);
}

} // namespace

void writingTo(const fs::path &path, const std::function<void()> &work) {
  try {
    work();
  } catch (const fs::filesystem_error &error) {
    refuse(path, error.code().message());
  }
}

Scratch::Scratch(const fs::path &name) {
  constexpr size_t kRoomForSuffix = 32;
  std::string own = name.filename().string().substr(0, NAME_MAX - kRoomForSuffix);
  removeAbandoned(name.parent_path(), own);
  // Threads, and processes in other containers, may have the same process id.
  for (int64_t number = ::getpid(); !lock; ++number) {
    folder = name.parent_path() / cat(own, kInfix, number);
    if (::mkdir(folder.c_str(), S_IRWXU) != 0) {
      if (errno != EEXIST)
        failWith(errno, folder);
      continue;
    }
    lock.reset(std::fopen((folder / kMarkFile).c_str(), "wxe"));
    if (int error = errno; !lock && error != ENOENT && error != EEXIST) {
      ::rmdir(folder.c_str());
      failWith(error, folder);
    }
    // Until it was locked, another process may have taken it for abandoned.
    struct stat mark{};
    if (lock &&
        (isTaken(lock.get()) || ::fstat(::fileno(lock.get()), &mark) != 0 || mark.st_nlink == 0))
      lock.reset();
  }
}

Scratch::~Scratch() {
  removeScratch(folder);
  // NFS keeps a deleted file under another name while it is open.
  lock.reset();
  ::rmdir(folder.c_str());
}

void removeAbandonedOutputs(const fs::path &folder) { removeAbandoned(folder, ""); }

Output::Output(fs::path path) : given(std::move(path)) {
  writingTo(given, [&] {
    destination = followLinks(given);
    if (!destination.has_filename())
      destination = destination.parent_path();
    struct statx old{};
    if (::statx(AT_FDCWD, destination.c_str(), 0, 0, &old) == 0 &&
        (old.stx_attributes & STATX_ATTR_MOUNT_ROOT))
      fail(ErrorCode::InvalidArgument, destination.string(),
           " is a mount point, which cannot be replaced in one step; name something inside a "
           "mounted folder");
    scratch = std::make_unique<Scratch>(destination);
    staged = scratch->path() / destination.filename();
  });
}

void Output::commit() {
  writingTo(given, [&] {
    copyAccess(destination, staged);
    if (!fs::is_directory(staged)) {
      // Or a crash of the machine could leave an empty file in the old one's place.
      File(staged).flush();
      fs::rename(staged, destination);
    } else if (fs::exists(destination)) {
      exchange(staged, destination);
      restoreWorkingFolder(staged, destination);
    } else {
      fs::rename(staged, destination);
    }
  });
  scratch.reset();
}

void checkWritable(const fs::path &path) {
  writingTo(path, [&] {
    if (fs::is_directory(path))
      refuse(path, "it is a folder");
    if ((fs::exists(path) && ::access(path.c_str(), W_OK) != 0) ||
        (!isStream(path) && ::access((followLinks(path).parent_path() / "").c_str(), W_OK) != 0))
      failWith(errno, path);
  });
}

void writeFile(const fs::path &path, const std::vector<std::string_view> &parts) {
  checkWritable(path);
  auto write = [&](OutputFile &&file) {
    for (std::string_view part : parts)
      file.append(part);
  };
  writingTo(path, [&] {
    if (isStream(path)) {
      write(OutputFile(path, OutputFile::Mode::Append));
      return;
    }
    Output output(path);
    write(OutputFile(output.path()));
    output.commit();
  });
}

void writeFolder(const fs::path &folder, const std::function<void(const fs::path &)> &fill) {
  writingTo(folder, [&] {
    fs::create_directories((followLinks(folder) / "..").lexically_normal());
    Output output(folder);
    fs::create_directory(output.path());
    // Already now, so that the new files get the group that the old folder would give them.
    copyAccess(folder, output.path());
    fill(output.path());
    output.commit();
  });
}

void requireSpace(const fs::path &folder, int64_t bytes) {
  std::error_code unknown;
  fs::space_info space = fs::space(folder, unknown);
  if (!unknown && space.capacity > 0 && space.available < static_cast<uintmax_t>(bytes))
    fail(ErrorCode::InvalidArgument, "the weights need ", formatBytes(bytes), " on the disk of ",
         folder.parent_path().parent_path().string(), ", which has ",
         formatBytes(static_cast<int64_t>(space.available)), " free");
}

} // namespace kerf
