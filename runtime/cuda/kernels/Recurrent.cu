// The kernels that keep a slot. The first dimension of a grid counts the step's requests.
#include "cuda/kernels/Common.cuh"
#include "hal/Portable.h"

namespace kerf::runtime::cuda {
namespace {

constexpr int kSlotThreads = 128, kTileRows = 32, kFeaturesOfLane = 16;

/// The operands of a recurrence may each have another type.
__device__ float elementOf(const View &view, int64_t row, int64_t column) {
  return Memory::load(view.data, static_cast<ScalarType>(view.type), row * view.stride + column);
}

__device__ void setElement(const View &view, int64_t row, int64_t column, float value) {
  Memory::store(view.data, static_cast<ScalarType>(view.type), row * view.stride + column, value);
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

using Features = Floats<kFeaturesOfLane>;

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

/// Each column of a state is a recurrence of its own. `lanes` neighbouring threads hold it in their
/// registers while all of the request's tokens go by.
__global__ void __launch_bounds__(kSlotThreads, 1)
    recur(Recurrence op, StepView step, int64_t slotBytes, int lanes, bool decaysByFeature) {
  ptx::awaitPredecessor();
  Chunk rows = portable::rowsOfRequest(step, static_cast<int>(blockIdx.x));
  int64_t wanted = (blockIdx.y * kSlotThreads + threadIndex()) / lanes, width = op.out.width;
  int first = threadIndex() % lanes * kFeaturesOfLane;
  // Threads past the end hold no features, but take part in the shuffles.
  int count = wanted < width ? static_cast<int>(op.keySize) - first : 0;
  int64_t column = wanted < width ? wanted : 0, head = column / op.valueSize;
  int64_t keyStart = (head + op.headOffset) / op.groupSize * op.keySize + first;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes) +
                column * op.keySize + first;
  Features state = loadFeatures(kept, step.positions[rows.firstRow] > 0 ? count : 0);
  auto recall = [&](const Features &by) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kFeaturesOfLane; ++j)
      sum += by.at[j] * state.at[j];
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };

  Features rates =
      op.rates ? loadFeatures(op.rates + first * width + column, count, width) : Features{};
  for (int row = rows.firstRow; row < rows.firstRow + rows.rows; ++row) {
    float ofHead = decaysByFeature ? 1 : elementOf(op.decay, row, head), decay = expf(ofHead);
    if (decaysByFeature)
      rates = loadFeatures(op.decay, row, head * op.keySize + first, count);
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
  }
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (j < count)
      kept[j] = state.at[j];
}

constexpr int kChunkTokens = 16, kChunkLanes = 8, kChunkThreads = 256;
constexpr int kChunkFeatures = kChunkLanes * kFeaturesOfLane,
              kChunkColumns = kChunkThreads / kChunkLanes;

/// One head's tokens of a chunk. Those past the request's end are zeros that do not decay.
struct ChunkTile {
  alignas(16) float keys[kChunkTokens][kChunkFeatures], queries[kChunkTokens][kChunkFeatures];
  /// First each token's decay, and then its key as it is left in the state after the chunk.
  alignas(16) float decays[kChunkTokens][kChunkFeatures], total[kChunkFeatures];
  /// What token t reads of the key of token s, with its key and with its query.
  float byKey[kChunkTokens][kChunkTokens], byQuery[kChunkTokens][kChunkTokens];
};

/// A lane's features come in runs of four, so that a column's lanes read different banks.
__device__ inline int featureOfLane(int index) {
  return (index / 4 * kChunkLanes + threadIndex() % kChunkLanes) * 4 + index % 4;
}

__device__ inline Features partOfLane(const float *row) {
  Features own;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; j += 4) {
    Floats<4> run = load<4>(row + featureOfLane(j));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own.at[j + i] = run.at[i];
  }
  return own;
}

__device__ inline float dotOfLanes(const float *row, const Features &other) {
  Features own = partOfLane(row);
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    sum += own.at[j] * other.at[j];
  return reduceWarp<kChunkLanes>(sum, Sum());
}

__device__ inline void fillChunk(ChunkTile &tile, const Recurrence &op, Chunk rows, int64_t head,
                                 bool decaysByFeature) {
  int64_t keyStart = (head + op.headOffset) / op.groupSize * op.keySize;
  for (int item = threadIndex(); item < kChunkTokens * kChunkFeatures; item += kChunkThreads) {
    int token = item / kChunkFeatures, feature = item % kChunkFeatures, row = rows.firstRow + token;
    bool exists = token < rows.rows && feature < op.keySize;
    tile.keys[token][feature] = exists ? elementOf(op.key, row, keyStart + feature) : 0;
    tile.queries[token][feature] = exists ? elementOf(op.query, row, keyStart + feature) : 0;
    tile.decays[token][feature] =
        exists
            ? expf(elementOf(op.decay, row, decaysByFeature ? head * op.keySize + feature : head))
            : 1;
  }
}

