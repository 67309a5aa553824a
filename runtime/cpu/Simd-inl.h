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

/// Highway's Exp is defined only for results that fit; this one also keeps a NaN.
HWY_INLINE Vec exp(Vec x) {
  Vec bounded = hn::Exp(Floats(), hn::Min(hn::Max(x, splat(-87)), splat(88)));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(x < splat(-87), bounded));
}

HWY_INLINE Vec tanh(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), x,
                        hn::Tanh(Floats(), hn::Min(hn::Max(x, splat(-20)), splat(20))));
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
