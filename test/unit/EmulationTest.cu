// Plants the faults that the emulation is there to catch, each beside its correct form.
#include "cuda/kernels/Common.cuh"

#include <gtest/gtest.h>
#include <nccl.h>

#include <thread>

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

TEST(Emulation, RanksThatDisagreeOnACollectiveFail) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  auto runRank = [&](int rank) {
    Gpu gpu(rank);
    ncclComm_t comm = nullptr;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ASSERT_EQ(ncclCommInitRankConfig(&comm, 2, id, rank, &config), ncclSuccess);
    gpu.run(fill, 0, gpu.data, 3.0F);
    ncclAllReduce(gpu.data + 8, gpu.data, 4, ncclFloat32, ncclSum, comm, gpu.stream.get());
    EXPECT_EQ(gpu.first(), 6);
    ncclAllReduce(gpu.data + 8, gpu.data, 4 + rank, ncclFloat32, ncclSum, comm, gpu.stream.get());
    EXPECT_TRUE(gpu.failsWith("disagree on a collective"));
    ncclCommDestroy(comm);
  };
  std::jthread second(runRank, 1);
  runRank(0);
}

} // namespace
} // namespace kerf::runtime::cuda
