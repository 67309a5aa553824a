// A prompt's attention with the bf16 dot instruction. A task packs each block of keys and values
// once, as a matmul's panels, and takes many queries through it. Queries and weights are rounded to
// bf16, as on a GPU's tensor cores.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/BlockAttention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Softmax-inl.h"
#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX3

constexpr int64_t kStrip = kRowVectors * kLanes;

/// The queries of a chunk that read one key/value head are numbered by token, then head.
class QueryBlock {
public:
  QueryBlock(const Attention &kernel, const StepView &step, int64_t firstRow, int64_t kvHead,
             int64_t first, int64_t count, float *scratch)
      : kernel(kernel), pages(kernel, step, firstRow, kvHead), sizes(kernel), count(count),
        queries(scratch), totals(queries + sizes.queries * sizes.pairs),
        keys(totals + sizes.queries * sizes.features), values(keys + sizes.keys * sizes.pairs),
        scores(values + sizes.keys / 2 * sizes.features) {
    Readers heads = Readers::of(kernel, kvHead);
    for (int64_t i = 0; i < count; ++i) {
      int64_t row = firstRow + (first + i) / heads.count,
              head = heads.first + (first + i) % heads.count;
      roundRow(queryOf(kernel, row, head), kernel.headSize, queries + i * sizes.pairs);
      softmax[i].start(kernel, step, row, head, Slots::of(kernel, step.positions[row]));
    }
    std::fill_n(totals, count * sizes.features, 0);
  }

  void run() {
    int64_t begin = softmax[0].slots.begin, end = softmax[count - 1].slots.end;
    for (int64_t block = begin / kPageTokens * kPageTokens; block < end; block += sizes.keys) {
      Slots present{std::max(block, begin), std::min(block + sizes.keys, end)};
      packKeys(block, present.end);
      packValues(block, present);
      for (int64_t first = 0; first < count; first += kTileQueries)
        withCount<kTileQueries>(count - first, [&](auto some) { attend<some>(first, block); });
    }
    for (int64_t i = 0; i < count; ++i)
      softmax[i].finish(totals + i * sizes.features, /*isPaired=*/false);
  }

private:
  /// As strips of [pair of features][key]. The scores of keys that are not there get masked.
  void packKeys(int64_t block, int64_t end) {
    int64_t pairs = kernel.headSize / 2;
    for (int64_t key = 0; block + key < end; key += kPageTokens) {
      const auto *page = pages.at<float>(block + key);
      float *to = keys + key / kStrip * kStrip * sizes.pairs + key % kStrip;
      for (int64_t pair = 0; pair < pairs && kernel.isLatent; pair += kLanes)
        transposeSquare([&](int64_t slot) { return page + slot * pairs + pair; },
                        to + pair * kStrip, kStrip);
      for (int64_t pair = 0; pair < pairs && !kernel.isLatent; ++pair)
        store(load(page + pair * kPageTokens), to + pair * kStrip);
    }
  }

  /// As strips of [pair of keys][feature]. A slot that is not `present` may hold NaN.
  void packValues(int64_t block, Slots present) {
    hn::Repartition<uint16_t, Floats> halves;
    int64_t pitch = kernel.isLatent ? kernel.headSize : kernel.valueSize;
    for (int64_t slot = block; slot < present.end; slot += 2) {
      const uint16_t *row = pages.at<uint16_t>(slot) +
                            (kernel.isLatent ? 0 : kPageTokens * kernel.headSize) +
                            slot % kPageTokens * pitch;
      for (int64_t at = 0; at < kernel.valueSize; at += 2 * kLanes) {
        auto read = [&](int64_t which) HWY_ATTR {
          bool isThere = slot + which >= present.begin && slot + which < present.end;
          return isThere ? hn::LoadU(halves, row + which * pitch + at) : hn::Zero(halves);
        };
        float *to = values + (at / kStrip * sizes.keys + slot - block) / 2 * kStrip + at % kStrip;
        hn::StoreInterleaved2(read(0), read(1), halves, reinterpret_cast<uint16_t *>(to));
      }
    }
  }

