// Attention to a latent on tensor cores. A block has 16 heads of one token, and reads each latent
// once, for both products. Its values are too wide for one warp's registers, so the warps divide
// the keys to score them, and then divide the features to sum them.
#include "cuda/kernels/Attention.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kLatentWarps = 4, kLatentThreads = kLatentWarps * kWarp;
constexpr int kLatentKeys = kLatentWarps * 8, kWarpFeatures = 128, kWidestLatent = 576;

/// 16 more bytes a row put the eight rows that ldmatrix reads in different banks.
constexpr int kLatentPitch = kWidestLatent + 8;
constexpr size_t kLatentBytes =
    sizeof(uint16_t) * kLatentPitch * (kDecodeQueries + 2 * kLatentKeys);
using LatentScores = float[kDecodeQueries][kLatentKeys + 8];
static_assert(kLatentBytes + sizeof(LatentScores) <= 99 << 10,
              "a block has no more on sm_86, sm_89 and sm_120");

template <typename T>
class LatentTile {
public:
  __device__ LatentTile(const Attention &op, const Geometry &geometry, const StepView &step,
                        int row)
      : op(op), geometry(geometry), cache(op, step, row), row(row), position(step.positions[row]),
        firstHead(static_cast<int>(blockIdx.y) * kDecodeQueries),
        count(min(geometry.heads - firstHead, kDecodeQueries)), padded((cache.size + 31) / 32 * 32),
        queries(static_cast<T *>(ptx::dynamicShared())) {}

  __device__ void attend(Run keys, LatentScores &scores) {
    fetch(queries, kDecodeQueries, [&](int query) {
      return query < count ? queryOf<T>(op, row, firstHead + query) : nullptr;
    });
    fetchKeys(keys, 0);
    for (int turn = 0; keys.begin < keys.end; keys.begin += kLatentKeys, turn ^= 1) {
      ptx::awaitCopies<0>();
      __syncthreads();
      fetchKeys({keys.begin + kLatentKeys, keys.end}, turn ^ 1);
      score(keys, tile(turn), scores);
      __syncthreads();
      accumulate(tile(turn), scores);
    }
#pragma unroll
    for (float &expSum : expSums)
      expSum = reduceWarp<4>(expSum, Sum());
  }

  /// To `out`, or else as the partial result of a split.
  __device__ void write(float *scratch, int split) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int head = firstHead + queryIn(half), size = cache.valueSize;
      if (queryIn(half) >= count)
        continue;
      float *partial = scratch ? geometry.partial(scratch, size, row, head, split) : nullptr;
      if (threadIndex() % 4 == 0 && warp() == 0 && partial) {
        partial[size] = peaks[half];
        partial[size + 1] = expSums[half];
      } else if (threadIndex() % 4 == 0 && warp() == 0) {
        writeLogSumExp(op, row, head, peaks[half], expSums[half]);
      }
      float scale = 1 / expSums[half];
#pragma unroll
      for (int block = 0; block < kWarpFeatures / 8; ++block) {
        int feature = warp() * kWarpFeatures + block * 8 + lane() % 4 * 2;
        float first = totals[block][2 * half], second = totals[block][2 * half + 1];
        if (feature < size && partial) {
          partial[feature] = first;
          partial[feature + 1] = second;
        } else if (feature < size) {
          *reinterpret_cast<uint32_t *>(rowOf<T>(op.out, row) + head * op.valueSize + feature) =
              packPair<T>(first * scale, second * scale);
        }
      }
    }
  }

