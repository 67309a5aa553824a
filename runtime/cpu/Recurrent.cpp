// The kernels that keep a slot. A request's tokens go through a block of its state one after
// another, while that block stays in the first-level cache.
#include "cpu/Kernels.h"
#include "hal/Portable.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Recurrent.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Calls `body(rows, slot, block, thread)` for each request of the step and each of its blocks.
template <typename AnyKernel, typename Body>
void forEachBlock(const AnyKernel &kernel, const StepView &step, int64_t blocks, Context &context,
                  const Body &body) {
  context.pool.forEach((step.singles + step.chunks) * blocks, [&](int64_t task, int thread) {
    Chunk rows = portable::rowsOfRequest(step, static_cast<int>(task / blocks));
    std::byte *slot = kernel.cache + step.stateSlots[rows.firstRow] * kernel.slotBytes();
    body(rows, reinterpret_cast<float *>(slot), task % blocks, thread);
  });
}

constexpr int64_t kBlockChannels = 512;

void convolve(const Convolution &op, const StepView &step, Chunk rows, float *slot, int64_t begin) {
  int64_t width = op.out.width, end = std::min(width, begin + kBlockChannels), reach = op.reach();
  int64_t start = step.positions[rows.firstRow];
  auto kept = [&](int64_t position) { return slot + position % reach * paddedState(width); };
  for (int64_t row = 0; row < rows.rows; ++row) {
    float *out = rowOf(op.out, rows.firstRow + row);
    for (int64_t i = begin; i < end; ++i)
      out[i] = op.bias ? op.bias[i] : 0;
    for (int64_t tap = 0, from = row - reach; tap < op.taps; ++tap, from += op.dilation) {
      if (start + from < 0)
        continue;
      const float *in = from < 0 ? kept(start + from) : rowOf(op.in, rows.firstRow + from);
      for (int64_t i = begin; i < end; i += kLanes)
        storeFirst(hn::MulAdd(load(in + i), load(op.weight + tap * width + i), load(out + i)),
                   out + i, end - i);
    }
  }
  for (int64_t row = std::max<int64_t>(rows.rows - reach, 0); row < rows.rows; ++row)
    std::copy_n(rowOf(op.in, rows.firstRow + row) + begin, end - begin, kept(start + row) + begin);
}

constexpr int kBlockVectors = 4;

/// For `Count` vectors of a head's value from `column` on. `state` has a row of them for each of
/// the key's features.
template <int Count>
void attendLinearly(const Recurrence &op, int64_t row, int64_t head, int64_t column, float *state,
                    float *decays) {
  int64_t size = op.keySize, keyStart = (head + op.headOffset) / op.groupSize * size;
  const float *key = rowOf(op.key, row) + keyStart, *query = rowOf(op.query, row) + keyStart;
  const float *logs = rowOf(op.decay, row), *value = rowOf(op.value, row) + head * op.valueSize;
  if (op.decaysByFeature())
    for (int64_t i = 0; i < size; i += kLanes)
      store(exp(load(logs + head * size + i)), decays + i);
  else
    std::fill_n(decays, size, std::exp(logs[head]));

  std::array<Vec, Count> update, result;
  for (int v = 0; v < Count; ++v) {
    update[v] = loadFirst(value + column + v * kLanes, op.valueSize - column - v * kLanes);
    result[v] = splat(0);
  }
  for (int64_t i = 0; i < size && op.isDelta; ++i)
    for (int v = 0; v < Count; ++v)
      update[v] = hn::NegMulAdd(splat(key[i] * decays[i]), load(state + (i * Count + v) * kLanes),
                                update[v]);
  for (Vec &each : update)
    each *= splat(rowOf(op.gain, row)[head]);
  for (int64_t i = 0; i < size; ++i) {
    Vec decay = splat(decays[i]), written = splat(key[i]), read = splat(query[i]);
    for (int v = 0; v < Count; ++v, state += kLanes) {
      Vec next = hn::MulAdd(written, update[v], decay * load(state));
      store(next, state);
      result[v] = hn::MulAdd(read, next, result[v]);
    }
  }
  float *out = rowOf(op.out, row) + head * op.valueSize;
  for (int v = 0; v < Count; ++v)
    storeFirst(result[v], out + column + v * kLanes, op.valueSize - column - v * kLanes);
}

/// For one vector of channels from `column` on.
void scan(const Recurrence &op, int64_t row, int64_t column, float *state) {
  int64_t left = op.out.width - column;
  const float *key = rowOf(op.key, row), *query = rowOf(op.query, row);
  Vec step = loadFirst(rowOf(op.decay, row) + column, left), result = splat(0);
  Vec update = loadFirst(rowOf(op.gain, row) + column, left) *
               loadFirst(rowOf(op.value, row) + column, left);
  for (int64_t i = 0; i < op.keySize; ++i, state += kLanes) {
    Vec decay = exp(step * loadFirst(op.rates + i * op.out.width + column, left));
    Vec next = hn::MulAdd(splat(key[i]), update, decay * load(state));
    store(next, state);
    result = hn::MulAdd(splat(query[i]), next, result);
  }
  storeFirst(result, rowOf(op.out, row) + column, left);
}

} // namespace

void runConvolution(const Convolution &op, const StepView &step, Context &context) {
  forEachBlock(op, step, ceilDiv(op.out.width, kBlockChannels), context,
               [&](Chunk rows, float *slot, int64_t block, int) {
                 convolve(op, step, rows, slot, block * kBlockChannels);
               });
}

void runRecurrence(const Recurrence &op, const StepView &step, Context &context) {
  // A scan is as one head, in blocks of one vector.
  int64_t width = op.rates ? op.out.width : op.valueSize;
  int64_t most = op.rates ? 1 : kBlockVectors, blocks = ceilDiv(width, most * kLanes);
  auto run = [&](Chunk rows, float *slot, int64_t task, int thread) {
    int64_t head = task / blocks, column = task % blocks * most * kLanes;
    int64_t vectors = std::min(most, ceilDiv(width - column, kLanes));
    float *state = slot + (head * paddedState(width) + column) * op.keySize;
    if (step.positions[rows.firstRow] == 0)
      std::fill_n(state, vectors * kLanes * op.keySize, 0);
    for (int64_t row = rows.firstRow; row < rows.firstRow + rows.rows; ++row) {
      if (op.rates)
        scan(op, row, column, state);
      else
        withCount<kBlockVectors>(vectors, [&](auto count) {
          attendLinearly<count>(op, row, head, column, state, context.scratchOf(thread));
        });
    }
  };
  forEachBlock(op, step, op.out.width / width * blocks, context, run);
}

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runConvolution);
HWY_EXPORT(runRecurrence);

void run(const Convolution &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runConvolution)(kernel, step, context);
}

void run(const Recurrence &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runRecurrence)(kernel, step, context);
}

} // namespace kerf::runtime::cpu
#endif
