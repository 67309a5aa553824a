#include "format/File.h"

#include "format/Error.h"
#include "format/Numbers.h"

#include <cerrno>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kerf {
namespace {

std::string describe(int error) { return std::generic_category().message(error); }

/// Returns errno, or 0.
int writeParts(const fs::path &path, const std::vector<std::string_view> &parts) {
  int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0)
    return errno;
  int error = 0;
  for (std::string_view part : parts) {
    while (!part.empty() && !error) {
      ssize_t written = ::write(descriptor, part.data(), part.size());
      if (written >= 0)
        part.remove_prefix(written);
      else if (errno != EINTR)
        error = errno;
    }
  }
  return ::close(descriptor) != 0 && !error ? errno : error;
}

} // namespace

File::File(fs::path path) : filePath(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  descriptor = ::open(filePath.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    fail(ErrorCode::NotFound, "cannot open ", filePath.string(), ": ", describe(errno));
  struct stat status{};
  if (::fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor);
    fail(ErrorCode::InvalidFile, filePath.string(), " is not a regular file");
  }
  fileSize = status.st_size;
}

File::~File() { ::close(descriptor); }

void File::read(int64_t offset, void *to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    ssize_t got = ::pread(descriptor, static_cast<char *>(to) + done, bytes - done, offset + done);
    if (got > 0)
      done += got;
    else if (got == 0)
      fail(ErrorCode::InvalidFile, filePath.string(), " ends early, at byte ", offset + done);
    else if (errno != EINTR)
      fail(ErrorCode::InvalidFile, "cannot read ", filePath.string(), ": ", describe(errno));
  }
}

OutputFile::OutputFile(fs::path given)
    : path(std::move(given)),
      descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  check(descriptor >= 0);
}

OutputFile::~OutputFile() { ::close(descriptor); }

void OutputFile::check(bool succeeded) const {
  if (!succeeded)
    throw fs::filesystem_error("write", path, {errno, std::generic_category()});
}

void OutputFile::write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t written = ::pwrite(descriptor, bytes.data(), bytes.size(), offset);
    check(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
    offset += std::max<ssize_t>(written, 0);
  }
}

void OutputFile::append(std::string_view bytes) {
  write(size, bytes);
  size += std::ssize(bytes);
}

void OutputFile::finish() { check(::fsync(descriptor) == 0 || errno == EINVAL); }

bool isListed(const fs::path &path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string readFile(const fs::path &path, int64_t limit) {
  File file(path);
  if (file.size() > limit)
    fail(ErrorCode::InvalidFile, path.string(), " has ", formatBytes(file.size()),
         ", and the limit for such a file is ", formatBytes(limit));
  std::string content(file.size(), '\0');
  file.read(0, content.data(), file.size());
  return content;
}

void checkWritable(const fs::path &path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored))
    fail(ErrorCode::InvalidArgument, "cannot write ", path.string(), ": it is a folder");
  fs::path needed = fs::exists(path, ignored) ? path : fs::absolute(path).parent_path() / "";
  if (::access(needed.c_str(), W_OK) != 0)
    fail(ErrorCode::InvalidArgument, "cannot write ", path.string(), ": ", describe(errno));
}

void writeFile(const fs::path &path, const std::vector<std::string_view> &parts) {
  std::error_code ignored;
  fs::file_status status = fs::symlink_status(path, ignored);
  // A rename would replace a link or a device, such as /dev/stdout, where it should be written to.
  bool inPlace = fs::exists(status) && !fs::is_regular_file(status);
  fs::path first = inPlace ? path : fs::path(cat(path.string(), ".partial-", ::getpid()));
  int error = writeParts(first, parts);
  if (!inPlace && !error && ::rename(first.c_str(), path.c_str()) != 0)
    error = errno;
  if (!error)
    return;
  if (!inPlace)
    fs::remove(first, ignored);
  fail(ErrorCode::InvalidArgument, "cannot write ", path.string(), ": ", describe(error));
}

} // namespace kerf
