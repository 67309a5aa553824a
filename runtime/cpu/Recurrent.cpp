// The kernels that keep a slot. A request's tokens go through a block of its state, singly or in
// chunks, while that block stays in the first-level cache.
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
    fillRow(out + begin, end - begin, [bias = op.bias, begin](int64_t i) HWY_ATTR {
      return bias ? load(bias + begin + i) : splat(0);
    });
    for (int64_t tap = 0, from = row - reach; tap < op.taps; ++tap, from += op.dilation) {
      if (start + from < 0)
        continue;
      const float *in = from < 0 ? kept(start + from) : rowOf(op.in, rows.firstRow + from);
      fillRow(out + begin, end - begin, [=, weight = op.weight + tap * width](int64_t i) HWY_ATTR {
        return hn::MulAdd(load(in + begin + i), load(weight + begin + i), load(out + begin + i));
      });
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

/// kChunkTokens tokens of one head. What each reads of the state before the chunk does not depend
/// on the others, so they share one pass over the state to read it, and one to update it.
template <bool IsDelta>
class RecurrenceChunk {
public:
  RecurrenceChunk(const Recurrence &op, int64_t row, int64_t head, float *scratch)
      : op(op), row(row), head(head), pitch(paddedState(op.keySize)), scratch(scratch) {
    int64_t size = op.keySize, keyStart = (head + op.headOffset) / op.groupSize * size;
    std::array<float, kChunkTokens> ofHead{};
    for (int t = 0; t < kChunkTokens && !op.decaysByFeature(); ++t)
      ofHead[t] = std::exp(rowOf(op.decay, row + t)[head]);
    std::array<std::array<Vec, kChunkTokens>, kChunkTokens> sums;
    for (auto &own : sums)
      own.fill(splat(0));
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec total = splat(1);
      std::array<Vec, kChunkTokens> written;
#pragma GCC unroll 4
      for (int t = 0; t < kChunkTokens; ++t) {
        Vec key = loadFirst(rowOf(op.key, row + t) + keyStart + i, size - i);
        Vec query = loadFirst(rowOf(op.query, row + t) + keyStart + i, size - i);
        Vec decay = op.decaysByFeature()
                        ? exp(loadFirst(rowOf(op.decay, row + t) + head * size + i, size - i))
                        : splat(ofHead[t]);
        total *= decay;
        store(query * total, array(kQueries + t) + i);
        store(key * total, array(kKeys + t) + i);
        written[t] = key;
#pragma GCC unroll 4
        for (int s = 0; s <= t; ++s) {
          if (s < t)
            written[s] *= decay;
          if (s < t && IsDelta)
            sums[s][t] = hn::MulAdd(key, written[s], sums[s][t]);
          sums[t][s] = hn::MulAdd(query, written[s], sums[t][s]);
        }
      }
      store(total, array(kTotal) + i);
      for (int s = 0; s < kChunkTokens; ++s)
        store(written[s], array(kWritten + s) + i);
    }
    for (int t = 0; t < kChunkTokens; ++t)
      std::ranges::transform(sums[t], overlaps[t].begin(), sumOf);
  }

  /// For `Count` vectors of the value from `column` on, whose rows in `state` are `stride` apart.
  template <int Count>
  HWY_NOINLINE void run(int64_t column, float *state, int64_t stride) const {
    std::array<std::array<Vec, Count>, kChunkTokens> results, updates;
    for (int t = 0; t < kChunkTokens; ++t) {
      results[t].fill(splat(0));
      updates[t].fill(splat(0));
    }
    for (int64_t i = 0; i < op.keySize; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        Vec old = load(state + i * stride + v * kLanes);
#pragma GCC unroll 4
        for (int t = 0; t < kChunkTokens; ++t) {
          results[t][v] = hn::MulAdd(splat(array(kQueries + t)[i]), old, results[t][v]);
          if (IsDelta)
            updates[t][v] = hn::MulAdd(splat(array(kKeys + t)[i]), old, updates[t][v]);
        }
      }
    }
#pragma GCC unroll 4
    for (int t = 0; t < kChunkTokens; ++t) {
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        int64_t left = op.valueSize - column - v * kLanes, place = (head + 1) * op.valueSize - left;
        Vec update = loadFirst(rowOf(op.value, row + t) + place, left) - updates[t][v];
        for (int s = 0; s < t && IsDelta; ++s)
          update = hn::NegMulAdd(splat(overlaps[s][t]), updates[s][v], update);
        updates[t][v] = update * splat(rowOf(op.gain, row + t)[head]);
        for (int s = 0; s <= t; ++s)
          results[t][v] = hn::MulAdd(splat(overlaps[t][s]), updates[s][v], results[t][v]);
        storeFirst(results[t][v], rowOf(op.out, row + t) + place, left);
      }
    }
    for (int64_t i = 0, size = op.keySize; i < size; ++i) {
      std::array<Vec, Count> next;
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        next[v] = load(state + i * stride + v * kLanes) * splat(array(kTotal)[i]);
#pragma GCC unroll 4
        for (int s = 0; s < kChunkTokens; ++s)
          next[v] = hn::MulAdd(splat(array(kWritten + s)[i]), updates[s][v], next[v]);
      }
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v)
        store(next[v], state + i * stride + v * kLanes);
    }
  }

