// Recurrences over a prompt. A block keeps some columns of a request's state in its registers, and
// takes the tokens through shared memory, a chunk at a time.
#include "cuda/kernels/Recurrent.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kChunkThreads = 256;
/// `Lanes` threads hold a column. Larger keys leave room for fewer tokens.
template <int Lanes>
constexpr int kChunkFeatures = Lanes * kFeaturesOfLane;
template <int Lanes>
constexpr int kChunkTokens = 128 / Lanes;

/// One head's tokens of a chunk. Those past the request's end are zeros that do not decay.
template <int Lanes>
struct ChunkTile {
  alignas(16) float keys[kChunkTokens<Lanes>][kChunkFeatures<Lanes>],
      queries[kChunkTokens<Lanes>][kChunkFeatures<Lanes>];
  /// First each token's decay, and then its key as it is left in the state after the chunk.
  alignas(16) float decays[kChunkTokens<Lanes>][kChunkFeatures<Lanes>],
      total[kChunkFeatures<Lanes>];
  /// What token t reads of the key of token s, with its key and with its query.
  float byKey[kChunkTokens<Lanes>][kChunkTokens<Lanes>],
      byQuery[kChunkTokens<Lanes>][kChunkTokens<Lanes>];
};

/// A lane's features come in runs of four, so that a column's lanes read different banks.
template <int Lanes>
__device__ inline int featureOfLane(int index) {
  return (index / 4 * Lanes + threadIndex() % Lanes) * 4 + index % 4;
}

template <int Lanes>
__device__ inline Features partOfLane(const float *row) {
  Features own;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; j += 4) {
    Floats<4> run = load<4>(row + featureOfLane<Lanes>(j));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own.at[j + i] = run.at[i];
  }
  return own;
}

template <int Lanes>
__device__ inline float dotOfLanes(const float *row, const Features &other) {
  Features own = partOfLane<Lanes>(row);
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    sum += own.at[j] * other.at[j];
  return reduceWarp<Lanes>(sum, Sum());
}

