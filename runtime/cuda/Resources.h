// Checked CUDA calls, and owners for what they create.
#pragma once

#include "support/Error.h"
#include "support/Numbers.h"

#include <cuda_runtime.h>

#include <memory>

namespace kerf::runtime::cuda {

inline void check(cudaError_t status, const char *what) {
  if (status == cudaSuccess)
    return;
  cudaGetLastError(); // Or a later launch would report this again.
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::OutOfMemory : ErrorCode::DeviceFailure,
       "CUDA failed in ", what, ": ", cudaGetErrorString(status));
}

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T *handle) const {
    Destroy(handle);
  }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owned<std::byte *, cudaFree>;

inline Stream createStream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return Stream(stream);
}

inline Event createEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return Event(event);
}

inline DeviceMemory allocateOnGpu(int64_t bytes) {
  void *memory = nullptr;
  cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0, total = 0;
    cudaGetLastError();
    cudaMemGetInfo(&free, &total);
    fail(ErrorCode::OutOfMemory, "the GPU has ", formatBytes(static_cast<int64_t>(free)),
         " of memory free, and ", formatBytes(bytes), " more is needed");
  }
  check(status, "cudaMalloc");
  return DeviceMemory(static_cast<std::byte *>(memory));
}

inline void record(const Event &event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "cudaEventRecord");
}

inline void await(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event, 0), "cudaStreamWaitEvent");
}

} // namespace kerf::runtime::cuda
