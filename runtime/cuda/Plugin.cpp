// The back end's entry point: finds the GPUs, and gives each rank one.
#include "cuda/CudaDevice.h"
#include "cuda/Resources.h"
#include "hal/Plugins.h"

#include "support/Sort.h"

#include <cstdlib>
#include <set>

namespace kerf::runtime::cuda {
namespace {

int countGpus() {
  int driver = 0, count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0)
    return count;
  cudaDriverGetVersion(&driver);
  if (driver == 0)
    fail(ErrorCode::Unavailable, "no NVIDIA driver is installed (libcuda.so.1 was not found); ",
         "install one, or compile with --target cpu");
  if (status == cudaErrorInsufficientDriver)
    fail(ErrorCode::Unavailable, "the NVIDIA driver supports CUDA ", driver / 1000, ".",
         driver % 1000 / 10, ", and this build needs CUDA ", CUDART_VERSION / 1000, "; upgrade it");
  fail(ErrorCode::Unavailable, "no GPU can be used: ", cudaGetErrorString(status),
       "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

[[noreturn]] void refuseSharing(const ProcessGroup &group, int visible) {
  fail(ErrorCode::Unavailable, group.localSize, " ranks on this host need a GPU each, and ",
       visible, visible == 1 ? " is" : " are", " visible; compile for fewer ranks, or ",
       group.sharesMemory ? "" : "run without mpirun and ",
       "let them share by naming each rank's GPU, as in --gpus 0,0");
}

int chooseGpu(const ProcessGroup &group, const std::vector<int32_t> &gpus) {
  int visible = countGpus();
  if (gpus.empty()) {
    // A launcher may show each process only its own GPU.
    if (!group.sharesMemory && visible == 1)
      return 0;
    if (visible < group.localSize)
      refuseSharing(group, visible);
    return group.localRank;
  }
  if (std::ssize(gpus) != group.localSize)
    fail(ErrorCode::InvalidArgument, "--gpus has ", gpus.size(), " entries, but this host has ",
         group.localSize, " ranks");
  for (int32_t gpu : gpus)
    if (gpu < 0 || gpu >= visible)
      fail(ErrorCode::Unavailable, "there is no GPU ", gpu, "; the visible ones are 0 to ",
           visible - 1);
  return gpus[group.localRank];
}

cudaDeviceProp propertiesOf(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
  return properties;
}

/// Where the cards that some ranks see differ in size, the rank that holds more gets the larger.
int matchBySize(ProcessGroup &group, int gpu, int64_t bytes) {
  std::vector<std::pair<size_t, int>> cards;
  std::string seen;
  together(group, [&] {
    for (int index = 0, count = countGpus(); index < count; ++index) {
      cudaDeviceProp properties = propertiesOf(index);
      // Cards of one model differ by a few megabytes.
      cards.emplace_back((properties.totalGlobalMem + (1 << 27)) >> 28, index);
      seen.append(properties.uuid.bytes, sizeof(properties.uuid.bytes));
    }
  });
  std::vector<std::string> views = group.exchange(seen), needs = group.exchange(cat(bytes));
  sortStably(cards, std::greater(), [](auto card) { return card.first; });
  size_t larger = 0;
  for (int rank = 0; rank < group.size; ++rank)
    larger += views[rank] == seen &&
              std::pair(int64_t{std::stoll(needs[rank])}, -rank) > std::pair(bytes, -group.rank);
  bool areAlike = cards.front().first == cards.back().first;
  return areAlike || std::ranges::count(views, seen) > std::ssize(cards) ? gpu
                                                                         : cards[larger].second;
}

/// Processes number their GPUs differently, so ranks compare the cards' own ids.
Placement place(ProcessGroup &group, const DeviceOptions &options) {
  const std::vector<int32_t> &gpus = options.gpus;
  int gpu = 0;
  together(group, [&] { gpu = chooseGpu(group, gpus); });
  int bySize = matchBySize(group, gpu, options.weightBytes);
  gpu = gpus.empty() ? bySize : gpu;
  cudaDeviceProp properties = propertiesOf(gpu);
  auto allDiffer = [](const std::vector<std::string> &ids) {
    return std::set(ids.begin(), ids.end()).size() == ids.size();
  };
  std::string card(properties.uuid.bytes, sizeof(properties.uuid.bytes));
  std::vector<std::string> cards = group.exchange(card);
  const char *host = std::getenv("NCCL_HOSTID");
  if (!group.sharesMemory && !allDiffer(group.exchange(card + (host ? host : "")))) {
    if (gpus.empty())
      refuseSharing(group, countGpus());
    fail(ErrorCode::InvalidArgument, "NCCL lets no two processes share a GPU; run without mpirun");
  }
  return {gpu, static_cast<int>(std::ranges::count(cards, card)),
          group.sharesMemory && !allDiffer(cards)};
}

std::unique_ptr<Device> createDevice(ProcessGroup &group, const DeviceOptions &options) {
  return createCudaDevice(group, place(group, options), options.startSeconds);
}

} // namespace
} // namespace kerf::runtime::cuda

extern "C" __attribute__((visibility("default"))) const kerf::runtime::CudaPlugin kKerfCudaPlugin{
    KERF_VERSION, kerf::runtime::cuda::countGpus, kerf::runtime::cuda::createDevice};
