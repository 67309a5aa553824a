// NCCL's API, held to the rules of its user guide and of its source at version 2.28.
//
// KERF_EMULATED_FAULT plants one of: "corrupt" (wrong sums), "corrupt-window" (only in one),
// "stall:R" (rank R never joins after the start-up), "error:R" (rank R gets an asynchronous error
// then), "slow-start" (a communicator takes 4 s to make), "slow-calls" (a call outlasts the
// watchdog's period).
#include "NcclMember.h"

#include <cstdio>
#include <deque>
#include <fcntl.h>
#include <set>
#include <span>
#include <unistd.h>
#include <utility>

using namespace emulation;
using namespace emulation::nccl;
using namespace std::chrono_literals;

struct ncclComm { // NOLINT(readability-identifier-naming)
  std::shared_ptr<Member> member;
  bool blocks;
  /// Calls that are not yet in their streams, and the thread that must ask after them.
  std::vector<std::function<cudaError_t()>> pending;
  std::atomic<std::thread::id> caller;
  std::atomic<int> threadsInside;
  /// Its kernels outside graphs that may not have run, in order.
  std::deque<std::shared_ptr<Task>> queued;
  /// Each graph that has captured a call holds a copy.
  std::shared_ptr<void> inGraphs = std::make_shared<int>();
  int64_t captures = 0, lastCapture = 0;
  int64_t bufferBytes = 0;
  std::span<std::byte> window;
  std::jthread progress;
};

namespace {

thread_local std::string lastError;
thread_local int openGroups = 0;
thread_local bool groupIsPending = false;

std::set<ncclComm_t> &liveCommunicators() {
  static std::set<ncclComm_t> all;
  return all;
}

std::set<void *> &fromMemAlloc() {
  static std::set<void *> all;
  return all;
}

ncclResult_t reject(ncclResult_t status, const char *why) {
  lastError = why;
  return status;
}

/// Even a poll changes a communicator: it joins and frees the last call's job.
class Visit {
public:
  explicit Visit(ncclComm_t comm) : comm(comm), isAlone(++comm->threadsInside == 1) {}
  Visit(const Visit &) = delete;
  Visit &operator=(const Visit &) = delete;
  ~Visit() { --comm->threadsInside; }

