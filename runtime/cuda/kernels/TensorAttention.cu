// Attention on tensor cores, with a running softmax. A tile's rows are queries of one key/value
// head, numbered by token and then by head, so the head's cache is read once for all of them.
//
// In prefill each of a block's four warps has 16 queries of its own. In decode there is one token,
// so the warps share the queries and divide the keys.
#include "cuda/kernels/Attention.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTileKeys = 64;
constexpr int kTilesAhead = 2;
constexpr int kPrefillQueries = kWarps * 16;
/// Wider heads leave no registers for slopes or a relative bias.
constexpr int kWidestWithBias = 128;

/// `D` is the head size, rounded up; the features past it are zeros.
template <typename T, int D, bool Decode>
class Tile {
public:
  /// 16 more bytes a row put the eight rows that ldmatrix reads in different banks.
  static constexpr int kPitch = D + 8;
  static constexpr int kQueries = Decode ? kDecodeQueries : kPrefillQueries;
  static constexpr int kWarpKeys = Decode ? kTileKeys / kWarps : kTileKeys;
  static constexpr size_t kSharedBytes = sizeof(T) * kPitch * (kQueries + 2 * kTileKeys);
  static_assert(kSharedBytes <= 99 << 10, "a block has no more on sm_86, sm_89 and sm_120");

  /// Of the queries of `tokens` for `kvHead`, this takes those from `first` on.
  __device__ Tile(const Attention &op, const Geometry &geometry, const StepView &step, Chunk tokens,
                  int kvHead, int first)
      : op(op), geometry(geometry), cache(op, step, tokens.firstRow), kvHead(kvHead),
        readers(geometry.readersOf(kvHead)), firstRow(tokens.firstRow), first(first),
        count(min(tokens.rows * readers.size() - first, kQueries)),
        firstPosition(step.positions[tokens.firstRow]),
        queryTile(static_cast<T *>(ptx::dynamicShared())) {}

  __device__ bool isEmpty() const { return count <= 0; }
  __device__ int positionOf(int query) const {
    return firstPosition + (first + min(query, count - 1)) / readers.size();
  }

  /// Brings the first `tiles` tiles of the keys, and their values, into the second-level cache.
  __device__ void prefetch(Run keys, int tiles) const {
    static_assert(kThreads == 2 * kTileKeys);
    bool isValue = threadIndex() >= kTileKeys;
    int end = min(keys.end, keys.begin + tiles * kTileKeys);
    for (int key = keys.begin + threadIndex() % kTileKeys; key < end; key += kTileKeys) {
      const T *row = isValue ? cache.value(kvHead, key) : cache.key(kvHead, key);
      for (int at = 0; at < (isValue ? cache.valueSize : cache.size); at += kLineBytes / sizeof(T))
        ptx::prefetch(row + at);
    }
  }

  __device__ void attend(Run keys, bool prefetches = false) {
    fetch(queryTile, kQueries, count, cache.size,
          [&](int query) { return cuda::queryOf<T>(op, tokenOf(query), headOf(query)); });
    fetchKeys</*Values=*/false>(keys);
    fetchKeys</*Values=*/true>(keys);
    // Between these, every query of the tile sees every key.
    Run unmasked{geometry.keysOf(positionOf(count - 1)).begin,
                 min(geometry.keysOf(positionOf(0)).end, keys.end)};
    for (; keys.begin < keys.end; keys.begin += kTileKeys) {
      Run next{keys.begin + kTileKeys, keys.end};
      float scores[kWarpKeys / 8][4] = {};
      if (prefetches)
        prefetch({keys.begin + kTilesAhead * kTileKeys, keys.end}, 1);
      awaitTile();
      score(scores);
      __syncthreads();
      fetchKeys</*Values=*/false>(next);
      if (D <= kWidestWithBias && (op.slopes || geometry.reach))
        addBias(scores, keys);
      if (keys.begin < unmasked.begin || next.begin > unmasked.end)
        mask(scores, keys);
      weigh(scores);
      awaitTile();
      accumulate(scores);
      __syncthreads();
      fetchKeys</*Values=*/true>(next);
    }
#pragma unroll
    for (float &expSum : expSums)
      expSum = reduceWarp<4>(expSum, Sum());
  }

