// Memory that a thread will read next, and so can fetch while it waits for another.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace kerf::runtime {

class PrefetchHint {
public:
  PrefetchHint() = default;
  PrefetchHint(const std::byte *start, int64_t bytes) : next(start), left(std::min(bytes, kMost)) {}

  /// Starts to fetch a few cache lines. False if there are no more.
  bool fetchSome(int lines) {
    for (; lines > 0 && left >= kLine; --lines, left -= kLine, next += kLine)
      __builtin_prefetch(next, 0, 2);
    return lines == 0;
  }

private:
  /// More would push the first lines out of the second-level cache.
  static constexpr int64_t kMost = 512 << 10, kLine = 64;

  const std::byte *next = nullptr;
  int64_t left = 0;
};

} // namespace kerf::runtime
