// Runs a kernel's threads as fibers. Each warp runs as far ahead of the next as barriers allow, and
// each lane as far as its warp's exchanges allow, so a missing barrier gives a wrong answer.
//
// Kernels are compiled with a call before every load and store (the instrumentation of the Linux
// kernel's AddressSanitizer). The calls end up at the bottom of this file.
#include "Emulation.h"

#include "Ptx.cuh"

#include <boost/context/fiber.hpp>

#include <array>
#include <deque>
#include <map>
#include <span>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

using boost::context::fiber;

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
/// The second is that of sm_89, the least of the architectures that Kerf builds for.
constexpr size_t kDefaultShared = 48 << 10, kMaxShared = 99 << 10;

enum class State : uint8_t { Ready, AtExchange, AtBarrier, Done };

struct Thread {
  struct Copy {
    void *to;
    const void *from;
    int group;
  };

  fiber self, scheduler;
  State state = State::Done;
  /// Whether earlier kernels may still be running.
  bool isEarly = false;
  unsigned exchanges = 0;
  int committedGroups = 0;
  std::deque<Copy> copies;
};

struct Machine {
  std::array<Thread, kMaxThreads> threads;
  /// Two sets for each warp, so that a lane can run on to its next exchange.
  std::array<std::array<std::array<Offer, kWarp>, 2>, kMaxThreads / kWarp> offers;
  /// The block's dynamic shared memory is at the start; touching the rest is a fault.
  alignas(16) std::array<char, 2 * kMaxShared> shared;
  size_t sharedBytes = 0;
  const std::function<void()> *body = nullptr;
  int device = 0;
  bool overlaps = false, canAwait = true;
  std::string fault;
};

// Never destroyed: that would unwind fibers through instrumented code.
Machine *machine = nullptr;
Thread *running = nullptr;
std::map<std::pair<const void *, int>, size_t> sharedLimits;

void pause(State state) {
  Thread &thread = *running;
  thread.state = state;
  thread.scheduler = std::move(thread.scheduler).resume();
}

/// Ends the kernel. This thread is never resumed.
void trap(const std::string &why) {
  machine->fault = kerf::cat("thread ", threadIdx.x, " of block ", blockIdx.x, " ", why);
  pause(State::Done);
}

void resume(unsigned index) {
  Thread &thread = machine->threads[index];
  if (!thread.self)
    thread.self = fiber([&thread](fiber &&scheduler) -> fiber {
      thread.scheduler = std::move(scheduler);
      for (;;) {
        (*machine->body)();
        pause(State::Done);
      }
    });
  threadIdx = {index, 0, 0};
  running = &thread;
  thread.self = std::move(thread.self).resume();
  running = nullptr;
  if (!machine->fault.empty())
    throw Fault(machine->fault);
}

/// Runs a warp until all its lanes are at a barrier or done. Returns whether any is at a barrier.
bool runWarp(unsigned first) {
  for (;;) {
    std::array<unsigned, 4> counts{};
    for (unsigned index = first; index < first + kWarp; ++index) {
      if (machine->threads[index].state != State::Done)
        resume(index);
      ++counts[static_cast<size_t>(machine->threads[index].state)];
    }
    unsigned exchanging = counts[static_cast<size_t>(State::AtExchange)];
    if (exchanging == 0)
      return counts[static_cast<size_t>(State::AtBarrier)] > 0;
    if (exchanging != kWarp)
      throw Fault(kerf::cat("only ", exchanging, " lanes of a warp reach a warp-wide instruction"));
  }
}

void runBlock() {
  std::fill_n(machine->shared.begin(), machine->sharedBytes, '\xff');
  for (Thread &thread : std::span(machine->threads).first(blockDim.x)) {
    thread.state = State::Ready;
    thread.isEarly = machine->overlaps;
    thread.exchanges = 0;
    thread.copies.clear();
  }
  for (bool atBarrier = true; atBarrier;) {
    atBarrier = false;
    for (unsigned first = 0; first < blockDim.x; first += kWarp)
      atBarrier |= runWarp(first);
  }
}

void runGrid(const cudaLaunchConfig_t &config, const std::function<void()> &body, int device) {
  machine = machine ? machine : new Machine;
  machine->body = &body;
  machine->device = device;
  machine->overlaps = config.numAttrs > 0; // The one attribute that there is.
  machine->canAwait = ptxVersion() >= 90;
  machine->sharedBytes = config.dynamicSmemBytes;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  try {
    // Backwards, since CUDA promises no order.
    for (uint64_t block = uint64_t{gridDim.x} * gridDim.y * gridDim.z; block-- > 0;) {
      blockIdx =
          dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
      runBlock();
    }
  } catch (const Fault &) {
    machine = nullptr; // Its fibers are stuck in the kernel.
    throw;
  }
}

void checkKernelAccess(const void *pointer, size_t bytes, bool writes = false) {
  if (!running)
    return;
  auto address = reinterpret_cast<uintptr_t>(pointer);
  size_t inShared = address - reinterpret_cast<uintptr_t>(machine->shared.data());
  bool isShared = inShared < machine->shared.size();
  if (!isShared && !isManagedHere(pointer) && address >= 4096)
    return; // A local variable, a parameter or static shared memory.
  if (isShared && inShared + bytes > machine->sharedBytes)
    trap("uses a pointer that is out of bounds of shared memory");
  if (std::string why = isShared ? "" : checkAccess(pointer, bytes, machine->device); !why.empty())
    trap("uses a pointer that " + why);
  if (!isShared && writes)
    markComputed(pointer);
  if (!isShared && running->isEarly && isComputed(pointer))
    trap("uses memory that the GPU writes, and has not waited for the kernel before it");
  if (bytes <= 16 && address % bytes != 0)
    trap(kerf::cat("makes a misaligned access of ", bytes, " bytes"));
}

