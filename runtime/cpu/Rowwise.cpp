// Norms and elementwise functions.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Rowwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

float sumOfSquares(const float *in, int64_t size, Vec mean) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec x =
        hn::IfThenElseZero(hn::FirstN(Floats(), std::min(size - i, kLanes)), load(in + i) - mean);
    squares = hn::MulAdd(x, x, squares);
  }
  return sumOf(squares);
}

void normalize(const Norm &kernel, int64_t row, const float *in, float *out) {
  int64_t size = kernel.size;
  Vec mean = splat(0);
  if (kernel.centered) {
    for (int64_t i = 0; i < size; i += kLanes)
      mean += loadFirst(in + i, size - i);
    mean = splat(sumOf(mean) / static_cast<float>(size));
  }
  float variance = kernel.squares
                       ? *rowOf(kernel.squares, row) / static_cast<float>(kernel.squaresSize)
                       : sumOfSquares(in, size, mean) / static_cast<float>(size);
  Vec scale = splat(1 / std::sqrt(variance + kernel.epsilon));
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec x = (load(in + i) - mean) * scale;
    if (kernel.weight)
      x *= load(reinterpret_cast<const float *>(kernel.weight) + i) + splat(kernel.plusOne);
    if (kernel.bias)
      x += load(reinterpret_cast<const float *>(kernel.bias) + i);
    storeFirst(x, out + i, size - i);
  }
}

void normalizeRow(const Norm &kernel, int64_t row) {
  int64_t width = kernel.out.width;
  const float *in = rowOf(kernel.in, row);
  if (kernel.residual) {
    auto termOf = [&](int64_t index) {
      return reinterpret_cast<const float *>(kernel.terms[index]) + row * kernel.in.stride;
    };
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec x = load((kernel.terms ? termOf(0) : in) + i);
      for (int64_t index = 1; index < kernel.termCount; ++index)
        x += load(termOf(index) + i);
      storeFirst(x + load(rowOf(kernel.residual, row) + i), rowOf(kernel.sum, row) + i, width - i);
    }
    in = rowOf(kernel.sum, row);
  }
  for (int64_t first = 0; first < width; first += kernel.size)
    normalize(kernel, row, in + first, rowOf(kernel.out, row) + first);
}

void runNorm(const Norm &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width,
                          [&](int64_t row) { normalizeRow(kernel, row); });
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
  for (int64_t i = 0; i < count; i += kLanes)
    storeFirst(hn::MulAdd(load(values + i), splat(factor), load(to + i)), to + i, count - i);
}

void mapRow(const Elementwise &kernel, int64_t row) {
  int64_t period = kernel.other ? kernel.other.width : kernel.out.width;
  for (int64_t first = 0; first < kernel.out.width; first += period) {
    const float *in = rowOf(kernel.in, row) + first;
    for (int64_t i = 0; i < period; i += kLanes) {
      Vec x = apply(kernel.function, load(in + i) * splat(kernel.scale));
      if (kernel.combine == Combine::Add)
        x += load(rowOf(kernel.other, row) + i);
      else if (kernel.combine == Combine::Mul)
        x *= load(rowOf(kernel.other, row) + i);
      storeFirst(x, rowOf(kernel.out, row) + first + i, period - i);
    }
  }
}

void runElementwise(const Elementwise &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width,
                          [&](int64_t row) { mapRow(kernel, row); });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runNorm);

void run(const Norm &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runNorm)(kernel, step, context);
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

HWY_EXPORT(runElementwise);

void run(const Elementwise &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runElementwise)(kernel, step, context);
}

} // namespace kerf::runtime::cpu
#endif
