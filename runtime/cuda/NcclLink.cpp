#include "cuda/Link.h"

#include <nccl.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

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
/// wait. So a second thread watches, and aborts the communicators, which ends their kernels. That
/// is safe only while no call is under way, so they are of the kind whose calls never block.
///
/// NCCL allows one thread in a communicator at a time, also for polling. That one holds `inNccl`.
class Watchdog {
public:
  Watchdog(ProcessGroup &world, int gpu, double startSeconds)
      : world(world), gpu(gpu), startSeconds(startSeconds), thread(&Watchdog::watch, this) {}

  ~Watchdog() {
    {
      std::scoped_lock lock(mutex);
      closing = true;
    }
    wake.notify_all();
    thread.join();
    // Destroying waits for unfinished collectives and for the host's other ranks, which after a
    // failure may never come.
    if (since || std::uncaught_exceptions() > 0 || findFailure())
      abortAll();
    for (ncclComm_t communicator : communicators)
      ncclCommDestroy(communicator);
  }

  /// `create` fills in a communicator, which this then owns.
  template <typename Create>
  ncclComm_t adopt(const Create &create) {
    ncclComm_t created = nullptr;
    begin();
    call("ncclCommInitRankConfig", created, [&] {
      ncclResult_t status = create(&created);
      std::scoped_lock lock(mutex);
      if (created)
        communicators.push_back(created);
      return status;
    });
    end(true);
    return created;
  }

  void begin() {
    std::scoped_lock lock(mutex);
    since = since.value_or(Clock::now());
  }

  void end(bool succeeded) {
    std::scoped_lock lock(mutex);
    if (failure)
      throw Error(*failure);
    if (succeeded)
      since.reset();
  }

  /// Makes a call, and waits until NCCL has queued all that belongs to it.
  template <typename Call>
  void call(const char *what, const ncclComm_t &communicator, const Call &start) {
    std::scoped_lock calling(inNccl);
    Waiting waiting(world);
    ncclResult_t status = aborted ? ncclSuccess : start();
    while (status == ncclInProgress && !aborted) {
      check(ncclCommGetAsyncError(communicator, &status), "ncclCommGetAsyncError");
      std::this_thread::yield();
    }
    if (aborted)
      end(false);
    check(status, what);
  }

private:
  std::optional<Error> findFailure() {
    try {
      world.checkAbandoned();
      // A rank that is in a call polls for itself.
      if (std::unique_lock polling(inNccl, std::try_to_lock); polling) {
        for (ncclComm_t communicator : communicators) {
          ncclResult_t state = ncclSuccess;
          check(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
          check(state == ncclInProgress ? ncclSuccess : state, "a collective under way");
        }
      }
      double inStep = world.state->timeout, limit = inStep > 0 ? inStep : startSeconds;
      if (since && Clock::now() - *since > std::chrono::duration<double>(limit))
        failOfTimeout(world, limit);
    } catch (const Error &error) {
      return error;
    }
    return std::nullopt;
  }

  void watch() {
    std::unique_lock lock(mutex);
    while (!failure && !wake.wait_for(lock, 20ms, [&] { return closing; }))
      if (since)
        failure = findFailure();
    if (!failure)
      return;
    lock.unlock();
    abortAll();
  }

  void abortAll() {
    aborted = true;
    std::vector<ncclComm_t> all;
    {
      // An abort waits until the rank has destroyed its graphs. To get there, the rank must be able
      // to take this lock, and find that it is aborted.
      std::scoped_lock idle(inNccl);
      all.swap(communicators);
    }
    // At once: one abort may wait for a kernel that only another ends.
    std::list<std::jthread> aborts;
    for (ncclComm_t communicator : all)
      aborts.emplace_back([this, communicator] {
        cudaSetDevice(gpu);
        ncclCommAbort(communicator);
      });
  }

  ProcessGroup &world;
  int gpu;
  double startSeconds;
  std::vector<ncclComm_t> communicators;
  std::mutex inNccl;
  std::atomic<bool> aborted = false;

  std::mutex mutex;
  std::condition_variable wake;
  bool closing = false;
  std::optional<Clock::time_point> since;
  std::optional<Error> failure;
  std::thread thread;
};

/// NCCL has kernels of lower latency for buffers that lie at the same place of a window on all
/// ranks. The arenas differ from rank to rank, so a small all-reduce is copied in and out.
constexpr int64_t kWindowBytes = 1 << 20;
using WindowMemory = std::unique_ptr<void, decltype([](void *memory) { ncclMemFree(memory); })>;

class NcclLink final : public Communicator {
public:
  NcclLink(Links &links, Watchdog &watchdog, ProcessGroup &group)
      : links(links), watchdog(watchdog), group(group), stream(links.stream.get()) {
    ncclUniqueId id{};
    together(group, [&] {
      if (group.rank == 0)
        check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    });
    std::string first = group.exchange({id.internal, sizeof(id.internal)}).front();
    std::ranges::copy(first, id.internal);
    together(group, [&] {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      communicator = watchdog.adopt([&](ncclComm_t *created) {
        return ncclCommInitRankConfig(created, group.size, id, group.rank, &config);
      });
    });
  }

