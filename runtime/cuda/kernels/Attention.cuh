// What the attention kernels share: the cache's layout, and how work is divided.
#pragma once

#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {

/// A page holds keys as [head][slot][feature], then values in the same way.
template <typename T>
struct Cache {
  __device__ Cache(const Attention &op, const StepView &step, int row)
      : data(reinterpret_cast<T *>(op.cache)), pages(step.pages + step.firstPages[row]),
        size(static_cast<int>(op.headSize)), half(static_cast<int>(op.key.width) * kPageTokens) {}

  __device__ T *key(int head, int position) const {
    auto at = static_cast<unsigned>(position);
    return data + int64_t{pages[at / kPageTokens]} * (2 * int64_t{half}) +
           int64_t{head * kPageTokens + static_cast<int>(at % kPageTokens)} * size;
  }
  __device__ T *value(int head, int position) const { return key(head, position) + half; }

  T *data;
  const int32_t *pages;
  int size, half;
};

struct Run {
  int begin, end;

  __device__ int size() const { return end - begin; }
};

/// Sizes that the kernels would otherwise each divide for.
struct Geometry {
  int heads, kvHeads, groupSize, headOffset, window;
  /// A single token's keys are cut into this many runs, whose results `mergeSplits` combines.
  int splits;
  ContextShard contextShard;
  bool isChunked;

  /// From a query's position to that of the key in `slot`.
  __device__ float distance(int position, int slot) const {
    return static_cast<float>(slot * contextShard.count + contextShard.index - position);
  }

  /// The query heads that read a key/value head.
  __device__ Run readersOf(int kvHead) const {
    int start = kvHead * groupSize - headOffset;
    return {max(start, 0), min(start + groupSize, heads)};
  }

  /// The slots of the cache that a query sees. In a context shard there may be none.
  __device__ Run keysOf(int position) const {
    Run keys{window ? max(position + 1 - window, 0) : 0, position + 1};
    if (isChunked)
      keys.begin = position / window * window;
    if (contextShard.count == 1)
      return keys;
    int skipped = contextShard.count - 1 - contextShard.index;
    return {(keys.begin + skipped) / contextShard.count, (keys.end + skipped) / contextShard.count};
  }

  /// A short context leaves the last splits empty, so one captured launch serves any length.
  __device__ int splitLength(int position) const {
    constexpr int kGranule = 64;
    return (keysOf(position).size() + splits * kGranule - 1) / (splits * kGranule) * kGranule;
  }

  __device__ Run keysOf(int position, int split) const {
    int begin = keysOf(position).begin + split * splitLength(position);
    return {begin, min(begin + splitLength(position), keysOf(position).end)};
  }

  /// One split's result for one query: `size` weighted sums, the peak score in powers of two, and
  /// the sum of the weights.
  __device__ float *partial(float *scratch, int size, int row, int head, int split) const {
    return scratch + ((int64_t{row} * heads + head) * splits + split) * (size + 2);
  }
};

constexpr float kLog2E = 1.44269504F;

/// From a query's peak score in powers of two, and the sum of its weights relative to that.
__device__ inline void writeLogSumExp(const Attention &op, int row, int head, float peak,
                                      float expSum) {
  if (op.logSumExps.data)
    rowOf<float>(op.logSumExps, row)[head] = peak / kLog2E + logf(expSum);
}

/// The queries that one block of either decode kernel takes.
constexpr int kDecodeQueries = 16;

/// Writes the rotated queries to `out`, and fills the cache.
void appendToCache(const Attention &kernel, const StepView &step, const Context &context);

/// The tensor-core kernels take 16-bit heads of up to 256 features, a multiple of 8.
bool fitsTensorCores(const Attention &kernel);
void prepareTensorCores(const Attention &kernel);
/// Leaves the singles' partial results in scratch memory, and the chunks' results in `out`.
void attendOnTensorCores(const Attention &kernel, const Geometry &geometry, const StepView &step,
                         const Context &context);

} // namespace kerf::runtime::cuda
