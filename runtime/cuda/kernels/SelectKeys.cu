// The indexer of sparse attention. A page of its cache holds keys as [slot][feature]. Rows go
// through scratch memory in batches: one kernel scores their keys, and another picks the best.
#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kSelectThreads = 256, kSelectWarps = kSelectThreads / kWarp;
/// A warp holds 16 keys of up to this size in its registers.
constexpr int kWidestKey = 128;
constexpr int64_t kMostScoreBytes = 64 << 20;

/// The rows of one batch.
struct Scoring {
  SelectKeys op;
  StepView step;
  int firstRow, wanted;
  /// For each row, `pitch` scores.
  float *scratch;
  int64_t pitch;

  __device__ int row() const { return firstRow + static_cast<int>(blockIdx.x); }
  __device__ int groups() const { return (step.positions[row()] + 1) / op.groupSize; }
  __device__ float *scores() const { return scratch + blockIdx.x * pitch; }

  template <typename T>
  __device__ T *keyAt(int position) const {
    int64_t page = step.pages[step.firstPages[row()] + position / kPageTokens];
    return reinterpret_cast<T *>(op.cache) +
           (page * kPageTokens + position % kPageTokens) * op.key.width;
  }
  template <typename T>
  __device__ const T *keyOf(int group) const {
    return keyAt<T>((group + 1) * op.groupSize - 1);
  }
};

/// Unlike fmaxf, it keeps a NaN.
__device__ inline float rectify(float x) { return x < 0 ? 0 : x; }

template <typename T>
__global__ void appendKeys(Scoring all) {
  ptx::awaitPredecessor();
  T *cached = all.keyAt<T>(all.step.positions[all.row()]);
  for (int feature = threadIndex(); feature < all.op.key.width; feature += threadCount())
    cached[feature] = rowOf<T>(all.op.key, all.row())[feature];
}

/// One thread for each key.
template <typename T>
__global__ void __launch_bounds__(kSelectThreads) scorePlainly(Scoring all) {
  ptx::awaitPredecessor();
  int groups = all.groups(), size = static_cast<int>(all.op.key.width);
  for (int group = static_cast<int>(blockIdx.y) * kSelectThreads + threadIndex();
       groups > all.wanted && group < groups;
       group += static_cast<int>(gridDim.y) * kSelectThreads) {
    const T *key = all.keyOf<T>(group), *query = rowOf<T>(all.op.query, all.row());
    float score = 0;
    for (int head = 0; head < all.op.weights.width; ++head, query += size) {
      float product = 0;
      for (int feature = 0; feature < size; ++feature)
        product += widen(query[feature]) * widen(key[feature]);
      score += rectify(product) * rowOf<float>(all.op.weights, all.row())[head];
    }
    all.scores()[group] = score;
  }
}

