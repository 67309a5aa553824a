// Matmuls with a quantised matrix. A group's inputs meet what its codes mean, which bf16 holds
// exactly, and the zero point and the scale are applied to the sum. Every tiling does the same
// arithmetic, so a token's result does not depend on the batch that it is in.
#include "cpu/Kernels.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/CodedLinear.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Codes-inl.h"
#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Up to this many rows decode the codes in registers.
constexpr int kFewRows = kHas32Registers ? 4 : 2;

/// Some rows of the input by the groups [firstGroup, endGroup).
struct CodedTile {
  const Linear &kernel;
  int64_t firstRow, firstGroup, endGroup;
  /// As [run][row][step], and each group's sum as [group][row].
  float *input, *inputSums;
  /// If set, the tile's part of its one panel, and what to prefetch with each run.
  const float *decoded = nullptr;
  const std::byte *ahead = nullptr;
  int64_t aheadStep = 0;
};

/// Copies one group's inputs in the order of the codes, with zeros for padding.
void gatherGroup(const Linear &kernel, const float *row, int64_t first, int64_t count, float *to) {
  if (const int32_t *order = kernel.weight.coding.order) {
    std::transform(order + first, order + first + count, to,
                   [=](int32_t column) { return column < 0 ? 0 : row[column]; });
    std::fill(to + count, to + roundUp(count, 2 * kLanes), 0);
    return;
  }
  count = std::min(count, kernel.in.width - first);
  for (int64_t at = 0; at < roundUp(count, std::max(2 * kLanes, kRunCodes)); at += kLanes)
    store(at < count ? loadFirst(row + first + at, count - at) : splat(0), to + at);
}

template <bool IsDot>
void packTile(const CodedTile &tile, int64_t height) {
  constexpr int64_t kSteps = Decoded<IsDot>::kSteps;
  const Coding &coding = tile.kernel.weight.coding;
  alignas(64) std::array<float, kMostSpan> values;
  for (int64_t row = 0; row < height; ++row) {
    float *to = tile.input + row * kSteps;
    for (int64_t group = tile.firstGroup; group < tile.endGroup; ++group) {
      int64_t first = startOf(coding, group), count = startOf(coding, group + 1) - first;
      gatherGroup(tile.kernel, rowOf(tile.kernel.in, tile.firstRow + row), first, count,
                  values.data());
      Vec sum = splat(0);
      for (int64_t at = 0; at < count; at += 2 * kLanes) {
        Vec low = load(&values[at]), high = load(&values[at + kLanes]);
        if constexpr (IsDot) {
          store(roundToPairs(low, high), &values[at / 2]);
          low = loadHalves(&values[at / 2], 0);
          high = loadHalves(&values[at / 2], 1);
        }
        sum += low + high;
      }
      tile.inputSums[(group - tile.firstGroup) * height + row] = sumOf(sum);
      for (int64_t run = 0; run < count / kRunCodes; ++run, to += height * kSteps) {
        std::memcpy(to, &values[run * kSteps], kSteps * sizeof(float));
        if (kMasksInPlace && coding.codes == CodeType::Int4)
          std::transform(to, to + kSteps, kInPlaceScales.begin(), to, std::multiplies());
      }
    }
  }
}

