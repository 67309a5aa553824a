// Matmuls. Each output is summed in the order of its columns, whatever the tiling, so with a
// matrix of floats a token's result does not depend on the batch that it is in.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Linear.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Up to this many rows meet a whole panel at once, and so read the weights in a single pass.
constexpr int kStreamingRows = std::max<int>(kTileRows / kStripsInPanel, 1);

/// Reads several panels side by side, which keeps more misses in flight. Each stream goes on into
/// the panel that follows it in memory, so the prefetchers never have to start again.
template <typename T, int Rows>
void streamPanels(const Tile &tile, int64_t first, int64_t end) {
  // At the pace of memory, a few sums may spill.
  constexpr int kStrips = 12;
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
  Block(int64_t firstRow, int64_t endRow) : firstRow(firstRow), rows(endRow - firstRow) {
    for (int64_t tile = 0; tile <= tiles(); ++tile)
      starts[tile] = rows * tile / tiles();
  }

  int64_t tiles() const { return ceilDiv(rows, kTileRows); }
  int64_t startOf(int64_t tile) const { return starts[tile]; }

  int64_t firstRow, rows, firstColumn = 0, depth = 0;
  std::array<int64_t, kBlockRows / kTileRows + 1> starts;
};

/// The words that each row of a block takes up when it is packed.
template <typename T>
int64_t wordsInRow(const Block &block) {
  return roundUp(block.depth * kHalves<T>, kLineWords);
}

/// The inputs that the codes from `position` on stand for.
Vec gatherLanes(const Coding &coding, const float *row, int64_t position) {
  std::array<float, kLanes> lanes{};
  for (int64_t lane = 0; lane < std::min(kLanes, coding.depth - position); ++lane)
    if (int32_t column = coding.order[position + lane]; column >= 0)
      lanes[lane] = row[column];
  return load(lanes.data());
}

/// Zeros follow the input's last column.
template <typename T>
void packRows(const Product &kernel, const Block &block, int64_t tile, float *packed) {
  int64_t start = block.startOf(tile), height = block.startOf(tile + 1) - start;
  int64_t words = wordsInRow<T>(block), first = block.firstColumn * (kIsPair<T> ? 2 : 1);
  int64_t present = (kernel.in.width - first) / (std::is_same_v<T, DotPair> ? 2 : 1);
  int64_t plain = kernel.weight.coding.order
                      ? 0
                      : std::clamp<int64_t>(present, 0, words) / kLineWords * kLineWords;
  for (int64_t row = 0; row < height; ++row) {
    const float *whole = kernel.input(block.firstRow + start + row), *from = whole + first;
    auto read = [&](int64_t column) {
      if (kernel.weight.coding.order)
        return gatherLanes(kernel.weight.coding, whole, first + column);
      int64_t left = kernel.in.width - first - column;
      return left > 0 ? loadFirst(from + column, left) : splat(0);
    };
    float *to = packed + start * words + row * kLineWords;
    auto pack = [&](int64_t word, int64_t end, auto get) HWY_ATTR {
      for (; word < end; word += kLineWords)
        for (int64_t at = word; at < word + kLineWords; at += kLanes)
          store(std::is_same_v<T, DotPair> ? roundToPairs(get(2 * at), get(2 * at + kLanes))
                                           : get(at),
                to + word * height + at - word);
    };
    // Whole lines need no checks. They also fetch the next row, which may lie anywhere.
    const float *next =
        kernel.input(block.firstRow + std::min(start + row + 1, block.rows - 1)) + first;
    pack(0, plain, [=](int64_t column) HWY_ATTR {
      __builtin_prefetch(next + column);
      return load(from + column);
    });
    pack(plain, words, read);
  }
}

