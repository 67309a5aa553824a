// Matrix products. Each output is summed in the order of its columns, whatever the tiling, so a
// token's result does not depend on the batch that it is in.
#include "cpu/Kernels.h"
#include "format/Half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Linear.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// With two vectors of outputs for each, this many rows fill the registers.
constexpr int kTileRows = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 12 : 6;
/// A strip is two vectors of a panel: rows [r, r + kLanes) and the 16 further on.
constexpr int64_t kStripsInPanel = 16 / kLanes;

/// An e4m3 code.
using Code = int8_t;

/// The codes' values over kE4m3OverF16. Widening copies the sign to where an f16 has it.
HWY_INLINE Vec loadCodes(const Code *from) {
  hn::Rebind<int16_t, Floats> words;
  auto wide = hn::PromoteTo(words, hn::LoadU(hn::Rebind<Code, Floats>(), from));
  auto halves = hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(wide));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves));
}

template <typename T>
HWY_INLINE void loadStrip(const T *column, int64_t first, Vec &low, Vec &high) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    hn::RebindToUnsigned<Floats> words;
    auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t *>(column) + first);
    low = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(Floats(), hn::And(pairs, hn::Set(words, 0xffff0000)));
  } else if constexpr (std::is_same_v<T, Code>) {
    low = loadCodes(column + first);
    high = loadCodes(column + first + 16);
  } else {
    low = load(column + first);
    high = load(column + first + 16);
  }
}

struct Tile {
  const Linear &kernel;
  /// The tile's rows of the input, column after column.
  const float *input;
  int64_t firstRow;
  int64_t firstColumn, depth;
  /// Elements from a weight to one that will soon be needed.
  int64_t lookAhead;
  /// If set, the tile's columns of its one panel, to read in place of the matrix.
  const float *decoded;
};

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on.
template <typename T, int Rows, int Strips>
HWY_NOINLINE void multiplyTile(const Tile &tile, int64_t firstStrip) {
  const Linear &kernel = tile.kernel;
  std::array<const T *, Strips> weights;
  std::array<int64_t, Strips> lanes, outputs;
  for (int strip = 0; strip < Strips; ++strip) {
    int64_t panel = (firstStrip + strip) / kStripsInPanel;
    weights[strip] = reinterpret_cast<const T *>(kernel.weight.data) +
                     (panel * kernel.weight.columns + tile.firstColumn) * kPanelRows;
    if (std::is_same_v<T, float> && tile.decoded)
      weights[strip] = reinterpret_cast<const T *>(tile.decoded);
    lanes[strip] = (firstStrip + strip) % kStripsInPanel * kLanes;
    outputs[strip] = panel * kPanelRows + lanes[strip];
  }

  constexpr int kVectors = 2 * Strips;
  std::array<std::array<Vec, kVectors>, Rows> sums;
  const auto *bias = reinterpret_cast<const float *>(kernel.bias);
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    const float *start = tile.firstColumn > 0 ? rowOf(kernel.out, tile.firstRow + row) : bias;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      int64_t column = outputs[v / 2] + int64_t{v % 2} * 16;
      sums[row][v] = start && column < kernel.out.width ? load(start + column) : splat(0);
    }
  }

  constexpr bool kIsScaled = std::is_same_v<T, Code>;
  const float *input = tile.input;
  for (int64_t at = 0, end = tile.depth * kPanelRows; at < end;) {
    int64_t stop = end;
    std::array<Vec, kVectors> factors;
    if constexpr (kIsScaled) {
      const Scales &scales = kernel.weight.scales;
      int64_t start = tile.firstColumn + scales.offset,
              span = (start + at / kPanelRows) / scales.span;
      stop = std::min(end, ((span + 1) * scales.span - start) * kPanelRows);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        int64_t panel = outputs[v / 2] / kPanelRows, row = lanes[v / 2] + int64_t{v % 2} * 16;
        factors[v] =
            splat(kE4m3OverF16) *
            load(scales.data + (panel * kernel.weight.scalesInRow() + span) * kPanelRows + row);
      }
    }
    for (; at < stop; at += kPanelRows, input += Rows) {
#pragma GCC unroll 4
      for (int strip = 0; strip < Strips; ++strip) {
        Vec low, high;
        loadStrip(weights[strip] + at, lanes[strip], low, high);
        __builtin_prefetch(weights[strip] + at + tile.lookAhead, 0, 2);
        if constexpr (kIsScaled) {
          low *= factors[2 * strip];
          high *= factors[2 * strip + 1];
        }
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          Vec x = splat(input[row]);
          sums[row][2 * strip] = hn::MulAdd(x, low, sums[row][2 * strip]);
          sums[row][2 * strip + 1] = hn::MulAdd(x, high, sums[row][2 * strip + 1]);
        }
      }
    }
  }

  // The result is a whole buffer, whose rows are padded to 16 floats.
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      if (int64_t column = outputs[v / 2] + int64_t{v % 2} * 16; column < kernel.out.width)
        store(sums[row][v], rowOf(kernel.out, tile.firstRow + row) + column);
  }
}