private:
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

  __device__ static int lane() { return threadIndex() % kWarp; }
  __device__ static int warp() { return threadIndex() / kWarp; }
  /// A thread holds two columns of each block of 8, for two queries that are 8 apart.
  __device__ static int queryIn(int half) { return lane() / 4 + half * 8; }
  __device__ static T *at(T *rows, int index, int feature) {
    return rows + (index * kLatentPitch + feature);
  }
  __device__ T *tile(int turn) const { return at(queries, kDecodeQueries + turn * kLatentKeys, 0); }

  __device__ int slotIn(Run keys, int index) const {
    return keys.begin + index < keys.end ? slotOf(op, row, position, keys.begin + index) : -1;
  }

  /// A row whose source is null becomes zeros, since a stale NaN would survive a weight of 0.
  template <typename Source>
  __device__ void fetch(T *rows, int height, const Source &source) const {
    for (int index = warp(); index < height; index += kLatentWarps) {
      const T *from = source(index);
      for (int feature = lane() * 8; feature < padded; feature += kWarp * 8) {
        bool exists = from && feature < cache.size;
        ptx::copyAsync(at(rows, index, feature), exists ? from + feature : cache.data, exists);
      }
    }
  }

  __device__ void fetchKeys(Run keys, int turn) const {
    if (keys.begin < keys.end)
      fetch(tile(turn), kLatentKeys, [&](int index) {
        int slot = slotIn(keys, index);
        return slot >= 0 ? cache.key(0, slot) : nullptr;
      });
    ptx::commitCopies();
  }

  __device__ void score(Run keys, T *latents, LatentScores &scores) const {
    float sums[2][4] = {};
    for (int feature = 0; feature < padded; feature += 32) {
      uint32_t left[4], right[4];
      ptx::loadMatrices<false>(right,
                               at(latents, warp() * 8 + lane() % 8, feature + lane() / 8 * 8));
#pragma unroll
      for (size_t part = 0; part < 2; ++part) {
        ptx::loadMatrices<false>(left, at(queries, lane() % 16,
                                          feature + static_cast<int>(part) * 16 + lane() / 16 * 8));
        ptx::multiplyAdd<kIsBf16>(sums[part], left, right[2 * part], right[2 * part + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int key = warp() * 8 + lane() % 4 * 2 + i % 2;
      scores[queryIn(i / 2)][key] =
          slotIn(keys, key) >= 0 ? (sums[0][i] + sums[1][i]) * (op.scale * kLog2E) : -INFINITY;
    }
  }

  /// Every warp works out the same weights, as the left operand of its products.
  __device__ void weigh(const LatentScores &scores, int half,
                        uint32_t (&weights)[kLatentKeys / 16][4]) {
    const float *own = scores[queryIn(half)] + static_cast<size_t>(lane() % 4 * 2);
    float peak = peaks[half];
#pragma unroll
    for (int key = 0; key < kLatentKeys; key += 8)
      peak = fmaxf(peak, fmaxf(own[key], own[key + 1]));
    peak = reduceWarp<4>(peak, Max());
    float shift = peak == -INFINITY ? 0 : peak; // A selection may have ended.
    float decay = ptx::exp2(peaks[half] - shift);
    peaks[half] = peak;
    expSums[half] *= decay;
#pragma unroll
    for (int key = 0; key < kLatentKeys; key += 8) {
      float first = ptx::exp2(own[key] - shift), second = ptx::exp2(own[key + 1] - shift);
      expSums[half] += first + second;
      weights[key / 16][key % 16 / 4 + half] = packPair<T>(first, second);
    }
#pragma unroll
    for (int i = 0; i < kWarpFeatures / 4; ++i)
      totals[i / 2][2 * half + i % 2] *= decay;
  }

  __device__ void accumulate(T *latents, const LatentScores &scores) {
    uint32_t weights[kLatentKeys / 16][4];
    weigh(scores, 0, weights);
    weigh(scores, 1, weights);
#pragma unroll
    for (int feature = 0; feature < kWarpFeatures; feature += 16) {
      if (warp() * kWarpFeatures + feature >= cache.valueSize)
        continue;
#pragma unroll
      for (int key = 0; key < kLatentKeys; key += 16) {
        uint32_t values[4];
        ptx::loadMatrices<true>(values, at(latents, key + lane() % 16,
                                           warp() * kWarpFeatures + feature + lane() / 16 * 8));
        ptx::multiplyAdd<kIsBf16>(totals[feature / 8], weights[key / 16], values[0], values[1]);
        ptx::multiplyAdd<kIsBf16>(totals[feature / 8 + 1], weights[key / 16], values[2], values[3]);
      }
    }
  }

  const Attention &op;
  const Geometry &geometry;
  Cache<T> cache;
  int row, position, firstHead, count, padded;
  T *queries;
  float totals[kWarpFeatures / 8][4] = {};
  float peaks[2] = {-INFINITY, -INFINITY};
  float expSums[2] = {};
};

template <typename T>
__global__ void __launch_bounds__(kLatentThreads, 1)
    attendToLatents(Attention op, Geometry geometry, StepView step, float *scratch, int firstRow) {
  // The last rows of a prompt have the most keys, so they start first.
  int row = firstRow + static_cast<int>(gridDim.x - 1 - blockIdx.x),
      split = static_cast<int>(blockIdx.z);
  __shared__ LatentScores scores;
  LatentTile<T> tile(op, geometry, step, row);
  Run keys = geometry.keysOf(step.positions[row], split);
  ptx::awaitPredecessor();
  if (keys.size() > 0)
    tile.attend(keys, scores);
  if (keys.size() > 0 || row >= step.singles)
    tile.write(row < step.singles ? scratch : nullptr, split);
}

auto latentKernelFor(const Attention &kernel) {
  return kernel.out.type == DType::BF16 ? attendToLatents<Bf16> : attendToLatents<F16>;
}

} // namespace

bool fitsLatentKernel(const Attention &kernel) {
  return kernel.isLatent && kernel.out.type != DType::F32 && kernel.headSize <= kWidestLatent &&
         kernel.valueSize <= int64_t{kLatentWarps} * kWarpFeatures && kernel.softCap == 0 &&
         !kernel.slopes && !kernel.relativeBias && hasAlignedHeads(kernel);
}

void prepareLatentKernel(const Attention &kernel) {
  allowSharedMemory(latentKernelFor(kernel), kLatentBytes);
}

void attendToLatent(const Attention &kernel, const Geometry &geometry, const StepView &step,
                    int firstRow, int rows, const Context &context) {
  if (rows > 0)
    start(latentKernelFor(kernel),
          gridOf(rows, ceilDiv(geometry.heads, kDecodeQueries), geometry.splits), kLatentThreads,
          kLatentBytes, context, kernel, geometry, step, context.scratch, firstRow);
}

} // namespace kerf::runtime::cuda
