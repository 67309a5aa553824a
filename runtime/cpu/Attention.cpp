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
/// Short, so that fetching one block overlaps with the work on another, even in a short context.
constexpr int64_t kBlockKeys = kLanes < 16 ? kMostBlockKeys / 2 : kMostBlockKeys;
constexpr int64_t kBlockPages = kBlockKeys / kPageTokens;
static_assert(kBlockKeys % (4 * kLanes) == 0 && kBlockKeys % kPageTokens == 0 &&
                  kPageTokens % kLanes == 0,
              "vectors of keys must not reach past a block, or cross a page");

/// What one task attends for: up to kTileQueries tokens of a request, and one key/value head.
struct Task {
  Chunk tokens;
  int64_t kvHead;
};

/// The slots of the cache that a token sees.
struct Slots {
  int64_t begin, end;

  static Slots of(const Attention &kernel, int64_t position) {
    auto before = [&](int64_t end) {
      return ceilDiv(end - kernel.contextShard.index, kernel.contextShard.count);
    };
    int64_t first = kernel.isChunked ? position / kernel.window * kernel.window
                                     : std::max<int64_t>(position + 1 - kernel.window, 0);
    return {kernel.window ? before(first) : 0, before(position + 1)};
  }
};

template <size_t Bytes>
HWY_INLINE void prefetch(const void *from) {
  for (size_t byte = 0; byte < Bytes; byte += 64)
    __builtin_prefetch(static_cast<const std::byte *>(from) + byte, 0, 2);
}

/// `Count` queries of one request that read one key/value head, in the order of their tokens.
template <typename T, int Count>
class QueryTile {
public:
  /// The queries are numbered by token, then head, from the task's first; this takes `first` on.
  /// Towards its end, it prefetches for `following`.
  QueryTile(const Attention &kernel, const StepView &step, const Task &task, const Task &following,
            int64_t firstHead, int64_t heads, int64_t first, float *scratch)
      : kernel(kernel), step(step), task(task), following(following), size(kernel.headSize),
        stride(roundUp(size, 2 * kLanes)), scores(scratch),
        totals(scratch + kTileQueries * kBlockKeys) {
    for (int i = 0; i < Count; ++i) {
      int64_t token = task.tokens.firstRow + (first + i) / heads;
      int64_t head = firstHead + (first + i) % heads;
      queries[i] = rowOf(kernel.out, token) + head * size;
      logSumExps[i] = kernel.logSumExps ? rowOf(kernel.logSumExps, token) + head : nullptr;
      slots[i] = Slots::of(kernel, step.positions[token]);
      slopes[i] = kernel.slopes ? kernel.slopes[head] : 0;
      positions[i] = step.positions[token];
      peaks[i] = kMasked;
      expSums[i] = splat(0);
    }
    std::fill_n(totals, Count * stride, 0);
  }

  /// Replaces each query by its result.
  void run() {
    int64_t begin = slots.front().begin, end = slots.back().end;
    for (int64_t block = begin / kBlockKeys * kBlockKeys; block < end; block += kBlockKeys) {
      int64_t first = std::max(block, begin) / kPageTokens * kPageTokens;
      int64_t last = std::min(block + kBlockKeys, end), skipped = std::max(first, begin) - first;
      if (first >= last)
        continue;
      findPages(first, last);
      for (int64_t key = 0; key < last - first; key += kWidth * kLanes)
        score(key);
      for (int i = 0; i < Count; ++i)
        weigh(i, first, last);
      int64_t feature = 0;
      for (; feature + kWidth * kLanes <= size; feature += kWidth * kLanes)
        accumulate<kWidth>(feature, skipped, last - first);
      for (; feature < size; feature += 2 * kLanes)
        accumulate<2>(feature, skipped, last - first);
    }
    for (int i = 0; i < Count; ++i) {
      float *own = totals + i * stride, expSum = sumOf(expSums[i]);
      for (int64_t feature = 0; kIsPaired && feature < size; feature += 2 * kLanes)
        hn::StoreInterleaved2(load(own + feature), load(own + feature + kLanes), Floats(),
                              own + feature);
      for (int64_t feature = 0; feature < size; feature += kLanes)
        storeFirst(load(own + feature) / splat(expSum), queries[i] + feature, size - feature);
      if (kernel.logSumExps)
        *logSumExps[i] = peaks[i] + std::log(expSum);
    }
  }

private:
  /// The vectors of sums that each query has. Too few would leave the FMAs waiting for each other.
  static constexpr int kWidth = Count <= (kHas32Registers ? 3 : 2) ? 4 : 2;
  /// Neighbouring features of bf16 are loaded as one word, and each is widened by one operation.
  static constexpr bool kIsPaired = std::is_same_v<T, hwy::bfloat16_t>;

