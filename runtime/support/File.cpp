#include "support/File.h"

#include "support/Error.h"
#include "support/Numbers.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <random>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kerf {
namespace {

std::string describe(int error) { return std::generic_category().message(error); }

void flushDescriptor(int descriptor, const fs::path &path) {
  if (::fsync(descriptor) != 0 && errno != EINVAL)
    throw fs::filesystem_error("write", path, {errno, std::generic_category()});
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
  fileStamp =
      cat(status.st_ino, ",", fileSize, ",", status.st_ctim.tv_sec, ".", status.st_ctim.tv_nsec);
}

File::File(std::string_view name, const void *memory, int64_t bytes)
    : filePath(name), memory(static_cast<const char *>(memory)), fileSize(bytes),
      fileStamp(cat(std::random_device()(), ",", std::random_device()())) {}

File::~File() {
  if (descriptor >= 0)
    ::close(descriptor);
}

void File::read(int64_t offset, void *to, int64_t bytes) const {
  if (memory && offset + bytes <= fileSize) {
    std::memcpy(to, memory + offset, bytes);
    return;
  }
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

void File::flush() const { flushDescriptor(descriptor, filePath); }

OutputFile::OutputFile(fs::path given, Mode mode)
    : path(std::move(given)),
      descriptor(::open(path.c_str(),
                        O_WRONLY | O_CLOEXEC | (mode == Mode::Create ? O_CREAT | O_EXCL : O_APPEND),
                        0666)) {
  check(descriptor >= 0);
}

OutputFile::~OutputFile() { ::close(descriptor); }

void OutputFile::check(bool succeeded) const {
  if (!succeeded)
    throw fs::filesystem_error("write", path, {errno, std::generic_category()});
}

void OutputFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void OutputFile::overwriteStart(std::string_view bytes) {
  check(::lseek(descriptor, 0, SEEK_SET) == 0);
  append(bytes);
  check(::lseek(descriptor, 0, SEEK_END) >= 0);
}

void OutputFile::finish() { flushDescriptor(descriptor, path); }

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

} // namespace kerf
