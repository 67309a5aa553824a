// The kernels that keep a slot. The first dimension of a grid counts the step's requests.
#include "cuda/kernels/Recurrent.cuh"
#include "hal/Portable.h"

namespace kerf::runtime::cuda {
namespace {

constexpr int kSlotThreads = 128, kTileRows = 32;

/// One thread for each channel and tile of rows. The first tile of a request is the only one that
/// may write the slot, so where there are others, that takes a launch of its own.
__global__ void __launch_bounds__(kSlotThreads)
    convolve(Convolution op, StepView step, int64_t slotBytes, bool computes, bool keeps) {
  ptx::awaitPredecessor();
  Chunk rows = portable::rowsOfRequest(step, static_cast<int>(blockIdx.x));
  int64_t channel = blockIdx.y * kSlotThreads + threadIndex(), width = op.out.width;
  if (channel >= width)
    return;
  auto *slot = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes);
  int start = step.positions[rows.firstRow], reach = (op.taps - 1) * op.dilation;
  int first = static_cast<int>(blockIdx.z) * kTileRows;
  for (int row = first; computes && row < rows.rows && row < first + kTileRows; ++row) {
    float sum = op.bias ? op.bias[channel] : 0;
    for (int tap = 0, from = row - reach; tap < op.taps; ++tap, from += op.dilation)
      if (start + from >= 0)
        sum += op.weight[tap * width + channel] *
               (from < 0 ? slot[(start + from) % reach * width + channel]
                         : elementOf(op.in, rows.firstRow + from, channel));
    setElement(op.out, rows.firstRow + row, channel, sum);
  }
  for (int row = rows.rows > reach ? rows.rows - reach : 0; keeps && row < rows.rows; ++row)
    slot[(start + row) % reach * width + channel] = elementOf(op.in, rows.firstRow + row, channel);
}

/// The first `count` elements from `from` on, `stride` apart, and then zeros.
template <typename T>
__device__ Features loadFeatures(const T *from, int count, int64_t stride = 1) {
  Features features;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    features.at[j] = j < count ? widen(from[j * stride]) : 0;
  return features;
}

__device__ Features loadFeatures(const View &view, int64_t row, int64_t column, int count) {
  return view.type == DType::F32    ? loadFeatures(rowOf<float>(view, row) + column, count)
         : view.type == DType::BF16 ? loadFeatures(rowOf<Bf16>(view, row) + column, count)
                                    : loadFeatures(rowOf<F16>(view, row) + column, count);
}

/// One token of a request. Each column of a state is a recurrence of its own, which `lanes`
/// neighbouring threads hold in their registers.
__device__ void recurOnce(const Recurrence &op, const StepView &step, int row, int64_t slotBytes,
                          int lanes, bool decaysByFeature) {
  int64_t wanted = (blockIdx.y * kSlotThreads + threadIndex()) / lanes, width = op.out.width;
  int first = threadIndex() % lanes * kFeaturesOfLane;
  // Threads past the end hold no features, but take part in the shuffles.
  int count = wanted < width ? static_cast<int>(op.keySize) - first : 0;
  int64_t column = wanted < width ? wanted : 0, head = column / op.valueSize;
  int64_t keyStart = (head + op.headOffset) / op.groupSize * op.keySize + first;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[row] * slotBytes) +
                column * op.keySize + first;
  Features state = loadFeatures(kept, step.positions[row] > 0 ? count : 0);
  auto recall = [&](const Features &by) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kFeaturesOfLane; ++j)
      sum += by.at[j] * state.at[j];
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };

  float ofHead = decaysByFeature ? 1 : elementOf(op.decay, row, head), decay = expf(ofHead);
  Features rates = decaysByFeature ? loadFeatures(op.decay, row, head * op.keySize + first, count)
                   : op.rates      ? loadFeatures(op.rates + first * width + column, count, width)
                                   : Features{};
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    state.at[j] *= op.rates || decaysByFeature ? expf(ofHead * rates.at[j]) : decay;
  Features key = loadFeatures(op.key, row, keyStart, count);
  float update = elementOf(op.value, row, column) - (op.isDelta ? recall(key) : 0);
  update *= elementOf(op.gain, row, head);
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    state.at[j] += key.at[j] * update;
  float result = recall(loadFeatures(op.query, row, keyStart, count));
  if (first == 0 && count > 0)
    setElement(op.out, row, column, result);
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (j < count)
      kept[j] = state.at[j];
}

__global__ void __launch_bounds__(kSlotThreads, 1)
    recur(Recurrence op, StepView step, int64_t slotBytes, int lanes, bool decaysByFeature) {
  ptx::awaitPredecessor();
  Chunk rows = portable::rowsOfRequest(step, static_cast<int>(blockIdx.x));
#pragma unroll 1
  for (int row = rows.firstRow; row < rows.firstRow + rows.rows; ++row)
    recurOnce(op, step, row, slotBytes, lanes, decaysByFeature);
}

} // namespace

void launch(const Convolution &kernel, const StepView &step, const Context &context) {
  int64_t tiles = ceilDiv(std::max(step.longestChunk, 1), kTileRows);
  dim3 grid = gridOf(step.singles + step.chunks, ceilDiv(kernel.out.width, kSlotThreads), tiles);
  start(convolve, grid, kSlotThreads, 0, context, kernel, step, kernel.slotBytes(), true,
        tiles == 1);
  if (grid.z = 1; tiles > 1)
    start(convolve, grid, kSlotThreads, 0, context, kernel, step, kernel.slotBytes(), false, true);
}

void checkRecurrence(const Recurrence &kernel) {
  if (constexpr int kMost = kWarp * kFeaturesOfLane; kernel.keySize > kMost)
    fail(ErrorCode::InvalidArgument, "a recurrent layer has keys of size ", kernel.keySize,
         ", and the limit on CUDA is ", kMost);
}

void launch(const Recurrence &kernel, const StepView &step, const Context &context) {
  int requests = step.singles + (context.isReproducible ? step.chunks : 0);
  if (int lanes = lanesFor(kernel, kFeaturesOfLane); requests > 0)
    start(recur, gridOf(requests, ceilDiv(kernel.out.width * lanes, kSlotThreads)), kSlotThreads, 0,
          context, kernel, step, kernel.slotBytes(), lanes, kernel.decaysByFeature());
  if (step.chunks > 0 && !context.isReproducible)
    launchChunks(kernel, step, context);
}

} // namespace kerf::runtime::cuda
