// Attention over the paged cache, with a running softmax: memory does not grow with the context.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Attention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Rows-inl.h"
#include "cpu/Softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Short, so that fetching one block overlaps with the work on another, even in a short context.
constexpr int64_t kBlockKeys = kMostBlockKeys / 2;
constexpr int64_t kBlockPages = kBlockKeys / kPageTokens;
static_assert(kBlockKeys % (4 * kLanes) == 0 && kBlockKeys % kPageTokens == 0 &&
                  kPageTokens % kLanes == 0,
              "vectors of keys must not reach past a block, or cross a page");

/// What one task attends for: up to kTileQueries tokens of a request, and one key/value head.
struct Task {
  Chunk tokens;
  int64_t kvHead;
};

template <size_t Bytes>
HWY_INLINE void prefetch(const void *from) {
  for (size_t byte = 0; byte < Bytes; byte += 64)
    __builtin_prefetch(static_cast<const std::byte *>(from) + byte);
}

/// `Count` queries of one request that read one key/value head, in the order of their tokens.
template <typename T, int Count>
class QueryTile {
public:
  /// The queries are numbered by token, then head, from the task's first; this takes `first` on.
  /// Towards its end, it prefetches for `following`.
  QueryTile(const Attention &kernel, const StepView &step, const Task &task, const Task &following,
            int64_t firstHead, int64_t heads, int64_t first, float *scratch)
      : kernel(kernel), step(step),
        followingSlots(Slots::of(kernel, step.positions[following.tokens.firstRow])),
        ownPages(kernel, step, task.tokens.firstRow, task.kvHead),
        followingPages(kernel, step, following.tokens.firstRow, following.kvHead),
        size(kernel.headSize), valueSize(kernel.valueSize), stride(roundUp(valueSize, 2 * kLanes)),
        scores(scratch), totals(scratch + kTileQueries * kBlockKeys) {
    for (int i = 0; i < Count; ++i) {
      int64_t token = task.tokens.firstRow + (first + i) / heads;
      int64_t head = firstHead + (first + i) % heads;
      queries[i] = queryOf(kernel, token, head);
      softmax[i].start(kernel, step, token, head, Slots::of(kernel, step.positions[token]));
    }
    std::fill_n(totals, Count * stride, 0);
  }

  void run() {
    int64_t begin = softmax.front().slots.begin, end = softmax.back().slots.end;
    for (int64_t block = begin / kBlockKeys * kBlockKeys; block < end; block += kBlockKeys) {
      int64_t first = std::max(block, begin) / kPageTokens * kPageTokens;
      int64_t last = std::min(block + kBlockKeys, end), skipped = std::max(first, begin) - first;
      if (first >= last)
        continue;
      findPages(first, last);
      for (int64_t key = 0; key < last - first; key += kWidth * kLanes)
        score(key);
      for (int i = 0; i < Count; ++i)
        softmax[i].weigh(scores + i * kBlockKeys, first, last);
      int64_t feature = 0;
      for (; feature + kWidth * kLanes <= valueSize; feature += kWidth * kLanes)
        accumulate<kWidth>(feature, skipped, last - first);
      for (; feature < valueSize; feature += 2 * kLanes)
        accumulate<2>(feature, skipped, last - first);
    }
    for (int i = 0; i < Count; ++i)
      softmax[i].finish(totals + i * stride, kIsPaired);
  }

private:
  /// The vectors of sums that each query has. Too few would leave the FMAs waiting for each other.
  static constexpr int kWidth = Count <= (kHas32Registers ? 3 : 2) ? 4 : 2;
  /// Neighbouring features of bf16 are loaded as one word, and each is widened by one operation.
  static constexpr bool kIsPaired = kLoadsPairs<T>;