float halfAt(uint32_t pair, unsigned index, bool isBf16) {
  auto bits = static_cast<uint16_t>(pair >> 16 * index);
  return isBf16 ? kerf::bf16ToFloat(bits) : kerf::f16ToFloat(bits);
}

} // namespace

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel,
                   std::function<void()> body) {
  std::scoped_lock lock(globalLock());
  counters.directLaunches += !isCapturing();
  dim3 grid = config.gridDim, block = config.blockDim;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || std::max(grid.y, grid.z) > 65535 ||
      !block.x || block.x > kMaxThreads || block.x % kWarp != 0 || block.y * block.z != 1)
    return refuse(cudaErrorInvalidConfiguration, "invalid configuration argument");
  if (isAheadOfOtherThreads())
    return refuse(
        cudaErrorInvalidValue,
        "a launch may block the process behind a collective that a thread has yet to join");
  if (config.dynamicSmemBytes > std::max(kDefaultShared, sharedLimits[{kernel, currentDevice()}]))
    return refuse(cudaErrorInvalidValue, "more shared memory than the kernel is allowed");
  return enqueue(config.stream, [config, body = std::move(body), device = currentDevice()] {
    runGrid(config, body, device);
  });
}

cudaError_t allowSharedMemory(const void *kernel, int bytes) {
  std::scoped_lock lock(globalLock());
  if (static_cast<size_t>(bytes) > kMaxShared)
    return refuse(cudaErrorInvalidValue, "more shared memory than the device has");
  sharedLimits[{kernel, currentDevice()}] = bytes;
  return cudaSuccess;
}

int ptxVersion() {
  static const auto version = static_cast<int>(setting("KERF_EMULATED_PTX", 90));
  return version;
}

void awaitPredecessor() { running->isEarly &= !machine->canAwait; }

void syncBlock() { pause(State::AtBarrier); }

const Offer *exchange(const Offer &mine) {
  auto &offers = machine->offers[threadIdx.x / kWarp][running->exchanges++ % 2];
  offers[threadIdx.x % kWarp] = mine;
  pause(State::AtExchange);
  return offers.data();
}

void *dynamicShared() { return machine->shared.data(); }

void prefetch(const void *address) {
  if (std::string why = checkAccess(address, 1, machine->device); !why.empty())
    trap("prefetches a pointer that " + why);
}

void queueCopy(void *to, const void *from) {
  checkKernelAccess(to, 16);
  if (from)
    checkKernelAccess(from, 16);
  // Until it is awaited, the destination holds neither the old value nor the new.
  std::memset(to, 0xff, 16);
  running->copies.push_back({to, from, running->committedGroups});
}

void commitCopies() { ++running->committedGroups; }

void awaitCopies(int pending) {
  auto &copies = running->copies;
  for (; !copies.empty() && copies.front().group < running->committedGroups - pending;
       copies.pop_front()) {
    if (copies.front().from)
      std::memcpy(copies.front().to, copies.front().from, 16);
    else
      std::memset(copies.front().to, 0, 16);
  }
}

// In the two below, lane 4g + t holds columns 2t and 2t + 1 of row g of each 8x8 matrix.

void loadMatrices(uint32_t (&out)[4], const void *row, bool transposed) {
  checkKernelAccess(row, 16);
  Offer mine{};
  std::memcpy(mine.words, row, 16);
  const Offer *rows = exchange(mine);
  size_t g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (uint32_t &pair : out) {
    auto element = [&](size_t line) { return rows[line].words[g / 2] >> 16 * (g % 2) & 0xffff; };
    pair = transposed ? element(2 * t) | element(2 * t + 1) << 16 : rows[g].words[t];
    rows += 8;
  }
}

void multiplyAdd(float (&c)[4], const Offer &operands, bool isBf16) {
  const Offer *lanes = exchange(operands);
  unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned k = 0; k < 16; ++k) {
      uint32_t a = lanes[4 * g + k % 8 / 2].words[i / 2 + k / 8 * 2];
      uint32_t b = lanes[4 * (2 * t + i % 2) + k % 8 / 2].words[4 + k / 8];
      c[i] += halfAt(a, k % 2, isBf16) * halfAt(b, k % 2, isBf16);
    }
  }
}

} // namespace emulation

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the compiler's names
#define KERF_CHECK_ACCESSES(bytes)                                                                 \
  void __asan_load##bytes##_noabort(void *at) { emulation::checkKernelAccess(at, bytes); }         \
  void __asan_store##bytes##_noabort(void *at) { emulation::checkKernelAccess(at, bytes, true); }

extern "C" {
KERF_CHECK_ACCESSES(1)
KERF_CHECK_ACCESSES(2)
KERF_CHECK_ACCESSES(4)
KERF_CHECK_ACCESSES(8)
KERF_CHECK_ACCESSES(16)
// These come of a host compiler's merging of accesses, whose alignment says nothing about CUDA.
void __asan_loadN_noabort(char *at, size_t bytes) {
  emulation::checkKernelAccess(at, 1);
  emulation::checkKernelAccess(at + bytes - 1, 1);
}
void __asan_storeN_noabort(char *at, size_t bytes) {
  emulation::checkKernelAccess(at, 1, true);
  __asan_loadN_noabort(at, bytes);
}
void __asan_handle_no_return() {}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
