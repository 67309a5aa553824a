// What the stand-ins share. docs/cuda.md says what the emulation shows and what it cannot.
//
// One lock guards all state, and work runs under it on whichever thread waits for that work.
#pragma once

#include "format/Error.h"

#include <cuda_runtime.h>

#include <mutex>

namespace emulation {

std::mutex &globalLock();

constexpr int kPinned = -1;
int currentDevice();
int deviceCount();
/// A whole number from the environment.
int64_t setting(const char *name, int64_t fallback);
size_t capacityOf(int device);
/// Whether KERF_EMULATED_FAULT is `name`.
bool hasFault(const std::string &name);

/// What queued work throws. As on a GPU, the device then fails every later wait.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Remembers `why` for cudaGetErrorString, and returns `error`.
cudaError_t refuse(cudaError_t error, const std::string &why);

/// Why `device` may not touch these bytes; empty if it may.
std::string checkAccess(const void *pointer, size_t bytes, int device);
/// Throws a Fault unless it may.
void requireAccess(const void *pointer, size_t bytes, int device, const char *who);
/// Whether the pointer came from cudaMalloc or cudaMallocHost, or lies between two that did.
bool isManagedHere(const void *pointer);

/// Queues `work` on a stream of the current device. Call it with the lock held.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
/// Runs all that is queued on the current device's streams.
void drainDevice();
bool isCapturing();

/// Calls so far, for tests of what a step costs.
struct Counters {
  int64_t allocations, waits, graphLaunches, directLaunches;
};
extern Counters counters;

} // namespace emulation

extern "C" __attribute__((visibility("default"))) void
kerfEmulatedCounters(emulation::Counters *copy);
