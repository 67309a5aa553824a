// Plants the faults that the emulation is there to catch, each beside its correct form.
#include "cuda/kernels/Common.cuh"

#include <gtest/gtest.h>
#include <nccl.h>

#include <barrier>
#include <future>
#include <list>
#include <thread>
#include <utility>

namespace kerf::runtime::cuda {
namespace {

constexpr int kCount = 64;

__global__ void fill(float *to, float value) { to[threadIdx.x] = value; }
__global__ void copyVector(const float *from, float *to) { store(load<4>(from), to); }

__global__ void reverse(float *to, bool hasBarrier) {
  auto *shared = static_cast<float *>(ptx::dynamicShared());
  shared[threadIdx.x] = static_cast<float>(threadIdx.x);
  if (hasBarrier)
    __syncthreads();
  to[threadIdx.x] = shared[kCount - 1 - threadIdx.x];
}

__global__ void sumLanes(float *to, unsigned lanes) {
  if (threadIdx.x % kWarp < lanes)
    to[threadIdx.x] = reduceWarp(1.0F, Sum());
}

__global__ void copyThroughShared(float *data, bool awaits) {
  ptx::copyAsync(ptx::dynamicShared(), data + 4, true);
  ptx::commitCopies();
  if (awaits)
    ptx::awaitCopies<0>();
  *data = *static_cast<float *>(ptx::dynamicShared());
}

__global__ void increment(float *data, bool readsEarly) {
  float early = readsEarly ? data[threadIdx.x] : 0;
  ptx::awaitPredecessor();
  data[threadIdx.x] = (readsEarly ? early : data[threadIdx.x]) + 1;
}

struct Gpu {
  explicit Gpu(int index = 0) : selected(cudaSetDevice(index)) {}

  template <typename Entry, typename... Arguments>
  void run(Entry kernel, size_t sharedBytes, Arguments... arguments) {
    start(kernel, 1, kCount, sharedBytes, {stream.get()}, arguments...);
  }

  /// The first value, as another stream sees it if one is given.
  float first(cudaStream_t other = nullptr) const {
    void *pinned = nullptr;
    check(cudaMallocHost(&pinned, 4), "test");
    Owned<void *, cudaFreeHost> owner(pinned);
    cudaStream_t used = other ? other : stream.get();
    check(cudaMemcpyAsync(pinned, data, 4, cudaMemcpyDeviceToHost, used), "test");
    check(cudaStreamSynchronize(used), "test");
    return *static_cast<float *>(pinned);
  }

  bool failsWith(const std::string &text) const {
    cudaError_t status = cudaStreamSynchronize(stream.get());
    return std::string(cudaGetErrorString(status)).find(text) != std::string::npos;
  }

  cudaError_t selected;
  Stream stream = createStream();
  DeviceMemory memory = allocateOnGpu(kCount * sizeof(float));
  float *data = reinterpret_cast<float *>(memory.get());
};

TEST(Emulation, NewMemoryIsPoisoned) { EXPECT_TRUE(std::isnan(Gpu().first())); }

TEST(Emulation, CatchesOneElementOutOfBounds) {
  Gpu gpu;
  gpu.run(fill, 0, gpu.data, 3.0F);
  EXPECT_EQ(gpu.first(), 3);
  gpu.run(fill, 0, gpu.data + 1, 3.0F);
  EXPECT_TRUE(gpu.failsWith("out of bounds by 4 bytes"));
}

TEST(Emulation, CatchesAPointerOfAnotherDevice) {
  Gpu other(1), gpu(0);
  gpu.run(fill, 0, other.data, 3.0F);
  EXPECT_TRUE(gpu.failsWith("in the memory of GPU 1, not of GPU 0"));
  EXPECT_THROW(other.run(fill, 0, other.data, 3.0F), Error);
}

TEST(Emulation, CatchesAMisalignedVector) {
  Gpu gpu;
  gpu.run(copyVector, 0, gpu.data + 4, gpu.data);
  EXPECT_TRUE(gpu.failsWith("no error"));
  gpu.run(copyVector, 0, gpu.data + 5, gpu.data);
  EXPECT_TRUE(gpu.failsWith("misaligned access of 16 bytes"));
}

TEST(Emulation, CatchesFaultsInSharedMemory) {
  Gpu gpu;
  gpu.run(reverse, kCount * sizeof(float), gpu.data, true);
  EXPECT_EQ(gpu.first(), kCount - 1);
  gpu.run(reverse, kCount * sizeof(float), gpu.data, false);
  EXPECT_TRUE(std::isnan(gpu.first()));
  EXPECT_THROW(gpu.run(reverse, 64 << 10, gpu.data, true), Error);
  gpu.run(reverse, kCount, gpu.data, true);
  EXPECT_TRUE(gpu.failsWith("out of bounds of shared memory"));
}

TEST(Emulation, CatchesACopyThatIsNotAwaited) {
  Gpu gpu;
  gpu.run(fill, 0, gpu.data, 3.0F);
  gpu.run(copyThroughShared, 16, gpu.data, true);
  EXPECT_EQ(gpu.first(), 3);
  gpu.run(copyThroughShared, 16, gpu.data, false);
  EXPECT_TRUE(std::isnan(gpu.first()));
}

TEST(Emulation, CatchesADivergentShuffle) {
  Gpu gpu;
  gpu.run(sumLanes, 0, gpu.data, 32U);
  EXPECT_EQ(gpu.first(), 32);
  gpu.run(sumLanes, 0, gpu.data, 31U);
  EXPECT_TRUE(gpu.failsWith("only 31 lanes"));
}

TEST(Emulation, AMissingEventGivesAWrongAnswer) {
  for (bool ordered : {true, false}) {
    Gpu gpu;
    Stream reader = createStream();
    Event filled = createEvent();
    gpu.run(fill, 0, gpu.data, 3.0F);
    record(filled, gpu.stream.get());
    if (ordered)
      await(reader.get(), filled.get());
    EXPECT_EQ(gpu.first(reader.get()) == 3, ordered);
  }
}

TEST(Emulation, HoldsCapturesToTheirRules) {
  Gpu gpu;
  Stream side = createStream();
  Event fork = createEvent();
  check(cudaStreamBeginCapture(gpu.stream.get(), cudaStreamCaptureModeThreadLocal), "test");
  EXPECT_THROW(allocateOnGpu(4), Error);
  EXPECT_NE(cudaStreamSynchronize(gpu.stream.get()), cudaSuccess);
  record(fork, gpu.stream.get());
  await(side.get(), fork.get());
  start(fill, 1, kCount, 0, {side.get()}, gpu.data, 3.0F);
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(gpu.stream.get(), &graph), cudaErrorStreamCaptureUnjoined);
}

TEST(Emulation, CatchesAnOverlappedKernelThatReadsBeforeItWaits) {
  Gpu gpu;
  Context overlapping{.stream = gpu.stream.get(), .overlapsLaunches = true};
  gpu.run(fill, 0, gpu.data, 3.0F);
  start(increment, 1, kCount, 0, overlapping, gpu.data, false);
  EXPECT_EQ(gpu.first(), 4);
  start(increment, 1, kCount, 0, overlapping, gpu.data, true);
  EXPECT_TRUE(gpu.failsWith("has not waited for the kernel before it"));
}

struct Rank : Gpu {
  Rank(ncclUniqueId id, int rank, int ranks) : Gpu(rank), rank(rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    EXPECT_EQ(ncclCommInitRankConfig(&comm, ranks, id, rank, &config), ncclSuccess);
    run(fill, 0, data, 3.0F);
  }

