// What the attention kernels share: the cache's layout, and how work is divided.
#pragma once

#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {

/// A page holds keys as [head][slot][feature], then values in the same way, unless they are a
/// latent's.
template <typename T>
struct Cache {
  __device__ Cache(const Attention &op, const StepView &step, int row)
      : data(reinterpret_cast<T *>(op.cache)), pages(step.pages + step.firstPages[row]),
        size(static_cast<int>(op.headSize)), valueSize(static_cast<int>(op.valueSize)),
        keyElements(static_cast<int>(op.key.width) * kPageTokens),
        valueElements(op.isLatent ? 0 : static_cast<int>(op.value.width) * kPageTokens) {}

  __device__ T *key(int head, int position) const { return rowIn(data, head, position, size); }
  __device__ T *value(int head, int position) const {
    return valueElements ? rowIn(data + keyElements, head, position, valueSize)
                         : key(head, position);
  }

  T *data;
  const int32_t *pages;
  int size, valueSize, keyElements, valueElements;

private:
  __device__ T *rowIn(T *start, int head, int position, int width) const {
    auto at = static_cast<unsigned>(position);
    return start + int64_t{pages[at / kPageTokens]} * (keyElements + valueElements) +
           int64_t{head * kPageTokens + static_cast<int>(at % kPageTokens)} * width;
  }
};

/// Rotated queries wait in `out`.
template <typename T>
__device__ inline const T *queryOf(const Attention &op, int row, int head) {
  return (op.rotation.pairs ? rowOf<T>(op.out, row) : rowOf<T>(op.query, row)) + head * op.headSize;
}

/// The slot of the cache that is a row's key number `index`, or -1 if its selection has none there.
__device__ inline int slotOf(const Attention &op, int row, int position, int index) {
  if (!op.selection.data)
    return index;
  int64_t slot = reinterpret_cast<const int64_t *>(rowOf<float>(op.selection, row))[index];
  return slot >= 0 && slot <= position ? static_cast<int>(slot) : -1;
}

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
  /// The entries of a selection, and the distances of a relative bias. Each is 0 for none.
  int selected, reach;

  /// What the slope and the relative bias add to a score.
  __device__ float biasOf(const Attention &op, int row, int head, int position, int slot) const {
    int back = position - slot * contextShard.count - contextShard.index;
    float bias =
        back >= 0 && back < reach ? rowOf<float>(op.relativeBias, row)[head * reach + back] : 0;
    return op.slopes ? bias - op.slopes[head] * static_cast<float>(back) : bias;
  }

  /// The query heads that read a key/value head.
  __device__ Run readersOf(int kvHead) const {
    int start = kvHead * groupSize - headOffset;
    return {max(start, 0), min(start + groupSize, heads)};
  }

  /// The slots of the cache that a query sees, or the entries of its selection. In a context shard
  /// there may be none.
  __device__ Run keysOf(int position) const {
    if (selected)
      return {0, min(selected, position + 1)};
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

/// Writes any rotated queries to `out`, and fills the cache.
void appendToCache(const Attention &kernel, const StepView &step, const Context &context);

inline bool hasAlignedHeads(const Attention &kernel) {
  return isAligned(kernel.out.type, {kernel.rotation.pairs ? kernel.out : kernel.query, kernel.out},
                   {kernel.headSize, kernel.valueSize});
}

/// The tensor-core kernels take 16-bit heads of up to 256 features, a multiple of 8.
bool fitsTensorCores(const Attention &kernel);
void prepareTensorCores(const Attention &kernel);
/// Leaves the singles' partial results in scratch memory, and the chunks' results in `out`.
void attendOnTensorCores(const Attention &kernel, const Geometry &geometry, const StepView &step,
                         const Context &context);

/// The kernel for latents takes 16 bits, keys of up to 576 features and values of up to 512.
bool fitsLatentKernel(const Attention &kernel);
void prepareLatentKernel(const Attention &kernel);
/// For `rows` rows from `firstRow` on. Singles leave partial results, as above.
void attendToLatent(const Attention &kernel, const Geometry &geometry, const StepView &step,
                    int firstRow, int rows, const Context &context);

} // namespace kerf::runtime::cuda
