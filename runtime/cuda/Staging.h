// Pinned host memory for copies to and from a GPU.
#pragma once

#include "cuda/Resources.h"

#include <array>

namespace kerf::runtime::cuda {

/// Two halves: the host fills one while the GPU drains the other.
class Staging {
public:
  static constexpr int64_t kHalfBytes = 16 << 20;

  explicit Staging(cudaStream_t stream) : stream(stream) {
    void *pinned = nullptr;
    check(cudaMallocHost(&pinned, 2 * kHalfBytes), "cudaMallocHost");
    memory.reset(static_cast<std::byte *>(pinned));
  }

  /// Up to kHalfBytes that no queued copy uses. Queue the copy before the next call.
  std::byte *take(int64_t bytes) {
    if (used + bytes > kHalfBytes) {
      record(drained[half], stream);
      half = 1 - half;
      check(cudaEventSynchronize(drained[half].get()), "cudaEventSynchronize");
      used = 0;
    }
    std::byte *start = memory.get() + half * kHalfBytes + used;
    used += roundUp(bytes, 256);
    return start;
  }

  /// The stream is idle, so all is free. A step thus never waits in `take`.
  void reset() { used = 0; }

private:
  cudaStream_t stream;
  Owned<std::byte *, cudaFreeHost> memory;
  std::array<Event, 2> drained{createEvent(), createEvent()};
  int64_t half = 0, used = 0;
};

} // namespace kerf::runtime::cuda
