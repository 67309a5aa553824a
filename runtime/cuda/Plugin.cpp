// The back end's entry point: finds the GPUs, and gives each rank one.
#include "core/Plugins.h"
#include "cuda/CudaDevice.h"
#include "cuda/Resources.h"

#include <numeric>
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

Placement place(const Team &team, std::vector<int32_t> gpus) {
  int visible = countGpus();
  if (gpus.empty()) {
    if (visible < team.localSize)
      fail(ErrorCode::Unavailable, team.localSize, " ranks on this host need a GPU each, and ",
           visible, visible == 1 ? " is" : " are", " visible; compile for fewer ranks, or let ",
           "them share by naming each rank's GPU, as in --gpus 0,0");
    gpus.resize(team.localSize);
    std::iota(gpus.begin(), gpus.end(), 0);
  }
  if (std::ssize(gpus) != team.localSize)
    fail(ErrorCode::InvalidArgument, "--gpus has ", gpus.size(), " entries, but this host has ",
         team.localSize, " ranks");
  for (int32_t gpu : gpus)
    if (gpu < 0 || gpu >= visible)
      fail(ErrorCode::Unavailable, "there is no GPU ", gpu, "; the visible ones are 0 to ",
           visible - 1);
  int32_t own = gpus[team.localRank];
  return {own, static_cast<int>(std::ranges::count(gpus, own)),
          team.sharesMemory && std::set(gpus.begin(), gpus.end()).size() < gpus.size()};
}

std::unique_ptr<Device> createDevice(Team &team, const DeviceOptions &options) {
  return createCudaDevice(team, place(team, options.gpus), options.timeoutSeconds);
}

} // namespace
} // namespace kerf::runtime::cuda

extern "C" __attribute__((visibility("default"))) const kerf::runtime::CudaPlugin kKerfCudaPlugin{
    KERF_VERSION, kerf::runtime::cuda::countGpus, kerf::runtime::cuda::createDevice};
