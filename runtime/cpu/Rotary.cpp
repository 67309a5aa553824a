// Rotary encoding, alone and on the way into the cache.
#include "cpu/Kernels.h"
#include "support/Half.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Rotary.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

void turn(const Rotation &rotation, const float *angles, const float *in, float *out, int64_t width,
          int64_t headSize) {
  int64_t pairs = rotation.pairs;
  for (const float *end = in + width; in < end; in += headSize, out += headSize) {
    for (int64_t i = 0; i < pairs; i += kLanes) {
      Vec cosines = load(angles + i), sines = load(angles + pairs + i);
      Vec x, y;
      if (rotation.isInterleaved) {
        hn::LoadInterleaved2(Floats(), in + 2 * i, x, y);
      } else {
        x = load(in + i);
        y = load(in + pairs + i);
      }
      Vec first = hn::NegMulAdd(y, sines, x * cosines), second = hn::MulAdd(x, sines, y * cosines);
      if (rotation.isInterleaved) {
        std::array<float, 2 * kLanes> both;
        hn::StoreInterleaved2(first, second, Floats(), both.data());
        std::copy_n(both.begin(), 2 * std::min(pairs - i, kLanes), out + 2 * i);
      } else {
        storeFirst(first, out + i, pairs - i);
        storeFirst(second, out + pairs + i, pairs - i);
      }
    }
    std::copy(in + 2 * pairs, in + headSize, out + 2 * pairs);
  }
}

template <typename T>
HWY_INLINE void narrow(const float *from, int64_t count, T *to) {
  if constexpr (std::is_same_v<T, float>)
    std::copy_n(from, count, to);
  else
    for (int64_t i = 0; i < count; ++i)
      to[i].bits = std::is_same_v<T, hwy::bfloat16_t> ? floatToBf16(from[i]) : floatToF16(from[i]);
}

template <typename T>
void storeHead(const Attention &kernel, const float *key, const float *value, int64_t slot, T *keys,
               T *scratch) {
  int64_t size = kernel.headSize;
  if (!kernel.isLatent)
    narrow(value, kernel.valueSize, keys + kPageTokens * size + slot * kernel.valueSize);
  narrow(key, size, cachesRows(kernel) ? keys + slot * size : scratch);
  if (cachesRows(kernel))
    return;
  // So many features lie side by side, but for one that is left over.
  constexpr int kTogether = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  int64_t feature = 0;
#pragma GCC unroll 4
  for (; feature + kTogether <= size; feature += kTogether) {
    std::memcpy(keys + feature * kPageTokens + slot * kTogether, scratch + feature,
                kTogether * sizeof(T));
    asm volatile(""); // As a vector scatter, this loop would be slower.
  }
  if (feature < size)
    keys[feature * kPageTokens + slot] = scratch[feature];
}

void appendRow(const Attention &kernel, const StepView &step, int64_t row, const float *angles,
               float *scratch) {
  int64_t size = kernel.headSize, slot = step.positions[row] / kernel.contextShard.count;
  if (kernel.rotation.pairs)
    turn(kernel.rotation, angles, rowOf(kernel.query, row), rowOf(kernel.out, row),
         kernel.out.width, size);
  for (int64_t head = 0; head * size < kernel.key.width; ++head) {
    turn(kernel.rotation, angles, rowOf(kernel.key, row) + head * size, scratch, size, size);
    withElement(kernel.cacheType, [&]<typename T>(T *) {
      storeHead(kernel, scratch, rowOf(kernel.value, row) + head * kernel.valueSize,
                slot % kPageTokens, HeadPages(kernel, step, row, head).at<T>(slot),
                reinterpret_cast<T *>(scratch + size));
    });
  }
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(turn);
HWY_EXPORT(appendRow);

void run(const Rotary &kernel, const StepView &step, Context &context) {
  context.angles.select(kernel.rotation);
  context.pool.forEach(step.rows, [&](int64_t row, int) {
    HWY_DYNAMIC_DISPATCH(turn)(kernel.rotation, context.angles.of(step, row), rowOf(kernel.in, row),
                               rowOf(kernel.out, row), kernel.out.width, kernel.headSize);
  });
}

void appendToCache(const Attention &kernel, const StepView &step, Context &context) {
  context.angles.select(kernel.rotation);
  // Tokens of one page share cache lines, so one thread takes a run of them.
  context.pool.forEach(ceilDiv(step.rows, kPageTokens), [&](int64_t part, int thread) {
    int64_t end = std::min<int64_t>(step.rows, (part + 1) * kPageTokens);
    for (int64_t row = part * kPageTokens; row < end; ++row)
      HWY_DYNAMIC_DISPATCH(appendRow)(kernel, step, row, context.angles.of(step, row),
                                      context.scratchOf(thread));
  });
}

} // namespace kerf::runtime::cpu
#endif
