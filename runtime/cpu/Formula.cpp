// Fused elementwise formulas, and sums of consecutive elements.
#include "cpu/Tensors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Formula.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Each step runs over so many places before the next, so that choosing it costs little.
constexpr int64_t kTile = 256;
using Operands = std::array<const float *, 3>;

template <typename Compute>
HWY_INLINE void eachVector(const Operands &in, float *out, int64_t count, const Compute &compute) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(compute(load(in[0] + i), load(in[1] + i), load(in[2] + i)), out + i);
}

/// NaN wins, as in PyTorch.
HWY_INLINE Vec unlessNan(Vec a, Vec b, Vec result) {
  return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), a + b, result);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a whole expression
#define KERF_VECTORS(expression)                                                                   \
  eachVector(in, out, count, [&](Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) HWY_ATTR { \
    return expression;                                                                             \
  });                                                                                              \
  return

// clang-format off
void runStep(MapFunction function, const Operands &in, float *out, int64_t count) {
  using enum MapFunction;
  if (function >= Silu) {
    auto activation = static_cast<Function>(static_cast<int>(function) - static_cast<int>(Silu) + 1);
    KERF_VECTORS(apply(activation, a));
  }
  switch (function) {
  case Convert: KERF_VECTORS(a);
  case Neg: KERF_VECTORS(hn::Neg(a));
  case Abs: KERF_VECTORS(hn::Abs(a));
  case Sqrt: KERF_VECTORS(hn::Sqrt(a));
  case Rsqrt: KERF_VECTORS(splat(1) / hn::Sqrt(a));
  // In halves, which reach to where f32 itself ends.
  case Exp: KERF_VECTORS(exp(a * splat(0.5F)) * exp(a * splat(0.5F)));
  case Expm1: KERF_VECTORS(hn::IfThenElse(hn::Abs(a) < splat(1), hn::Expm1(Floats(), a), exp(a * splat(0.5F)) * exp(a * splat(0.5F)) - splat(1)));
  case Add: KERF_VECTORS(a + b);
  case Sub: KERF_VECTORS(a - b);
  case Mul: KERF_VECTORS(a * b);
  case Div: KERF_VECTORS(a / b);
  case Min: KERF_VECTORS(unlessNan(a, b, hn::Min(a, b)));
  case Max: KERF_VECTORS(unlessNan(a, b, hn::Max(a, b)));
  case Lt: KERF_VECTORS(hn::IfThenElseZero(a < b, splat(1)));
  case Le: KERF_VECTORS(hn::IfThenElseZero(a <= b, splat(1)));
  case Select: KERF_VECTORS(hn::IfThenElse(a == splat(0), c, b));
  default: break;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::array x{in[0][i], in[1][i], in[2][i]};
    out[i] = portable::apply(function, x.data(), {});
  }
}
// clang-format on
#undef KERF_VECTORS

void evaluateRow(const Formula &kernel, const portable::Place &place, int64_t width) {
  constexpr int kValues = kMaxFormulaInputs + kMaxFormulaSteps;
  HWY_ALIGN std::array<std::array<float, kTile>, kValues> scratch;
  std::array<const float *, kValues> values;
  int last = place.dims - 1;
  for (int64_t first = 0; first < width; first += kTile) {
    int64_t count = std::min(kTile, width - first), padded = roundUp(count, kLanes);
    for (int index = 0; index < kernel.inputs; ++index) {
      const Strided &in = kernel.in[index];
      int64_t step = in.strides[last], start = place.offsetIn(in) + first * step;
      float *own = scratch[index].data();
      values[index] = own;
      if (step == 0) {
        std::fill_n(own, first == 0 ? padded : 0, portable::read<float, Memory>(in, start));
      } else if (step == 1 && in.type == ScalarType::F32) {
        values[index] = reinterpret_cast<const float *>(in.data) + start;
      } else {
        for (int64_t i = 0; i < padded; ++i)
          own[i] = i < count ? portable::read<float, Memory>(in, start + i * step) : 0;
      }
    }
    float *result = nullptr;
    for (int index = 0; index < kernel.count; ++index) {
      const auto &[function, operands] = kernel.steps[index];
      values[kernel.inputs + index] = result = scratch[kernel.inputs + index].data();
      runStep(function, {values[operands[0]], values[operands[1]], values[operands[2]]}, result,
              padded);
    }
    int64_t step = kernel.out.strides[last], start = place.offsetIn(kernel.out) + first * step;
    if (step == 1 && kernel.out.type == ScalarType::F32)
      std::copy_n(result, count, reinterpret_cast<float *>(kernel.out.data) + start);
    else
      for (int64_t i = 0; i < count; ++i)
        portable::write<Memory>(kernel.out, start + i * step, result[i]);
  }
}

float addUp(const float *values, int64_t count) {
  Vec sum = splat(0);
  for (int64_t i = 0; i < count; i += kLanes)
    sum += loadFirst(values + i, count - i);
  return sumOf(sum);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(evaluateRow);
HWY_EXPORT(addUp);

void evaluate(const Formula &kernel, const portable::Place &place, int64_t width) {
  HWY_DYNAMIC_DISPATCH(evaluateRow)(kernel, place, width);
}

float sumFloats(const float *values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(addUp)(values, count);
}

} // namespace kerf::runtime::cpu
#endif
