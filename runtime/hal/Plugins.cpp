#include "hal/Plugins.h"

#include <cstdlib>
#include <dlfcn.h>
#include <filesystem>

namespace kerf::runtime {
namespace {

namespace fs = std::filesystem;

fs::path besideRuntime(const char *file) {
  Dl_info self{};
  ::dladdr(reinterpret_cast<void *>(&besideRuntime), &self);
  fs::path folder = fs::absolute(self.dli_fname ? self.dli_fname : "").parent_path();
  // The second place serves a program in bin/ that has the runtime linked in.
  return fs::exists(folder / file) ? folder / file : folder.parent_path() / "lib" / file;
}

template <typename Plugin>
const Plugin &load(const char *what, const fs::path &path, const char *symbol, int flags,
                   const char *advice) {
  if (!fs::exists(path))
    fail(ErrorCode::Unavailable, "the ", what, " back end, ", path.string(), ", is missing; ",
         advice);
  // It is never unloaded: neither CUDA nor MPI can start twice in a process.
  void *library = ::dlopen(fs::absolute(path).c_str(), RTLD_NOW | flags);
  if (!library)
    fail(ErrorCode::Unavailable, "the ", what, " back end cannot be loaded: ", ::dlerror(),
         ". If a library is missing, install it or add its folder to LD_LIBRARY_PATH");
  const auto *plugin = static_cast<const Plugin *>(::dlsym(library, symbol));
  if (!plugin || std::string_view(plugin->version) != KERF_VERSION)
    fail(ErrorCode::Unavailable, path.string(), " is not the ", what,
         " back end of Kerf " KERF_VERSION);
  return *plugin;
}

} // namespace

const CudaPlugin &loadCudaPlugin() {
  const char *chosen = std::getenv("KERF_CUDA_BACKEND");
  bool isChosen = chosen && *chosen;
  return load<CudaPlugin>("CUDA", isChosen ? chosen : besideRuntime("libkerf_cuda.so"),
                          "kKerfCudaPlugin", RTLD_LOCAL,
                          isChosen ? "KERF_CUDA_BACKEND names it"
                                   : "build Kerf where the CUDA toolkit and NCCL are installed");
}

const MpiPlugin &loadMpiPlugin() {
  // Open MPI's own modules look for its symbols in the global scope.
  return load<MpiPlugin>("MPI", besideRuntime("libkerf_mpi.so"), "kKerfMpiPlugin", RTLD_GLOBAL,
                         "build Kerf where MPI is installed");
}

bool isUnderMpiLauncher() {
  for (const char *name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"})
    if (const char *size = std::getenv(name))
      return std::string_view(size) != "1";
  return std::getenv("PMIX_RANK") != nullptr;
}

} // namespace kerf::runtime
