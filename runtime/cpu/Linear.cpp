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
/// Two columns of bf16. The first kind is widened to f32; the second meets an input of such pairs.
enum class Pair : uint32_t {};
enum class DotPair : uint32_t {};

template <typename T>
constexpr bool kIsPair = std::is_same_v<T, Pair> || std::is_same_v<T, DotPair>;

/// A tile's input is packed a cache line at a time: this many words of each row in turn.
constexpr int64_t kLineWords = 16;

// Highway has neither of these instructions.
HWY_INLINE Vec addPairProducts([[maybe_unused]] Vec a, [[maybe_unused]] Vec b, Vec sum) {
#if HWY_TARGET == HWY_AVX3
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#endif
  return sum;
}

HWY_INLINE Vec roundToPairs(Vec first, [[maybe_unused]] Vec second) {
#if HWY_TARGET == HWY_AVX3
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first.raw) : "v"(first.raw), "v"(second.raw));
#endif
  return first;
}

/// The codes' values over kE4m3OverF16. Widening copies the sign to where an f16 has it.
HWY_INLINE Vec loadCodes(const Code *from) {
  hn::Rebind<int16_t, Floats> words;
  auto wide = hn::PromoteTo(words, hn::LoadU(hn::Rebind<Code, Floats>(), from));
  auto halves = hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(wide));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves));
}

/// For a Pair, `half` is which of its columns.
template <typename T>
HWY_INLINE Vec loadWeights(const T *from, int half) {
  if constexpr (std::is_same_v<T, Pair>) {
    hn::RebindToUnsigned<Floats> words;
    auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t *>(from));
    return hn::BitCast(Floats(), half == 0 ? hn::ShiftLeft<16>(pairs)
                                           : hn::And(pairs, hn::Set(words, 0xffff0000)));
  } else if constexpr (std::is_same_v<T, DotPair>) {
    return load(reinterpret_cast<const float *>(from));
  } else if constexpr (std::is_same_v<T, Code>) {
    return loadCodes(from);
  } else {
    return load(from);
  }
}

template <typename T>
HWY_INLINE Vec addProduct(Vec x, Vec weights, Vec sum) {
  return std::is_same_v<T, DotPair> ? addPairProducts(x, weights, sum)
                                    : hn::MulAdd(x, weights, sum);
}

struct Tile {
  const Linear &kernel;
  /// The tile's rows of the input, as packRows leaves them.
  const float *input;
  int64_t firstRow;
  /// Here and below, a pair counts as one column.
  int64_t firstColumn, depth;
  /// In bytes: from its first weight to the first that it prefetches, and on for each column.
  int64_t lookAhead, pace;
  /// If set, the tile's columns of its one panel, to read in place of the matrix.
  const float *decoded;
};

