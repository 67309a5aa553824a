#include "cuda/Link.h"

#include <nccl.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

namespace kerf::runtime::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

std::string explain(ncclResult_t status) {
  std::string detail = ncclGetLastError(nullptr);
  return cat(ncclGetErrorString(status), detail.empty() ? "" : cat(" (", detail, ")"),
             "; NCCL_DEBUG=WARN shows more");
}

void check(ncclResult_t status, const char *what) {
  if (status != ncclSuccess)
    fail(ErrorCode::RankFailure, "NCCL failed in ", what, ": ", explain(status));
}

ncclDataType_t toNccl(DType type) {
  constexpr std::array kTypes{ncclFloat32, ncclBfloat16, ncclFloat16};
  return kTypes[static_cast<size_t>(type)];
}

bool allEqual(Communicator::Counts counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

/// A collective whose peer is gone never ends, and can block the host in a launch as well as in a
/// wait. So a second thread watches, and aborts the communicator, which ends its kernels. That is
/// safe only while no call is under way, so the communicator is of the kind whose calls never
/// block.
class NcclLink final : public Link {
public:
  NcclLink(Team &team, const Context &context, int gpu, double timeoutSeconds)
      : team(team), compute(context.stream), gpu(gpu), timeout(timeoutSeconds),
        progress(std::make_shared<std::vector<std::atomic<int64_t>>>(team.size)) {}

  ~NcclLink() override {
    {
      std::scoped_lock lock(mutex);
      closing = true;
    }
    wake.notify_all();
    if (watchdog.joinable())
      watchdog.join();
    if (aborted || !communicator)
      return;
    // Destroying waits for unfinished collectives, whose peers may never come.
    if (since)
      ncclCommAbort(communicator);
    else
      ncclCommDestroy(communicator);
  }

  void connect() {
    ncclUniqueId id{};
    together(team, [&] {
      stream = createStream();
      ready = createEvent();
      done = createEvent();
      if (team.rank == 0)
        check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    });
    std::string first = team.exchange({id.internal, sizeof(id.internal)}).front();
    std::ranges::copy(first, id.internal);
    if (team.sharesMemory)
      progress = shareAmongThreads(team, progress);
    together(team, [&] {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      begin();
      ncclResult_t status =
          ncclCommInitRankConfig(&communicator, team.size, id, team.rank, &config);
      if (communicator)
        watchdog = std::thread(&NcclLink::watch, this);
      call("ncclCommInitRankConfig", [&] { return status; });
      end(true);
    });
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) override {
    run("ncclAllReduce", [&] {
      return ncclAllReduce(in, out, count, toNccl(type), ncclSum, communicator, stream.get());
    });
  }

  // NCCL's own take one count for all, so uneven ones are a group with one call for each rank.

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run("an all-gather", [&] {
      if (allEqual(counts))
        return ncclAllGather(in, out, counts[0], toNccl(type), communicator, stream.get());
      return forEachPart(counts, type, [&](int root, int64_t offset) {
        return ncclBroadcast(root == team.rank ? in : out + offset, out + offset, counts[root],
                             toNccl(type), root, communicator, stream.get());
      });
    });
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run("a reduce-scatter", [&] {
      if (allEqual(counts))
        return ncclReduceScatter(in, out, counts[0], toNccl(type), ncclSum, communicator,
                                 stream.get());
      return forEachPart(counts, type, [&](int root, int64_t offset) {
        return ncclReduce(in + offset, out, counts[root], toNccl(type), ncclSum, root, communicator,
                          stream.get());
      });
    });
  }

  void begin() override {
    std::scoped_lock lock(mutex);
    since = since.value_or(Clock::now());
  }

  void issued() override {
    std::scoped_lock lock(mutex);
    // Rank 0 also waits for each row of logits, which is no step.
    (*progress)[team.rank] += since && !hasIssued;
    hasIssued = since.has_value();
  }

  void end(bool succeeded) override {
    std::scoped_lock lock(mutex);
    if (failure)
      throw Error(*failure);
    hasIssued = false;
    if (succeeded)
      since.reset();
  }

private:
  /// Makes a call, and waits until NCCL has queued all that belongs to it.
  template <typename Call>
  void call(const char *what, const Call &start) {
    std::scoped_lock calling(inNccl);
    ncclResult_t status = aborted ? ncclSuccess : start();
    while (status == ncclInProgress && !aborted) {
      check(ncclCommGetAsyncError(communicator, &status), "ncclCommGetAsyncError");
      std::this_thread::yield();
    }
    if (aborted)
      end(false);
    check(status, what);
  }

  template <typename Call>
  void run(const char *what, const Call &start) {
    record(ready, compute);
    await(stream.get(), ready.get());
    call(what, start);
    record(done, stream.get());
    await(compute, done.get());
  }

  template <typename Call>
  ncclResult_t forEachPart(Counts counts, DType type, const Call &start) {
    ncclResult_t status = ncclGroupStart();
    int64_t offset = 0;
    for (int root = 0; root < team.size && status == ncclSuccess; ++root) {
      if (counts[root] > 0)
        status = start(root, offset);
      status = status == ncclInProgress ? ncclSuccess : status;
      offset += counts[root] * sizeOf(type);
    }
    ncclResult_t ended = ncclGroupEnd();
    return status == ncclSuccess ? ended : status;
  }

  /// Threads can see which rank is behind; processes cannot.
  std::string whoIsLate() const {
    std::string late;
    int64_t step = (*progress)[team.rank] + !hasIssued;
    for (int peer = 0; peer < team.size && team.sharesMemory; ++peer)
      if ((*progress)[peer] < step)
        late += cat(late.empty() ? "rank " : ", ", peer);
    return late.empty() ? "the other ranks" : late;
  }

  std::optional<Error> findFailure(Clock::time_point start) {
    try {
      team.checkAbandoned();
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
      check(state == ncclInProgress ? ncclSuccess : state, "a collective under way");
      if (Clock::now() - start > timeout)
        fail(ErrorCode::RankFailure, "timed out after ", timeout.count(), " s waiting for ",
             whoIsLate(), " in NCCL; if steps are just slow, raise --timeout");
    } catch (const Error &error) {
      return error;
    }
    return std::nullopt;
  }

  void watch() {
    std::unique_lock lock(mutex);
    while (!failure && !wake.wait_for(lock, 20ms, [&] { return closing; }))
      if (since)
        failure = findFailure(*since);
    if (!failure)
      return;
    lock.unlock();
    aborted = true;
    std::scoped_lock idle(inNccl);
    cudaSetDevice(gpu);
    ncclCommAbort(communicator);
  }

  Team &team;
  cudaStream_t compute;
  int gpu;
  std::chrono::duration<double> timeout;
  Stream stream;
  Event ready, done;
  ncclComm_t communicator = nullptr;
  /// For each rank, the steps that it has queued in full.
  std::shared_ptr<std::vector<std::atomic<int64_t>>> progress;
  std::mutex inNccl;
  std::atomic<bool> aborted = false;

  std::mutex mutex;
  std::condition_variable wake;
  bool closing = false, hasIssued = false;
  std::optional<Clock::time_point> since;
  std::optional<Error> failure;
  std::thread watchdog;
};

} // namespace

std::unique_ptr<Link> createNcclLink(Team &team, const Context &context, int gpu,
                                     double timeoutSeconds) {
  auto link = std::make_unique<NcclLink>(team, context, gpu, timeoutSeconds);
  link->connect();
  return link;
}

} // namespace kerf::runtime::cuda