  /// Pages lie anywhere, so each fetches the one that takes its place in the next block.
  void findPages(int64_t first, int64_t last) {
    auto pageOf = [&](const Task &owner, int64_t slot) {
      return reinterpret_cast<const T *>(
          cachedKeys(kernel, step, owner.tokens.firstRow, owner.kvHead, slot));
    };
    bool isLast = last == slots.back().end;
    Slots next = isLast ? Slots::of(kernel, step.positions[following.tokens.firstRow])
                        : Slots{last, slots.back().end};
    for (int64_t page = 0; page < kBlockPages; ++page) {
      int64_t slot = page * kPageTokens;
      pages[page] = first + slot < last ? pageOf(task, first + slot) : pages[0];
      ahead[page] = next.begin + slot < next.end
                        ? pageOf(isLast ? following : task, next.begin + slot)
                        : pages[page];
    }
  }

  /// kWidth vectors of keys, from number `key` of the block on.
  HWY_NOINLINE void score(int64_t key) {
    constexpr int kTogether = kIsPaired ? 2 : 1;
    std::array<const T *, kWidth> keys, next;
    for (int v = 0; v < kWidth; ++v) {
      int64_t slot = key + v * kLanes;
      keys[v] = pages[slot / kPageTokens] + slot % kPageTokens * kTogether;
      next[v] = ahead[slot / kPageTokens];
    }
    std::array<std::array<Vec, kWidth>, Count> sums;
    for (auto &own : sums)
      own.fill(splat(0));
    std::array<Vec, kWidth> features;
    // Copies, which stay in registers.
    const int64_t size = this->size;
    const auto queries = this->queries;
    auto add = [&](int64_t feature) HWY_ATTR {
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v)
          sums[i][v] = hn::MulAdd(splat(queries[i][feature]), features[v], sums[i][v]);
      }
    };
    int64_t feature = 0;
#pragma GCC unroll 1
    for (; feature + kTogether <= size; feature += kTogether) {
#pragma GCC unroll 2
      for (int half = 0; half < kTogether; ++half) {
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) {
          const T *from = keys[v] + feature * kPageTokens;
          if (half == 0 && v * kLanes % kPageTokens == 0)
            prefetch<kTogether * kPageTokens * sizeof(T)>(next[v] + feature * kPageTokens);
          features[v] = kIsPaired ? loadHalves(from, half) : load(from);
        }
        add(feature + half);
        // Keeps the halves apart. Interleaved, they would spill sums.
        asm volatile("" ::: "memory");
      }
    }
    if (feature < size) { // The last of an odd number has no partner.
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v)
        features[v] = load(keys[v] + feature * kPageTokens - (key + v * kLanes) % kPageTokens);
      add(feature);
    }
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v)
        store(sums[i][v] * splat(kernel.scale), scores + i * kBlockKeys + key + v * kLanes);
    }
  }

  /// Turns a query's scores into weights, and rescales what it has summed so far.
  void weigh(int i, int64_t first, int64_t last) {
    float *own = scores + i * kBlockKeys;
    int64_t count = roundUp(last - first, kLanes);
    for (int64_t key = 0; key < count && kernel.softCap != 0; key += kLanes)
      store(tanh(load(own + key) * splat(1 / kernel.softCap)) * splat(kernel.softCap), own + key);
    for (int64_t key = 0; key < count && kernel.slopes; key += kLanes) {
      auto [shard, shards] = kernel.contextShard;
      Vec distances =
          hn::MulAdd(hn::Iota(Floats(), 0), splat(static_cast<float>(shards)),
                     splat(static_cast<float>((first + key) * shards + shard - positions[i])));
      store(hn::MulAdd(distances, splat(slopes[i]), load(own + key)), own + key);
    }
    std::fill(own, own + std::clamp<int64_t>(slots[i].begin - first, 0, count), kMasked);
    std::fill(own + std::clamp<int64_t>(slots[i].end - first, 0, count), own + count, kMasked);
    Vec highest = splat(peaks[i]), expSum = splat(0);
    for (int64_t key = 0; key < count; key += kLanes)
      highest = hn::Max(highest, load(own + key));
    // A new peak is rare, so the weights need not wait for it to be found.
    float peak = peaks[i];
    decays[i] = 1;
    if (!hn::AllTrue(Floats(), highest == splat(peak))) {
      peak = hn::GetLane(hn::MaxOfLanes(Floats(), highest));
      decays[i] = std::exp(peaks[i] - peak);
    }
    float shift = peak == kMasked ? 0 : peak; // None of its keys has come yet.
    for (int64_t key = 0; key < count; key += kLanes) {
      Vec weights = exp(load(own + key) - splat(shift));
      store(weights, own + key);
      expSum += weights;
    }
    expSums[i] = hn::MulAdd(expSums[i], splat(decays[i]), expSum);
    peaks[i] = peak;
  }

  /// `Width` vectors of features, for the block's keys [key, last). Lanes past the head's end sum
  /// its neighbours, and are never read.
  template <int Width>
  HWY_NOINLINE void accumulate(int64_t feature, int64_t key, int64_t last) {
    std::array<std::array<Vec, Width>, Count> sums;
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        sums[i][v] = load(totals + i * stride + feature + v * kLanes) * splat(decays[i]);
    }
    while (key < last) {
      const T *values =
          pages[key / kPageTokens] + (kPageTokens + key % kPageTokens) * size + feature;
      // The passes over the features fetch a page's values in the order of their addresses.
      const T *next = ahead[key / kPageTokens] + kPageTokens * (size + feature);
#pragma GCC unroll 1
      for (int64_t end = std::min(last, roundUp(key + 1, kPageTokens)); key < end;
           ++key, values += size, next += Width * kLanes) {
        prefetch<Width * kLanes * sizeof(T)>(next);
        std::array<Vec, Width> features;
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v)
          features[v] = kIsPaired ? loadHalves(values + v / 2 * 2 * kLanes, v % 2)
                                  : load(values + v * kLanes);
#pragma GCC unroll 6
        for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
          for (int v = 0; v < Width; ++v)
            sums[i][v] = hn::MulAdd(splat(scores[i * kBlockKeys + key]), features[v], sums[i][v]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        store(sums[i][v], totals + i * stride + feature + v * kLanes);
    }
  }

  const Attention &kernel;
  const StepView &step;
  Task task, following;
  int64_t size, stride;
  float *scores, *totals;
  std::array<const T *, kBlockPages> pages, ahead;
  std::array<float *, Count> queries, logSumExps;
  std::array<Slots, Count> slots;
  std::array<int32_t, Count> positions;
  std::array<float, Count> slopes, peaks, decays{};
  std::array<Vec, Count> expSums;
};

