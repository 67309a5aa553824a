// What the attention kernels share: which keys a query sees, and its running softmax. Like
// Simd-inl.h, it is included once for every instruction set.
#if defined(KERF_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_SOFTMAX_INL_H
#undef KERF_CPU_SOFTMAX_INL_H
#else
#define KERF_CPU_SOFTMAX_INL_H
#endif

#include "cpu/Simd-inl.h"

#include <utility>

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

constexpr float kMasked = -INFINITY;

/// The slots of the cache that a token sees.
struct Slots {
  int64_t begin, end;

  static Slots of(const Attention &kernel, int64_t position) {
    auto before = [&](int64_t end) {
      auto [shard, shards] = kernel.contextShard;
      return shards == 1 ? end : ceilDiv(end - shard, shards);
    };
    int64_t first = kernel.isChunked ? position / kernel.window * kernel.window
                                     : std::max<int64_t>(position + 1 - kernel.window, 0);
    return {kernel.window ? before(first) : 0, before(position + 1)};
  }
};

/// The query heads that read a key/value head.
struct Readers {
  int64_t first, count;

  static Readers of(const Attention &kernel, int64_t kvHead) {
    int64_t start = kvHead * kernel.groupSize - kernel.headOffset,
            first = std::max<int64_t>(start, 0);
    return {first, std::min(start + kernel.groupSize, kernel.heads()) - first};
  }
};

/// One query's softmax, over one block of keys after another.
class RunningSoftmax {
public:
  void start(const Attention &attention, const StepView &step, int64_t token, int64_t queryHead,
             Slots visible) {
    kernel = &attention;
    row = token;
    head = queryHead;
    position = step.positions[token];
    slots = visible;
    peak = kMasked;
    expSums = splat(0);
  }

  /// Turns the scores of the slots [first, last) into weights, and sets `decay`.
  HWY_INLINE void weigh(float *scores, int64_t first, int64_t last) {
    Vec shift = findShift(scores, first, last), expSum = splat(0);
    for (int64_t key = 0; key < last - first; key += kLanes) {
      Vec weights = exp(load(scores + key) - shift);
      store(weights, scores + key);
      expSum += weights;
    }
    addWeights(expSum);
  }

  /// The first half of that: masks the scores, and returns what to subtract from them.
  HWY_INLINE Vec findShift(float *scores, int64_t first, int64_t last) {
    int64_t count = roundUp(last - first, kLanes);
    if (kernel->softCap != 0 || kernel->slopes || kernel->relativeBias)
      adjust(scores, first, count);
    int64_t begin = slots.begin - first, end = slots.end - first;
    Vec highest = splat(peak);
    for (int64_t key = 0; key < count; key += kLanes) {
      Vec own = load(scores + key);
      if (key < begin || key + kLanes > end) {
        auto before = [&](int64_t limit) HWY_ATTR {
          return hn::FirstN(Floats(), std::clamp<int64_t>(limit - key, 0, kLanes));
        };
        own = hn::IfThenElse(hn::AndNot(before(begin), before(end)), own, splat(kMasked));
        store(own, scores + key);
      }
      highest = hn::Max(highest, own);
    }
    // A new peak is rare, so the weights need not wait for it to be found.
    decay = 1;
    if (!hn::AllTrue(Floats(), highest == splat(peak))) {
      float before = std::exchange(peak, hn::GetLane(hn::MaxOfLanes(Floats(), highest)));
      decay = before == kMasked ? 0 : std::exp(before - peak);
    }
    return splat(peak == kMasked ? 0 : peak); // None of its keys has come yet.
  }

  HWY_INLINE void addWeights(Vec sums) { expSums = hn::MulAdd(expSums, splat(decay), sums); }

  /// Writes the result. If `isPaired`, each two vectors of `totals` have the even and the odd
  /// features.
  void finish(float *totals, bool isPaired) const {
    int64_t size = kernel->valueSize;
    float expSum = sumOf(expSums), *out = rowOf(kernel->out, row) + head * size;
    for (int64_t feature = 0; isPaired && feature < size; feature += 2 * kLanes)
      hn::StoreInterleaved2(load(totals + feature), load(totals + feature + kLanes), Floats(),
                            totals + feature);
    Vec share = splat(1 / expSum);
    for (int64_t feature = 0; feature < size; feature += kLanes)
      storeFirst(load(totals + feature) * share, out + feature, size - feature);
    if (kernel->logSumExps)
      rowOf(kernel->logSumExps, row)[head] = peak + std::log(expSum);
  }

  Slots slots;
  /// The factor for what has been summed before the last block.
  float decay;

private:
  HWY_NOINLINE void adjust(float *scores, int64_t first, int64_t count) const {
    auto [shard, shards] = kernel->contextShard;
    applySoftCap(scores, count, kernel->softCap);
    for (int64_t key = 0; key < count && kernel->slopes; key += kLanes) {
      Vec distances =
          hn::MulAdd(hn::Iota(Floats(), 0), splat(static_cast<float>(shards)),
                     splat(static_cast<float>((first + key) * shards + shard - position)));
      store(hn::MulAdd(distances, splat(kernel->slopes[head]), load(scores + key)), scores + key);
    }
    int64_t reach = kernel->relativeBias.width / kernel->heads();
    for (int64_t key = std::min(count, slots.end - first) - 1; key >= 0; --key) {
      int64_t distance = position - shard - (first + key) * shards;
      if (distance >= reach)
        break;
      scores[key] += rowOf(kernel->relativeBias, row)[head * reach + distance];
    }
  }

  Vec expSums;
  const Attention *kernel;
  int64_t row, head, position;
  float peak;
};

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
