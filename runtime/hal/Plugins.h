// The parts that are loaded on demand, so that Kerf starts on a machine without CUDA or MPI.
#pragma once

#include "hal/Device.h"

namespace kerf::runtime {

/// A plugin shares C++ types with the runtime, so both must come from one version.
struct CudaPlugin {
  const char *version;
  /// Throws if there is no driver or no GPU.
  int (*countGpus)();
  /// All ranks call it together.
  std::unique_ptr<Device> (*createDevice)(ProcessGroup &group, const DeviceOptions &options);
};

struct MpiPlugin {
  const char *version;
  /// `communicator` points to an MPI_Comm, or is null for all processes.
  std::unique_ptr<ProcessGroup> (*join)(const void *communicator);
};

/// From $KERF_CUDA_BACKEND, else from beside the runtime's library.
const CudaPlugin &loadCudaPlugin();
const MpiPlugin &loadMpiPlugin();

/// Whether a launcher such as mpirun started this process, and perhaps others.
bool isUnderMpiLauncher();

} // namespace kerf::runtime