void attend(const Attention &kernel, const StepView &step, const Task &task, const Task &following,
            float *scratch) {
  int64_t start = task.kvHead * kernel.groupSize - kernel.headOffset;
  int64_t firstHead = std::max<int64_t>(start, 0);
  int64_t heads =
      std::min(start + kernel.groupSize, kernel.out.width / kernel.headSize) - firstHead;
  int64_t queries = task.tokens.rows * heads;
  for (int64_t first = 0; first < queries; first += kTileQueries)
    withElement(kernel.cacheType, [&]<typename T>(T *) {
      withCount<kTileQueries>(queries - first, [&](auto count) {
        QueryTile<T, count>(kernel, step, task, following, firstHead, heads, first, scratch).run();
      });
    });
}

void runAttention(const Attention &kernel, const StepView &step, Context &context) {
  if (kernel.phase != Attention::Phase::Attend)
    appendToCache(kernel, step, context);
  if (kernel.phase == Attention::Phase::Append)
    return;
  int64_t kvHeads = kernel.key.width / kernel.headSize;
  int64_t singles = step.singles * kvHeads;
  auto single = [&](int64_t index) {
    return Task{{static_cast<int32_t>(index / kvHeads), 1}, index % kvHeads};
  };
  context.pool.forEach(singles, [&](int64_t index, int thread) {
    // Threads take tasks in turn, so this one's next is likely to be a round further on.
    int64_t next = index + context.pool.size();
    attend(kernel, step, single(index), single(next < singles ? next : index),
           context.scratchOf(thread));
  });
  for (Chunk chunk : std::span(step.chunkList, step.chunks)) {
    int64_t runs = ceilDiv(chunk.rows, kTileQueries);
    context.pool.forEach(runs * kvHeads, [&](int64_t index, int thread) {
      auto first = static_cast<int32_t>(index % runs * kTileQueries);
      Task task{{chunk.firstRow + first, std::min<int32_t>(chunk.rows - first, kTileQueries)},
                index / runs};
      attend(kernel, step, task, task, context.scratchOf(thread));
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

void run(const AttentionMerge &kernel, const StepView &step, Context &context) {
  int64_t size = kernel.headSize, heads = kernel.out.width / size;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    for (int64_t head = 0; head < heads; ++head) {
      const float *logSumExps = rowOf(kernel.logSumExps, row) + head;
      float own = logSumExps[kernel.contextShard.index * heads];
      float all = kernel.sinks ? std::exp(kernel.sinks[head] - own) : 0;
      for (int64_t contextShard = 0; contextShard < kernel.contextShard.count; ++contextShard)
        all += std::exp(logSumExps[contextShard * heads] - own);
      const float *in = rowOf(kernel.in, row) + head * size;
      std::transform(in, in + size, rowOf(kernel.out, row) + head * size,
                     [&](float value) { return own == -INFINITY ? 0 : value / all; });
    }
  });
}

} // namespace kerf::runtime::cpu
#endif
