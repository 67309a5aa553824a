#include "cpu/Host.h"

#include "support/Error.h"
#include "support/Numbers.h"

#include <sys/mman.h>

namespace kerf::runtime {

HostPages::HostPages(int64_t bytes) : size(bytes) {
  void *pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED)
    fail(ErrorCode::OutOfMemory, "cannot allocate ", formatBytes(bytes), " of host memory");
  start = static_cast<std::byte *>(pages);
}

HostPages::~HostPages() { ::munmap(start, size); }

void HostPages::preferHugePages() { ::madvise(start, size, MADV_HUGEPAGE); }

} // namespace kerf::runtime
