// Device and pinned memory. All of it lies in one reserved range, with gaps, and no address is used
// twice: so any pointer into the range has one owner or none.
#include "Emulation.h"

#include <deque>
#include <map>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

namespace emulation {
namespace {

constexpr size_t kRangeBytes = size_t{1} << 42;
constexpr size_t kGranule = 1 << 16;
constexpr size_t kPoisonBytes = 8 << 20;

struct Allocation {
  char *start;
  size_t bytes;
  int device;
  bool freed = false, computed = false;
};

void *reserve(void *at, size_t bytes, int protection) noexcept {
  return ::mmap(at, bytes, protection,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

/// A file of set bits: NaN in every float type, and -1 as an index. Mapping it privately poisons a
/// large cache without touching it.
int createPoison() {
  int file = ::memfd_create("poison", MFD_CLOEXEC);
  std::vector<char> ones(kPoisonBytes, '\xff');
  return ::write(file, ones.data(), ones.size()) == std::ssize(ones) ? file : -1;
}

char *const kRange = static_cast<char *>(reserve(nullptr, kRangeBytes, PROT_NONE));
auto *const kOwners = static_cast<Allocation **>(
    reserve(nullptr, kRangeBytes / kGranule * sizeof(void *), PROT_READ | PROT_WRITE));

struct Ledger {
  int poison = createPoison();
  size_t next = kGranule;
  std::deque<Allocation> allocations;
  std::map<int, size_t> used;
};

Ledger &ledger() {
  static Ledger instance;
  return instance;
}

Allocation *ownerOf(const void *pointer) {
  return isManagedHere(pointer) ? kOwners[(static_cast<const char *>(pointer) - kRange) / kGranule]
                                : nullptr;
}

cudaError_t allocate(void **pointer, size_t bytes, int device) {
  std::scoped_lock lock(globalLock());
  ++counters.allocations;
  if (isCapturing())
    return refuse(cudaErrorStreamCaptureUnsupported, "an allocation during a capture");
  Ledger &all = ledger();
  size_t span = (bytes / kGranule + 1) * kGranule;
  if ((device != kPinned && all.used[device] + bytes > capacityOf(device)) ||
      all.next + span > kRangeBytes)
    return refuse(cudaErrorMemoryAllocation, "out of memory");
  char *start = kRange + all.next;
  for (size_t offset = 0; offset < span; offset += kPoisonBytes)
    if (::mmap(start + offset, std::min(kPoisonBytes, span - offset), PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, all.poison, 0) == MAP_FAILED)
      return refuse(cudaErrorMemoryAllocation, "the host is out of memory");
  std::fill_n(kOwners + all.next / kGranule, span / kGranule,
              &all.allocations.emplace_back(Allocation{start, bytes, device}));
  all.next += span + kGranule;
  all.used[device] += bytes;
  *pointer = start;
  return cudaSuccess;
}

cudaError_t release(void *pointer) {
  std::scoped_lock lock(globalLock());
  Allocation *owner = ownerOf(pointer);
  if (!owner || owner->start != pointer || owner->freed)
    return refuse(cudaErrorInvalidValue, "freeing what is not allocated");
  drainDevice();
  owner->freed = true;
  ledger().used[owner->device] -= owner->bytes;
  reserve(pointer, (owner->bytes / kGranule + 1) * kGranule, PROT_NONE);
  return cudaSuccess;
}

cudaError_t copy(void *to, int toDevice, const void *from, int fromDevice, size_t bytes,
                 cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  return enqueue(stream, [=] {
    requireAccess(to, bytes, toDevice, "a copy's destination");
    requireAccess(from, bytes, fromDevice, "a copy's source");
    std::memcpy(to, from, bytes);
  });
}

} // namespace

bool isManagedHere(const void *pointer) {
  return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(kRange) < kRangeBytes;
}

void markComputed(const void *pointer) {
  if (Allocation *owner = ownerOf(pointer))
    owner->computed = true;
}

bool isComputed(const void *pointer) { return ownerOf(pointer) && ownerOf(pointer)->computed; }

bool chargeMemory(int device, int64_t bytes) {
  size_t &used = ledger().used[device];
  bool fits = used + bytes <= capacityOf(device) || bytes <= 0;
  used += fits ? bytes : 0;
  return fits;
}

std::string checkAccess(const void *pointer, size_t bytes, int device) {
  const Allocation *owner = ownerOf(pointer);
  auto name = [](int owning) { return owning == kPinned ? "the host" : kerf::cat("GPU ", owning); };
  if (!owner || owner->freed)
    return "is not in memory that CUDA has allocated";
  if (owner->device != device)
    return "is in the memory of " + name(owner->device) + ", not of " + name(device);
  size_t end = static_cast<const char *>(pointer) - owner->start + bytes;
  if (end > owner->bytes)
    return kerf::cat("is out of bounds by ", end - owner->bytes, " bytes");
  return {};
}

void requireAccess(const void *pointer, size_t bytes, int device, const char *who) {
  if (std::string why = checkAccess(pointer, bytes, device); !why.empty())
    throw Fault(who + (" " + why));
}

} // namespace emulation

using namespace emulation;

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  return allocate(pointer, bytes, currentDevice());
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
  return allocate(pointer, bytes, kPinned);
}

cudaError_t cudaFree(void *pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void *pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  std::scoped_lock lock(globalLock());
  *total = capacityOf(currentDevice());
  *free = *total - ledger().used[currentDevice()];
  return cudaSuccess;
}

// The host's side must be pinned. CUDA would accept pageable memory, and wait.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(to, kind == cudaMemcpyDeviceToHost ? kPinned : currentDevice(), from,
              kind == cudaMemcpyHostToDevice ? kPinned : currentDevice(), bytes, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int toDevice, const void *from, int fromDevice,
                                size_t bytes, cudaStream_t stream) {
  return copy(to, toDevice, from, fromDevice, bytes, stream);
}