  /// `memory` must outlast the communicator, whose end also ends the window.
  void openWindow(WindowMemory &memory) {
    together(group, [&] {
      void *allocated = nullptr;
      check(ncclMemAlloc(&allocated, kWindowBytes), "ncclMemAlloc");
      memory.reset(allocated);
    });
    together(group, [&] {
      watchdog.begin();
      watchdog.call("ncclCommWindowRegister", communicator, [&] {
        return ncclCommWindowRegister(communicator, memory.get(), kWindowBytes, &handle,
                                      NCCL_WIN_COLL_SYMMETRIC);
      });
      watchdog.end(true);
    });
    // There is none where the cards cannot reach each other's memory.
    if (std::ranges::min(exchangeNumbers(group, handle != nullptr)))
      window = static_cast<std::byte *>(memory.get());
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) override {
    int64_t bytes = count * sizeOf(type);
    if (!window || bytes > kWindowBytes / 2) {
      sum(in, out, count, type);
      return;
    }
    auto copy = [&](std::byte *to, const std::byte *from) {
      links.run([&] {
        cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
                    "a copy for an all-reduce");
      });
    };
    copy(window, in);
    sum(window, window + kWindowBytes / 2, count, type);
    copy(out, window + kWindowBytes / 2);
  }

  // NCCL's own take one count for all, so uneven ones are a group with one call for each rank.

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    runTogether("an all-gather", [&] {
      if (allEqual(counts))
        return ncclAllGather(in, out, counts[0], toNccl(type), communicator, stream);
      return forEachPart(counts, type, [&](int root, int64_t offset) {
        return ncclBroadcast(root == group.rank ? in : out + offset, out + offset, counts[root],
                             toNccl(type), root, communicator, stream);
      });
    });
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    runTogether("a reduce-scatter", [&] {
      if (allEqual(counts))
        return ncclReduceScatter(in, out, counts[0], toNccl(type), ncclSum, communicator, stream);
      return forEachPart(counts, type, [&](int root, int64_t offset) {
        return ncclReduce(in + offset, out, counts[root], toNccl(type), ncclSum, root, communicator,
                          stream);
      });
    });
  }

  void send(const std::byte *in, int64_t count, DType type) override {
    run("ncclSend",
        [&] { return ncclSend(in, count, toNccl(type), group.rank + 1, communicator, stream); });
  }

  void receive(std::byte *out, int64_t count, DType type) override {
    run("ncclRecv",
        [&] { return ncclRecv(out, count, toNccl(type), group.rank - 1, communicator, stream); });
  }

private:
  void sum(const std::byte *in, std::byte *out, int64_t count, DType type) {
    runTogether("ncclAllReduce", [&] {
      return ncclAllReduce(in, out, count, toNccl(type), ncclSum, communicator, stream);
    });
  }

  template <typename Call>
  void run(const char *what, const Call &start) {
    links.run([&] { watchdog.call(what, communicator, start); });
  }

  /// A later CUDA call may wait for the collective while it holds a lock of the whole process, as
  /// when a kernel is loaded or the launch queue is full. So all threads launch theirs first.
  template <typename Call>
  void runTogether(const char *what, const Call &start) {
    run(what, start);
    if (group.sharesMemory)
      group.barrier();
  }

  template <typename Call>
  ncclResult_t forEachPart(Counts counts, DType type, const Call &start) {
    ncclResult_t status = ncclGroupStart();
    int64_t offset = 0;
    for (int root = 0; root < group.size && status == ncclSuccess; ++root) {
      if (counts[root] > 0)
        status = start(root, offset);
      status = status == ncclInProgress ? ncclSuccess : status;
      offset += counts[root] * sizeOf(type);
    }
    ncclResult_t ended = ncclGroupEnd();
    return status == ncclSuccess ? ended : status;
  }

  Links &links;
  Watchdog &watchdog;
  ProcessGroup &group;
  cudaStream_t stream;
  ncclComm_t communicator = nullptr;
  ncclWindow_t handle = nullptr;
  std::byte *window = nullptr;
};

class NcclLinks final : public Links {
public:
  NcclLinks(ProcessGroup &world, const Context &context, int gpu, double startSeconds)
      : Links(context.stream), watchdog(world, gpu, startSeconds) {}

  Communicator &connect(ProcessGroup &group) override {
    NcclLink &link = links.emplace_back(*this, watchdog, group);
    const char *setting = std::getenv("KERF_NCCL_WINDOWS");
    if (std::ranges::min(exchangeNumbers(group, setting && std::string_view(setting) == "1")))
      link.openWindow(windows.emplace_back());
    return link;
  }
  void begin() override { watchdog.begin(); }
  void end(bool succeeded) override { watchdog.end(succeeded); }

private:
  std::list<WindowMemory> windows;
  Watchdog watchdog;
  std::list<NcclLink> links;
};

} // namespace

std::unique_ptr<Links> createNcclLinks(ProcessGroup &world, const Context &context, int gpu,
                                       double startSeconds) {
  // By default NCCL allocates an algorithm's buffers at its first use, when the KV cache has taken
  // the memory, and registers buffers in each capture. These have no field in ncclConfig_t.
  static std::once_flag once;
  std::call_once(once, [] {
    for (const char *name : {"NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_REGISTER"})
      ::setenv(name, "0", /*overwrite=*/0);
  });
  return std::make_unique<NcclLinks>(world, context, gpu, startSeconds);
}

} // namespace kerf::runtime::cuda
