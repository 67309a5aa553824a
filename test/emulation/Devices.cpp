// Devices, errors and settings.
#include "Emulation.h"

#include "hal/Device.h"

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

namespace emulation {
namespace {

thread_local int selected = 0;
thread_local cudaError_t lastError = cudaSuccess;
thread_local std::string lastReason;
/// The open NVTX ranges from the start-up's inwards.
thread_local int startUpRanges = 0;

} // namespace

Counters counters;

std::mutex &globalLock() {
  static std::mutex lock;
  return lock;
}

int currentDevice() { return selected; }

bool isStartingUp() { return startUpRanges > 0; }

int deviceCount() { return static_cast<int>(setting("KERF_EMULATED_GPUS", 16)); }

int64_t setting(const char *name, int64_t fallback) {
  const char *text = std::getenv(name);
  return text ? std::stoll(text) : fallback;
}

size_t capacityOf(int device) {
  std::string own = "KERF_EMULATED_MEMORY_MIB_" + std::to_string(device);
  return setting(own.c_str(), setting("KERF_EMULATED_MEMORY_MIB", 4096)) << 20;
}

bool hasFault(const std::string &name) {
  const char *text = std::getenv("KERF_EMULATED_FAULT");
  return text && text == name;
}

cudaError_t refuse(cudaError_t error, const std::string &why) {
  lastReason = why;
  return lastError = error;
}

} // namespace emulation

using namespace emulation;

void kerfEmulatedCounters(Counters *copy) {
  std::scoped_lock lock(globalLock());
  *copy = counters;
}

int nvtxRangePushA(const char *name) {
  return startUpRanges += isStartingUp() || name == std::string_view(kerf::runtime::kStartUpRange);
}

int nvtxRangePop() { return startUpRanges -= isStartingUp(); }

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : lastReason.c_str();
}

cudaError_t cudaGetLastError() {
  cudaError_t error = lastError;
  lastError = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = static_cast<int>(setting("KERF_EMULATED_DRIVER", CUDART_VERSION));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver < CUDART_VERSION)
    return refuse(cudaErrorInsufficientDriver, "the driver is too old");
  *count = deviceCount();
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice, "no CUDA-capable device is detected");
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= deviceCount())
    return refuse(cudaErrorInvalidDevice, "invalid device ordinal");
  selected = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  // Few multiprocessors, yet enough that decode attention splits its keys.
  *properties = {"host emulation, not a GPU", 9, 0, 4, {{static_cast<char>(device)}},
                 capacityOf(device)};
  return cudaSuccess;
}
