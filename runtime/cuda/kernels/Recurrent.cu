// The kernels that keep a slot. The first dimension of a grid counts the step's requests.
#include "cuda/kernels/Common.cuh"
#include "hal/Portable.h"

namespace kerf::runtime::cuda {
namespace {

constexpr int kSlotThreads = 128, kTileRows = 32, kFeaturesOfLane = 16;

/// The operands of a recurrence may each have another type.
__device__ float elementOf(const View &view, int64_t row, int64_t column) {
  return view.type == DType::F32    ? rowOf<float>(view, row)[column]
         : view.type == DType::BF16 ? widen(rowOf<Bf16>(view, row)[column])
                                    : widen(rowOf<F16>(view, row)[column]);
}

__device__ void setElement(const View &view, int64_t row, int64_t column, float value) {
  if (view.type == DType::F32)
    rowOf<float>(view, row)[column] = value;
  else if (view.type == DType::BF16)
    rowOf<Bf16>(view, row)[column] = narrow<Bf16>(value);
  else
    rowOf<F16>(view, row)[column] = narrow<F16>(value);
}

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

/// Each column of a state is a recurrence of its own. `lanes` neighbouring threads hold it in their
/// registers while all of the request's tokens go by.
__global__ void __launch_bounds__(kSlotThreads)
    recur(Recurrence op, StepView step, int64_t slotBytes, int lanes, bool decaysByFeature) {
  ptx::awaitPredecessor();
  Chunk rows = portable::rowsOfRequest(step, static_cast<int>(blockIdx.x));
  int64_t wanted = (blockIdx.y * kSlotThreads + threadIndex()) / lanes, width = op.out.width;
  // Threads past the end hold no features, but take part in the shuffles.
  int size = wanted < width ? static_cast<int>(op.keySize) : 0, lane = threadIndex() % lanes;
  int64_t column = wanted < width ? wanted : 0, head = column / op.valueSize;
  int64_t keyStart = (head + op.headOffset) / op.groupSize * op.keySize;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes) +
                column * op.keySize;
  auto forEachFeature = [&](const auto &body) {
#pragma unroll
    for (int j = 0; j < kFeaturesOfLane; ++j)
      if (lane + j * lanes < size)
        body(j, lane + j * lanes);
  };
  auto overLanes = [&](float term) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      term += __shfl_xor_sync(kAllLanes, term, distance);
    return term;
  };

  float state[kFeaturesOfLane] = {}, key[kFeaturesOfLane] = {};
  if (step.positions[rows.firstRow] > 0)
    forEachFeature([&](int j, int i) { state[j] = kept[i]; });
  for (int row = rows.firstRow; row < rows.firstRow + rows.rows; ++row) {
    float ofHead = elementOf(op.decay, row, head), decay = expf(ofHead), recalled = 0, result = 0;
    forEachFeature([&](int j, int i) {
      key[j] = elementOf(op.key, row, keyStart + i);
      state[j] *= op.rates          ? expf(ofHead * op.rates[i * width + column])
                  : decaysByFeature ? expf(elementOf(op.decay, row, head * size + i))
                                    : decay;
      recalled += key[j] * state[j];
    });
    float update = elementOf(op.value, row, column) - (op.isDelta ? overLanes(recalled) : 0);
    update *= elementOf(op.gain, row, head);
    forEachFeature([&](int j, int i) {
      state[j] += key[j] * update;
      result += elementOf(op.query, row, keyStart + i) * state[j];
    });
    result = overLanes(result);
    if (lane == 0 && size > 0)
      setElement(op.out, row, column, result);
  }
  forEachFeature([&](int j, int i) { kept[i] = state[j]; });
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
  int lanes = 1;
  while (int64_t{lanes} * kFeaturesOfLane < kernel.keySize)
    lanes *= 2;
  start(recur, gridOf(step.singles + step.chunks, ceilDiv(kernel.out.width * lanes, kSlotThreads)),
        kSlotThreads, 0, context, kernel, step, kernel.slotBytes(), lanes,
        kernel.decaysByFeature());
}

} // namespace kerf::runtime::cuda