  __device__ void writeResults() const {
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      if (queryOf(half) >= count)
        continue;
      T *out = rowOf<T>(op.out, tokenOf(queryOf(half))) + headOf(queryOf(half)) * op.valueSize;
      float scale = 1 / expSums[half];
      if (op.logSumExps.data && lane() % 4 == 0)
        writeLogSumExp(op, tokenOf(queryOf(half)), headOf(queryOf(half)), peaks[half],
                       expSums[half]);
#pragma unroll
      for (int block = 0; block < D / 8; ++block)
        if (int feature = block * 8 + lane() % 4 * 2; feature < cache.valueSize)
          *reinterpret_cast<uint32_t *>(out + feature) =
              packPair<T>(totals[block][2 * half] * scale, totals[block][2 * half + 1] * scale);
    }
  }

  /// Combines the warps' results, through the memory of the key and value tiles.
  __device__ void writePartials(float *scratch, int split) const {
    auto *shared = reinterpret_cast<float *>(keyTile());
    auto entry = [&](int owner, int query) {
      return shared + (owner * 16 + query) * int64_t{D + 2};
    };
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      float *mine = entry(warp(), queryOf(half));
#pragma unroll
      for (int i = 0; i < D / 4; ++i)
        mine[i / 2 * 8 + lane() % 4 * 2 + i % 2] = totals[i / 2][2 * half + i % 2];
      if (lane() % 4 == 0) {
        mine[D] = peaks[half];
        mine[D + 1] = expSums[half];
      }
    }
    __syncthreads();
    for (int item = threadIndex(); item < count * D; item += kThreads) {
      int query = item / D, feature = item % D;
      float peak = -INFINITY, total = 0, expSum = 0;
      for (int owner = 0; owner < kWarps; ++owner)
        peak = fmaxf(peak, entry(owner, query)[D]);
      for (int owner = 0; owner < kWarps; ++owner) {
        float weight = ptx::exp2(entry(owner, query)[D] - peak);
        total += weight * entry(owner, query)[feature];
        expSum += weight * entry(owner, query)[D + 1];
      }
      float *out = geometry.partial(scratch, cache.valueSize, firstRow,
                                    readers.begin + first + query, split);
      if (feature < cache.valueSize)
        out[feature] = total;
      if (feature == 0) {
        out[cache.valueSize] = peak;
        out[cache.valueSize + 1] = expSum;
      }
    }
  }