private:
  // The queries and the keys as they meet the state before the chunk, the keys as they are left in
  // the state after it, and the decay over all of it.
  static constexpr int kQueries = 0, kKeys = kChunkTokens, kWritten = 2 * kChunkTokens,
                       kTotal = 3 * kChunkTokens;

  float *array(int number) const { return scratch + number * pitch; }

  const Recurrence &op;
  int64_t row, head, pitch;
  float *scratch;
  /// What token t reads of the key of token s: with its query at [t][s], and with its key at
  /// [s][t].
  std::array<std::array<float, kChunkTokens>, kChunkTokens> overlaps;
};

template <bool IsDelta>
void attendToChunk(const Recurrence &op, int64_t row, int64_t head, int64_t column, int64_t vectors,
                   float *state, float *scratch) {
  constexpr int kTogether = (kHas32Registers ? 4 : 2) / (1 + IsDelta);
  RecurrenceChunk<IsDelta> chunk(op, row, head, scratch);
  for (int64_t first = 0; first < vectors; first += kTogether)
    withCount<kTogether>(vectors - first, [&](auto count) {
      chunk.template run<count>(column + first * kLanes, state + first * kLanes, vectors * kLanes);
    });
}

/// `Tokens` tokens of one vector of channels. Each number of a scan's state decays at its own rate,
/// so tokens have no products to share. They share the pass over the state and the rates.
template <int Tokens>
void scan(const Recurrence &op, int64_t row, int64_t column, float *state) {
  int64_t left = op.out.width - column;
  std::array<Vec, Tokens> steps, updates, results;
  for (int t = 0; t < Tokens; ++t) {
    steps[t] = loadFirst(rowOf(op.decay, row + t) + column, left);
    updates[t] = loadFirst(rowOf(op.gain, row + t) + column, left) *
                 loadFirst(rowOf(op.value, row + t) + column, left);
    results[t] = splat(0);
  }
  const float *keys = rowOf(op.key, row), *queries = rowOf(op.query, row);
  for (int64_t i = 0; i < op.keySize; ++i, state += kLanes) {
    Vec rate = loadFirst(op.rates + i * op.out.width + column, left), own = load(state);
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) {
      own = hn::MulAdd(splat(keys[t * op.key.stride + i]), updates[t], exp(steps[t] * rate) * own);
      results[t] = hn::MulAdd(splat(queries[t * op.query.stride + i]), own, results[t]);
    }
    store(own, state);
  }
  for (int t = 0; t < Tokens; ++t)
    storeFirst(results[t], rowOf(op.out, row + t) + column, left);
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
    int64_t row = rows.firstRow, end = row + rows.rows;
    for (; row + kChunkTokens <= end && (op.rates || !context.isReproducible);
         row += kChunkTokens) {
      if (op.rates)
        scan<kChunkTokens>(op, row, column, state);
      else
        (op.isDelta ? attendToChunk<true> : attendToChunk<false>)(op, row, head, column, vectors,
                                                                  state, context.scratchOf(thread));
    }
    for (; row < end; ++row) {
      if (op.rates)
        scan<1>(op, row, column, state);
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
