// Files, with errors that name them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace kerf {

/// A regular file that is open for reading. Any number of threads may read at once.
class File {
public:
  explicit File(std::filesystem::path path);
  File(const File &) = delete;
  File &operator=(const File &) = delete;
  ~File();

  const std::filesystem::path &path() const { return filePath; }
  int64_t size() const { return fileSize; }
  void read(int64_t offset, void *to, int64_t bytes) const;

private:
  std::filesystem::path filePath;
  int descriptor = -1;
  int64_t fileSize = 0;
};

/// A new file that is written in parts. It throws filesystem_error.
class OutputFile {
public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile &) = delete;
  OutputFile &operator=(const OutputFile &) = delete;
  ~OutputFile();

  void append(std::string_view bytes);
  void overwriteStart(std::string_view bytes) { write(0, bytes); }
  /// Returns once it is on the disk.
  void finish();

private:
  void write(int64_t offset, std::string_view bytes);
  void check(bool succeeded) const;

  std::filesystem::path path;
  int descriptor;
  int64_t size = 0;
};

/// Whether `path` exists or is a broken link, which gets an error of its own when it is opened.
bool isListed(const std::filesystem::path &path);

/// The whole file. One of over `limit` bytes is refused.
std::string readFile(const std::filesystem::path &path, int64_t limit);

/// Refuses a path that `writeFile` could not write, before the work whose result it is to hold.
void checkWritable(const std::filesystem::path &path);

/// Writes `parts` one after another. A regular file appears whole or not at all.
void writeFile(const std::filesystem::path &path, const std::vector<std::string_view> &parts);

} // namespace kerf