template <int Lanes>
__device__ inline void fillChunk(ChunkTile<Lanes> &tile, const Recurrence &op, Chunk rows,
                                 int64_t head, bool decaysByFeature) {
  int64_t keyStart = (head + op.headOffset) / op.groupSize * op.keySize;
  for (int item = threadIndex(); item < kChunkTokens<Lanes> * kChunkFeatures<Lanes>;
       item += kChunkThreads) {
    int token = item / kChunkFeatures<Lanes>, feature = item % kChunkFeatures<Lanes>,
        row = rows.firstRow + token;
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
template <int Lanes>
__device__ inline void relateTokens(ChunkTile<Lanes> &tile) {
  int source = threadIndex() / Lanes;
  Features written{};
  if (source < kChunkTokens<Lanes>) {
    written = partOfLane<Lanes>(tile.keys[source]);
    for (int token = 0; token < kChunkTokens<Lanes>; ++token) {
      Features decay = partOfLane<Lanes>(tile.decays[token]);
#pragma unroll
      for (int j = 0; j < kFeaturesOfLane; ++j)
        written.at[j] *= token > source ? decay.at[j] : 1;
      float byKey = dotOfLanes<Lanes>(tile.keys[token], written),
            byQuery = dotOfLanes<Lanes>(tile.queries[token], written);
      if (threadIndex() % Lanes == 0) {
        tile.byKey[token][source] = byKey;
        tile.byQuery[token][source] = byQuery;
      }
    }
  }
  __syncthreads();
  for (int feature = threadIndex(); feature < kChunkFeatures<Lanes>; feature += kChunkThreads) {
    float total = 1;
    for (int token = 0; token < kChunkTokens<Lanes>; ++token) {
      total *= tile.decays[token][feature];
      tile.keys[token][feature] *= total;
      tile.queries[token][feature] *= total;
    }
    tile.total[feature] = total;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (source < kChunkTokens<Lanes>)
      tile.decays[source][featureOfLane<Lanes>(j)] = written.at[j];
}

/// A block has some columns of one head's state in its registers. What a chunk's tokens
/// read of that does not depend on the others, so only a few scalar steps wait for each other.
template <int Lanes>
__global__ void __launch_bounds__(kChunkThreads, 1)
    recurInChunks(Recurrence op, StepView step, int64_t slotBytes, int tilesOfHead,
                  bool decaysByFeature) {
  __shared__ ChunkTile<Lanes> tile;
  ptx::awaitPredecessor();
  Chunk rows = step.chunkList[blockIdx.y];
  int64_t head = blockIdx.x / tilesOfHead,
          within = blockIdx.x % tilesOfHead * (kChunkThreads / Lanes) + threadIndex() / Lanes;
  int64_t column = head * op.valueSize + within, features = within < op.valueSize ? op.keySize : 0;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes) +
                column * op.keySize;
  Features state;
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    state.at[j] = featureOfLane<Lanes>(j) < features && step.positions[rows.firstRow] > 0
                      ? kept[featureOfLane<Lanes>(j)]
                      : 0;
  for (; rows.rows > 0;
       rows = {rows.firstRow + kChunkTokens<Lanes>, rows.rows - kChunkTokens<Lanes>}) {
    __syncthreads();
    fillChunk(tile, op, rows, head, decaysByFeature);
    __syncthreads();
    relateTokens(tile);
    __syncthreads();
    float updates[kChunkTokens<Lanes>];
#pragma unroll
    for (int token = 0; token < kChunkTokens<Lanes>; ++token) {
      bool exists = token < rows.rows && features > 0;
      int row = rows.firstRow + token;
      float recalled = op.isDelta ? dotOfLanes<Lanes>(tile.keys[token], state) : 0,
            result = dotOfLanes<Lanes>(tile.queries[token], state);
#pragma unroll
      for (int source = 0; source < token; ++source) {
        recalled += op.isDelta ? tile.byKey[token][source] * updates[source] : 0;
        result += tile.byQuery[token][source] * updates[source];
      }
      updates[token] =
          exists ? (elementOf(op.value, row, column) - recalled) * elementOf(op.gain, row, head)
                 : 0;
      if (exists && threadIndex() % Lanes == 0)
        setElement(op.out, row, column, result + tile.byQuery[token][token] * updates[token]);
    }
    Features total = partOfLane<Lanes>(tile.total);
#pragma unroll
    for (int j = 0; j < kFeaturesOfLane; ++j)
      state.at[j] *= total.at[j];
#pragma unroll
    for (int token = 0; token < kChunkTokens<Lanes>; ++token) {
      Features written = partOfLane<Lanes>(tile.decays[token]);
#pragma unroll
      for (int j = 0; j < kFeaturesOfLane; ++j)
        state.at[j] += written.at[j] * updates[token];
    }
  }
#pragma unroll
  for (int j = 0; j < kFeaturesOfLane; ++j)
    if (featureOfLane<Lanes>(j) < features)
      kept[featureOfLane<Lanes>(j)] = state.at[j];
}

constexpr int kScanTokens = 8, kScanThreads = 128, kScanFeatures = kWarp * kFeaturesOfLane;

/// Each number of a scan's state decays at its own rate, so tokens have no products to share. A
/// chunk's operands are fetched together, so that a token waits for no load and no exponential.
/// A column has `lanes` threads, with `Each` numbers apiece.
template <int Each>
__global__ void __launch_bounds__(kScanThreads, 1)
    scanInChunks(Recurrence op, StepView step, int64_t slotBytes, int lanes) {
  __shared__ float keys[kScanTokens][kScanFeatures], queries[kScanTokens][kScanFeatures];
  ptx::awaitPredecessor();
  Chunk rows = step.chunkList[blockIdx.y];
  int64_t column = (blockIdx.x * kScanThreads + threadIndex()) / lanes, width = op.out.width;
  int lane = threadIndex() % lanes, padded = lanes * Each;
  int64_t features = column < width ? op.keySize : 0;
  float *kept = reinterpret_cast<float *>(op.cache + step.stateSlots[rows.firstRow] * slotBytes) +
                column * op.keySize;
  Floats<Each> state, rates;
#pragma unroll
  for (int j = 0; j < Each; ++j) {
    int feature = j * lanes + lane;
    state.at[j] = feature < features && step.positions[rows.firstRow] > 0 ? kept[feature] : 0;
    rates.at[j] = feature < features ? op.rates[feature * width + column] : 0;
  }
  for (; rows.rows > 0; rows = {rows.firstRow + kScanTokens, rows.rows - kScanTokens}) {
    float steps[kScanTokens], updates[kScanTokens];
#pragma unroll
    for (int token = 0; token < kScanTokens; ++token) {
      bool exists = token < rows.rows && features > 0;
      int row = rows.firstRow + token;
      steps[token] = exists ? elementOf(op.decay, row, column) : 0;
      updates[token] =
          exists ? elementOf(op.value, row, column) * elementOf(op.gain, row, column) : 0;
    }
    __syncthreads();
    for (int item = threadIndex(); item < kScanTokens * padded; item += kScanThreads) {
      int token = item / padded, feature = item % padded;
      bool exists = token < rows.rows && feature < op.keySize;
      keys[token][feature] = exists ? elementOf(op.key, rows.firstRow + token, feature) : 0;
      queries[token][feature] = exists ? elementOf(op.query, rows.firstRow + token, feature) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int token = 0; token < kScanTokens; ++token) {
      float result = 0;
#pragma unroll
      for (int j = 0; j < Each; ++j) {
        state.at[j] = expf(steps[token] * rates.at[j]) * state.at[j] +
                      keys[token][j * lanes + lane] * updates[token];
        result += queries[token][j * lanes + lane] * state.at[j];
      }
      for (int distance = lanes / 2; distance > 0; distance /= 2)
        result += __shfl_xor_sync(kAllLanes, result, distance);
      if (lane == 0 && token < rows.rows && features > 0)
        setElement(op.out, rows.firstRow + token, column, result);
    }
  }
#pragma unroll
  for (int j = 0; j < Each; ++j)
    if (j * lanes + lane < features)
      kept[j * lanes + lane] = state.at[j];
}

template <int Each>
void startScan(const Recurrence &kernel, const StepView &step, const Context &context) {
  int lanes = lanesFor(kernel, Each);
  start(scanInChunks<Each>, gridOf(ceilDiv(kernel.out.width * lanes, kScanThreads), step.chunks),
        kScanThreads, 0, context, kernel, step, kernel.slotBytes(), lanes);
}

template <int Lanes>
void startChunks(const Recurrence &kernel, const StepView &step, const Context &context) {
  int64_t tiles = ceilDiv(kernel.valueSize, kChunkThreads / Lanes);
  start(recurInChunks<Lanes>, gridOf(kernel.gain.width * tiles, step.chunks), kChunkThreads, 0,
        context, kernel, step, kernel.slotBytes(), static_cast<int>(tiles),
        kernel.decaysByFeature());
}

} // namespace

void launchChunks(const Recurrence &kernel, const StepView &step, const Context &context) {
  int lanes = lanesFor(kernel, kFeaturesOfLane);
  // A scan has small keys and few channels, so more threads share a column.
  auto *launcher = kernel.rates  ? (lanes <= 8 ? startScan<4> : startScan<kFeaturesOfLane>)
                   : lanes <= 8  ? startChunks<8>
                   : lanes == 16 ? startChunks<16>
                                 : startChunks<kWarp>;
  launcher(kernel, step, context);
}

} // namespace kerf::runtime::cuda
