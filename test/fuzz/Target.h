// What the fuzz targets share. A reader may refuse its input with an Error; anything else is a
// fault.
#pragma once

#include "support/Error.h"
#include "support/File.h"
#include "support/Output.h"

#include <cstdlib>
#include <iostream>
#include <unistd.h>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

namespace kerf::test {

/// An empty folder, which lasts as long as the process.
inline const std::filesystem::path &scratchFolder() {
  struct Folder {
    Folder() { std::filesystem::create_directories(path); }
    ~Folder() { std::filesystem::remove_all(path); }
    std::filesystem::path path =
        std::filesystem::temp_directory_path() / cat("kerf-fuzz-", ::getpid());
  };
  static const Folder folder;
  return folder.path;
}

/// For a reader's refusal. With KERF_FUZZ_VALID, the inputs are known to be good, so it is a fault.
inline int refused(const std::string &message) {
  if (std::getenv("KERF_FUZZ_VALID")) {
    std::cerr << "a valid input was refused: " << message << "\n";
    std::abort();
  }
  return 0;
}

/// An input holds two files, with this between them.
inline std::pair<std::string_view, std::string_view> splitInput(const uint8_t *data, size_t size) {
  constexpr std::string_view kSeparator = "\n====\n";
  std::string_view all(reinterpret_cast<const char *>(data), size);
  size_t place = all.find(kSeparator);
  return {all.substr(0, place),
          place == std::string_view::npos ? "" : all.substr(place + kSeparator.size())};
}

} // namespace kerf::test
