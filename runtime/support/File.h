// Files, with errors that name them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace kerf {

/// A regular file that is open for reading. Any number of threads may read at once.
class File {
public:
  explicit File(std::filesystem::path path);
  /// Of memory, which must last while it is read. `name` is for errors.
  File(std::string_view name, const void *memory, int64_t bytes);
  File(const File &) = delete;
  File &operator=(const File &) = delete;
  ~File();

  const std::filesystem::path &path() const { return filePath; }
  int64_t size() const { return fileSize; }
  /// Its inode, size and time of change when it was opened. No copy of it has the same.
  const std::string &stamp() const { return fileStamp; }
  void read(int64_t offset, void *to, int64_t bytes) const;
  /// Returns once all that anyone wrote to it is on the disk. It throws filesystem_error.
  void flush() const;

private:
  std::filesystem::path filePath;
  int descriptor = -1;
  const char *memory = nullptr;
  int64_t fileSize = 0;
  std::string fileStamp;
};

/// A file that is written in parts, normally inside an Output. It throws filesystem_error.
class OutputFile {
public:
  enum class Mode : uint8_t { Create, Append };

  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::Create);
  OutputFile(const OutputFile &) = delete;
  OutputFile &operator=(const OutputFile &) = delete;
  ~OutputFile();

  void append(std::string_view bytes);
  void overwriteStart(std::string_view bytes);
  /// Returns once it is on the disk.
  void finish();

private:
  void check(bool succeeded) const;

  std::filesystem::path path;
  int descriptor;
};

/// Whether `path` exists or is a broken link, which gets an error of its own when it is opened.
bool isListed(const std::filesystem::path &path);

/// The whole file. One of over `limit` bytes is refused.
std::string readFile(const std::filesystem::path &path, int64_t limit);

} // namespace kerf
