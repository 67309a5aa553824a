// Attention over the paged cache, with a running softmax: memory does not grow with the context.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Attention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

constexpr float kMasked = -INFINITY;

/// `Count` queries of one request that read one key/value head, in the order of their tokens.
template <typename T, int Count>
class QueryTile {
public:
  /// The queries are numbered by token, then head, from the chunk's first; this takes `first` on.
  QueryTile(const Attention &kernel, const StepView &step, int64_t kvHead, int64_t firstRow,
            int64_t firstHead, int64_t heads, int64_t first, float *scratch)
      : kernel(kernel), step(step), kvHead(kvHead), row(firstRow), size(kernel.headSize),
        stride(roundUp(size, 2 * kLanes)), scores(scratch),
        totals(scratch + kTileQueries * kBlockKeys) {
    for (int i = 0; i < Count; ++i) {
      int64_t token = firstRow + (first + i) / heads;
      int64_t head = firstHead + (first + i) % heads, end = step.positions[token] + 1;
      queries[i] = rowOf(kernel.out, token) + head * size;
      logMasses[i] = kernel.logMasses ? rowOf(kernel.logMasses, token) + head : nullptr;
      ends[i] = slotsBefore(end);
      begins[i] = kernel.window ? slotsBefore(std::max<int64_t>(end - kernel.window, 0)) : 0;
      peaks[i] = kMasked;
    }
    std::fill_n(totals, Count * stride, 0);
  }

  /// Replaces each query by its result.
  void run() {
    int64_t begin = begins.front(), end = ends.back();
    for (int64_t block = begin / kBlockKeys * kBlockKeys; block < end; block += kBlockKeys) {
      int64_t first = std::max(block, begin) / kPageTokens * kPageTokens;
      int64_t last = std::min(block + kBlockKeys, end);
      for (int64_t key = first; key < last; key += 2 * kLanes)
        score(key, key + kLanes < last ? key + kLanes : key, first);
      for (int i = 0; i < Count; ++i)
        weigh(i, first, last);
      for (int64_t feature = 0; feature < size; feature += 2 * kLanes)
        accumulate(feature, std::max(first, begin), last, first);
    }
    for (int i = 0; i < Count; ++i)
      for (int64_t feature = 0; feature < size; feature += kLanes)
        storeFirst(load(totals + i * stride + feature) / splat(masses[i]), queries[i] + feature,
                   size - feature);
    for (int i = 0; i < Count && kernel.logMasses; ++i)
      *logMasses[i] = peaks[i] + std::log(masses[i]);
  }

private:
  int64_t slotsBefore(int64_t position) const {
    return ceilDiv(position - kernel.stripe.index, kernel.stripe.count);
  }

  const T *keysAt(int64_t position) const {
    return reinterpret_cast<const T *>(cachedKeys(kernel, step, row, kvHead, position));
  }

