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
constexpr int kTileRows = kHas32Registers ? 12 : 6;
/// A strip is two vectors of a panel: neighbouring rows.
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
constexpr int64_t kLineBytes = 64;

/// The words of input that one column of weights meets.
template <typename T>
constexpr int kHalves = std::is_same_v<T, Pair> ? 2 : 1;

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
    return loadHalves(from, half);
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
  /// With each line of input, it prefetches `fetches` lines of weights, from `ahead` on.
  const std::byte *ahead;
  int64_t fetches;
  /// If set, the tile's columns of its one panel, to read in place of the matrix.
  const float *decoded;
};

int64_t columnsOf(const Matrix &weight) { return paddedColumns(weight) / columnsPerWord(weight); }

/// With vectors of half a panel, one stream that is fetched far ahead is fastest. With shorter
/// ones, several are, each fetched a little ahead, and into the first-level cache.
constexpr bool kPrefersOneStream = kStripsInPanel == 1;

template <typename T>
HWY_INLINE void prefetchStream(const T *column) {
  const auto *ahead =
      reinterpret_cast<const std::byte *>(column) + (kPrefersOneStream ? 2048 : 384);
  for (size_t byte = 0; byte < kPanelRows * sizeof(T); byte += kLineBytes)
    __builtin_prefetch(ahead + byte, 0, kPrefersOneStream ? 2 : 3);
}

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on: by one, or by whole panels that
/// lie `gap` panels apart.
template <typename T, int Rows, int Strips, bool Streams>
HWY_NOINLINE void multiplyTile(const Tile &tile, int64_t firstStrip, int64_t gap) {
  const Linear &kernel = tile.kernel;
  std::array<const T *, Strips> weights;
  std::array<int64_t, Strips> lanes, outputs;
  for (int strip = 0; strip < Strips; ++strip) {
    int64_t panel = firstStrip / kStripsInPanel + strip / kStripsInPanel * gap;
    weights[strip] = reinterpret_cast<const T *>(kernel.weight.data) +
                     (panel * columnsOf(kernel.weight) + tile.firstColumn) * kPanelRows;
    if (std::is_same_v<T, float> && tile.decoded)
      weights[strip] = reinterpret_cast<const T *>(tile.decoded);
    lanes[strip] = (Streams ? strip : firstStrip) % kStripsInPanel * 2 * kLanes;
    outputs[strip] = panel * kPanelRows + lanes[strip];
  }

  constexpr int kVectors = 2 * Strips;
  std::array<std::array<Vec, kVectors>, Rows> sums;
  const auto *bias = reinterpret_cast<const float *>(kernel.bias);
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    const float *start = tile.firstColumn > 0 ? rowOf(kernel.out, tile.firstRow + row) : bias;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      int64_t column = outputs[v / 2] + v % 2 * kLanes;
      sums[row][v] = start && column < kernel.out.width ? load(start + column) : splat(0);
    }
  }

  constexpr bool kIsScaled = std::is_same_v<T, Code>;
  constexpr int64_t kLineColumns = kLineWords / kHalves<T>;
  const float *input = tile.input;
  const std::byte *ahead = tile.ahead;
  for (int64_t at = 0, depth = tile.depth, fetches = tile.fetches; at < depth;) {
    int64_t stop = depth;
    std::array<Vec, kVectors> factors;
    if constexpr (kIsScaled) {
      const Scales &scales = kernel.weight.scales;
      int64_t start = tile.firstColumn + scales.offset, span = (start + at) / scales.span;
      stop = std::min(stop, (span + 1) * scales.span - start);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        int64_t panel = outputs[v / 2] / kPanelRows, row = lanes[v / 2] + v % 2 * kLanes;
        factors[v] =
            splat(kE4m3OverF16) *
            load(scales.data + (panel * kernel.weight.scalesInRow() + span) * kPanelRows + row);
      }
    }
    while (at < stop) {
#pragma GCC unroll 1
      for (int64_t line = 0; !Streams && line < fetches; ++line, ahead += kLineBytes)
        __builtin_prefetch(ahead, 0, 2);
      int64_t lineEnd = (at | (kLineColumns - 1)) + 1;
      // Unrolled, this loop would spill sums.
#pragma GCC unroll 1
      for (int64_t end = std::min(stop, lineEnd); at < end; ++at, input += kHalves<T>) {
#pragma GCC unroll 8
        for (int strip = 0; strip < Strips; ++strip) {
          const T *column = weights[strip] + at * kPanelRows + lanes[strip];
          if (Streams && strip % kStripsInPanel == 0)
            prefetchStream(column);
#pragma GCC unroll 2
          for (int half = 0; half < kHalves<T>; ++half) {
            // Loads the pairs anew. To keep them for the second half would spill a sum.
            if constexpr (kHalves<T> == 2 && Rows * Strips > 4)
              asm volatile("" : "+r"(column));
            Vec low = loadWeights(column, half), high = loadWeights(column + kLanes, half);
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
      if (at == lineEnd)
        input += (Rows - 1) * kLineWords;
    }
  }

  // The result is a whole buffer, whose rows are padded to 16 floats.
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v)
      if (int64_t column = outputs[v / 2] + v % 2 * kLanes; column < kernel.out.width)
        store(sums[row][v], rowOf(kernel.out, tile.firstRow + row) + column);
  }
}

