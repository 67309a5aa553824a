// Attention to a latent, or to selected keys. Many heads read each key, so a task takes the heads
// of one token through a block of keys that stays in the cache.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/RowAttention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Rows-inl.h"
#include "cpu/Softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockKeys = 32;

/// With a selection, the slots count its entries.
Slots visibleSlots(const Attention &kernel, const StepView &step, int64_t row) {
  if (!kernel.selection)
    return Slots::of(kernel, step.positions[row]);
  std::span all(reinterpret_cast<const int64_t *>(rowOf(kernel.selection, row)),
                kernel.selection.width / 2);
  auto isSeen = [&](int64_t position) { return position >= 0 && position <= step.positions[row]; };
  return {0, std::ranges::find_if_not(all, isSeen) - all.begin()};
}

template <typename T>
class HeadTile {
public:
  HeadTile(const Attention &kernel, const StepView &step, int64_t row, int64_t kvHead,
           Readers heads, float *scratch)
      : kernel(kernel), step(step), row(row), kvHead(kvHead), count(heads.count),
        slots(visibleSlots(kernel, step, row)), stride(paddedRow(kernel.valueSize)),
        scores(scratch), totals(scores + kRowHeads * kBlockKeys),
        queries(totals + kRowHeads * stride) {
    for (int64_t i = 0; i < count; ++i) {
      arrangeQuery<T>(queryOf(kernel, row, heads.first + i), kernel.headSize, kernel.scale,
                      queries + i * paddedRow(kernel.headSize));
      softmax[i].start(kernel, step, row, heads.first + i, slots);
    }
    std::fill_n(totals, count * stride, 0);
  }

  void run() {
    for (int64_t first = slots.begin; first < slots.end; first += kBlockKeys) {
      int64_t present = std::min(kBlockKeys, slots.end - first);
      findRows(first);
      scoreRows(queries, count, kernel.headSize, keys.data(), present, scores, kBlockKeys);
      for (int64_t i = 0; i < count; ++i)
        softmax[i].weigh(scores + i * kBlockKeys, first, first + present);
      for (int64_t head = 0; head < count; head += kHeads)
        withCount<kHeads>(count - head, [&](auto some) { accumulate<some>(head, present); });
    }
    for (int64_t i = 0; i < count; ++i)
      softmax[i].finish(totals + i * stride, kLoadsPairs<T>);
  }

private:
  static constexpr int kHeads = 4, kWidth = kHas32Registers ? 4 : 2;

  /// Past the end, the last one repeats.
  void findRows(int64_t first) {
    const auto *selected = kernel.selection
                               ? reinterpret_cast<const int64_t *>(rowOf(kernel.selection, row))
                               : nullptr;
    for (int64_t index = 0; index < std::ssize(keys); ++index) {
      int64_t slot = std::min(first + index, slots.end - 1);
      slot = selected ? selected[slot] : slot;
      const auto *page = HeadPages(kernel, step, row, kvHead).at<T>(slot);
      keys[index] = page + slot % kPageTokens * kernel.headSize;
      values[index] = kernel.isLatent ? keys[index]
                                      : page + kPageTokens * kernel.headSize +
                                            slot % kPageTokens * kernel.valueSize;
    }
  }

  template <int Count>
  void accumulate(int64_t head, int64_t present) {
    int64_t feature = 0;
    for (; feature + kWidth * kLanes <= kernel.valueSize; feature += kWidth * kLanes)
      accumulate<Count, kWidth>(head, feature, present);
    for (; feature < kernel.valueSize; feature += 2 * kLanes)
      accumulate<Count, 2>(head, feature, present);
  }

  /// Lanes past a value's end sum its neighbours, and are never read.
  template <int Count, int Width>
  HWY_NOINLINE void accumulate(int64_t head, int64_t feature, int64_t present) {
    float *own = totals + head * stride + feature;
    const float *weights = scores + head * kBlockKeys;
    std::array<std::array<Vec, Width>, Count> sums;
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        sums[i][v] = load(own + i * stride + v * kLanes) * splat(softmax[head + i].decay);
    }
#pragma GCC unroll 1
    for (int64_t key = 0; key < present; ++key) {
      std::array<Vec, Width> features;
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        features[v] = loadOfRow(values[key] + feature, v);
#pragma GCC unroll 4
      for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v)
          sums[i][v] = hn::MulAdd(splat(weights[i * kBlockKeys + key]), features[v], sums[i][v]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        store(sums[i][v], own + i * stride + v * kLanes);
    }
  }

  const Attention &kernel;
  const StepView &step;
  int64_t row, kvHead, count;
  Slots slots;
  int64_t stride;
  float *scores, *totals, *queries;
  std::array<const T *, kBlockKeys + kRowsAhead> keys, values;
  std::array<RunningSoftmax, kRowHeads> softmax;
};

void runRowAttention(const Attention &kernel, const StepView &step, Chunk rows, Context &context) {
  int64_t readers = std::min(kernel.groupSize, kernel.heads()),
          groups = rows.rows * kernel.kvHeads();
  // Where there are few tokens, the threads share out their heads.
  int64_t each =
      std::min(roundUp(ceilDiv(readers, ceilDiv(context.pool.size(), groups)), 4), kRowHeads);
  int64_t tiles = ceilDiv(readers, each);
  context.pool.forEach(groups * tiles, [&](int64_t task, int thread) {
    auto [row, kvHead] = std::div(task / tiles, kernel.kvHeads());
    Readers all = Readers::of(kernel, kvHead);
    int64_t skipped = task % tiles * each;
    if (Readers own{all.first + skipped, std::min(all.count - skipped, each)}; own.count > 0)
      withElement(kernel.cacheType, [&]<typename T>(T *) {
        HeadTile<T>(kernel, step, rows.firstRow + row, kvHead, own, context.scratchOf(thread))
            .run();
      });
  });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runRowAttention);

void attendToRows(const Attention &kernel, const StepView &step, Chunk rows, Context &context) {
  HWY_DYNAMIC_DISPATCH(runRowAttention)(kernel, step, rows, context);
}

} // namespace kerf::runtime::cpu
#endif