  /// Two vectors of keys. `origin` is the key of the first score.
  void score(int64_t key, int64_t other, int64_t origin) {
    const T *left = keysAt(key) + key % kPageTokens, *right = keysAt(other) + other % kPageTokens;
    std::array<Vec, Count> lefts, rights;
    lefts.fill(splat(0));
    rights.fill(splat(0));
    for (int64_t feature = 0; feature < size; ++feature) {
      Vec a = load(left + feature * kPageTokens), b = load(right + feature * kPageTokens);
      // Pages lie anywhere, so keys fetch their values, and values the next block's keys.
      __builtin_prefetch(left + (size + feature) * kPageTokens, 0, 2);
      __builtin_prefetch(right + (size + feature) * kPageTokens, 0, 2);
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) {
        lefts[i] = hn::MulAdd(splat(queries[i][feature]), a, lefts[i]);
        rights[i] = hn::MulAdd(splat(queries[i][feature]), b, rights[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
      store(lefts[i] * splat(kernel.scale), scores + i * kBlockKeys + key - origin);
      store(rights[i] * splat(kernel.scale), scores + i * kBlockKeys + other - origin);
    }
  }

  /// Turns a query's scores into weights, and rescales what it has summed so far.
  void weigh(int i, int64_t first, int64_t last) {
    float *own = scores + i * kBlockKeys;
    int64_t count = roundUp(last - first, kLanes);
    for (int64_t key = 0; key < count && kernel.softCap != 0; key += kLanes)
      store(tanh(load(own + key) * splat(1 / kernel.softCap)) * splat(kernel.softCap), own + key);
    std::fill(own, own + std::clamp<int64_t>(begins[i] - first, 0, count), kMasked);
    std::fill(own + std::clamp<int64_t>(ends[i] - first, 0, count), own + count, kMasked);
    Vec highest = splat(peaks[i]), mass = splat(0);
    for (int64_t key = 0; key < count; key += kLanes)
      highest = hn::Max(highest, load(own + key));
    float peak = hn::GetLane(hn::MaxOfLanes(Floats(), highest));
    float shift = peak == kMasked ? 0 : peak; // None of its keys has come yet.
    for (int64_t key = 0; key < count; key += kLanes) {
      Vec weights = exp(load(own + key) - splat(shift));
      store(weights, own + key);
      mass += weights;
    }
    decays[i] = std::exp(peaks[i] - shift);
    masses[i] = masses[i] * decays[i] + sumOf(mass);
    peaks[i] = peak;
  }

  /// Two vectors of features. Lanes past the head's end sum its neighbours, and are never read.
  void accumulate(int64_t feature, int64_t key, int64_t last, int64_t origin) {
    std::array<Vec, Count> lefts, rights;
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
      lefts[i] = load(totals + i * stride + feature) * splat(decays[i]);
      rights[i] = load(totals + i * stride + feature + kLanes) * splat(decays[i]);
    }
    while (key < last) {
      int64_t place = key % kPageTokens * size + feature;
      const T *values = keysAt(key) + kPageTokens * size + place;
      const T *next = keysAt(std::min(key + kBlockKeys, ends.back() - 1)) + place;
      for (int64_t end = std::min(last, roundUp(key + 1, kPageTokens)); key < end; ++key) {
        Vec a = load(values), b = load(values + kLanes);
        __builtin_prefetch(next, 0, 2);
        values += size;
        next += size;
#pragma GCC unroll 6
        for (int i = 0; i < Count; ++i) {
          Vec weight = splat(scores[i * kBlockKeys + key - origin]);
          lefts[i] = hn::MulAdd(weight, a, lefts[i]);
          rights[i] = hn::MulAdd(weight, b, rights[i]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
      store(lefts[i], totals + i * stride + feature);
      store(rights[i], totals + i * stride + feature + kLanes);
    }
  }

  const Attention &kernel;
  const StepView &step;
  int64_t kvHead, row, size, stride;
  float *scores, *totals;
  std::array<float *, Count> queries, logMasses;
  std::array<int64_t, Count> begins, ends;
  std::array<float, Count> peaks, masses{}, decays{};
};

/// Attends for up to kTileQueries tokens of a request, and one key/value head.
void attend(const Attention &kernel, const StepView &step, Chunk tokens, int64_t kvHead,
            float *scratch) {
  int64_t start = kvHead * kernel.groupSize - kernel.headOffset;
  int64_t firstHead = std::max<int64_t>(start, 0);
  int64_t heads =
      std::min(start + kernel.groupSize, kernel.out.width / kernel.headSize) - firstHead;
  for (int64_t first = 0; first < tokens.rows * heads; first += kTileQueries)
    withElement(kernel.cacheType, [&]<typename T>(T *) {
      withCount<kTileQueries>(tokens.rows * heads - first, [&](auto count) {
        QueryTile<T, count>(kernel, step, kvHead, tokens.firstRow, firstHead, heads, first, scratch)
            .run();
      });
    });
}

void runAttention(const Attention &kernel, const StepView &step, Context &context) {
  if (kernel.phase != Attention::Phase::Attend)
    appendToCache(kernel, step, context);
  if (kernel.phase == Attention::Phase::Append)
    return;
  int64_t kvHeads = kernel.key.width / kernel.headSize;
  context.pool.forEach(step.singles * kvHeads, [&](int64_t task, int thread) {
    attend(kernel, step, {static_cast<int32_t>(task / kvHeads), 1}, task % kvHeads,
           context.scratchOf(thread));
  });
  for (Chunk chunk : std::span(step.chunkList, step.chunks)) {
    int64_t runs = ceilDiv(chunk.rows, kTileQueries);
    context.pool.forEach(runs * kvHeads, [&](int64_t task, int thread) {
      auto first = static_cast<int32_t>(task % runs * kTileQueries);
      attend(kernel, step,
             {chunk.firstRow + first, std::min<int32_t>(chunk.rows - first, kTileQueries)},
             task / runs, context.scratchOf(thread));
    });
  }
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runAttention);

void run(const Attention &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runAttention)(kernel, step, context);
}

void run(const Reweigh &kernel, const StepView &step, Context &context) {
  int64_t size = kernel.headSize, heads = kernel.out.width / size;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    for (int64_t head = 0; head < heads; ++head) {
      const float *logMasses = rowOf(kernel.logMasses, row) + head;
      float own = logMasses[kernel.stripe.index * heads], all = 0;
      for (int64_t stripe = 0; stripe < kernel.stripe.count; ++stripe)
        all += std::exp(logMasses[stripe * heads] - own);
      const float *in = rowOf(kernel.in, row) + head * size;
      std::transform(in, in + size, rowOf(kernel.out, row) + head * size,
                     [&](float value) { return own == -INFINITY ? 0 : value / all; });
    }
  });
}

} // namespace kerf::runtime::cpu
#endif
