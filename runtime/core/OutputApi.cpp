// Routines for the Python package, so that it treats files as the commands do. These functions
// are no part of the C API, and may change in any release.
#include "core/Guard.h"
#include "format/Bundle.h"
#include "format/Output.h"

using namespace kerf;
using namespace kerf::runtime::api;

namespace {

struct Handle {
  std::optional<Scratch> scratch;
  std::optional<Output> output;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming): C's names
extern "C" {

/// An Output or, without a destination, a Scratch in the temporary folder. `path` lasts as long.
KERF_API kerf_status *kerf_private_output_open(const char *destination, void **handle,
                                               const char **path) {
  return guard([&] {
    auto own = std::make_unique<Handle>();
    if (destination)
      checkWritable(destination);
    *path =
        destination
            ? own->output.emplace(destination).path().c_str()
            : own->scratch.emplace(std::filesystem::temp_directory_path() / "kerf").path().c_str();
    *handle = own.release();
  });
}

KERF_API kerf_status *kerf_private_output_commit(void *handle) {
  return guard([&] { static_cast<Handle *>(handle)->output.value().commit(); });
}

/// Whether `checksum`, from a bundle's manifest, is that of these bytes.
KERF_API bool kerf_private_has_checksum(const char *bytes, size_t size, const char *checksum) {
  return checksumOf({bytes, size}) == checksum;
}

KERF_API void kerf_private_output_close(void *handle) { delete static_cast<Handle *>(handle); }
}
// NOLINTEND(readability-identifier-naming)
