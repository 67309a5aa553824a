// What this process may use of the machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace kerf::runtime {

/// Within its affinity mask and its container's quota.
int availableCores();
bool isBoundToCores();
/// Within its container's limit.
int64_t availableMemory();
std::string processorName();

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
