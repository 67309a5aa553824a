// Norms and elementwise functions.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Rowwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Adds up `add(x, sum)` over a row less `mean`, in several sums that need not wait for each other.
template <typename Add>
HWY_INLINE float accumulate(const float *in, int64_t size, Vec mean, const Add &add) {
  std::array<Vec, 4> sums;
  sums.fill(splat(0));
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v)
      sums[v] = add(load(in + i + v * kLanes) - mean, sums[v]);
  }
  for (; i < size; i += kLanes)
    sums[0] = add(
        hn::IfThenElseZero(hn::FirstN(Floats(), std::min(size - i, kLanes)), load(in + i) - mean),
        sums[0]);
  return sumOf((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

float sumOfSquares(const float *in, int64_t size, Vec mean) {
  return accumulate(in, size, mean, [](Vec x, Vec sum) HWY_ATTR { return hn::MulAdd(x, x, sum); });
}

void normalize(const Norm &kernel, int64_t row, const float *in, float *out) {
  int64_t size = kernel.size;
  Vec mean = splat(0);
  if (kernel.centered)
    mean = splat(accumulate(in, size, mean, [](Vec x, Vec sum) HWY_ATTR { return x + sum; }) /
                 static_cast<float>(size));
  float variance = kernel.squares
                       ? *rowOf(kernel.squares, row) / static_cast<float>(kernel.squaresSize)
                       : sumOfSquares(in, size, mean) / static_cast<float>(size);
  Vec scale = splat(1 / std::sqrt(variance + kernel.epsilon)), one = splat(kernel.plusOne);
  const auto *weight = reinterpret_cast<const float *>(kernel.weight),
             *bias = reinterpret_cast<const float *>(kernel.bias);
  fillRow(out, size, [=](int64_t i) HWY_ATTR {
    Vec x = (load(in + i) - mean) * scale;
    if (weight)
      x *= load(weight + i) + one;
    return bias ? x + load(bias + i) : x;
  });
}

/// Adds the terms in their order, and then the residual.
void addTerms(const Norm &kernel, int64_t row) {
  int64_t stride = kernel.in.stride, count = kernel.terms ? kernel.termCount : 1;
  const std::byte *own = kernel.in.data, *const *terms = kernel.terms ? kernel.terms : &own;
  const float *residual = rowOf(kernel.residual, row);
  fillRow(rowOf(kernel.sum, row), kernel.out.width, [=](int64_t i) HWY_ATTR {
    auto read = [&](int64_t index) HWY_ATTR {
      return load(reinterpret_cast<const float *>(terms[index]) + row * stride + i);
    };
    Vec x = read(0);
    for (int64_t index = 1; index < count; ++index)
      x += read(index);
    return x + load(residual + i);
  });
}

void normalizeRow(const Norm &kernel, int64_t row) {
  if (kernel.residual)
    addTerms(kernel, row);
  const float *in = rowOf(kernel.residual ? kernel.sum : kernel.in, row);
  for (int64_t first = 0; first < kernel.out.width; first += kernel.size)
    normalize(kernel, row, in + first, rowOf(kernel.out, row) + first);
}

void runSumSquares(const SumSquares &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(kernel.out.rows(step), kernel.in.width, [&](int64_t row) {
    *rowOf(kernel.out, row) = sumOfSquares(rowOf(kernel.in, row), kernel.in.width, splat(0));
  });
}

int32_t findBestIn(const float *values, int64_t count) {
  // The maximum of each run first, so that only one run is searched for its place.
  constexpr int64_t kRun = 512;
  Vec zeros = splat(0);
  float peak = -INFINITY;
  int64_t start = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec highest = splat(-INFINITY);
    for (int64_t i = first; i < std::min(first + kRun, count); i += kLanes) {
      Vec x = hn::IfThenElse(hn::FirstN(Floats(), std::min(count - i, kLanes)), load(values + i),
                             splat(values[i]));
      highest = hn::Max(highest, x);
      zeros = hn::MulAdd(x, splat(0), zeros); // It stays 0 only for finite numbers.
    }
    if (float own = hn::GetLane(hn::MaxOfLanes(Floats(), highest)); own > peak) {
      peak = own;
      start = first;
    }
  }
  if (!hn::AllTrue(Floats(), zeros == splat(0)))
    return kNotFinite;
  return static_cast<int32_t>(std::find(values + start, values + count, peak) - values);
}

float weighAll(const float *logits, int64_t count, Weighing how, float *to) {
  Vec sums = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec own = load(logits + i), weights = exp((own - splat(how.peak)) / splat(how.temperature));
    auto isKept = hn::And(own >= splat(how.floor), weights >= splat(how.least));
    weights = hn::IfThenElseZero(hn::And(isKept, hn::FirstN(Floats(), std::min(count - i, kLanes))),
                                 weights);
    sums += weights;
    if (to)
      store(weights, to + i);
  }
  return sumOf(sums);
}

