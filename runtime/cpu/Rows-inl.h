// Products of several queries with keys that lie anywhere, each as one row. Like Simd-inl.h, it is
// included once for every instruction set.
#if defined(KERF_CPU_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_ROWS_INL_H
#undef KERF_CPU_ROWS_INL_H
#else
#define KERF_CPU_ROWS_INL_H
#endif

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

/// One pass multiplies this many queries by this many keys.
constexpr int kPassQueries = kHas32Registers ? 4 : 2, kPassKeys = 4;
/// A list of rows has this many more, which are prefetched.
constexpr int64_t kRowsAhead = 8;

template <typename T>
constexpr bool kLoadsPairs = std::is_same_v<T, hwy::bfloat16_t>;

/// Vector `index` of a row. Of bf16, each two have the even and the odd features of their run.
template <typename T>
HWY_INLINE Vec loadOfRow(const T *row, int index) {
  return kLoadsPairs<T> ? loadHalves(row + index / 2 * 2 * kLanes, index % 2)
                        : load(row + index * kLanes);
}

inline int64_t paddedRow(int64_t size) { return roundUp(size, 2 * kLanes); }

/// Copies a query in the order of `loadOfRow`, with zeros after it.
template <typename T>
void arrangeQuery(const float *query, int64_t size, float scale, float *to) {
  for (int64_t feature = 0; feature < size; feature += 2 * kLanes) {
    Vec first = loadFirst(query + feature, size - feature) * splat(scale);
    Vec second = loadFirst(query + feature + kLanes, size - feature - kLanes) * splat(scale);
    store(first, to + feature);
    store(second, to + feature + kLanes);
    if (kLoadsPairs<T>) {
      hn::LoadInterleaved2(Floats(), to + feature, first, second);
      store(first, to + feature);
      store(second, to + feature + kLanes);
    }
  }
}

/// Stores the sum of each one's lanes.
HWY_INLINE void storeSums(const std::array<Vec, kPassKeys> &sums, float *to) {
#if HWY_TARGET == HWY_SCALAR
  std::ranges::transform(sums, to, sumOf);
#else
  auto mix = [](Vec a, Vec b) HWY_ATTR {
    return hn::InterleaveLower(Floats(), a, b) + hn::InterleaveUpper(Floats(), a, b);
  };
  auto fold = [&]<typename Tag>(auto &again, Tag tag, hn::Vec<Tag> all) HWY_ATTR -> void {
    if constexpr (hn::MaxLanes(Tag()) == kPassKeys)
      hn::StoreU(all, tag, to);
    else
      again(again, hn::Half<Tag>(), hn::LowerHalf(all) + hn::UpperHalf(hn::Half<Tag>(), all));
  };
  fold(fold, Floats(), mix(mix(sums[0], sums[2]), mix(sums[1], sums[3])));
#endif
}

/// Writes the products of `Count` arranged queries with `keys` rows, rounded up to a whole pass.
/// Each query's are `pitch` after those of the one before.
template <typename T, int Count>
HWY_NOINLINE void scoreRows(const float *queries, int64_t size, const T *const *rows, int64_t keys,
                            float *scores, int64_t pitch) {
  int64_t stride = paddedRow(size);
  for (int64_t first = 0; first < keys; first += kPassKeys, rows += kPassKeys) {
    std::array<std::array<Vec, kPassKeys>, Count> sums;
    for (auto &own : sums)
      own.fill(splat(0));
    // What follows a row may be NaN, so the last run leaves it out.
    auto addRun = [&](int64_t feature, bool isCut) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Vec places = kLoadsPairs<T> ? hn::MulAdd(hn::Iota(Floats(), 0), splat(2), splat(half == 1))
                                    : hn::Iota(Floats(), half * kLanes);
        std::array<Vec, kPassKeys> features;
#pragma GCC unroll 4
        for (int key = 0; key < kPassKeys; ++key) {
          if (half * kLanes * sizeof(T) % 64 == 0)
            __builtin_prefetch(rows[key + kRowsAhead] + feature + half * kLanes, 0, 2);
          features[key] = loadOfRow(rows[key] + feature, half);
          if (isCut)
            features[key] = hn::IfThenElseZero(places < splat(static_cast<float>(size - feature)),
                                               features[key]);
        }
#pragma GCC unroll 4
        for (int i = 0; i < Count; ++i) {
          Vec query = load(queries + i * stride + feature + half * kLanes);
#pragma GCC unroll 4
          for (int key = 0; key < kPassKeys; ++key)
            sums[i][key] = hn::MulAdd(query, features[key], sums[i][key]);
        }
      }
    };
    int64_t feature = 0;
#pragma GCC unroll 1
    for (; feature + 2 * kLanes <= size; feature += 2 * kLanes)
      addRun(feature, false);
    if (feature < size)
      addRun(feature, true);
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i)
      storeSums(sums[i], scores + i * pitch + first);
  }
}

/// The same for any number of queries.
template <typename T>
void scoreRows(const float *queries, int64_t count, int64_t size, const T *const *rows,
               int64_t keys, float *scores, int64_t pitch) {
  for (int64_t first = 0; first < count; first += kPassQueries)
    withCount<kPassQueries>(count - first, [&](auto some) {
      scoreRows<T, some>(queries + first * paddedRow(size), size, rows, keys,
                         scores + first * pitch, pitch);
    });
}

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
