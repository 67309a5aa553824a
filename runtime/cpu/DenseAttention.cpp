// Attention without a cache, as two matmuls for each tile of queries.
#include "cpu/Tensors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/DenseAttention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

float *floatsOf(const Strided &tensor) { return reinterpret_cast<float *>(tensor.data); }

constexpr int64_t kBlockKeys = kRowVectors * kLanes;
/// A task transposes its head's keys once, and takes up to this many queries through them.
constexpr int64_t kTaskQueries = 40 * kTileQueries;

/// Rows that lie far apart, which the processor does not fetch ahead. A call prefetches one line.
struct UpcomingRows {
  void add(const float *row) { rows[count++] = row; }

  void operator()() {
    if (next == count)
      return;
    __builtin_prefetch(rows[next] + column, 0, 2);
    column = column + kLineWords < width ? column + kLineWords : 0;
    next += column == 0;
  }

  int64_t width, column = 0;
  size_t count = 0, next = 0;
  std::array<const float *, 4 * kTileQueries> rows;
};

void applyMasks(const DenseAttention &op, const portable::Query &own, float *scores) {
  if (own.keys == 0)
    return;
  // One entry may stand for all keys, and then most often changes no score.
  if (op.maskStep == 1) {
    const int64_t *keeps = reinterpret_cast<const int64_t *>(op.mask.data) + own.mask;
    std::transform(
        scores, scores + own.keys, keeps, scores,
        [other = op.maskedScore](float score, int64_t keep) { return keep ? score : other; });
  } else if (op.maskStep != 0 || !own.keeps<Memory>(op, 0)) {
    for (int64_t key = 0; key < own.keys; ++key)
      scores[key] = own.keeps<Memory>(op, key) ? scores[key] : op.maskedScore;
  }
  if (op.biasStep == 1) {
    std::transform(scores, scores + own.keys, floatsOf(op.bias) + own.bias, scores, std::plus());
  } else if (op.biasStep != 0 || own.biasAt<Memory>(op, 0) != 0) {
    for (int64_t key = 0; key < own.keys; ++key)
      scores[key] += own.biasAt<Memory>(op, key);
  }
}

/// One key/value head. With DotPair, two features of a key count as one, as do two keys of a value.
template <typename T>
class Head {
public:
  static int64_t scratchFloats(const DenseAttention &op) {
    return pitchOf(op) * (depthOf(op) + kTileQueries + roundUp(op.width, 2 * kLanes) / 2) +
           std::max(kTileQueries, kLanes) * depthOf(op);
  }

  /// Takes the keys and values that `last` sees.
  Head(const DenseAttention &op, const portable::Query &last, float *scratch)
      : op(op), pitch(pitchOf(op)), depth(depthOf(op)), keys(scratch), scores(keys + pitch * depth),
        rounded(scores + pitch * kTileQueries), values(floatsOf(op.value) + last.value),
        valueStep(op.valueStep) {
    packKeys(floatsOf(op.key) + last.key, last.keys);
    if (kIsPair<T>)
      packValues(last.keys, rounded + std::max(kTileQueries, kLanes) * depth);
  }

  /// For `Count` queries from `place` on, which moves past them. Each fetches a key and a value
  /// that `next` sees.
  template <size_t Count>
  void attend(portable::Place &place, const portable::Query &next) {
    int64_t &query = place.indices[place.dims - 1], step = op.query.strides[place.dims - 1];
    int64_t seen = op.isCausal ? std::min<int64_t>(op.keys, query + Count) : op.keys;
    portable::Query own(op, place);
    const float *first = floatsOf(op.query) + own.query;
    std::array<const float *, Count> left;
    for (size_t i = 0; i < Count; ++i)
      left[i] = featuresOf(first + i * step, i);
    float *out = floatsOf(op.out) + own.out;
    int64_t outStep = op.out.strides[place.dims - 1];
    UpcomingRows upcoming{std::max(op.size, op.width)};
    for (size_t i = Count; i < 2 * Count; ++i) {
      upcoming.add(first + i * step);
      upcoming.add(out + i * outStep);
      if (fetched < next.keys) {
        upcoming.add(floatsOf(op.key) + next.key + fetched * op.keyStep);
        upcoming.add(floatsOf(op.value) + next.value + fetched++ * op.valueStep);
      }
    }
    for (int64_t key = 0; key < seen; key += kBlockKeys)
      multiplyRows<T, kRowVectors>(
          left, keys + key * depth, kBlockKeys, ceilDiv(op.size, kTogether),
          [to = scores + key, pitch = pitch, scale = splat(op.scale)](size_t i, int64_t at,
                                                                      Vec sums)
              HWY_ATTR { store(sums * scale, to + i * pitch + at); },
          upcoming);

    std::array<float, Count> peaks, factors;
    for (size_t i = 0; i < Count; ++i, ++query) {
      own.keys = op.isCausal ? std::min(op.keys, query + 1) : op.keys;
      peaks[i] = maskAndFindPeak(own, scores + i * pitch, seen);
      own.mask += op.mask.strides[place.dims - 1];
      own.bias += op.bias.strides[place.dims - 1];
    }
    for (size_t i = 0; i < Count; ++i) {
      factors[i] = 1 / weigh(scores + i * pitch, seen, peaks[i]);
      left[i] = scores + i * pitch;
    }

    int64_t feature = 0;
    auto write = [&](size_t i, int64_t at, Vec sums) HWY_ATTR {
      storeFirst(sums * splat(factors[i]), out + i * outStep + feature + at,
                 op.width - feature - at);
    };
    for (; feature + kRowVectors * kLanes <= op.width; feature += kRowVectors * kLanes)
      multiplyRows<T, kRowVectors>(left, values + feature, valueStep, ceilDiv(seen, kTogether),
                                   write, upcoming);
    for (; feature < op.width; feature += 2 * kLanes)
      multiplyRows<T, 2>(left, values + feature, valueStep, ceilDiv(seen, kTogether), write,
                         upcoming);
  }

private:
  static constexpr int64_t kTogether = kIsPair<T> ? 2 : 1;