  void allReduce(size_t count = 4) const {
    ncclAllReduce(data + 8, data, count, ncclFloat32, ncclSum, comm, stream.get());
  }

  Owned<cudaGraphExec_t, cudaGraphExecDestroy> captureAllReduce() const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "test");
    allReduce();
    check(cudaStreamEndCapture(stream.get(), &graph), "test");
    check(cudaGraphInstantiate(&runnable, graph, 0), "test");
    cudaGraphDestroy(graph);
    return Owned<cudaGraphExec_t, cudaGraphExecDestroy>(runnable);
  }

  int rank;
  ncclComm_t comm = nullptr;
};

void onRanks(int count, const std::function<void(Rank &)> &body) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  std::list<std::jthread> threads;
  for (int index = 0; index < count; ++index)
    threads.emplace_back([&, index] {
      Rank rank(id, index, count);
      body(rank);
      if (rank.comm)
        ncclCommDestroy(rank.comm);
    });
}

TEST(Emulation, RanksThatDisagreeOnACollectiveFail) {
  onRanks(2, [](Rank &self) {
    self.allReduce();
    EXPECT_EQ(self.first(), 6);
    self.allReduce(4 + self.rank);
    EXPECT_TRUE(self.failsWith("disagree on a collective"));
  });
}

TEST(Emulation, ACapturedCallMustMeetOneOfTheSameCapture) {
  for (bool meetsGraph : {false, true}) {
    onRanks(2, [&](Rank &self) {
      std::array graphs{self.captureAllReduce(), self.captureAllReduce()};
      cudaGraphLaunch(graphs[0].get(), self.stream.get());
      EXPECT_EQ(self.first(), 6);
      if (self.rank == 0 || meetsGraph)
        cudaGraphLaunch(graphs[self.rank].get(), self.stream.get());
      else
        self.allReduce();
      EXPECT_TRUE(self.failsWith(meetsGraph ? "different captures" : "only one is captured"));
    });
  }
}

TEST(Emulation, AnAbortWaitsForGraphs) {
  onRanks(1, [](Rank &self) {
    auto graph = self.captureAllReduce();
    auto abort = std::async(std::launch::async, ncclCommAbort, std::exchange(self.comm, nullptr));
    EXPECT_EQ(abort.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    graph.reset();
    EXPECT_EQ(abort.get(), ncclSuccess);
  });
}

TEST(Emulation, TwoThreadsInOneCommunicatorFail) {
  ::setenv("KERF_EMULATED_FAULT", "slow-calls", 1);
  onRanks(1, [](Rank &self) {
    self.allReduce();
    std::atomic<bool> isRefused = false;
    auto poll = [&] {
      for (ncclResult_t state{}; !isRefused; std::this_thread::yield())
        if (ncclCommGetAsyncError(self.comm, &state) == ncclInvalidUsage)
          isRefused = std::string(ncclGetLastError(nullptr)).starts_with("two threads");
    };
    std::jthread watchdog(poll);
    poll();
    EXPECT_TRUE(isRefused);
  });
  ::unsetenv("KERF_EMULATED_FAULT");
}

TEST(Emulation, AThreadMayNotLaunchBehindACollectiveThatAnotherHasYetToJoin) {
  std::barrier<> both(2);
  onRanks(2, [&](Rank &self) {
    if (self.rank == 0) {
      self.allReduce();
      EXPECT_THROW(self.run(fill, 0, self.data + 1, 3.0F), Error);
    }
    both.arrive_and_wait();
    if (self.rank == 1)
      self.allReduce();
    both.arrive_and_wait();
    self.run(fill, 0, self.data, 5.0F);
    EXPECT_EQ(self.first(), 5);
  });
}

} // namespace
} // namespace kerf::runtime::cuda