  template <size_t Count>
  void attend(int64_t first, int64_t block) {
    RunningSoftmax *own = &softmax[first];
    int64_t present = std::min(sizes.keys, own[Count - 1].slots.end - block);
    if (present <= 0 || own[0].slots.begin >= block + sizes.keys)
      return;
    // Copies, which the stores cannot change.
    float *const scores = this->scores, *const totals = this->totals + first * sizes.features;
    const int64_t pitch = sizes.keys, features = sizes.features;
    const Vec scale = splat(kernel.scale);
    std::array<const float *, Count> left;
    for (size_t i = 0; i < Count; ++i)
      left[i] = queries + (first + i) * sizes.pairs;
    for (int64_t key = 0; key < present; key += kStrip)
      multiplyRows<DotPair, kRowVectors>(left, keys + key * sizes.pairs, kStrip,
                                         kernel.headSize / 2,
                                         [=](size_t i, int64_t at, Vec sums) HWY_ATTR {
                                           store(sums * scale, scores + i * pitch + key + at);
                                         });
    // All shifts first, so that each one's latency hides behind the others.
    std::array<Vec, Count> shifts;
    for (size_t i = 0; i < Count; ++i)
      shifts[i] = own[i].findShift(scores + i * pitch, block, block + present);
    std::array<float, Count> decays;
    for (size_t i = 0; i < Count; ++i) {
      float *weights = scores + i * pitch;
      Vec shift = shifts[i], expSum = splat(0);
      for (int64_t key = 0; key < present; key += 2 * kLanes) {
        Vec low = coarseExp(load(weights + key) - shift);
        Vec high =
            key + kLanes < present ? coarseExp(load(weights + key + kLanes) - shift) : splat(0);
        store(roundToPairs(low, high), weights + key / 2);
        expSum += low + high;
      }
      own[i].addWeights(expSum);
      left[i] = weights;
      decays[i] = own[i].decay;
    }
    for (int64_t feature = 0; feature < kernel.valueSize; feature += kStrip)
      multiplyRows<DotPair, kRowVectors>(
          left, values + feature * pitch / 2, kStrip, ceilDiv(present, 2),
          [=](size_t i, int64_t at, Vec sums) HWY_ATTR {
            float *total = totals + i * features + feature + at;
            store(hn::MulAdd(load(total), splat(decays[i]), sums), total);
          });
  }

  const Attention &kernel;
  HeadPages pages;
  BlockSizes sizes;
  int64_t count;
  float *queries, *totals, *keys, *values, *scores;
  std::array<RunningSoftmax, BlockSizes::kMostQueries> softmax;
};

void runBlocks(const Attention &kernel, const StepView &step, Chunk chunk, Context &context) {
  int64_t most = chunk.rows * std::min(kernel.groupSize, kernel.heads()),
          kvHeads = kernel.kvHeads();
  int64_t each =
      std::min(BlockSizes(kernel).queries,
               roundUp(ceilDiv(most, ceilDiv(context.pool.size(), kvHeads)), kTileQueries));
  int64_t tasks = ceilDiv(most, each) * kvHeads;
  context.pool.forEach(tasks, [&](int64_t index, int thread) {
    // The last queries see the most keys, so they go first.
    auto [run, kvHead] = std::div(tasks - 1 - index, kvHeads);
    int64_t count = std::min(each, chunk.rows * Readers::of(kernel, kvHead).count - run * each);
    if (count > 0)
      QueryBlock(kernel, step, chunk.firstRow, kvHead, run * each, count, context.scratchOf(thread))
          .run();
  });
}

#else

// Other instruction sets never round their inputs.
void runBlocks(const Attention &, const StepView &, Chunk, Context &) { std::abort(); }

#endif

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runBlocks);

void attendInBlocks(const Attention &kernel, const StepView &step, Chunk chunk, Context &context) {
  HWY_DYNAMIC_DISPATCH(runBlocks)(kernel, step, chunk, context);
}

} // namespace kerf::runtime::cpu
#endif