private:
  __device__ static int lane() { return threadIndex() % kWarp; }
  __device__ static int warp() { return threadIndex() / kWarp; }
  __device__ static int warpQuery() { return Decode ? 0 : warp() * 16; }
  __device__ static int warpKey() { return Decode ? warp() * kWarpKeys : 0; }
  /// A thread holds two columns of each block of 8, for two queries that are 8 apart.
  __device__ static int queryOf(size_t half) {
    return warpQuery() + lane() / 4 + static_cast<int>(half) * 8;
  }

  /// The key in the tile of a query's score number `i` in this thread.
  __device__ static int keyOf(int i) { return warpKey() + i / 2 * 8 + lane() % 4 * 2 + i % 2; }

  __device__ T *keyTile() const { return at(queryTile, kQueries, 0); }
  __device__ T *valueTile() const { return at(queryTile, kQueries + kTileKeys, 0); }
  __device__ static T *at(T *tile, int row, int feature) { return tile + (row * kPitch + feature); }

  __device__ int tokenOf(int query) const { return firstRow + (first + query) / readers.size(); }
  __device__ int headOf(int query) const {
    return readers.begin + (first + query) % readers.size();
  }

  /// Starts copying `valid` rows. The rest are zeros, since a stale NaN would survive a weight of
  /// 0.
  template <typename Source>
  __device__ void fetch(T *tile, int rows, int valid, int size, const Source &source) const {
    constexpr int kVectors = D / 8;
    int feature = threadIndex() % kVectors * 8;
#pragma unroll
    for (int base = 0; base < rows; base += kThreads / kVectors) {
      int row = base + threadIndex() / kVectors;
      bool exists = row < valid && feature < size;
      if (row < rows)
        ptx::copyAsync(at(tile, row, feature), exists ? source(row) + feature : cache.data, exists);
    }
  }

  /// Always commits a group, so that `awaitTile` can count them.
  template <bool Values>
  __device__ void fetchKeys(Run keys) const {
    if (keys.begin < keys.end)
      fetch(Values ? valueTile() : keyTile(), kTileKeys, keys.size(),
            Values ? cache.valueSize : cache.size, [&](int row) {
              return Values ? cache.value(kvHead, keys.begin + row)
                            : cache.key(kvHead, keys.begin + row);
            });
    ptx::commitCopies();
  }

  /// Keys and values alternate, and one of each is under way.
  __device__ static void awaitTile() {
    ptx::awaitCopies<1>();
    __syncthreads();
  }

  __device__ static void multiplyAdd(float (&left)[4], float (&right)[4], const uint32_t (&a)[4],
                                     const uint32_t (&b)[4]) {
    ptx::multiplyAdd<std::is_same_v<T, Bf16>>(left, a, b[0], b[1]);
    ptx::multiplyAdd<std::is_same_v<T, Bf16>>(right, a, b[2], b[3]);
  }

  __device__ void score(float (&scores)[kWarpKeys / 8][4]) const {
#pragma unroll
    for (int feature = 0; feature < D; feature += 16) {
      uint32_t queries[4], keys[4];
      ptx::loadMatrices<false>(queries,
                               at(queryTile, warpQuery() + lane() % 16, feature + lane() / 16 * 8));
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        ptx::loadMatrices<false>(keys, at(keyTile(), warpKey() + key + lane() % 8 + lane() / 16 * 8,
                                          feature + lane() / 8 % 2 * 8));
        multiplyAdd(scores[key / 8], scores[key / 8 + 1], queries, keys);
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i)
      scores[i / 4][i % 4] *= op.scale * kLog2E;
    if (op.softCap == 0)
      return;
    // tanh(x) is 1 - 2 / (e^2x + 1). Its cancellation near 0 costs less than the 16-bit inputs do.
    float cap = op.softCap * kLog2E, steepness = __fdividef(2, op.softCap);
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      float &score = scores[i / 4][i % 4];
      score = cap - __fdividef(2 * cap, ptx::exp2(score * steepness) + 1);
    }
  }

  __device__ void addBias(float (&scores)[kWarpKeys / 8][4], Run keys) const {
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      int query = min(queryOf(half), count - 1), row = tokenOf(query), head = headOf(query),
          position = positionOf(query);
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i)
        scores[i / 2][2 * half + i % 2] +=
            geometry.biasOf(op, row, head, position, keys.begin + keyOf(i)) * kLog2E;
    }
  }

  __device__ void mask(float (&scores)[kWarpKeys / 8][4], Run keys) const {
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      Run visible = geometry.keysOf(positionOf(queryOf(half)));
      visible.end = min(visible.end, keys.end);
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i) {
        int key = keys.begin + keyOf(i);
        if (key < visible.begin || key >= visible.end)
          scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  /// Turns scores into weights, and rescales what has been summed so far.
  __device__ void weigh(float (&scores)[kWarpKeys / 8][4]) {
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      float peak = peaks[half];
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i)
        peak = fmaxf(peak, scores[i / 2][2 * half + i % 2]);
      peak = reduceWarp<4>(peak, Max());
      float shift = peak == -INFINITY ? 0 : peak; // None of its keys has come yet.
      float decay = ptx::exp2(peaks[half] - shift);
      peaks[half] = peak;
      expSums[half] *= decay;
#pragma unroll
      for (int i = 0; i < kWarpKeys / 4; ++i) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = ptx::exp2(score - shift);
        expSums[half] += score;
      }
#pragma unroll
      for (int i = 0; i < D / 4; ++i)
        totals[i / 2][2 * half + i % 2] *= decay;
    }
  }

  __device__ void accumulate(const float (&weights)[kWarpKeys / 8][4]) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      // Two blocks of one product's result are laid out as the next one's left operand.
      const auto &left = weights[key / 8], &right = weights[key / 8 + 1];
      uint32_t packed[] = {packPair<T>(left[0], left[1]), packPair<T>(left[2], left[3]),
                           packPair<T>(right[0], right[1]), packPair<T>(right[2], right[3])};
#pragma unroll
      for (int feature = 0; feature < D; feature += 16) {
        uint32_t values[4];
        ptx::loadMatrices<true>(
            values, at(valueTile(), warpKey() + key + lane() % 16, feature + lane() / 16 * 8));
        multiplyAdd(totals[feature / 8], totals[feature / 8 + 1], packed, values);
      }
    }
  }

  const Attention &op;
  const Geometry &geometry;
  Cache<T> cache;
  int kvHead;
  Run readers;
  int firstRow, first, count, firstPosition;
  T *queryTile;
  float totals[D / 8][4] = {};
  float peaks[2] = {-INFINITY, -INFINITY};
  float expSums[2] = {};
};