/// Passes over a panel once for each tile and strip. Each pass fetches a part of the next panel.
template <typename T>
void multiplyPanel(const Product &kernel, const Block &block, int64_t panel, const float *input,
                   float *scratch) {
  constexpr int64_t kColumnBytes = kPanelRows * sizeof(T), kLineColumns = kLineWords / kHalves<T>;
  const Matrix &weight = kernel.weight;
  int64_t skipped = block.firstColumn * kColumnBytes, bytes = block.depth * kColumnBytes;
  float *decoded = weight.isQuantized() ? scratch : nullptr;
  if (const Coding &coding = weight.coding; decoded) {
    int64_t first = block.firstColumn * (kIsPair<T> ? 2 : 1),
            count = block.depth * (kIsPair<T> ? 2 : 1);
    decodePanel(weight, panel, first, first + count, kIsPair<T>, decoded);
    skipped = first * panelBytes(weight) / std::max<int64_t>(coding.depth, 1);
    bytes = count * panelBytes(weight) / std::max<int64_t>(coding.depth, 1);
  }
  const std::byte *ahead = weight.data + (panel + 1) * panelBytes(weight) + skipped,
                  *end = ahead + bytes;
  int64_t fetches =
      ceilDiv(kLineColumns * kColumnBytes / kLineBytes, block.tiles() * kStripsInPanel);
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
      withCount<kTileRows>(block.startOf(index + 1) - start,
                           [&](auto rows) { multiplyTile<T, rows, 1, false>(tile, strip, 0); });
    }
  }
}

template <typename T>
void multiplyBlock(const Product &kernel, const Block &block, Context &context) {
  context.pool.forEach(
      block.tiles(), [&](int64_t tile, int) { packRows<T>(kernel, block, tile, context.shared); });
  forEachPanelRun(kernel, context.pool, [&](int64_t first, int64_t end, int thread) {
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
void multiply(const Product &kernel, int64_t rows, Context &context) {
  // Codes are decoded in whole runs.
  const Matrix &weight = kernel.weight;
  int64_t together = weight.isQuantized() ? kRunCodes / (kIsPair<T> ? 2 : 1) : 1;
  int64_t columns = weight.isQuantized() ? weight.coding.depth / kRunCodes : columnsOf(weight),
          blocks = ceilDiv(rows, kBlockRows);
  for (int64_t index = 0; index < blocks; ++index) {
    Block block(rows * index / blocks, rows * (index + 1) / blocks);
    // Each pass loads and stores every sum, so a block is as deep as the caches allow.
    int64_t most = kBlockRows * kBlockDepth / (block.rows * kHalves<T>);
    if (block.rows > kStreamingRows)
      most = std::min<int64_t>(most, kPanelBytes / (kPanelRows * sizeof(T)));
    // An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(columns, most / together), 1);
    for (int64_t pass = 0; pass < passes; ++pass) {
      block.firstColumn = columns * pass / passes * together;
      block.depth = columns * (pass + 1) / passes * together - block.firstColumn;
      multiplyBlock<T>(kernel, block, context);
    }
  }
}

void runLinear(const Product &kernel, int64_t rows, Context &context) {
  constexpr bool kHasDot = HWY_TARGET == HWY_AVX3;
  const Matrix &weight = kernel.weight;
  auto *product = weight.type == DType::F32 || weight.isQuantized() ? multiply<float>
                  : weight.type == DType::F16                       ? multiply<hwy::float16_t>
                                                                    : multiply<Pair>;
  if (kHasDot && context.roundsInputs && weight.type == DType::BF16)
    product = multiply<std::conditional_t<kHasDot, DotPair, Pair>>;
  product(kernel, rows, context);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runLinear);

void multiply(const Product &kernel, int64_t rows, Context &context) {
  if (kernel.weight.isQuantized() && (rows <= kMostRowsForCodes || context.isReproducible))
    multiplyByCodes(kernel, rows, context);
  else
    HWY_DYNAMIC_DISPATCH(runLinear)(kernel, rows, context);
}

void run(const Linear &kernel, const StepView &step, Context &context) {
  multiply({kernel}, kernel.out.rows(step), context);
}

} // namespace kerf::runtime::cpu
#endif