template <typename T, int Rows>
void multiplyStrips(const Tile &tile, int64_t strip, int64_t end) {
  // Few rows leave registers for more strips, which hides the latency of memory and of the FMAs.
  constexpr int kAtOnce = std::clamp(kTileRows / Rows, 1, 4);
  for (; strip + kAtOnce <= end; strip += kAtOnce)
    multiplyTile<T, Rows, kAtOnce>(tile, strip);
  for (; strip < end; ++strip)
    multiplyTile<T, Rows, 1>(tile, strip);
}

/// A block of the input, cut into tiles of nearly equal height.
struct Block {
  int64_t firstRow, rows, firstColumn, depth;

  int64_t tiles() const { return ceilDiv(rows, kTileRows); }
  int64_t startOf(int64_t tile) const { return rows * tile / tiles(); }
};

void interleaveRows(const Linear &kernel, const Block &block, int64_t tile, float *packed) {
  int64_t start = block.startOf(tile), height = block.startOf(tile + 1) - start;
  for (int64_t row = 0; row < height; ++row) {
    const float *from = rowOf(kernel.in, block.firstRow + start + row) + block.firstColumn;
    float *to = packed + start * block.depth + row;
    for (int64_t column = 0; column < block.depth; ++column)
      to[column * height] = from[column];
  }
}

/// The block's columns of a quantised panel, as f32. They are the products that multiplyTile forms.
void decodePanel(const Matrix &weight, int64_t panel, const Block &block, float *to) {
  const Scales &scales = weight.scales;
  const Code *codes =
      reinterpret_cast<const Code *>(weight.data) + panel * weight.columns * kPanelRows;
  for (int64_t column = block.firstColumn, end = column + block.depth; column < end;) {
    int64_t span = (column + scales.offset) / scales.span;
    const float *factors = scales.data + (panel * weight.scalesInRow() + span) * kPanelRows;
    for (; column < std::min(end, (span + 1) * scales.span - scales.offset);
         ++column, to += kPanelRows)
      for (int64_t row = 0; row < kPanelRows; row += kLanes)
        store(loadCodes(codes + column * kPanelRows + row) *
                  (splat(kE4m3OverF16) * load(factors + row)),
              to + row);
  }
}

template <typename T>
void multiplyBlock(const Linear &kernel, const Block &block, Context &context) {
  const float *packed = rowOf(kernel.in, block.firstRow) + block.firstColumn;
  if (block.rows > 1) {
    packed = context.shared;
    context.pool.forEach(block.tiles(), [&](int64_t tile, int) {
      interleaveRows(kernel, block, tile, context.shared);
    });
  }
  // One tile streams the weights once. Several reuse a panel, and meanwhile fetch the next.
  bool streams = block.tiles() == 1;
  int64_t lookAhead = (streams ? 16 : kernel.weight.columns) * kPanelRows;
  int64_t strips = ceilDiv(kernel.out.width, kPanelRows) * kStripsInPanel;
  int64_t perTask = 4 * kStripsInPanel, perPass = streams ? perTask : kStripsInPanel;
  bool decodes = std::is_same_v<T, Code> && !streams && block.rows >= kRowsToDecode;
  context.pool.forEach(ceilDiv(strips, perTask), [&](int64_t task, int thread) {
    float *decoded = decodes ? context.scratchOf(thread) : nullptr;
    int64_t end = std::min(strips, (task + 1) * perTask);
    for (int64_t strip = task * perTask; strip < end; strip += perPass) {
      if (decodes)
        decodePanel(kernel.weight, strip / kStripsInPanel, block, decoded);
      for (int64_t index = 0; index < block.tiles(); ++index) {
        int64_t start = block.startOf(index);
        Tile tile{kernel,
                  packed + start * block.depth,
                  block.firstRow + start,
                  block.firstColumn,
                  block.depth,
                  decodes ? 0 : lookAhead,
                  decoded};
        withCount<kTileRows>(block.startOf(index + 1) - start, [&](auto rows) {
          if (decodes)
            multiplyStrips<float, rows>(tile, strip, std::min(end, strip + perPass));
          else
            multiplyStrips<T, rows>(tile, strip, std::min(end, strip + perPass));
        });
      }
    }
  });
}

void runLinear(const Linear &kernel, const StepView &step, Context &context) {
  int64_t rows = kernel.out.rows(step), columns = kernel.in.width;
  int64_t blocks = ceilDiv(rows, kBlockRows);
  for (int64_t index = 0; index < blocks; ++index) {
    Block block{rows * index / blocks, rows * (index + 1) / blocks - rows * index / blocks, 0, 0};
    // Few rows can go deeper in the same space. An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(columns, kBlockRows * kBlockDepth / block.rows), 1);
    for (int64_t pass = 0; pass < passes; ++pass) {
      block.firstColumn = columns * pass / passes;
      block.depth = columns * (pass + 1) / passes - block.firstColumn;
      if (kernel.weight.isQuantized())
        multiplyBlock<Code>(kernel, block, context);
      else
        withElement(kernel.weight.type,
                    [&]<typename T>(T *) { multiplyBlock<T>(kernel, block, context); });
    }
  }
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runLinear);

void run(const Linear &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runLinear)(kernel, step, context);
}

} // namespace kerf::runtime::cpu
#endif