/// Up to this many rows meet a whole panel at once, and so read the weights in a single pass.
constexpr int kStreamingRows = std::max<int>(kTileRows / kStripsInPanel, 1);

/// Reads several panels side by side, which keeps more misses in flight. Each stream goes on into
/// the panel that follows it in memory, so the prefetchers never have to start again.
template <typename T, int Rows>
void streamPanels(const Tile &tile, int64_t first, int64_t end) {
  // At the pace of memory, a few sums may spill. Codes need the time, and registers for scales.
  constexpr int kStrips = std::is_same_v<T, Code> ? kTileRows : 12;
  constexpr int kStreams = std::clamp<int>(kStrips / (Rows * kStripsInPanel), 1,
                                           kIsPair<T> && kPrefersOneStream ? 1 : 4);
  auto multiply = [&](auto streams, int64_t panel, int64_t gap) {
    multiplyTile<T, Rows, streams * kStripsInPanel, true>(tile, panel * kStripsInPanel, gap);
  };
  int64_t length = (end - first) / kStreams, rest = first + length * kStreams;
  for (int64_t panel = first; panel < first + length; ++panel)
    multiply(std::integral_constant<int, kStreams>(), panel, length);
  if (rest < end)
    withCount<kStreams>(end - rest, [&](auto streams) { multiply(streams, rest, 1); });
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
  return roundUp(block.depth * kHalves<T>, kLineWords);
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
bool decodes(const Block &block) {
  return std::is_same_v<T, Code> && block.rows >= kRowsToDecode;
}

/// Passes over a panel once for each tile and strip. Each pass fetches a part of the next panel.
template <typename T>
void multiplyPanel(const Linear &kernel, const Block &block, int64_t panel, const float *input,
                   float *scratch) {
  constexpr int64_t kColumnBytes = kPanelRows * sizeof(T), kLineColumns = kLineWords / kHalves<T>;
  const std::byte *ahead =
      kernel.weight.data +
      ((panel + 1) * columnsOf(kernel.weight) + block.firstColumn) * kColumnBytes;
  const std::byte *end = ahead + block.depth * kColumnBytes;
  int64_t fetches =
      ceilDiv(kLineColumns * kColumnBytes / kLineBytes, block.tiles() * kStripsInPanel);
  float *decoded = decodes<T>(block) ? scratch : nullptr;
  if (decoded)
    decodePanel(kernel.weight, panel, block, decoded);
  for (int64_t index = 0; index < block.tiles(); ++index) {
    int64_t start = block.startOf(index);
    for (int64_t strip = panel * kStripsInPanel; strip < (panel + 1) * kStripsInPanel; ++strip) {
      Tile tile{kernel,
                input + start * wordsInRow<T>(block),
                block.firstRow + start,
                block.firstColumn,
                block.depth,
                ahead,
                ahead < end ? fetches : 0,
                decoded};
      ahead += ceilDiv(block.depth, kLineColumns) * tile.fetches * kLineBytes;
      withCount<kTileRows>(block.startOf(index + 1) - start, [&](auto rows) {
        if (decoded)
          multiplyTile<float, rows, 1, false>(tile, strip, 0);
        else
          multiplyTile<T, rows, 1, false>(tile, strip, 0);
      });
    }
  }
}

template <typename T>
void multiplyBlock(const Linear &kernel, const Block &block, Context &context) {
  context.pool.forEach(
      block.tiles(), [&](int64_t tile, int) { packRows<T>(kernel, block, tile, context.shared); });
  // A task starts with nothing fetched, so tasks are long. A few for each thread even out the load.
  int64_t panels = ceilDiv(kernel.out.width, kPanelRows), threads = context.pool.size();
  int64_t perTask =
      roundUp(std::max<int64_t>(threads == 1 ? panels : panels / (8 * threads), 1), 4);
  context.pool.forEach(ceilDiv(panels, perTask), [&](int64_t task, int thread) {
    int64_t first = task * perTask, end = std::min(panels, first + perTask);
    if (block.rows <= kStreamingRows) {
      Tile tile{kernel, context.shared, block.firstRow, block.firstColumn, block.depth};
      withCount<kStreamingRows>(block.rows,
                                [&](auto rows) { streamPanels<T, rows>(tile, first, end); });
      return;
    }
    for (int64_t panel = first; panel < end; ++panel)
      multiplyPanel<T>(kernel, block, panel, context.shared, context.scratchOf(thread));
  });
}

template <typename T>
void multiply(const Linear &kernel, int64_t rows, Context &context) {
  int64_t columns = columnsOf(kernel.weight), blocks = ceilDiv(rows, kBlockRows);
  for (int64_t index = 0; index < blocks; ++index) {
    Block block{rows * index / blocks, rows * (index + 1) / blocks - rows * index / blocks, 0, 0};
    // Each pass loads and stores every sum, so a block is as deep as the caches allow.
    int64_t most = kBlockRows * kBlockDepth / (block.rows * kHalves<T>);
    if (block.rows > kStreamingRows)
      most =
          std::min<int64_t>(most, kPanelBytes / (kPanelRows * (decodes<T>(block) ? 4 : sizeof(T))));
    // An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(columns, most), 1);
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