template <typename T, int D>
__global__ void __launch_bounds__(kThreads, 1)
    prefill(Attention op, Geometry geometry, StepView step) {
  // The last tiles have the most keys, so they start first.
  int index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  Tile<T, D, false> tile(op, geometry, step, step.chunkList[blockIdx.y], index % geometry.kvHeads,
                         index / geometry.kvHeads * kPrefillQueries);
  ptx::awaitPredecessor();
  if (tile.isEmpty())
    return;
  Run keys{geometry.keysOf(tile.positionOf(0)).begin,
           geometry.keysOf(tile.positionOf(kPrefillQueries)).end};
  if (keys.size() > 0)
    tile.attend(keys);
  tile.writeResults();
}

/// With `Prefetches`, the cache is on its way while the kernels before this one still run.
template <typename T, int D, bool Prefetches>
__global__ void __launch_bounds__(kThreads, 1)
    decode(Attention op, Geometry geometry, StepView step, float *scratch) {
  int row = static_cast<int>(blockIdx.x), index = static_cast<int>(blockIdx.y);
  int split = static_cast<int>(blockIdx.z);
  Tile<T, D, true> tile(op, geometry, step, {row, 1}, index % geometry.kvHeads,
                        index / geometry.kvHeads * kDecodeQueries);
  Run keys = geometry.keysOf(step.positions[row], split);
  if (Prefetches && !tile.isEmpty())
    tile.prefetch(keys, kTilesAhead);
  ptx::awaitPredecessor();
  if (tile.isEmpty() || keys.size() <= 0)
    return;
  tile.attend(keys, Prefetches);
  tile.writePartials(scratch, split);
}

template <typename Body>
void withShape(const Attention &kernel, const Body &body) {
  auto withType = [&](auto size) {
    if (kernel.out.type == DType::BF16) // NOLINT(bugprone-branch-clone): the types differ
      body(Bf16(), size);
    else
      body(F16(), size);
  };
  int64_t widest = std::max(kernel.headSize, kernel.valueSize);
  if (widest <= 64)
    withType(std::integral_constant<int, 64>());
  else if (widest <= 128)
    withType(std::integral_constant<int, 128>());
  else
    withType(std::integral_constant<int, 256>());
}

} // namespace

bool fitsTensorCores(const Attention &kernel) {
  int widest = kernel.slopes || kernel.relativeBias ? kWidestWithBias : 256;
  return kernel.out.type != DType::F32 && std::max(kernel.headSize, kernel.valueSize) <= widest &&
         !kernel.selection && hasAlignedHeads(kernel);
}

void prepareTensorCores(const Attention &kernel) {
  withShape(kernel, [](auto element, auto size) {
    using T = decltype(element);
    allowSharedMemory(prefill<T, size>, Tile<T, size, false>::kSharedBytes);
    allowSharedMemory(decode<T, size, false>, Tile<T, size, true>::kSharedBytes);
    allowSharedMemory(decode<T, size, true>, Tile<T, size, true>::kSharedBytes);
  });
}

void attendOnTensorCores(const Attention &kernel, const Geometry &geometry, const StepView &step,
                         const Context &context) {
  int64_t readers = std::min(geometry.groupSize, geometry.heads);
  withShape(kernel, [&](auto element, auto size) {
    using T = decltype(element);
    if (step.chunks > 0)
      start(prefill<T, size>,
            gridOf(geometry.kvHeads * ceilDiv(readers * step.longestChunk, kPrefillQueries),
                   step.chunks),
            kThreads, Tile<T, size, false>::kSharedBytes, context, kernel, geometry, step);
    if (step.singles > 0)
      start(context.experiments.prefetchesCache ? decode<T, size, true> : decode<T, size, false>,
            gridOf(step.singles, geometry.kvHeads * ceilDiv(readers, kDecodeQueries),
                   geometry.splits),
            kThreads, Tile<T, size, true>::kSharedBytes, context, kernel, geometry, step,
            context.scratch);
  });
}

} // namespace kerf::runtime::cuda
