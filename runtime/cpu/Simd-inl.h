// Vector helpers. Highway compiles each file that includes this once for every instruction set, so
// the guard toggles instead of holding.
#if defined(KERF_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_SIMD_INL_H
#undef KERF_CPU_SIMD_INL_H
#else
#define KERF_CPU_SIMD_INL_H
#endif

#include "cpu/Kernels.h"

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vec = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec load(const float *from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec values, float *to) { hn::StoreU(values, Floats(), to); }
HWY_INLINE float sumOf(Vec values) { return hn::GetLane(hn::SumOfLanes(Floats(), values)); }

HWY_INLINE Vec load(const hwy::bfloat16_t *from) {
  return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<hwy::bfloat16_t, Floats>(), from));
}

HWY_INLINE Vec load(const hwy::float16_t *from) {
  return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), from));
}

/// Of words that each hold two bf16, the first or the second.
HWY_INLINE Vec loadHalves(const void *from, int half) {
  hn::RebindToUnsigned<Floats> words;
  auto pairs = hn::LoadU(words, static_cast<const uint32_t *>(from));
  return hn::BitCast(Floats(), half == 0 ? hn::ShiftLeft<16>(pairs)
                                         : hn::And(pairs, hn::Set(words, 0xffff0000)));
}

/// The first `count` lanes, and zeros. Device memory has slack, so reading on is safe.
HWY_INLINE Vec loadFirst(const float *from, int64_t count) {
  return count >= kLanes
             ? load(from)
             : hn::IfThenElseZero(hn::FirstN(Floats(), std::max<int64_t>(count, 0)), load(from));
}

HWY_INLINE void storeFirst(Vec values, float *to, int64_t count) {
  if (count >= kLanes) {
    store(values, to);
    return;
  }
  std::array<float, kLanes> lanes;
  store(values, lanes.data());
  std::copy_n(lanes.begin(), std::max<int64_t>(count, 0), to);
}

HWY_INLINE void prefetchToWrite(const float *line) {
#if HWY_TARGET == HWY_AVX3 // Its compiler flags leave this instruction out.
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// Writes `vectorAt(i)` at each place i where a vector starts, and nothing past `count`.
template <typename VectorAt>
HWY_INLINE void fillRow(float *to, int64_t count, const VectorAt &vectorAt) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(vectorAt(i), to + i);
  if (i < count)
    storeFirst(vectorAt(i), to + i, count - i);
}

/// Writes a square of kLanes words from each of `rowOf(index)` as columns, in rows `stride` apart.
template <typename RowOf>
HWY_INLINE void transposeSquare(const RowOf &rowOf, float *to, int64_t stride) {
  std::array<Vec, kLanes> rows;
  HWY_ALIGN std::array<float, kLanes * kLanes> zipped;
#pragma GCC unroll 16
  for (int64_t index = 0; index < kLanes; ++index)
    rows[index] = load(rowOf(index));
  // Each perfect shuffle moves one bit of the row's number to the column's.
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int64_t index = 0; index < kLanes / 2; ++index)
      hn::StoreInterleaved2(rows[index], rows[index + kLanes / 2], Floats(),
                            &zipped[2 * index * kLanes]);
#pragma GCC unroll 16
    for (int64_t index = 0; index < kLanes; ++index)
      rows[index] = load(&zipped[index * kLanes]);
  }
#pragma GCC unroll 16
  for (int64_t index = 0; index < kLanes; ++index)
    store(rows[index], to + index * stride);
}

/// 0 below -87, and capped at that of 88. That narrow range makes it half the work of Highway's
/// Exp, at an error of about 1e-7. It keeps a NaN.
HWY_INLINE Vec exp(Vec x) {
  // Adding this rounds to a whole number n, and leaves the exponent of 2^n in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  Vec capped = hn::IfThenElse(x > splat(88), splat(88), x);
  Vec shifted = hn::MulAdd(capped, splat(std::numbers::log2e_v<float>), rounder);
  // ln 2 in two parts, the first so short that its product with n is exact.
  Vec rest = hn::NegMulAdd(shifted - rounder, splat(0.693359375F), capped);
  rest = hn::MulAdd(shifted - rounder, splat(2.12194440e-4F), rest);
  Vec series = splat(1.0F / 5040);
#pragma GCC unroll 7
  for (float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F})
    series = hn::MulAdd(series, rest, splat(1 / factorial));
  Vec power = hn::BitCast(Floats(),
                          hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
  return hn::IfThenZeroElse(x < splat(-87), series * power);
}