/// One warp for each 16 keys, against 8 heads at a time. The order of the features does not matter
/// if both sides have the same, so each lane loads its part of an operand as 16 consecutive bytes.
template <typename T>
__global__ void __launch_bounds__(kSelectThreads) scoreOnTensorCores(Scoring all) {
  ptx::awaitPredecessor();
  int groups = all.groups(), size = static_cast<int>(all.op.key.width),
      heads = static_cast<int>(all.op.weights.width);
  int lane = threadIndex() % kWarp,
      warp = static_cast<int>(blockIdx.y) * kSelectWarps + threadIndex() / kWarp;
  auto loadRun = [&](const T *row, int run, bool exists) {
    int feature = run * 32 + lane % 4 * 8;
    return exists && feature < size ? *reinterpret_cast<const uint4 *>(row + feature)
                                    : make_uint4(0, 0, 0, 0);
  };
  for (int first = warp * 16; groups > all.wanted && first < groups;
       first += static_cast<int>(gridDim.y) * kSelectWarps * 16) {
    uint32_t keys[kWidestKey / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T *key = all.keyOf<T>(min(first + lane / 4 + half * 8, groups - 1));
#pragma unroll
      for (size_t run = 0; run < kWidestKey / 32; ++run) {
        uint4 words = loadRun(key, static_cast<int>(run), true);
        keys[2 * run][half] = words.x;
        keys[2 * run][half + 2] = words.y;
        keys[2 * run + 1][half] = words.z;
        keys[2 * run + 1][half + 2] = words.w;
      }
    }
    float scores[2] = {};
    for (int head = 0; head < heads; head += 8) {
      const T *query = rowOf<T>(all.op.query, all.row()) + int64_t{head + lane / 4} * size;
      float products[4] = {};
#pragma unroll
      for (size_t run = 0; run < kWidestKey / 32; ++run) {
        uint4 words = loadRun(query, static_cast<int>(run), head + lane / 4 < heads);
        ptx::multiplyAdd<std::is_same_v<T, Bf16>>(products, keys[2 * run], words.x, words.y);
        ptx::multiplyAdd<std::is_same_v<T, Bf16>>(products, keys[2 * run + 1], words.z, words.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (int own = head + lane % 4 * 2 + i % 2; own < heads)
          scores[i / 2] += rectify(products[i]) * rowOf<float>(all.op.weights, all.row())[own];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float score = reduceWarp<4>(scores[half], Sum());
      if (int group = first + lane / 4 + half * 8; lane % 4 == 0 && group < groups)
        all.scores()[group] = score;
    }
  }
}

/// Orders scores as unsigned numbers. A sum that starts from 0 is never -0.
__device__ inline uint32_t rankOfScore(float score) {
  uint32_t bits =
      __float_as_uint(score != score ? INFINITY : score); // NOLINT(misc-redundant-expression)
  return bits >> 31 ? ~bits : bits | 1U << 31;
}

/// The lowest score that is picked, and how many of those that have it.
struct Threshold {
  uint32_t rank;
  int ties;
};

/// A radix select, a byte at a time.
__device__ inline Threshold findThreshold(const float *scores, int count, int wanted) {
  __shared__ int histogram[kSelectThreads];
  Threshold found{0, wanted};
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    histogram[threadIndex()] = 0;
    __syncthreads();
    for (int index = threadIndex(); index < count; index += kSelectThreads)
      if (uint32_t rank = rankOfScore(scores[index]) >> shift;
          rank >> 8 == found.rank >> shift >> 8)
        atomicAdd(&histogram[rank & 0xff], 1);
    __syncthreads();
    uint32_t digit = 0xff;
    for (; histogram[digit] < found.ties; --digit)
      found.ties -= histogram[digit];
    found.rank |= digit << shift;
  }
  return found;
}

/// How many earlier threads have `flag`, plus `total`, which then grows by all that have it.
__device__ inline int countBefore(bool flag, int &total) {
  __shared__ int ofWarp[kSelectWarps];
  int lane = threadIndex() % kWarp, warp = threadIndex() / kWarp;
  unsigned flags = __ballot_sync(kAllLanes, flag);
  __syncthreads();
  if (lane == 0)
    ofWarp[warp] = __popc(flags);
  __syncthreads();
  int before = total + __popc(flags & ((1U << lane) - 1));
  for (int other = 0; other < kSelectWarps; ++other) {
    before += other < warp ? ofWarp[other] : 0;
    total += ofWarp[other];
  }
  return before;
}

__global__ void __launch_bounds__(kSelectThreads) pickKeys(Scoring all) {
  ptx::awaitPredecessor();
  auto *out = reinterpret_cast<int64_t *>(rowOf<float>(all.op.out, all.row()));
  int groups = all.groups(), size = all.op.groupSize, taken = 0, tied = 0;
  if (groups > all.wanted) {
    Threshold least = findThreshold(all.scores(), groups, all.wanted);
    for (int group = threadIndex(); group - threadIndex() < groups; group += kSelectThreads) {
      uint32_t rank = group < groups ? rankOfScore(all.scores()[group]) : 0;
      bool isTaken = countBefore(rank == least.rank, tied) < least.ties ? rank >= least.rank
                                                                        : rank > least.rank;
      int place = countBefore(isTaken, taken);
      for (int member = 0; isTaken && member < size; ++member)
        out[place * size + member] = group * size + member;
    }
  }
  int skipped = taken ? (groups - taken) * size : 0;
  for (int place = taken * size + threadIndex(); place < all.op.out.width / 2;
       place += kSelectThreads)
    out[place] = place + skipped <= all.step.positions[all.row()] ? place + skipped : -1;
}

} // namespace

int64_t scratchFor(const SelectKeys &kernel, const StepLimits &limits, Context &context) {
  context.mostKeys = limits.requestPages * kPageTokens;
  int64_t rowBytes = ceilDiv(context.mostKeys, kernel.groupSize) * sizeOf(DType::F32);
  return std::clamp<int64_t>(kMostScoreBytes / rowBytes, 1, limits.rows) * rowBytes;
}

void launch(const SelectKeys &kernel, const StepView &step, const Context &context) {
  Scoring all{kernel,
              step,
              0,
              static_cast<int>(kernel.groupsWanted()),
              context.scratch,
              ceilDiv(context.mostKeys, kernel.groupSize)};
  int64_t batch = std::max<int64_t>(kMostScoreBytes / (all.pitch * sizeOf(DType::F32)), 1);
  bool fits = !context.isReproducible && kernel.key.width <= kWidestKey &&
              isAligned(kernel.key.type, {kernel.query}, {kernel.key.width});
  dispatch(kernel.key.type, false, [&](auto element, auto) {
    using T = decltype(element);
    auto *score = scorePlainly<T>;
    if constexpr (!std::is_same_v<T, float>)
      score = fits ? scoreOnTensorCores<T> : score;
    start(appendKeys<T>, gridOf(step.rows), threadsFor(kernel.key.width, kSelectThreads), 0,
          context, all);
    for (; all.firstRow < step.rows;
         all.firstRow += static_cast<int>(std::min<int64_t>(batch, step.rows))) {
      int64_t rows = std::min<int64_t>(batch, step.rows - all.firstRow);
      // The grid depends on no position, so a captured launch serves any length.
      int64_t blocks = std::min(ceilDiv(4 * int64_t{context.multiprocessors}, rows),
                                ceilDiv(all.pitch, int64_t{kSelectWarps} * 16));
      start(score, gridOf(rows, blocks), kSelectThreads, 0, context, all);
      start(pickKeys, gridOf(rows), kSelectThreads, 0, context, all);
    }
  });
}

} // namespace kerf::runtime::cuda