  static int64_t pitchOf(const DenseAttention &op) { return roundUp(op.keys, kBlockKeys); }
  static int64_t depthOf(const DenseAttention &op) {
    return roundUp(ceilDiv(op.size, kTogether), kLanes);
  }

  /// A query or a key as the matmul takes it, which may be in row `index` of `rounded`.
  const float *featuresOf(const float *row, int64_t index) const {
    if (!kIsPair<T>)
      return row;
    roundRow(row, op.size, rounded + index * depth);
    return rounded + index * depth;
  }

  /// As blocks of [feature][key].
  void packKeys(const float *from, int64_t count) const {
    std::array<const float *, kLanes> rows;
    for (int64_t key = 0; key < count; key += kLanes) {
      for (int64_t index = 0; index < kLanes; ++index)
        rows[index] = featuresOf(from + std::min(key + index, count - 1) * op.keyStep, index);
      for (int64_t feature = 0; feature < depth; feature += kLanes)
        transposeSquare([&](int64_t index) { return rows[index] + feature; },
                        keys + (key / kBlockKeys * depth + feature) * kBlockKeys + key % kBlockKeys,
                        kBlockKeys);
    }
  }

  /// As [pair of keys][feature].
  void packValues(int64_t count, float *to) {
    int64_t width = roundUp(op.width, 2 * kLanes);
    for (int64_t key = 0; key < count; key += 2)
      for (int64_t feature = 0; feature < op.width; feature += kLanes) {
        const float *own = values + key * valueStep + feature;
        store(roundToWords(load(own), key + 1 < count ? load(own + valueStep) : splat(0)),
              to + key / 2 * width + feature);
      }
    values = to;
    valueStep = width;
  }

  float maskAndFindPeak(const portable::Query &own, float *row, int64_t count) const {
    applySoftCap(row, count, op.softCap);
    applyMasks(op, own, row);
    std::fill(row + own.keys, row + roundUp(count, 2 * kLanes), -INFINITY);
    Vec highest = splat(-INFINITY);
    for (int64_t key = 0; key < count; key += kLanes)
      highest = hn::Max(highest, load(row + key));
    float peak = hn::GetLane(hn::MaxOfLanes(Floats(), highest));
    return peak == -INFINITY ? 0 : peak;
  }

  /// Turns scores into weights, and returns what their products are divided by.
  static float weigh(float *row, int64_t count, float peak) {
    auto weightsAt = [=](int64_t key) HWY_ATTR {
      return kIsPair<T> ? coarseExp(load(row + key) - splat(peak))
                        : exp(load(row + key) - splat(peak));
    };
    Vec expSum = splat(0);
    for (int64_t key = 0; key < count; key += 2 * kLanes) {
      Vec low = weightsAt(key), high = weightsAt(key + kLanes);
      store(kIsPair<T> ? roundToPairs(low, high) : low, row + key / kTogether);
      if (!kIsPair<T>)
        store(high, row + key + kLanes);
      expSum += low + high;
    }
    return sumOf(expSum) == 0 ? 1 : sumOf(expSum);
  }

  const DenseAttention &op;
  int64_t pitch, depth;
  float *keys, *scores, *rounded;
  const float *values;
  int64_t valueStep, fetched = 0;
};

template <typename T>
void attendAll(const DenseAttention &op, ThreadPool &pool) {
  int64_t queries = op.extents.width(), runs = ceilDiv(queries, kTaskQueries);
  int64_t room = Head<T>::scratchFloats(op);
  std::vector<float> scratch(room * pool.size() + 16);
  // Loads that cross cache lines would take twice as long.
  size_t skipped = (0 - reinterpret_cast<uintptr_t>(scratch.data())) % 64 / sizeof(float);
  float *start = &scratch[skipped];
  int64_t tasks = op.extents.count() / queries * runs;
  pool.forEach(tasks, [&](int64_t task, int thread) {
    int64_t first = task % runs * kTaskQueries, end = std::min(queries, first + kTaskQueries);
    portable::Place place(op.extents, task / runs * queries + end - 1);
    Head<T> head(op, portable::Query(op, place), start + thread * room);
    // Threads take tasks in turn, so this one's next is likely to be a round further on.
    int64_t following = std::min(task + pool.size(), tasks - 1) / runs;
    portable::Query next(op, portable::Place(op.extents, following * queries + queries - 1));
    place.indices[place.dims - 1] = first;
    for (int64_t query = first; query < end; query += kTileQueries)
      withCount<kTileQueries>(end - query,
                              [&](auto count) { head.template attend<count>(place, next); });
  });
}

void runDenseAttention(const DenseAttention &op, Context &context) {
  if constexpr (HWY_TARGET == HWY_AVX3) {
    if (op.mayRound && context.roundsInputs) {
      attendAll<DotPair>(op, context.pool);
      return;
    }
  }
  attendAll<float>(op, context.pool);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runDenseAttention);

void attend(const DenseAttention &kernel, Context &context) {
  HWY_DYNAMIC_DISPATCH(runDenseAttention)(kernel, context);
}

} // namespace kerf::runtime::cpu
#endif