template <int64_t Bytes>
HWY_INLINE void prefetchCodes(const std::byte *run) {
  for (int64_t byte = 0; byte < Bytes; byte += kLineBytes)
    __builtin_prefetch(run + byte + 1024, 0, 3);
}

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on: by one that has been decoded, or
/// by whole panels that lie `gap` panels apart.
template <typename Source, int Rows, int Strips>
HWY_NOINLINE void multiplyGroups(const CodedTile &tile, int64_t firstStrip, int64_t gap) {
  constexpr bool kStreams = !std::is_same_v<Source, Decoded<Source::kIsDot>>;
  constexpr int kVectors = 2 * Strips, kSteps = Source::kSteps;
  const Linear &kernel = tile.kernel;
  const Coding coding = kernel.weight.coding;
  const std::byte *panel =
      kernel.weight.data + firstStrip / kStripsInPanel * panelBytes(kernel.weight);
  int64_t apart = gap * panelBytes(kernel.weight);
  auto offsetOf = [&](int vector) { return vector / 2 / kStripsInPanel * apart; };
  auto laneOf = [&](int vector) {
    return ((kStreams ? vector / 2 : firstStrip) % kStripsInPanel * 2 + vector % 2) * kLanes;
  };
  auto outputOf = [&](int vector) {
    return (firstStrip / kStripsInPanel + vector / 2 / kStripsInPanel * gap) * kPanelRows +
           laneOf(vector);
  };

  std::array<std::array<Vec, kVectors>, Rows> totals;
  std::array<Vec, kVectors> factors;
  const auto *bias = reinterpret_cast<const float *>(kernel.bias);
  for (int v = 0; v < kVectors; ++v) {
    factors[v] = splat(coding.codes == CodeType::E4M3 && !Source::kIsDot ? kE4m3OverF16 : 1);
    if (coding.hasFactor)
      factors[v] *= loadLanes<float>(panel + offsetOf(v) + 4 * laneOf(v));
    for (int row = 0; row < Rows; ++row) {
      const float *start = tile.firstGroup > 0 ? rowOf(kernel.out, tile.firstRow + row) : bias;
      totals[row][v] =
          start && outputOf(v) < kernel.out.width ? load(start + outputOf(v)) : splat(0);
    }
  }

  const std::byte *header = panel + bytesBefore(coding, tile.firstGroup), *ahead = tile.ahead;
  const auto *run = reinterpret_cast<const std::byte *>(tile.decoded);
  const float *input = tile.input, *inputSums = tile.inputSums;
  for (int64_t group = tile.firstGroup; group < tile.endGroup; ++group, inputSums += Rows) {
    int64_t runs = (startOf(coding, group + 1) - startOf(coding, group)) / kRunCodes;
    if (kStreams)
      run = header + headerBytes(coding);
    std::array<std::array<Vec, kVectors>, Rows> sums;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const std::byte *zeros = header + offsetOf(v) + kPanelRows * sizeOf(coding.scales);
      Vec zero = splat(static_cast<float>(middleOf(coding.codes)));
      if (coding.hasZeros)
        zero =
            hn::ConvertTo(Floats(), hn::PromoteTo(Words(), loadLanes<uint8_t>(zeros + laneOf(v))));
      if (kStreams && laneOf(v) == 0)
        prefetchCodes<2 * kLineBytes>(header + offsetOf(v));
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row)
        sums[row][v] = hn::Neg(zero) * splat(inputSums[row]);
    }
    auto addStep = [&](int strip, int step) HWY_ATTR __attribute__((always_inline)) {
      auto [low, high] = Source()(run + offsetOf(2 * strip), laneOf(2 * strip), step);
      using Element = std::conditional_t<Source::kIsDot, DotPair, float>;
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        Vec x = splat(input[row * kSteps + step]);
        sums[row][2 * strip] = addProduct<Element>(x, low, sums[row][2 * strip]);
        sums[row][2 * strip + 1] = addProduct<Element>(x, high, sums[row][2 * strip + 1]);
      }
    };
    const float *end = input + runs * Rows * kSteps;
#pragma GCC unroll 1
    do {
      if constexpr (kStreams) {
#pragma GCC unroll 8
        for (int strip = 0; strip < Strips; ++strip) {
          if (strip % kStripsInPanel == 0)
            prefetchCodes<Source::kRunBytes>(run + offsetOf(2 * strip));
#pragma GCC unroll 8
          for (int step = 0; step < kSteps; ++step)
            addStep(strip, step);
        }
      } else {
        __builtin_prefetch(ahead += tile.aheadStep, 0, 2);
        // Unrolled, this loop would spill sums.
#pragma GCC unroll 1
        for (int step = 0; step < kSteps; ++step)
          addStep(0, step);
      }
      run += Source::kRunBytes;
    } while ((input += Rows * kSteps) < end);
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      Vec scale = loadScales(coding.scales, header + offsetOf(v), laneOf(v)) * factors[v];
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row)
        totals[row][v] = hn::MulAdd(sums[row][v], scale, totals[row][v]);
    }
    header += headerBytes(coding) + runs * kPanelRows * bitsOf(coding.codes);
  }

  // The result is a whole buffer, whose rows are padded to 16 floats.
  for (int v = 0; v < kVectors; ++v)
    for (int row = 0; row < Rows && outputOf(v) < kernel.out.width; ++row)
      store(totals[row][v], rowOf(kernel.out, tile.firstRow + row) + outputOf(v));
}

/// Several panels side by side, so that no sum waits for its last product.
template <typename Source, int Rows>
void streamCodes(const CodedTile &tile, int64_t first, int64_t end) {
  constexpr int kStreams = kStripsInPanel > 1 ? 1 : Rows == 1 ? 4 : 2;
  int64_t length = (end - first) / kStreams;
  for (int64_t panel = first; panel < first + length; ++panel)
    multiplyGroups<Source, Rows, kStreams * kStripsInPanel>(tile, panel * kStripsInPanel, length);
  for (int64_t panel = first + length * kStreams; panel < end; ++panel)
    multiplyGroups<Source, Rows, kStripsInPanel>(tile, panel * kStripsInPanel, 0);
}

template <typename Source>
void decodePanel(const CodedTile &tile, int64_t panel, float *to) {
  const Matrix &weight = tile.kernel.weight;
  const std::byte *start = weight.data + panel * panelBytes(weight);
  for (int64_t group = tile.firstGroup; group < tile.endGroup; ++group) {
    const std::byte *run = start + bytesBefore(weight.coding, group) + headerBytes(weight.coding);
    for (const std::byte *end = start + bytesBefore(weight.coding, group + 1); run < end;
         run += Source::kRunBytes) {
      prefetchCodes<Source::kRunBytes>(run);
#pragma GCC unroll 8
      for (int step = 0; step < Source::kSteps; ++step, to += kPanelRows) {
        for (int64_t row = 0; row < kPanelRows; row += 2 * kLanes) {
          auto [low, high] = Source()(run, row, step);
          store(low, to + row);
          store(high, to + row + kLanes);
        }
      }
    }
  }
}

