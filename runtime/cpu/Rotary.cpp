// Rotary encoding, alone and on the way into the cache.
#include "cpu/Kernels.h"
#include "support/Half.h"

namespace kerf::runtime::cpu {
namespace {

/// The cosines and sines for one position, which all heads share.
class Angles {
public:
  Angles(const Rotation &rotation, const StepView &step, int64_t row, float *scratch)
      : pairs(rotation.pairs), isInterleaved(rotation.isInterleaved), cosines(scratch),
        sines(scratch + pairs) {
    int64_t first = step.lengths[row] > rotation.longAfter ? pairs : 0;
    for (int64_t i = 0; i < pairs; ++i) {
      float angle = static_cast<float>(step.positions[row]) * rotation.frequencies[first + i];
      cosines[i] = std::cos(angle) * rotation.scale;
      sines[i] = std::sin(angle) * rotation.scale;
    }
  }

  void turn(const float *in, float *out, int64_t width, int64_t headSize) const {
    for (const float *end = in + width; in < end; in += headSize, out += headSize) {
      if (isInterleaved)
        turnPairs<2>(in, out, 1);
      else
        turnPairs<1>(in, out, pairs);
      std::copy(in + 2 * pairs, in + headSize, out + 2 * pairs);
    }
  }

private:
  /// Pairs start `Pitch` features apart, and a pair's second lies `gap` after its first.
  template <int Pitch>
  void turnPairs(const float *in, float *out, int64_t gap) const {
    for (int64_t i = 0; i < pairs; ++i) {
      float x = in[i * Pitch], y = in[i * Pitch + gap];
      out[i * Pitch] = x * cosines[i] - y * sines[i];
      out[i * Pitch + gap] = y * cosines[i] + x * sines[i];
    }
  }

  int64_t pairs;
  bool isInterleaved;
  float *cosines, *sines;
};

/// `Together` features of a key lie side by side, but for those that are left over.
template <typename T, auto Narrow, int Together>
void storeHead(const Attention &kernel, const float *key, const float *value, int64_t slot,
               std::byte *page) {
  int64_t size = kernel.headSize;
  T *keys = reinterpret_cast<T *>(page);
  auto storeRow = [&](const float *row, int64_t count, T *rows) {
    std::transform(row, row + count, rows + slot * count, [](float each) { return Narrow(each); });
  };
  if (!kernel.isLatent)
    storeRow(value, kernel.valueSize, keys + kPageTokens * size);
  if (cachesRows(kernel)) {
    storeRow(key, size, keys);
    return;
  }
  int64_t feature = 0;
  for (; feature + Together <= size; feature += Together)
    for (int part = 0; part < Together; ++part)
      keys[feature * kPageTokens + slot * Together + part] = Narrow(key[feature + part]);
  for (; feature < size; ++feature)
    keys[feature * kPageTokens + slot] = Narrow(key[feature]);
}

float keep(float value) { return value; }

} // namespace

void run(const Rotary &kernel, const StepView &step, Context &context) {
  context.pool.forEach(step.rows, [&](int64_t row, int thread) {
    Angles(kernel.rotation, step, row, context.scratchOf(thread))
        .turn(rowOf(kernel.in, row), rowOf(kernel.out, row), kernel.out.width, kernel.headSize);
  });
}

void appendToCache(const Attention &kernel, const StepView &step, Context &context) {
  constexpr std::array kStores{storeHead<float, keep, 1>, storeHead<uint16_t, floatToBf16, 2>,
                               storeHead<uint16_t, floatToF16, 1>};
  int64_t size = kernel.headSize;
  // Tokens of one page share cache lines, so one thread takes a run of them.
  context.pool.forEach(ceilDiv(step.rows, kPageTokens), [&](int64_t part, int thread) {
    float *key = context.scratchOf(thread);
    int64_t end = std::min<int64_t>(step.rows, (part + 1) * kPageTokens);
    for (int64_t row = part * kPageTokens; row < end; ++row) {
      int32_t position = step.positions[row] / kernel.contextShard.count;
      Angles angles(kernel.rotation, step, row, key + size);
      if (kernel.rotation.pairs)
        angles.turn(rowOf(kernel.query, row), rowOf(kernel.out, row), kernel.out.width, size);
      for (int64_t head = 0; head < kernel.key.width / size; ++head) {
        angles.turn(rowOf(kernel.key, row) + head * size, key, size, size);
        kStores[static_cast<size_t>(kernel.cacheType)](
            kernel, key, rowOf(kernel.value, row) + head * kernel.valueSize, position % kPageTokens,
            cachedKeys(kernel, step, row, head, position));
      }
    }
  });
}

} // namespace kerf::runtime::cpu