  ncclResult_t status() const {
    return isAlone ? ncclSuccess : reject(ncclInvalidUsage, "two threads are in one communicator");
  }

private:
  ncclComm_t comm;
  bool isAlone;
};

/// Allocates KERF_EMULATED_NCCL_MIB, for the algorithms beyond the first.
bool connect(ncclComm_t comm) {
  int64_t bytes = (setting("KERF_EMULATED_NCCL_MIB", 0) << 20) - comm->bufferBytes;
  bool fits = chargeMemory(comm->member->device, bytes);
  comm->bufferBytes += fits ? bytes : 0;
  return fits;
}

cudaError_t queue(ncclComm_t comm, Call call, const void *in, void *out, cudaStream_t stream) {
  if (int64_t capture = captureOf(stream)) {
    call.capture = comm->captures += std::exchange(comm->lastCapture, capture) != capture;
    keepWithGraphs(stream, comm->inGraphs);
  }
  cudaError_t status = enqueue(stream, [=, member = comm->member, mayFail = !isStartingUp()] {
    member->run(call, in, out, mayFail);
  });
  if (status != cudaSuccess || call.capture)
    return status;
  while (!comm->queued.empty() && isDone(*comm->queued.front()))
    comm->queued.pop_front();
  comm->queued.push_back(lastQueued(stream));
  comm->member->slots[comm->member->rank].queued +=
      call.kind != Kind::Send && call.kind != Kind::Receive;
  return status;
}

ncclResult_t issue(Kind kind, const void *in, void *out, size_t count, ncclDataType_t type,
                   int root, ncclComm_t comm, cudaStream_t stream) {
  Visit visit(comm);
  if (visit.status() != ncclSuccess)
    return visit.status();
  std::scoped_lock lock(globalLock());
  if (root < 0 || root >= comm->member->size || comm->member->device != currentDevice())
    return ncclInvalidArgument;
  if (kind != Kind::AllReduce && !connect(comm))
    return reject(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  DType narrow = type == ncclFloat16 ? DType::F16 : DType::BF16;
  Call call{kind, type == ncclFloat32 ? DType::F32 : narrow, count, root};
  for (size_t side = 0; const void *buffer : {in, static_cast<const void *>(out)}) {
    auto offset =
        reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(comm->window.data());
    call.offsets[side++] = offset < comm->window.size() ? static_cast<int64_t>(offset) : -1;
  }
  auto start = [=] { return queue(comm, call, in, out, stream); };
  comm->caller = std::this_thread::get_id();
  if (comm->blocks)
    return start() ? ncclUnhandledCudaError : ncclSuccess;
  // As late as allowed: an event that is recorded before the caller asks misses the collective.
  comm->pending.emplace_back(start);
  groupIsPending = openGroups > 0;
  return groupIsPending ? ncclSuccess : ncclInProgress;
}

std::span<const Slot> slotsOf(const Member &member) {
  return {member.slots, static_cast<size_t>(member.size)};
}

/// A GPU works while its host waits for another thread. So a collective for which a peer has been
/// waiting is run here, if no wait of its own host runs it.
void makeProgress(const std::stop_token &stop, ncclComm_t comm) {
  const Member &member = *comm->member;
  for (uint64_t waitedAt = 0; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) {
    uint64_t next = member.slots[member.rank].arrivals + 1;
    auto isThere = [&](const Slot &peer) { return peer.arrivals >= next; };
    if (std::ranges::none_of(slotsOf(member), isThere) || std::exchange(waitedAt, next) != next)
      continue;
    std::scoped_lock lock(globalLock());
    auto oldest = std::ranges::find_if(comm->queued, [](auto &task) { return !isDone(*task); });
    if (oldest != comm->queued.end())
      finish(std::shared_ptr(*oldest));
  }
}

/// Ends the process where the real library would wait for ever.
std::jthread failIfStuck(const char *what) {
  return std::jthread([what](const std::stop_token &stop) {
    for (int tick = 0; !stop.stop_requested(); ++tick, std::this_thread::sleep_for(1ms)) {
      if (tick > 30'000) {
        std::fprintf(stderr, "emulated NCCL: %s never returns\n", what);
        std::abort();
      }
    }
  });
}

/// Waits for the communicator's kernels, and until every graph that has captured it is destroyed.
ncclResult_t reclaim(ncclComm_t comm, const char *what) {
  std::jthread alarm = failIfStuck(what);
  comm->progress = {};
  std::unique_lock lock(globalLock());
  if (!comm->queued.empty())
    finish(comm->queued.back());
  while (comm->inGraphs.use_count() > 1) {
    lock.unlock();
    std::this_thread::sleep_for(1ms);
    lock.lock();
  }
  chargeMemory(comm->member->device, -comm->bufferBytes);
  liveCommunicators().erase(comm);
  delete comm;
  lock.unlock();
  return ncclSuccess;
}

} // namespace

bool emulation::isAheadOfOtherThreads() {
  return std::ranges::any_of(liveCommunicators(), [](ncclComm_t comm) {
    const Slot &own = comm->member->slots[comm->member->rank];
    return comm->caller == std::this_thread::get_id() &&
           std::ranges::any_of(slotsOf(*comm->member), [&](const Slot &peer) {
             return peer.process == own.process && peer.queued < own.queued;
           });
  });
}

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
  if (hasFault("slow-start"))
    std::this_thread::sleep_for(4s);
  auto member = std::make_shared<Member>(static_cast<Slot *>(slots), ranks, rank);
  std::scoped_lock lock(globalLock());
  member->slots[rank].device = member->device;
  member->slots[rank].process = ::getpid();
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
  liveCommunicators().insert(*comm);
  if (std::ranges::count(slotsOf(*member), ::getpid(), &Slot::process) > 1)
    (*comm)->progress = std::jthread(makeProgress, *comm);
  if (setting("NCCL_RUNTIME_CONNECT", 1) == 0 && !connect(*comm))
    return reject(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return reclaim(comm, "ncclCommDestroy"); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->member->aborted = true;
  return reclaim(comm, "ncclCommAbort");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  Visit visit(comm);
  *state = comm->member->state;
  if (visit.status() != ncclSuccess || comm->caller != std::this_thread::get_id())
    return visit.status();
  if (hasFault("slow-calls"))
    std::this_thread::sleep_for(25ms);
  std::scoped_lock lock(globalLock());
  for (const auto &start : std::exchange(comm->pending, {}))
    *state = start() ? ncclUnhandledCudaError : *state;
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
  if (cudaMalloc(memory, bytes) != cudaSuccess)
    return reject(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  std::scoped_lock lock(globalLock());
  fromMemAlloc().insert(*memory);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory) {
  {
    std::scoped_lock lock(globalLock());
    if (std::ranges::any_of(liveCommunicators(),
                            [&](ncclComm_t comm) { return comm->window.data() == memory; }) ||
        fromMemAlloc().erase(memory) == 0) {
      std::fprintf(stderr, "emulated NCCL: ncclMemFree of a live window, or of other memory\n");
      std::abort();
    }
  }
  return cudaFree(memory) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes,
                                    ncclWindow_t *window, int) {
  Visit visit(comm);
  std::scoped_lock lock(globalLock());
  if (visit.status() != ncclSuccess || !fromMemAlloc().contains(memory))
    return reject(ncclInvalidArgument, "a window needs memory from ncclMemAlloc");
  comm->caller = std::this_thread::get_id();
  // All ranks take part, and the handle comes only once the caller has asked.
  comm->member->meet();
  comm->window = {static_cast<std::byte *>(memory), bytes};
  auto finish = [=] {
    *window = static_cast<ncclWindow_t>(memory);
    return cudaSuccess;
  };
  if (comm->blocks)
    return finish() ? ncclUnhandledCudaError : ncclSuccess;
  comm->pending.emplace_back(finish);
  return ncclInProgress;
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
