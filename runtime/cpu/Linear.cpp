// Matmuls. Each output is summed in the order of its columns, whatever the tiling, so with a
// matrix of floats a token's result does not depend on the batch that it is in.
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Linear.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Block-inl.h"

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

/// Passes over a panel once for each tile and strip. Each pass fetches a part of the next panel,
/// and of this panel's share of the rows of `next`, if that is present. It then packs those rows.
template <typename T>
void multiplyPanel(const Block<T> &block, const Block<T> *next, int64_t panel, float *scratch) {
  const Product &kernel = *block.kernel;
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
  int64_t passes = block.tiles * kStripsInPanel;
  int64_t fetches = ceilDiv(kLineColumns * kColumnBytes / kLineBytes, passes);
  int64_t firstRow = next ? next->rows * panel / panelsOf(kernel) : 0;
  int64_t endRow = next ? next->rows * (panel + 1) / panelsOf(kernel) : 0;
  int64_t parts = std::max<int64_t>(passes / std::max<int64_t>(endRow - firstRow, 1), 1);
  for (int64_t pass = 0; pass < passes; ++pass) {
    int64_t index = pass / kStripsInPanel, row = firstRow + pass / parts;
    Tile tile{kernel,
              block.inputOf(index),
              block.firstRow + block.starts[index],
              block.firstColumn,
              block.depth,
              ahead,
              ahead < end ? fetches : 0,
              decoded,
              next && row < endRow ? next->stretchesOf(row, pass % parts, parts) : Stretches()};
    ahead += ceilDiv(block.depth, kLineColumns) * tile.fetches * kLineBytes;
    withCount<kTileRows>(block.heightOf(index), [&](auto rows) {
      multiplyTile<T, rows, 1, false>(tile, panel * kStripsInPanel + pass % kStripsInPanel, 0);
    });
  }
  for (int64_t row = firstRow; next && row < endRow; ++row)
    next->packRow(row);
}

template <typename T>
void multiplyBlock(const Block<T> &block, const Block<T> *next, Context &context) {
  forEachPanelRun(*block.kernel, context.pool, [&](int64_t first, int64_t end, int thread) {
    if (block.rows <= kStreamingRows) {
      Tile tile{*block.kernel, block.packed, block.firstRow, block.firstColumn, block.depth};
      withCount<kStreamingRows>(block.rows,
                                [&](auto rows) { streamPanels<T, rows>(tile, first, end); });
      return;
    }
    for (int64_t panel = first; panel < end; ++panel)
      multiplyPanel(block, next, panel, context.scratchOf(thread));
  });
}

template <typename T>
void multiply(const Product &kernel, int64_t rows, Context &context) {
  // Codes are decoded in whole runs.
  const Matrix &weight = kernel.weight;
  int64_t together = weight.isQuantized() ? kRunCodes / (kIsPair<T> ? 2 : 1) : 1;
  int64_t columns = weight.isQuantized() ? weight.coding.depth / kRunCodes : columnsOf(weight),
          blocks = ceilDiv(rows, kBlockRows);
  // A second block takes room in the cache, which pays only where it hides a producer's reads.
  bool packsAhead = kernel.producer != nullptr;
  std::optional<Block<T>> waiting;
  for (int64_t index = 0, turn = 0; index < blocks; ++index) {
    Block<T> block(kernel, rows * index / blocks, rows * (index + 1) / blocks);
    // Each pass loads and stores every sum, so a block is as deep as the caches allow.
    int64_t most = kBlockRows * kBlockDepth / (block.rows * kHalves<T>);
    if (block.rows > kStreamingRows)
      most = std::min<int64_t>(most, kPanelBytes / (kPanelRows * sizeof(T)));
    // An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(columns, most / together), 1);
    for (int64_t pass = 0; pass < passes; ++pass) {
      block.firstColumn = columns * pass / passes * together;
      block.depth = columns * (pass + 1) / passes * together - block.firstColumn;
      block.packed = context.shared + (packsAhead ? turn++ % 2 : 0) * kBlockFloats;
      if (waiting)
        multiplyBlock(*waiting, &block, context);
      else
        context.pool.forEach(block.tiles, [&](int64_t tile, int) { block.packTile(tile); });
      if (packsAhead)
        waiting = block;
      else
        multiplyBlock<T>(block, nullptr, context);
    }
  }
  if (waiting)
    multiplyBlock<T>(*waiting, nullptr, context);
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

namespace {

bool goesByCodes(const Linear &kernel, int64_t rows, const Context &context) {
  return kernel.weight.isQuantized() && (rows <= kMostRowsForCodes || context.isReproducible);
}

} // namespace

void multiply(const Product &kernel, int64_t rows, Context &context) {
  if (goesByCodes(kernel, rows, context))
    multiplyByCodes(kernel, rows, context);
  else
    HWY_DYNAMIC_DISPATCH(runLinear)(kernel, rows, context);
}

void run(const Linear &kernel, const StepView &step, Context &context) {
  multiply({kernel}, kernel.out.rows(step), context);
}

bool runFused(const Kernel &first, const Linear &kernel, const StepView &step, Context &context) {
  int64_t rows = kernel.out.rows(step);
  // Ranks must agree, or one would wait in its all-reduce for another's linear.
  std::optional<Producer> producer = rows > kBlockRows ? Producer::of(first) : std::nullopt;
  if (!producer)
    return false;
  // Inside, the producer gets only as many threads as have panels.
  bool isInside =
      panelsOf(kernel) >= 4 * int64_t{context.pool.size()} && !goesByCodes(kernel, rows, context);
  context.pool.forEachRow(isInside ? 0 : rows, kernel.in.width, producer->run);
  multiply({kernel, nullptr, nullptr, isInside ? &*producer : nullptr}, rows, context);
  return true;
}

} // namespace kerf::runtime::cpu
#endif
