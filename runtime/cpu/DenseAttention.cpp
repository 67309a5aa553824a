// Attention without a cache, a query at a time.
#include "cpu/Tensors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/DenseAttention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

float *floatsOf(const Strided &tensor) { return reinterpret_cast<float *>(tensor.data); }

/// Writes the keys' weights, and returns their sum.
float weigh(const DenseAttention &op, const portable::Query &own, float *weights) {
  const float *query = floatsOf(op.query) + own.query;
  float peak = -INFINITY;
  for (int64_t index = 0; index < own.keys; ++index) {
    const float *key = floatsOf(op.key) + own.key + index * op.keyStep;
    Vec products = splat(0);
    for (int64_t at = 0; at < op.size; at += kLanes)
      products = hn::MulAdd(loadFirst(query + at, op.size - at), loadFirst(key + at, op.size - at),
                            products);
    weights[index] = own.score<Memory>(op, index, sumOf(products));
    peak = std::max(peak, weights[index]);
  }
  std::fill_n(weights + own.keys, kLanes, -INFINITY);
  Vec expSum = splat(0);
  for (int64_t index = 0; index < own.keys; index += kLanes) {
    store(exp(load(weights + index) - splat(peak == -INFINITY ? 0 : peak)), weights + index);
    expSum += load(weights + index);
  }
  return sumOf(expSum);
}

void runDenseAttention(const DenseAttention &op, ThreadPool &pool) {
  constexpr int64_t kRun = 16;
  int64_t room = op.keys + kLanes, count = op.extents.count();
  std::vector<float> scratch(room * pool.size());
  pool.forEach(ceilDiv(count, kRun), [&](int64_t task, int thread) {
    float *weights = &scratch[thread * room];
    for (int64_t number = task * kRun; number < std::min(count, (task + 1) * kRun); ++number) {
      portable::Query own(op, {op.extents, number});
      float expSum = weigh(op, own, weights);
      Vec norm = splat(expSum == 0 ? 0 : 1 / expSum);
      for (int64_t at = 0; at < op.width; at += 2 * kLanes) {
        const float *value = floatsOf(op.value) + own.value + at;
        Vec low = splat(0), high = splat(0);
        for (int64_t index = 0; index < own.keys; ++index, value += op.valueStep) {
          low = hn::MulAdd(splat(weights[index]), load(value), low);
          high = hn::MulAdd(splat(weights[index]), load(value + kLanes), high);
        }
        storeFirst(low * norm, floatsOf(op.out) + own.out + at, op.width - at);
        storeFirst(high * norm, floatsOf(op.out) + own.out + at + kLanes, op.width - at - kLanes);
      }
    }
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
