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

/// The vectors of sums that each query of a tile has.
constexpr int kWidth = kHas32Registers ? 4 : 2;
constexpr int64_t kBlockKeys = kWidth * kLanes;
/// A task transposes its head's keys once, and takes up to this many queries through them.
constexpr int64_t kTaskQueries = 40 * kTileQueries;

/// As blocks of [feature][key].
void packKeys(const DenseAttention &op, const float *keys, int64_t count, float *packed) {
  for (int64_t key = 0; key < count; key += kLanes)
    for (int64_t feature = 0; feature < op.size; feature += kLanes)
      transposeSquare(
          [&](int64_t index) {
            return keys + std::min(key + index, count - 1) * op.keyStep + feature;
          },
          packed + key / kBlockKeys * kBlockKeys * roundUp(op.size, kLanes) + feature * kBlockKeys +
              key % kBlockKeys,
          kBlockKeys);
}

/// Rows that lie far apart are not fetched ahead by the processor.
void prefetchRows(const float *rows, int64_t count, int64_t stride, int64_t width) {
  for (int64_t row = 0; row < count; ++row)
    for (int64_t column = 0; column < width; column += kLineWords)
      __builtin_prefetch(rows + row * stride + column, 0, 2);
}

void applyMask(const DenseAttention &op, const portable::Query &own, float *scores) {
  bool selects = op.mask.type == ScalarType::I64;
  // One entry may stand for all keys, and most often changes no score.
  if (op.maskStep == 0 && own.keys > 0 &&
      (portable::read<float, Memory>(op.mask, own.mask) != 0) == selects)
    return;
  if (op.maskStep != 1) {
    for (int64_t key = 0; key < own.keys; ++key)
      scores[key] = own.masked<Memory>(op, key, scores[key]);
  } else if (selects) {
    const int64_t *keeps = reinterpret_cast<const int64_t *>(op.mask.data) + own.mask;
    std::transform(
        scores, scores + own.keys, keeps, scores,
        [other = op.maskedScore](float score, int64_t keep) { return keep ? score : other; });
  } else {
    std::transform(scores, scores + own.keys, floatsOf(op.mask) + own.mask, scores, std::plus());
  }
}

/// Turns the first `count` scores into weights, and returns what their products are divided by.
float weigh(float *scores, int64_t count) {
  Vec highest = splat(-INFINITY), expSum = splat(0);
  for (int64_t key = 0; key < count; key += kLanes)
    highest = hn::Max(highest, load(scores + key));
  float peak = hn::GetLane(hn::MaxOfLanes(Floats(), highest));
  for (int64_t key = 0; key < count; key += kLanes) {
    store(exp(load(scores + key) - splat(peak == -INFINITY ? 0 : peak)), scores + key);
    expSum += load(scores + key);
  }
  return sumOf(expSum) == 0 ? 1 : sumOf(expSum);
}

template <size_t Count>
void attendTile(const DenseAttention &op, portable::Place place, const float *packed,
                float *scores) {
  int64_t &query = place.indices[place.dims - 1], first = query,
          pitch = roundUp(op.keys, kBlockKeys);
  int64_t keys = op.isCausal ? std::min<int64_t>(op.keys, first + Count) : op.keys;
  portable::Query own(op, place);
  std::array<const float *, Count> queries, weights;
  for (size_t i = 0; i < Count; ++i) {
    queries[i] = floatsOf(op.query) + own.query + i * op.query.strides[place.dims - 1];
    weights[i] = scores + i * pitch;
  }
  int64_t step = op.query.strides[place.dims - 1];
  prefetchRows(queries.back() + step, kTileQueries, step, op.size);
  for (int64_t key = 0; key < keys; key += kBlockKeys)
    multiplyRows<float, kWidth>(queries, packed + key * roundUp(op.size, kLanes), kBlockKeys,
                                op.size, [&](size_t i, int64_t at, Vec sums) HWY_ATTR {
                                  store(sums * splat(op.scale), scores + i * pitch + key + at);
                                });
  std::array<float, Count> factors;
  for (size_t i = 0; i < Count; ++i, ++query) {
    portable::Query each(op, place);
    applyMask(op, each, scores + i * pitch);
    std::fill(scores + i * pitch + each.keys, scores + i * pitch + roundUp(keys, kLanes),
              -INFINITY);
    factors[i] = 1 / weigh(scores + i * pitch, keys);
  }
  const float *values = floatsOf(op.value) + own.value;
  int64_t feature = 0;
  auto write = [&](size_t i, int64_t at, Vec sums) HWY_ATTR {
    storeFirst(sums * splat(factors[i]),
               floatsOf(op.out) + own.out + i * op.out.strides[place.dims - 1] + feature + at,
               op.width - feature - at);
  };
  for (; feature + kWidth * kLanes <= op.width; feature += kWidth * kLanes)
    multiplyRows<float, kWidth>(weights, values + feature, op.valueStep, keys, write);
  for (; feature < op.width; feature += 2 * kLanes)
    multiplyRows<float, 2>(weights, values + feature, op.valueStep, keys, write);
}

void runDenseAttention(const DenseAttention &op, ThreadPool &pool) {
  int64_t queries = op.extents.width(), runs = ceilDiv(queries, kTaskQueries);
  int64_t pitch = roundUp(op.keys, kBlockKeys), keyFloats = pitch * roundUp(op.size, kLanes);
  int64_t room = keyFloats + pitch * kTileQueries;
  std::vector<float> scratch(room * pool.size() + 16);
  // Loads that cross cache lines would take twice as long.
  size_t skipped = (0 - reinterpret_cast<uintptr_t>(scratch.data())) % 64 / sizeof(float);
  float *start = &scratch[skipped];
  pool.forEach(op.extents.count() / queries * runs, [&](int64_t task, int thread) {
    float *packed = start + thread * room;
    int64_t first = task % runs * kTaskQueries, end = std::min(queries, first + kTaskQueries);
    portable::Place place(op.extents, task / runs * queries + end - 1);
    portable::Query last(op, place);
    prefetchRows(floatsOf(op.key) + last.key, last.keys, op.keyStep, op.size);
    prefetchRows(floatsOf(op.value) + last.value, last.keys, op.valueStep, op.width);
    packKeys(op, floatsOf(op.key) + last.key, last.keys, packed);
    for (int64_t &query = place.indices[place.dims - 1] = first; query < end; query += kTileQueries)
      withCount<kTileQueries>(end - query, [&](auto count) {
        attendTile<count>(op, place, packed, packed + keyFloats);
      });
  });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runDenseAttention);

void attend(const DenseAttention &kernel, ThreadPool &pool) {
  HWY_DYNAMIC_DISPATCH(runDenseAttention)(kernel, pool);
}

} // namespace kerf::runtime::cpu
#endif
