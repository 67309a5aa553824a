// A counter that threads wait on.
#pragma once

#include "support/PrefetchHint.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace kerf::runtime {

/// Waking a sleeping thread takes tens of microseconds, as long as a small kernel. So a waiter that
/// has a core to itself spins for a while first; one that shares a core sleeps at once.
class Signal {
public:
  uint64_t current() const { return value.load(); }

  void advance() {
    ++value;
    if (sleepers.load() > 0) {
      std::scoped_lock lock(mutex);
      changed.notify_all();
    }
  }

  /// Returns once the counter is no longer `seen`, or with false after `seconds` unless that is 0.
  bool wait(uint64_t seen, bool spins, double seconds = 0, PrefetchHint *prefetch = nullptr) {
    constexpr double kForever = 1e9;
    while (spins && prefetch && current() == seen && prefetch->fetchSome(8)) {
    }
    if (spins && spin(seen))
      return true;
    std::unique_lock lock(mutex);
    ++sleepers;
    bool hasChanged = changed.wait_for(
        lock, std::chrono::duration<double>(seconds > 0 ? std::min(seconds, kForever) : kForever),
        [&] { return current() != seen; });
    --sleepers;
    return hasChanged;
  }

private:
  bool spin(uint64_t seen) const {
    constexpr std::chrono::milliseconds kPatience(2);
    auto start = std::chrono::steady_clock::now();
    do {
      for (int turn = 0; turn < 512; ++turn) {
        if (current() != seen)
          return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
      }
      // Another process may have pushed the thread that we wait for onto this core.
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() - start < kPatience);
    return false;
  }

  alignas(64) std::atomic<uint64_t> value = 0;
  std::atomic<int> sleepers = 0;
  std::mutex mutex;
  std::condition_variable changed;
};

} // namespace kerf::runtime