HWY_INLINE Vec tanh(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), x,
                        hn::Tanh(Floats(), hn::Min(hn::Max(x, splat(-20)), splat(20))));
}

/// Of whole vectors. A `cap` of 0 is none.
HWY_INLINE void applySoftCap(float *scores, int64_t count, float cap) {
  for (int64_t key = 0; key < count && cap != 0; key += kLanes)
    store(tanh(load(scores + key) * splat(1 / cap)) * splat(cap), scores + key);
}

/// 0 where `exp` is capped, since a SiLU would multiply what is left by a huge number.
HWY_INLINE Vec sigmoid(Vec x) {
  return hn::IfThenZeroElse(x < splat(-88), splat(1) / (splat(1) + exp(hn::Neg(x))));
}

/// 2^x for x <= 0. The other arguments are the coefficients of a fit of 2^r from 0 to 1, highest
/// first, without the constant, which is 1. It keeps a NaN.
template <typename... Terms>
HWY_INLINE Vec exp2(Vec x, [[maybe_unused]] float first, [[maybe_unused]] Terms... terms) {
#if HWY_TARGET == HWY_AVX3
  Vec power = hn::Max(splat(-200), x), rest = power - hn::Floor(power), series = splat(first);
  ((series = hn::MulAdd(series, rest, splat(terms))), ...);
  return {_mm512_scalef_ps(hn::MulAdd(series, rest, splat(1)).raw, power.raw)};
#else
  return exp(x * splat(std::numbers::ln2_v<float>));
#endif
}

/// With an error of 1e-4, which rounding to bf16 hides.
HWY_INLINE Vec coarseExp(Vec x) {
  return exp2(x * splat(std::numbers::log2e_v<float>), 0.07706704F, 0.22764499F, 0.69511679F);
}

/// The binary logarithm of the normal distribution's tail beyond |x|: a minimax fit from 0 to 6,
/// which keeps falling after that. The tail is then within 2e-7.
HWY_INLINE Vec logOfTail(Vec x) {
  Vec series = splat(-1.58518755e-6F);
#pragma GCC unroll 8
  for (float term : {2.49976741e-5F, -1.20762672e-4F, -2.8768272e-4F, 7.25065421e-3F,
                     -5.26192206e-2F, -0.459169342F, -1.15110989F, -0.999999917F})
    series = hn::MulAdd(series, hn::Abs(x), splat(term));
  return series;
}

HWY_INLINE Vec gelu(Vec x, Vec logOfItsTail) {
  Vec tail =
      exp2(logOfItsTail, 1.86713021e-3F, 9.01703002e-3F, 5.57999133e-2F, 0.24016445F, 0.693151312F);
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Vec apply(Function function, Vec x) {
  switch (function) {
  case Function::Identity:
    break;
  case Function::Silu:
    return x * sigmoid(x);
  case Function::Gelu:
    return gelu(x, logOfTail(x));
  case Function::GeluTanh: // (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * sigmoid(x * hn::MulAdd(x * x, splat(0.0713548163F), splat(1.5957691216F)));
  case Function::Relu:
    return hn::IfThenZeroElse(x < splat(0), x);
  case Function::Tanh:
    return tanh(x);
  case Function::Sigmoid:
    return sigmoid(x);
  }
  return x;
}

/// Calls `body` with a null pointer to the element type.
template <typename Body>
HWY_INLINE void withElement(DType type, const Body &body) {
  if (type == DType::F32)
    body(static_cast<float *>(nullptr));
  else if (type == DType::BF16)
    body(static_cast<hwy::bfloat16_t *>(nullptr));
  else
    body(static_cast<hwy::float16_t *>(nullptr));
}

/// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, typename Body>
HWY_INLINE void withCount(int64_t count, const Body &body) {
  if constexpr (Most > 1) {
    if (count < Most) {
      withCount<Most - 1>(count, body);
      return;
    }
  }
  body(std::integral_constant<int, Most>());
}

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
