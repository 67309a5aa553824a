// Matmuls with a quantised matrix. Few rows meet what the codes mean, which bf16 holds exactly, and
// a group's zero point and scale are applied to its sum. For many, Linear.cpp has a panel decoded.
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

/// Up to this many rows read several panels side by side.
constexpr int kFewRows = kHas32Registers ? 4 : 2;
/// Decoding takes some of the registers.
constexpr int kCodedTileRows = kHas32Registers ? 8 : 4;

/// Some rows of the input by the groups [firstGroup, endGroup).
struct CodedTile {
  const Product *kernel;
  int64_t firstRow, rows, firstGroup, endGroup;
  /// As [run][row][step], and each group's sum as [group][row].
  float *input, *inputSums;
  /// What to prefetch with each run.
  const std::byte *ahead = nullptr;
  int64_t aheadStep = 0;
};

/// Copies one group's inputs in the order of the codes, with zeros for padding.
void gatherGroup(const Product &kernel, const float *row, int64_t first, int64_t count, float *to) {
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
void packTile(const CodedTile &tile) {
  int64_t height = tile.rows;
  constexpr int64_t kSteps = kStepsInRun<IsDot>;
  const Coding &coding = tile.kernel->weight.coding;
  alignas(64) std::array<float, kMostSpan> values;
  for (int64_t row = 0; row < height; ++row) {
    float *to = tile.input + row * kSteps;
    for (int64_t group = tile.firstGroup; group < tile.endGroup; ++group) {
      int64_t first = startOf(coding, group), count = startOf(coding, group + 1) - first;
      gatherGroup(*tile.kernel, tile.kernel->input(tile.firstRow + row), first, count,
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

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on: by one, or by whole
/// panels that lie `gap` panels apart.
template <typename Source, int Rows, int Strips>
HWY_NOINLINE void multiplyGroups(const CodedTile &tile, int64_t firstStrip, int64_t gap) {
  constexpr int kVectors = 2 * Strips, kSteps = Source::kSteps;
  const Product &kernel = *tile.kernel;
  const Coding coding = kernel.weight.coding;
  const std::byte *panel =
      kernel.weight.data + firstStrip / kStripsInPanel * panelBytes(kernel.weight);
  int64_t apart = gap * panelBytes(kernel.weight);
  auto offsetOf = [&](int vector) { return vector / 2 / kStripsInPanel * apart; };
  auto laneOf = [&](int vector) {
    return ((Strips >= kStripsInPanel ? vector / 2 : firstStrip) % kStripsInPanel * 2 +
            vector % 2) *
           kLanes;
  };
  auto outputOf = [&](int vector) {
    return (firstStrip / kStripsInPanel + vector / 2 / kStripsInPanel * gap) * kPanelRows +
           laneOf(vector);
  };

  // They stay in memory. Given the choice, the compiler moves them and the sums about.
  alignas(64) std::array<std::array<Vec, kVectors>, Rows> room;
  auto *totals = room.data();
  asm("" : "+r"(totals) : : "memory");
  std::array<Vec, kVectors> factors;
  const auto *bias = reinterpret_cast<const float *>(kernel.bias);
  for (int v = 0; v < kVectors; ++v) {
    factors[v] = loadFactors<Source>(coding, panel + offsetOf(v), laneOf(v));
    for (int row = 0; row < Rows; ++row) {
      const float *start = tile.firstGroup > 0 ? kernel.output(tile.firstRow + row) : bias;
      totals[row][v] =
          start && outputOf(v) < kernel.out.width ? load(start + outputOf(v)) : splat(0);
    }
  }

  const std::byte *header = panel + bytesBefore(coding, tile.firstGroup), *ahead = tile.ahead;
  const float *input = tile.input, *inputSums = tile.inputSums;
  for (int64_t group = tile.firstGroup; group < tile.endGroup; ++group, inputSums += Rows) {
    int64_t runs = (startOf(coding, group + 1) - startOf(coding, group)) / kRunCodes;
    const std::byte *run = header + headerBytes(coding);
    std::array<std::array<Vec, kVectors>, Rows> sums;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      Vec zero = loadZeros(coding, header + offsetOf(v), laneOf(v));
      if (laneOf(v) == 0)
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
      if (Rows > kFewRows)
        __builtin_prefetch(ahead += tile.aheadStep, 0, 2);
#pragma GCC unroll 8
      for (int strip = 0; strip < Strips; ++strip) {
        if (strip % kStripsInPanel == 0)
          prefetchCodes<Source::kRunBytes>(run + offsetOf(2 * strip));
#pragma GCC unroll 8
        for (int step = 0; step < kSteps; ++step) {
          addStep(strip, step);
          // Without this, the steps would be interleaved, and spill sums.
          if constexpr (Rows > kFewRows)
            asm volatile("" : "+r"(input), "+r"(run));
        }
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
    header = run;
  }

  // The result is a whole buffer, whose rows are padded to 16 floats.
  for (int v = 0; v < kVectors; ++v)
    for (int row = 0; row < Rows && outputOf(v) < kernel.out.width; ++row)
      store(totals[row][v], kernel.output(tile.firstRow + row) + outputOf(v));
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
void multiplyPanel(std::span<const CodedTile> tiles, int64_t panel) {
  const Matrix &weight = tiles[0].kernel->weight;
  // Each pass over the panel fetches a part of the next.
  int64_t passes = std::ssize(tiles) * kStripsInPanel;
  int64_t step = std::min(ceilDiv(Source::kRunBytes, passes), kLineBytes);
  for (int64_t pass = 0; pass < passes; ++pass) {
    CodedTile tile = tiles[pass / kStripsInPanel];
    tile.ahead = weight.data + (panel + 1) * panelBytes(weight) +
                 bytesBefore(weight.coding, tile.firstGroup) + pass * panelBytes(weight) / passes;
    tile.aheadStep = step;
    withCount<kCodedTileRows>(tile.rows, [&](auto rows) {
      multiplyGroups<Source, rows, 1>(tile, panel * kStripsInPanel + pass % kStripsInPanel, 0);
    });
  }
}

template <bool IsDot>
void multiply(const Product &kernel, int64_t firstRow, int64_t rows, Context &context) {
  const Coding &coding = kernel.weight.coding;
  int64_t groups = coding.groups(), count = ceilDiv(rows, kCodedTileRows);
  // An idle rank has no columns, and writes zeros.
  int64_t passes =
      std::max<int64_t>(ceilDiv(groups, kBlockRows * kBlockDepth / rows / coding.span), 1);
  for (int64_t pass = 0; pass < passes; ++pass) {
    int64_t first = groups * pass / passes, end = groups * (pass + 1) / passes;
    int64_t words = (startOf(coding, end) - startOf(coding, first)) / (IsDot ? 2 : 1);
    std::array<CodedTile, kBlockRows / kCodedTileRows> room;
    std::span tiles(room.data(), count);
    for (int64_t index = 0; index < count; ++index) {
      int64_t row = rows * index / count;
      tiles[index] = {&kernel,
                      firstRow + row,
                      rows * (index + 1) / count - row,
                      first,
                      end,
                      context.shared + row * words,
                      context.shared + rows * words + row * (end - first)};
    }
    context.pool.forEach(count, [&](int64_t index, int) { packTile<IsDot>(tiles[index]); });
    forEachPanelRun(kernel, context.pool, [&](int64_t panel, int64_t endPanel, int) {
      withDecoder<IsDot>(coding.codes, [&]<typename Source>(Source) {
        if (rows <= kFewRows)
          withCount<kFewRows>(
              rows, [&](auto few) { streamCodes<Source, few>(tiles[0], panel, endPanel); });
        else
          for (; panel < endPanel; ++panel)
            multiplyPanel<Source>(tiles, panel);
      });
    });
  }
}

template <typename Source>
HWY_INLINE Vec toValues(Vec codes, int step, Vec scale, Vec shift) {
  if constexpr (Source::kIsDot) {
    auto words = hn::BitCast(Words(), codes);
    Vec first = hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
    Vec second = hn::BitCast(Floats(), hn::AndNot(hn::Set(Words(), 0xffff), words));
    return roundToWords(hn::MulAdd(first, scale, shift), hn::MulAdd(second, scale, shift));
  } else {
    return hn::MulAdd(codes, scale * splat(Source::unitOf(step)), shift);
  }
}

template <typename Source>
void decodeWith(const Matrix &weight, int64_t panel, int64_t first, int64_t end, float *to) {
  const Coding coding = weight.coding;
  const std::byte *start = weight.data + panel * panelBytes(weight);
  for (int64_t group = (first + coding.offset) / coding.span; first < end; ++group) {
    const std::byte *header = start + bytesBefore(coding, group);
    int64_t runs = (std::min(end, startOf(coding, group + 1)) - first) / kRunCodes;
    for (int64_t row = 0; row < kPanelRows; row += 2 * kLanes) {
      Strip scales, shifts;
      for (int v = 0; v < 2; ++v) {
        scales[v] = loadScales(coding.scales, header, row + v * kLanes) *
                    loadFactors<Source>(coding, start, row + v * kLanes);
        shifts[v] = hn::Neg(loadZeros(coding, header, row + v * kLanes)) * scales[v];
      }
      const std::byte *run = header + headerBytes(coding) +
                             (first - startOf(coding, group)) / kRunCodes * Source::kRunBytes;
      float *next = to + row;
      for (int64_t index = 0; index < runs; ++index, run += Source::kRunBytes) {
        prefetchCodes<Source::kRunBytes>(run);
#pragma GCC unroll 8
        for (int step = 0; step < Source::kSteps; ++step, next += kPanelRows) {
          auto [low, high] = Source()(run, row, step);
          store(toValues<Source>(low, step, scales[0], shifts[0]), next);
          store(toValues<Source>(high, step, scales[1], shifts[1]), next + kLanes);
        }
      }
    }
    first += runs * kRunCodes;
    to += runs * Source::kSteps * kPanelRows;
  }
}

void runDecode(const Matrix &weight, int64_t panel, int64_t first, int64_t end, bool toPairs,
               float *to) {
  auto decode = [&]<typename Source>(Source) { decodeWith<Source>(weight, panel, first, end, to); };
  if (toPairs)
    withDecoder<HWY_TARGET == HWY_AVX3>(weight.coding.codes, decode);
  else
    withDecoder<false>(weight.coding.codes, decode);
}

void runCodedLinear(const Product &kernel, int64_t rows, Context &context) {
  auto *product = multiply<false>;
  if (context.roundsInputs && kernel.weight.type == DType::BF16)
    product = multiply<HWY_TARGET == HWY_AVX3>;
  for (int64_t first = 0; first < rows; first += kBlockRows)
    product(kernel, first, std::min(rows - first, kBlockRows), context);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runCodedLinear);
HWY_EXPORT(runDecode);

void decodePanel(const Matrix &weight, int64_t panel, int64_t first, int64_t end, bool toPairs,
                 float *to) {
  HWY_DYNAMIC_DISPATCH(runDecode)(weight, panel, first, end, toPairs, to);
}

void multiplyByCodes(const Product &kernel, int64_t rows, Context &context) {
  HWY_DYNAMIC_DISPATCH(runCodedLinear)(kernel, rows, context);
}

} // namespace kerf::runtime::cpu
#endif