int64_t columnsOf(const Matrix &weight) { return paddedColumns(weight) / columnsPerWord(weight); }

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on.
template <typename T, int Rows, int Strips>
HWY_NOINLINE void multiplyTile(const Tile &tile, int64_t firstStrip) {
  const Linear &kernel = tile.kernel;
  std::array<const T *, Strips> weights;
  std::array<int64_t, Strips> lanes, outputs;
  for (int strip = 0; strip < Strips; ++strip) {
    int64_t panel = (firstStrip + strip) / kStripsInPanel;
    weights[strip] = reinterpret_cast<const T *>(kernel.weight.data) +
                     (panel * columnsOf(kernel.weight) + tile.firstColumn) * kPanelRows;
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
  constexpr int kHalves = std::is_same_v<T, Pair> ? 2 : 1;
  for (int64_t at = 0, ahead = tile.lookAhead; at < tile.depth;) {
    int64_t stop = tile.depth;
    std::array<Vec, kVectors> factors;
    if constexpr (kIsScaled) {
      const Scales &scales = kernel.weight.scales;
      int64_t start = tile.firstColumn + scales.offset, span = (start + at) / scales.span;
      stop = std::min(stop, (span + 1) * scales.span - start);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        int64_t panel = outputs[v / 2] / kPanelRows, row = lanes[v / 2] + int64_t{v % 2} * 16;
        factors[v] =
            splat(kE4m3OverF16) *
            load(scales.data + (panel * kernel.weight.scalesInRow() + span) * kPanelRows + row);
      }
    }
    for (; at < stop; ++at, ahead += tile.pace) {
      int64_t word = at * kHalves, inLine = word & (kLineWords - 1);
      const float *input = tile.input + (word - inLine) * Rows + inLine;
#pragma GCC unroll 4
      for (int strip = 0; strip < Strips; ++strip) {
        if (strip % kStripsInPanel == 0) {
          const auto *next = reinterpret_cast<const char *>(weights[strip]) + ahead;
          __builtin_prefetch(next, 0, 2);
          if constexpr (sizeof(T) == 4)
            __builtin_prefetch(next + (tile.pace >> 1), 0, 2);
        }
        const T *column = weights[strip] + at * kPanelRows + lanes[strip];
#pragma GCC unroll 2
        for (int half = 0; half < kHalves; ++half) {
          // Loads the pairs anew. To keep them for the second half would spill a sum.
          if constexpr (kHalves == 2 && Rows * Strips > 4)
            asm volatile("" : "+r"(column));
          Vec low = loadWeights(column, half), high = loadWeights(column + 16, half);
          if constexpr (kIsScaled) {
            low *= factors[2 * strip];
            high *= factors[2 * strip + 1];
          }
#pragma GCC unroll 12
          for (int row = 0; row < Rows; ++row) {
            Vec x = splat(input[row * kLineWords + half]);
            sums[row][2 * strip] = addProduct<T>(x, low, sums[row][2 * strip]);
            sums[row][2 * strip + 1] = addProduct<T>(x, high, sums[row][2 * strip + 1]);
          }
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
  // Few rows leave registers for more strips, which hides the latency of the FMAs and of memory.
  // With vectors of half a panel, pairs are read fastest as one stream.
  constexpr int kAtOnce =
      std::clamp<int>(kTileRows / Rows, 1, kIsPair<T> && kStripsInPanel == 1 ? 1 : 4);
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

/// The words that each row of a block takes up when it is packed.
template <typename T>
int64_t wordsInRow(const Block &block) {
  return roundUp(block.depth * (std::is_same_v<T, Pair> ? 2 : 1), kLineWords);
}

/// Zeros follow the input's last column.
template <typename T>
void packRows(const Linear &kernel, const Block &block, int64_t tile, float *packed) {
  int64_t start = block.startOf(tile), height = block.startOf(tile + 1) - start;
  int64_t words = wordsInRow<T>(block), first = block.firstColumn * (kIsPair<T> ? 2 : 1);
  for (int64_t row = 0; row < height; ++row) {
    const float *from = rowOf(kernel.in, block.firstRow + start + row) + first;
    auto read = [&](int64_t column) {
      int64_t left = kernel.in.width - first - column;
      return left > 0 ? loadFirst(from + column, left) : splat(0);
    };
    float *to = packed + start * words + row * kLineWords;
    for (int64_t word = 0; word < words; word += kLanes)
      store(std::is_same_v<T, DotPair> ? roundToPairs(read(2 * word), read(2 * word + kLanes))
                                       : read(word),
            to + word / kLineWords * kLineWords * height + word % kLineWords);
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
  context.pool.forEach(
      block.tiles(), [&](int64_t tile, int) { packRows<T>(kernel, block, tile, context.shared); });
  // One tile streams the weights once. Several reuse a panel, and each fetches a part of the next.
  bool streams = block.tiles() == 1;
  constexpr int64_t kColumnBytes = kPanelRows * sizeof(T);
  constexpr int64_t kStreamAhead = kStripsInPanel == 1 ? 2048 : 1024;
  int64_t lookAhead = streams ? kStreamAhead : columnsOf(kernel.weight) * kColumnBytes;
  int64_t pace = ceilDiv(kColumnBytes, block.tiles());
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
                  context.shared + start * wordsInRow<T>(block),
                  block.firstRow + start,
                  block.firstColumn,
                  block.depth,
                  decodes ? 0 : lookAhead + index * block.depth * pace,
                  decodes ? 0 : pace,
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

template <typename T>
void multiply(const Linear &kernel, int64_t rows, Context &context) {
  int64_t columns = columnsOf(kernel.weight), blocks = ceilDiv(rows, kBlockRows);
  constexpr int64_t kRoom = kBlockRows * kBlockDepth / (std::is_same_v<T, Pair> ? 2 : 1);
  for (int64_t index = 0; index < blocks; ++index) {
    Block block{rows * index / blocks, rows * (index + 1) / blocks - rows * index / blocks, 0, 0};
    // Few rows can go deeper in the same space. An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(columns, kRoom / block.rows), 1);
    for (int64_t pass = 0; pass < passes; ++pass) {
      block.firstColumn = columns * pass / passes;
      block.depth = columns * (pass + 1) / passes - block.firstColumn;
      multiplyBlock<T>(kernel, block, context);
    }
  }
}

void runLinear(const Linear &kernel, const StepView &step, Context &context) {
  using FastestPair = std::conditional_t<HWY_TARGET == HWY_AVX3, DotPair, Pair>;
  const Matrix &weight = kernel.weight;
  auto *product = weight.isQuantized()        ? multiply<Code>
                  : weight.type == DType::F32 ? multiply<float>
                  : weight.type == DType::F16 ? multiply<hwy::float16_t>
                                              : multiply<Pair>;
  if (context.roundsInputs && product == multiply<Pair>)
    product = multiply<FastestPair>;
  product(kernel, kernel.out.rows(step), context);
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