/// Calls `body` with the Decoder for `type`.
template <bool IsDot, typename Body>
void withDecoder(CodeType type, const Body &body) {
  withCount<4>(static_cast<int>(type) + 1,
               [&](auto number) { body(Decoder<static_cast<CodeType>(number - 1), IsDot>()); });
}

/// Here the block's columns are groups.
template <bool IsDot>
void multiplyBlock(const Linear &kernel, const Block &block, Context &context) {
  const Coding &coding = kernel.weight.coding;
  int64_t endGroup = block.firstColumn + block.depth;
  int64_t runs = (startOf(coding, endGroup) - startOf(coding, block.firstColumn)) / kRunCodes;
  int64_t words = runs * Decoded<IsDot>::kSteps;
  auto tileAt = [&](int64_t index) {
    int64_t start = block.startOf(index);
    return CodedTile{kernel,
                     block.firstRow + start,
                     block.firstColumn,
                     endGroup,
                     context.shared + start * words,
                     context.shared + block.rows * words + start * block.depth};
  };
  auto heightOf = [&](int64_t index) { return block.startOf(index + 1) - block.startOf(index); };
  context.pool.forEach(
      block.tiles(), [&](int64_t index, int) { packTile<IsDot>(tileAt(index), heightOf(index)); });
  forEachPanelRun(kernel, context.pool, [&](int64_t first, int64_t end, int thread) {
    if (block.rows <= kFewRows) {
      withDecoder<IsDot>(coding.codes, [&]<typename Source>(Source) {
        withCount<kFewRows>(block.rows,
                            [&](auto rows) { streamCodes<Source, rows>(tileAt(0), first, end); });
      });
      return;
    }
    // Each pass over a panel fetches a part of the next.
    int64_t start = bytesBefore(coding, block.firstColumn), passes = block.tiles() * kStripsInPanel;
    int64_t step = std::min(
        ceilDiv(bytesBefore(coding, endGroup) - start, std::max<int64_t>(passes * runs, 1)),
        kLineBytes);
    for (int64_t panel = first; panel < end; ++panel) {
      withDecoder<IsDot>(coding.codes, [&]<typename Source>(Source) {
        decodePanel<Source>(tileAt(0), panel, context.scratchOf(thread));
      });
      const std::byte *next = kernel.weight.data + (panel + 1) * panelBytes(kernel.weight) + start;
      for (int64_t pass = 0; pass < passes; ++pass) {
        CodedTile tile = tileAt(pass / kStripsInPanel);
        tile.decoded = context.scratchOf(thread);
        tile.ahead = next + pass * runs * step;
        tile.aheadStep = step;
        withCount<kTileRows>(heightOf(pass / kStripsInPanel), [&](auto rows) {
          multiplyGroups<Decoded<IsDot>, rows, 1>(
              tile, panel * kStripsInPanel + pass % kStripsInPanel, 0);
        });
      }
    }
  });
}

template <bool IsDot>
void multiply(const Linear &kernel, int64_t rows, Context &context) {
  const Coding &coding = kernel.weight.coding;
  int64_t groups = coding.groups(), blocks = ceilDiv(rows, kBlockRows);
  for (int64_t index = 0; index < blocks; ++index) {
    Block block{rows * index / blocks, rows * (index + 1) / blocks - rows * index / blocks, 0, 0};
    int64_t words = kBlockRows * kBlockDepth / block.rows;
    if (block.rows > kFewRows)
      words = std::min(words, kDecodedFloats / kPanelRows);
    // An idle rank has no columns, and writes zeros.
    int64_t passes = std::max<int64_t>(ceilDiv(groups, words * (IsDot ? 2 : 1) / coding.span), 1);
    for (int64_t pass = 0; pass < passes; ++pass) {
      block.firstColumn = groups * pass / passes;
      block.depth = groups * (pass + 1) / passes - block.firstColumn;
      multiplyBlock<IsDot>(kernel, block, context);
    }
  }
}

void runCodedLinear(const Linear &kernel, int64_t rows, Context &context) {
  if (context.roundsInputs && kernel.weight.type == DType::BF16)
    multiply<HWY_TARGET == HWY_AVX3>(kernel, rows, context);
  else
    multiply<false>(kernel, rows, context);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runCodedLinear);

void multiplyByCodes(const Linear &kernel, int64_t rows, Context &context) {
  HWY_DYNAMIC_DISPATCH(runCodedLinear)(kernel, rows, context);
}

} // namespace kerf::runtime::cpu
#endif
