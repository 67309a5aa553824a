// Host memory for a CPU device.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kerf::runtime {

/// Zeroed pages, which take up memory only once they are touched.
class HostPages {
public:
  explicit HostPages(int64_t bytes);
  HostPages(const HostPages &) = delete;
  HostPages &operator=(const HostPages &) = delete;
  ~HostPages();

  /// For memory that will all be touched: fewer faults at load, fewer TLB misses later.
  void preferHugePages();
  std::byte *data() const { return start; }

private:
  std::byte *start;
  int64_t size;
};

} // namespace kerf::runtime