void addScaledRow(const float *values, float factor, float *to, int64_t count) {
  fillRow(to, count, [=](int64_t i) HWY_ATTR {
    return hn::MulAdd(load(values + i), splat(factor), load(to + i));
  });
}

template <Function Activation>
void mapRow(const Elementwise &kernel, int64_t row) {
  int64_t period = kernel.other ? kernel.other.width : kernel.out.width;
  const float *other = kernel.other ? rowOf(kernel.other, row) : nullptr;
  for (int64_t first = 0; first < kernel.out.width; first += period) {
    const float *in = rowOf(kernel.in, row) + first;
    float *out = rowOf(kernel.out, row) + first;
    const Vec scale = splat(kernel.scale);
    // In one pass, the chain of dependent operations would be too long to overlap with the next.
    if (Activation == Function::Gelu)
      fillRow(out, period, [=](int64_t i) HWY_ATTR { return logOfTail(load(in + i) * scale); });
    fillRow(out, period, [=, combine = kernel.combine](int64_t i) HWY_ATTR {
      Vec x = load(in + i) * scale;
      x = Activation == Function::Gelu ? gelu(x, load(out + i)) : apply(Activation, x);
      return combine == Combine::Add   ? x + load(other + i)
             : combine == Combine::Mul ? x * load(other + i)
                                       : x;
    });
  }
}

using RowMap = void (*)(const Elementwise &, int64_t);

RowMap rowMapOf(Function function) {
  constexpr int kFunctions = static_cast<int>(Function::Sigmoid) + 1;
  RowMap map = nullptr;
  withCount<kFunctions>(static_cast<int>(function) + 1,
                        [&](auto number) { map = mapRow<static_cast<Function>(number - 1)>; });
  return map;
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(normalizeRow);

void run(const Norm &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width,
                          [&](int64_t row) { HWY_DYNAMIC_DISPATCH(normalizeRow)(kernel, row); });
}

HWY_EXPORT(runSumSquares);
HWY_EXPORT(findBestIn);

int32_t findBest(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(findBestIn)(values.data(), std::ssize(values));
}

void run(const SumSquares &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runSumSquares)(kernel, step, context);
}

HWY_EXPORT(weighAll);

float weigh(std::span<const float> logits, Weighing how, float *to) {
  return HWY_DYNAMIC_DISPATCH(weighAll)(logits.data(), std::ssize(logits), how, to);
}

HWY_EXPORT(addScaledRow);

void addScaled(const float *values, float factor, float *to, int64_t count) {
  HWY_DYNAMIC_DISPATCH(addScaledRow)(values, factor, to, count);
}

HWY_EXPORT(rowMapOf);

void run(const Elementwise &kernel, const StepView &step, Context &context) {
  auto map = HWY_DYNAMIC_DISPATCH(rowMapOf)(kernel.function);
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width,
                          [&](int64_t row) { map(kernel, row); });
}

std::optional<Producer> Producer::of(const Kernel &kernel) {
  Producer own;
  auto add = [&](const View &operand) {
    if (operand.stride > 0 && own.count < kMostOperands)
      own.operands[own.count++] = operand;
  };
  if (const auto *norm = std::get_if<Norm>(&kernel)) {
    own.run = [norm](int64_t row) { HWY_DYNAMIC_DISPATCH(normalizeRow)(*norm, row); };
    for (const View &operand : {norm->out, norm->sum == norm->out ? View() : norm->sum,
                                norm->residual, norm->terms ? View() : norm->in})
      add(operand);
    for (const std::byte *term : std::span(norm->terms, norm->termCount))
      add({const_cast<std::byte *>(term), norm->in.stride, norm->in.width});
  } else if (const auto *each = std::get_if<Elementwise>(&kernel)) {
    own.run = [each, map = HWY_DYNAMIC_DISPATCH(rowMapOf)(each->function)](int64_t row) {
      map(*each, row);
    };
    for (const View &operand : {each->out, each->in, each->other})
      add(operand);
  }
  return own.run ? std::optional(own) : std::nullopt;
}

} // namespace kerf::runtime::cpu
#endif
