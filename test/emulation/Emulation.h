// What the stand-ins share. docs/cuda.md says what the emulation shows and what it cannot.
//
// One lock guards all state, and work runs under it on whichever thread waits for that work.
#pragma once

#include "support/Error.h"

#include <cuda_runtime.h>

#include <memory>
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
/// Notes that the GPU writes the allocation, which an overlapped kernel then may not touch early.
void markComputed(const void *pointer);
bool isComputed(const void *pointer);
/// Takes `bytes` of a device's memory for a library, or gives them back if negative.
bool chargeMemory(int device, int64_t bytes);
/// Whether the pointer came from cudaMalloc or cudaMallocHost, or lies between two that did.
bool isManagedHere(const void *pointer);

/// Queues `work` on a stream of the current device. Call it with the lock held.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
/// Runs all that is queued on the current device's streams.
void drainDevice();
bool isCapturing();

struct Task;
/// What was last queued on a stream that is not capturing.
std::shared_ptr<Task> lastQueued(cudaStream_t stream);
bool isDone(const Task &task);
/// Runs it after all that it depends on, or waits for the thread that does.
void finish(const std::shared_ptr<Task> &task);
/// A number that no other capture has, or 0 if the stream is not capturing.
int64_t captureOf(cudaStream_t stream);
/// Keeps `token` as long as a graph of the stream's capture exists.
void keepWithGraphs(cudaStream_t stream, std::shared_ptr<void> token);

/// Whether this thread has queued a collective that another thread of the process has not yet.
bool isAheadOfOtherThreads();
/// Whether this thread is inside the NVTX range of a device's start-up.
bool isStartingUp();

/// Calls so far, for tests of what a step costs.
struct Counters {
  int64_t allocations, waits, graphLaunches, directLaunches;
};
extern Counters counters;

} // namespace emulation

extern "C" __attribute__((visibility("default"))) void
kerfEmulatedCounters(emulation::Counters *copy);
