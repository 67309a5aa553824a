// NCCL over a shared memory segment, so that ranks may be threads or processes of one host. Ranks
// that disagree on a collective fail, where the real one would hang or give garbage.
//
// KERF_EMULATED_FAULT plants one of: "corrupt" (wrong sums), "stall:R" (rank R never joins after
// the check at start), "error:R" (rank R gets an asynchronous error then).
#include "Emulation.h"

#include "format/DType.h"

#include <nccl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fcntl.h>
#include <memory>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

using kerf::DType;

namespace {

using namespace emulation;

constexpr size_t kChunk = 1 << 15;

enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Send, Receive };

struct Call {
  Kind kind;
  DType type;
  size_t count;
  int root;

  bool operator==(const Call &) const = default;
};

struct Slot {
  std::atomic<uint64_t> arrivals;
  int device;
  Call call;
  std::array<float, kChunk> values;
  /// A piece of a message for this rank, from the one before it, and the bytes of the whole.
  std::atomic<size_t> messageBytes;
  std::array<char, kChunk> message;
};

class Member {
public:
  Member(Slot *slots, int size, int rank) : slots(slots), size(size), rank(rank) {}
  Member(const Member &) = delete;
  Member &operator=(const Member &) = delete;
  ~Member() { ::munmap(slots, size * sizeof(Slot)); }

  /// Waits for all ranks, with the global lock released. False once aborted.
  bool meet(bool joins = true) {
    uint64_t round = joins ? ++slots[rank].arrivals : UINT64_MAX;
    return await([&] {
      return std::none_of(slots, slots + size,
                          [&](const Slot &slot) { return slot.arrivals < round; });
    });
  }

  void run(const Call &call, const void *in, void *out) {
    constexpr int kCallsAtStart = 2;
    calls += call.kind != Kind::Send && call.kind != Kind::Receive;
    if (calls > kCallsAtStart && hasFault(kerf::cat("error:", rank)))
      state = ncclRemoteError;
    if (state != ncclSuccess || (calls > kCallsAtStart && hasFault(kerf::cat("stall:", rank))))
      meet(false);
    if (aborted)
      return;
    if (call.kind == Kind::Send || call.kind == Kind::Receive) {
      relay(call, static_cast<const char *>(in), static_cast<char *>(out));
      return;
    }
    slots[rank].call = call;
    if (!meet())
      return;
    for (int peer = 0; peer < size; ++peer)
      if (slots[peer].call != call)
        throw Fault(kerf::cat("ranks ", rank, " and ", peer, " disagree on a collective"));

    // Everything is a series of transfers: from one rank or the sum of all, to one rank or to all.
    size_t bytes = call.count * sizeOf(call.type);
    bool byParts = call.kind == Kind::AllGather || call.kind == Kind::ReduceScatter;
    bool sums = call.kind != Kind::AllGather && call.kind != Kind::Broadcast;
    for (int part = 0; part < (byParts ? size : 1); ++part) {
      int root = byParts ? part : call.root;
      bool receives = !sums || call.kind == Kind::AllReduce || root == rank;
      transfer(call, sums ? -1 : root,
               static_cast<const char *>(in) +
                   (call.kind == Kind::ReduceScatter ? part * bytes : 0),
               receives ? static_cast<char *>(out) + (sums ? 0 : part * bytes) : nullptr);
    }
  }

  Slot *slots;
  int size, rank, device = currentDevice();
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> state = ncclSuccess;

private:
  template <typename Condition>
  bool await(const Condition &holds) {
    globalLock().unlock();
    while (!aborted && !holds())
      std::this_thread::sleep_for(std::chrono::microseconds(30));
    globalLock().lock();
    return !aborted;
  }

  /// A send ends only once it has been received, as a large one does in NCCL.
  void relay(const Call &call, const char *in, char *out) {
    size_t bytes = call.count * sizeOf(call.type);
    if (call.root != rank + (in ? 1 : -1))
      throw Fault("the emulation sends only to the next rank");
    requireAccess(in ? in : out, bytes, device, "a message");
    Slot &box = slots[in ? call.root : rank];
    for (size_t start = 0; start < bytes; start += kChunk) {
      size_t length = std::min(kChunk, bytes - start);
      if (in) {
        std::copy_n(in + start, length, box.message.begin());
        box.messageBytes = bytes;
      }
      if (!await([&] { return (box.messageBytes == 0) == (in != nullptr); }))
        return;
      if (in)
        continue;
      if (box.messageBytes != bytes)
        throw Fault(kerf::cat("ranks ", call.root, " and ", rank, " disagree on a message"));
      std::copy_n(box.message.begin(), length, out + start);
      box.messageBytes = 0;
    }
  }

