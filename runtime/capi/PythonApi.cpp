#include "capi/PythonApi.h"

#include "capi/Guard.h"
#include "format/Bundle.h"
#include "support/Output.h"

using namespace kerf;
using namespace kerf::runtime::api;

namespace {

struct Handle {
  std::optional<Scratch> scratch;
  std::optional<Output> output;
};

} // namespace

kerf_status *kerf_private_output_open(const char *destination, void **handle, const char **path) {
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

kerf_status *kerf_private_output_commit(void *handle) {
  return guard([&] { static_cast<Handle *>(handle)->output.value().commit(); });
}

bool kerf_private_has_checksum(const char *bytes, size_t size, const char *checksum) {
  return checksumOf({bytes, size}) == checksum;
}

void kerf_private_output_close(void *handle) { delete static_cast<Handle *>(handle); }