/// Works out what the tokens read of each other, and folds the decays into their keys and queries.
/// Decays are only ever multiplied, so a strong one loses no precision.
__device__ inline void relateTokens(ChunkTile &tile) {
  int source = threadIndex() / kChunkLanes;
  Features written{};
  if (source < kChunkTokens) {
    written = partOfLane(tile.keys[source]);
    for (int token = 0; token < kChunkTokens; ++token) {
      Features decay = partOfLane(tile.decays[token]);
#pragma unroll
      for (int j = 0; j < kFeaturesOfLane; ++j)
        written.at[j] *= token > source ? decay.at[j] : 1;
      float byKey = dotOfLanes(tile.keys[token], written),
            byQuery = dotOfLanes(tile.queries[token], written);
      if (threadIndex() % kChunkLanes == 0) {
        tile.byKey[token][source] = byKey;
        tile.byQuery[token][source] = byQuery;
      }
    }
  }
  __syncthreads();
  if (int feature = threadIndex(); feature < kChunkFeatures) {
    float total = 1;
    for (int token = 0; token < kChunkTokens; ++token) {
      total *= tile.decays[token][feature];
      tile.keys[token][feature] *= total;
      tile.queries[token][feature] *= total;
    }
    tile.total[feature] = total;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (source < kChunkTokens)
      tile.decays[source][featureOfLane(j)] = written.at[j];
}

/// A block has kChunkColumns columns of one head's state in its registers. What a chunk's tokens
/// read of that does not depend on the others, so only a few scalar steps wait for each other.
__global__ void __launch_bounds__(kChunkThreads, 1)
    recurInChunks(Recurrence op, StepView step, int64_t slotBytes, int tilesOfHead,
                  bool decaysByFeature) {
  __shared__ ChunkTile tile;
  ptx::awaitPredecessor();
  Chunk rows = step.chunkList[blockIdx.y];
  int64_t head = blockIdx.x / tilesOfHead,
          within = blockIdx.x % tilesOfHead * kChunkColumns + threadIndex() / kChunkLanes;
  int64_t column = head * op.valueSize + within, features = within < op.valueSize ? op.keySize : 0;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes) +
                column * op.keySize;
  Features state;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    state.at[j] = featureOfLane(j) < features && step.positions[rows.firstRow] > 0
                      ? kept[featureOfLane(j)]
                      : 0;
  for (; rows.rows > 0; rows = {rows.firstRow + kChunkTokens, rows.rows - kChunkTokens}) {
    __syncthreads();
    fillChunk(tile, op, rows, head, decaysByFeature);
    __syncthreads();
    relateTokens(tile);
    __syncthreads();
    float updates[kChunkTokens];
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token) {
      bool exists = token < rows.rows && features > 0;
      int row = rows.firstRow + token;
      float recalled = op.isDelta ? dotOfLanes(tile.keys[token], state) : 0,
            result = dotOfLanes(tile.queries[token], state);
#pragma unroll
      for (int source = 0; source < token; ++source) {
        recalled += op.isDelta ? tile.byKey[token][source] * updates[source] : 0;
        result += tile.byQuery[token][source] * updates[source];
      }
      updates[token] =
          exists ? (elementOf(op.value, row, column) - recalled) * elementOf(op.gain, row, head)
                 : 0;
      if (exists && threadIndex() % kChunkLanes == 0)
        setElement(op.out, row, column, result + tile.byQuery[token][token] * updates[token]);
    }
    Features total = partOfLane(tile.total);
#pragma unroll
    for (int j = 0; j < kFeaturesOfLane; ++j)
      state.at[j] *= total.at[j];
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token) {
      Features written = partOfLane(tile.decays[token]);
#pragma unroll
      for (int j = 0; j < kFeaturesOfLane; ++j)
        state.at[j] += written.at[j] * updates[token];
    }
  }
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (featureOfLane(j) < features)
      kept[featureOfLane(j)] = state.at[j];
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
  // A scan decays each number of its state at another rate, so its tokens have no products to
  // share.
  bool takesChunks = step.chunks > 0 && !kernel.rates && kernel.keySize <= kChunkFeatures;
  if (int requests = step.singles + (takesChunks ? 0 : step.chunks); requests > 0)
    start(recur, gridOf(requests, ceilDiv(kernel.out.width * lanes, kSlotThreads)), kSlotThreads, 0,
          context, kernel, step, kernel.slotBytes(), lanes, kernel.decaysByFeature());
  if (int64_t tiles = ceilDiv(kernel.valueSize, kChunkColumns); takesChunks)
    start(recurInChunks, gridOf(kernel.gain.width * tiles, step.chunks), kChunkThreads, 0, context,
          kernel, step, kernel.slotBytes(), static_cast<int>(tiles), kernel.decaysByFeature());
}

} // namespace kerf::runtime::cuda