  void transfer(const Call &call, int source, const char *in, char *out) {
    size_t width = sizeOf(call.type);
    for (size_t start = 0; start < call.count; start += kChunk) {
      auto count = static_cast<int64_t>(std::min(kChunk, call.count - start));
      if (source < 0 || source == rank) {
        requireAccess(in + start * width, count * width, device, "a collective's input");
        convert(call.type, in + start * width, DType::F32, slots[rank].values.data(), count);
      }
      if (!meet())
        return;
      std::vector<float> total(count, hasFault("corrupt") ? 1.0F : 0.0F);
      for (int peer = 0; peer < size && source < 0; ++peer)
        std::ranges::transform(total, slots[peer].values, total.begin(), std::plus());
      if (source >= 0) // Bit for bit: a weight's words need not be numbers.
        std::copy_n(slots[source].values.begin(), count, total.begin());
      if (out) {
        requireAccess(out + start * width, count * width, device, "a collective's output");
        convert(DType::F32, total.data(), call.type, out + start * width, count);
      }
      meet();
    }
  }

  int calls = 0;
};

thread_local std::string lastError;
thread_local int openGroups = 0;
thread_local bool groupIsPending = false;

} // namespace

struct ncclComm { // NOLINT(readability-identifier-naming)
  std::shared_ptr<Member> member;
  bool blocks;
  /// Calls that are not yet in their streams, and the thread that must ask after them.
  std::vector<std::function<cudaError_t()>> pending;
  std::atomic<std::thread::id> caller;
};

namespace {

ncclResult_t issue(Kind kind, const void *in, void *out, size_t count, ncclDataType_t type,
                   int root, ncclComm_t comm, cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  if (root < 0 || root >= comm->member->size || comm->member->device != currentDevice())
    return ncclInvalidArgument;
  DType narrow = type == ncclFloat16 ? DType::F16 : DType::BF16;
  Call call{kind, type == ncclFloat32 ? DType::F32 : narrow, count, root};
  auto start = [=, member = comm->member] {
    return enqueue(stream, [=] { member->run(call, in, out); });
  };
  if (comm->blocks)
    return start() ? ncclUnhandledCudaError : ncclSuccess;
  // As late as allowed: an event that is recorded before the caller asks misses the collective.
  comm->pending.emplace_back(start);
  comm->caller = std::this_thread::get_id();
  groupIsPending = openGroups > 0;
  return groupIsPending ? ncclSuccess : ncclInProgress;
}

} // namespace

const char *ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t) { return lastError.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static std::atomic<int> made = 0;
  *id = {};
  kerf::cat("/kerf-emulated-nccl-", ::getpid(), "-", made++).copy(id->internal, 100);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  size_t bytes = ranks * sizeof(Slot);
  int file = ::shm_open(id.internal, O_CREAT | O_RDWR, 0600);
  void *slots = file >= 0 && ::ftruncate(file, static_cast<off_t>(bytes)) == 0
                    ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                    : MAP_FAILED;
  ::close(file);
  if (slots == MAP_FAILED)
    return ncclSystemError;
  auto member = std::make_shared<Member>(static_cast<Slot *>(slots), ranks, rank);
  std::scoped_lock lock(globalLock());
  member->slots[rank].device = member->device;
  member->meet();
  ::shm_unlink(id.internal);
  for (int peer = 0; peer < ranks; ++peer) {
    if (std::any_of(member->slots, member->slots + peer,
                    [&](const Slot &slot) { return slot.device == member->slots[peer].device; })) {
      lastError = "Duplicate GPU detected";
      return ncclInvalidUsage;
    }
  }
  *comm = new ncclComm{member, config->blocking != 0};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->member->aborted = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  *state = comm->member->state;
  if (comm->caller != std::this_thread::get_id())
    return ncclSuccess;
  std::scoped_lock lock(globalLock());
  for (const auto &start : std::exchange(comm->pending, {}))
    *state = start() ? ncclUnhandledCudaError : *state;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++openGroups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--openGroups < 0)
    return ncclInvalidUsage;
  return std::exchange(groupIsPending, false) ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::AllReduce, in, out, count, type, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::AllGather, in, out, count, type, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::ReduceScatter, in, out, count, type, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::Broadcast, in, out, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::Reduce, in, out, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(Kind::Send, in, nullptr, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(Kind::Receive, nullptr, out, count, type, peer, comm, stream);
}