  /// Pages lie anywhere, so each fetches the one that is used a block later, in whichever task.
  void findPages(int64_t first, int64_t last) {
    int64_t end = roundUp(softmax.back().slots.end, kPageTokens);
    int64_t reach =
        std::min(kBlockKeys, end - softmax.front().slots.begin / kPageTokens * kPageTokens);
    for (int64_t page = 0, slot = first; page < kBlockPages; ++page, slot += kPageTokens) {
      pages[page] = ahead[page] = ownPages.at<T>(slot < last ? slot : first);
      int64_t beyond = followingSlots.begin + slot + reach - end;
      if (slot < last && slot + reach < end)
        ahead[page] = ownPages.at<T>(slot + reach);
      else if (slot < last && beyond < followingSlots.end)
        ahead[page] = followingPages.at<T>(beyond);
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

  /// `Width` vectors of features, for the block's keys [key, last). Lanes past the head's end sum
  /// its neighbours, and are never read.
  template <int Width>
  HWY_NOINLINE void accumulate(int64_t feature, int64_t key, int64_t last) {
    std::array<std::array<Vec, Width>, Count> sums;
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        sums[i][v] = load(totals + i * stride + feature + v * kLanes) * splat(softmax[i].decay);
    }
    while (key < last) {
      const T *values =
          pages[key / kPageTokens] + kPageTokens * size + key % kPageTokens * valueSize + feature;
      // The passes over the features fetch a page's values in the order of their addresses.
      const T *next = ahead[key / kPageTokens] + kPageTokens * (size + feature);
#pragma GCC unroll 1
      for (int64_t end = std::min(last, roundUp(key + 1, kPageTokens)); key < end;
           ++key, values += valueSize, next += Width * kLanes) {
        prefetch<Width * kLanes * sizeof(T)>(next);
        std::array<Vec, Width> features;
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v)
          features[v] = loadOfRow(values, v);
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
  Slots followingSlots;
  HeadPages ownPages, followingPages;
  int64_t size, valueSize, stride;
  float *scores, *totals;
  std::array<const T *, kBlockPages> pages, ahead;
  std::array<const float *, Count> queries;
  std::array<RunningSoftmax, Count> softmax;
};

void attend(const Attention &kernel, const StepView &step, const Task &task, const Task &following,
            float *scratch) {
  auto [firstHead, heads] = Readers::of(kernel, task.kvHead);
  int64_t queries = task.tokens.rows * heads;
  for (int64_t first = 0; first < queries; first += kTileQueries)
    withElement(kernel.cacheType, [&]<typename T>(T *) {
      withCount<kTileQueries>(queries - first, [&](auto count) {
        QueryTile<T, count>(kernel, step, task, following, firstHead, heads, first, scratch).run();
      });
    });
}

void attendSingles(const Attention &kernel, const StepView &step, Context &context) {
  int64_t kvHeads = kernel.kvHeads();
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
}

void attendChunk(const Attention &kernel, const StepView &step, Chunk chunk, Context &context) {
  int64_t runs = ceilDiv(chunk.rows, kTileQueries);
  context.pool.forEach(runs * kernel.kvHeads(), [&](int64_t index, int thread) {
    auto first = static_cast<int32_t>(index % runs * kTileQueries);
    Task task{{chunk.firstRow + first, std::min<int32_t>(chunk.rows - first, kTileQueries)},
              index / runs};
    attend(kernel, step, task, task, context.scratchOf(thread));
  });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(attendSingles);
HWY_EXPORT(attendChunk);

void run(const Attention &kernel, const StepView &step, Context &context) {
  if (kernel.linears) {
    attendThroughLinears(kernel, step, context);
    return;
  }
  if (kernel.phase != Attention::Phase::Attend)
    appendToCache(kernel, step, context);
  if (kernel.phase == Attention::Phase::Append)
    return;
  if (step.singles > 0 && cachesRows(kernel))
    attendToRows(kernel, step, {0, step.singles}, context);
  else if (step.singles > 0)
    HWY_DYNAMIC_DISPATCH(attendSingles)(kernel, step, context);
  // For fewer tokens, packing the keys would cost more than it saves.
  constexpr int32_t kFewestForBlocks = 16;
  for (Chunk chunk : std::span(step.chunkList, step.chunks)) {
    if (chunk.rows >= kFewestForBlocks && canAttendInBlocks(kernel, context))
      attendInBlocks(kernel, step, chunk, context);
    else if (cachesRows(kernel))
      attendToRows(kernel, step, chunk, context);
    else
      HWY_DYNAMIC_DISPATCH(attendChunk)(kernel, step, chunk, context);
  }
}

void run(const AttentionMerge &kernel, const StepView &step, Context &context) {
  int64_t size = kernel.headSize, heads = kernel.out.width / size;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    for (int64_t head = 0; head < heads; ++head) {
      const float *logSumExps = rowOf(kernel.logSumExps, row) + head;
      float own = logSumExps[kernel.contextShard.index * heads];
      float all = kernel.sinks ? std::exp(rowOf(kernel.sinks, row)[head] - own) : 0;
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
