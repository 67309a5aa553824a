// Tells an event loop which requests have news, through a descriptor that it can poll.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>

namespace kerf::runtime {

class Watcher {
public:
  Watcher();
  Watcher(const Watcher &) = delete;
  Watcher &operator=(const Watcher &) = delete;
  ~Watcher();

  void post(uint64_t tag);
  /// Moves the oldest tags to `to`, and returns their number.
  size_t take(std::span<uint64_t> to);

  /// It is readable while there are tags.
  const int descriptor;

private:
  std::mutex mutex;
  std::deque<uint64_t> tags;
};

} // namespace kerf::runtime
