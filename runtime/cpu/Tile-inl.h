// The innermost loop of a matmul: some rows of input by some strips of weights, with the
// sums in registers. Like Simd-inl.h, it is included once for every instruction set.
#if defined(KERF_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_TILE_INL_H
#undef KERF_CPU_TILE_INL_H
#else
#define KERF_CPU_TILE_INL_H
#endif

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

/// With two vectors of outputs for each, this many rows fill the registers.
constexpr int kTileRows = kHas32Registers ? 12 : 6;
/// A strip is two vectors of a panel: neighbouring rows.
constexpr int64_t kStripsInPanel = 16 / kLanes;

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

/// From two vectors of f32 to one whose words have a bf16 of each.
HWY_INLINE Vec roundToWords(Vec first, Vec second) {
  Vec halves = roundToPairs(first, second);
#if HWY_TARGET == HWY_AVX3
  hn::RebindToUnsigned<Floats> words;
  auto places = hn::Iota(words, 0) * hn::Set(words, 0x10001) + hn::Set(words, 16 << 16);
  halves.raw =
      _mm512_castsi512_ps(_mm512_permutexvar_epi16(places.raw, _mm512_castps_si512(halves.raw)));
#endif
  return halves;
}

/// Rounds `count` floats into whole vectors of pairs, which end in zeros.
HWY_INLINE void roundRow(const float *from, int64_t count, float *to) {
  for (int64_t at = 0; at < count; at += 2 * kLanes)
    store(roundToPairs(loadFirst(from + at, count - at),
                       loadFirst(from + at + kLanes, count - at - kLanes)),
          to + at / 2);
}

/// For a Pair, `half` is which of its columns.
template <typename T>
HWY_INLINE Vec loadWeights(const T *from, int half) {
  if constexpr (std::is_same_v<T, Pair>) {
    return loadHalves(from, half);
  } else if constexpr (std::is_same_v<T, DotPair>) {
    return load(reinterpret_cast<const float *>(from));
  } else {
    return load(from);
  }
}

template <typename T>
HWY_INLINE Vec addProduct(Vec x, Vec weights, Vec sum) {
  return std::is_same_v<T, DotPair> ? addPairProducts(x, weights, sum)
                                    : hn::MulAdd(x, weights, sum);
}

/// With this many vectors of sums for each of six rows, `multiplyRows` fills the registers.
constexpr int kRowVectors = kHas32Registers ? 4 : 2;

/// Each of the rows `left` times `Width` vectors of `right`, whose rows are `stride` apart.
/// `use` gets each sum, with its row and its first column. It calls `meanwhile` once for each row
/// of `right`.
template <typename T, int Width, size_t Count, typename Use, typename Meanwhile = decltype([] {})>
HWY_NOINLINE void multiplyRows(std::array<const float *, Count> left, const float *right,
                               int64_t stride, int64_t depth, const Use &use,
                               Meanwhile &&meanwhile = {}) {
  std::array<std::array<Vec, Width>, Count> sums;
  for (auto &own : sums)
    own.fill(splat(0));
#pragma GCC unroll 1
  for (int64_t at = 0; at < depth; ++at, right += stride) {
    meanwhile();
#pragma GCC unroll 6
    for (size_t i = 0; i < Count; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        sums[i][v] = addProduct<T>(splat(left[i][at]), load(right + v * kLanes), sums[i][v]);
    }
  }
#pragma GCC unroll 6
  for (size_t i = 0; i < Count; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v)
      use(i, v * kLanes, sums[i][v]);
  }
}

/// Calls `body(first, end, thread)` for runs of the panels. A task starts with nothing fetched, so
/// tasks are long. A few for each thread even out the load.
template <typename Body>
void forEachPanelRun(const Product &kernel, ThreadPool &pool, const Body &body) {
  int64_t panels = panelsOf(kernel), threads = pool.size();
  int64_t perTask =
      roundUp(std::max<int64_t>(threads == 1 ? panels : panels / (8 * threads), 1), 4);
  pool.forEach(ceilDiv(panels, perTask), [&](int64_t task, int thread) {
    body(task * perTask, std::min(panels, (task + 1) * perTask), thread);
  });
}

/// The same stretch of several rows, to fetch a line of each at a time. A processor drops most of a
/// burst of prefetches, so they must be spread over other work.
struct Stretches {
  HWY_INLINE void fetch(int64_t line) const {
#pragma GCC unroll 1
    for (int index = 0; index < count && line < lines; ++index)
      __builtin_prefetch(starts[index] + line * kLineWords, 0, 2);
  }

  std::array<const float *, Producer::kMostOperands> starts;
  int count = 0;
  int64_t lines = 0;
};

struct Tile {
  const Product &kernel;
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
  /// With each line of input, it prefetches a line of these too.
  Stretches upcoming;
};

inline int64_t columnsOf(const Matrix &weight) {
  return paddedColumns(weight) / columnsPerWord(weight);
}

/// With vectors of half a panel, one stream that is fetched far ahead is fastest. With shorter
/// ones, several are, each fetched a little ahead, and into the first-level cache.
constexpr bool kPrefersOneStream = kStripsInPanel == 1;

/// Weights are used once. DotPair runs only on AMD's processors, where a non-temporal prefetch
/// still fills the second-level cache, and spares the third.
template <typename T>
constexpr int kLocality = std::is_same_v<T, DotPair> ? 0 : 2;

template <typename T>
HWY_INLINE void prefetchStream(const T *column) {
  const auto *ahead =
      reinterpret_cast<const std::byte *>(column) + (kPrefersOneStream ? 2048 : 384);
  for (size_t byte = 0; byte < kPanelRows * sizeof(T); byte += kLineBytes)
    __builtin_prefetch(ahead + byte, 0, kPrefersOneStream ? kLocality<T> : 3);
}

/// Multiplies `Rows` rows by `Strips` strips from `firstStrip` on: by one, or by whole panels that
/// lie `gap` panels apart.
template <typename T, int Rows, int Strips, bool Streams>
HWY_NOINLINE void multiplyTile(const Tile &tile, int64_t firstStrip, int64_t gap) {
  const Product &kernel = tile.kernel;
  std::array<const T *, Strips> weights;
  std::array<int64_t, Strips> lanes, outputs;
  for (int strip = 0; strip < Strips; ++strip) {
    int64_t panel = firstStrip / kStripsInPanel + strip / kStripsInPanel * gap;
    weights[strip] = tile.decoded
                         ? reinterpret_cast<const T *>(tile.decoded)
                         : reinterpret_cast<const T *>(kernel.weight.data) +
                               (panel * columnsOf(kernel.weight) + tile.firstColumn) * kPanelRows;
    lanes[strip] = (Streams ? strip : firstStrip) % kStripsInPanel * 2 * kLanes;
    outputs[strip] = panel * kPanelRows + lanes[strip];
  }

  constexpr int kVectors = 2 * Strips;
  std::array<std::array<Vec, kVectors>, Rows> sums;
  // Copies, which the stores cannot change.
  const auto *bias = reinterpret_cast<const float *>(kernel.bias);
  const int64_t width = kernel.out.width;
  const bool resumes = tile.firstColumn > 0;
  std::array<float *, Rows> results;
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    results[row] = kernel.output(tile.firstRow + row);
    const float *start = resumes ? results[row] : bias;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      int64_t column = outputs[v / 2] + v % 2 * kLanes;
      sums[row][v] = start && column < width ? load(start + column) : splat(0);
      // Other ranks may have read these lines. Sums that were just loaded need no fetch, and the
      // next panel's do.
      if (!Streams)
        prefetchToWrite(results[row] + column + (resumes ? kPanelRows : 0));
    }
  }

  constexpr int64_t kLineColumns = kLineWords / kHalves<T>;
  const float *input = tile.input;
  const std::byte *ahead = tile.ahead;
  for (int64_t at = 0, depth = tile.depth, fetches = tile.fetches; at < depth;) {
#pragma GCC unroll 1
    for (int64_t line = 0; !Streams && line < fetches; ++line, ahead += kLineBytes)
      __builtin_prefetch(ahead, 0, kLocality<T>);
    if (!Streams)
      tile.upcoming.fetch(at / kLineColumns);
    int64_t lineEnd = (at | (kLineColumns - 1)) + 1;
    // Unrolled, this loop would spill sums.
#pragma GCC unroll 1
    for (int64_t end = std::min(depth, lineEnd); at < end; ++at, input += kHalves<T>) {
#pragma GCC unroll 8
      for (int strip = 0; strip < Strips; ++strip) {
        const T *column = weights[strip] + at * kPanelRows + lanes[strip];
        if (Streams && strip % kStripsInPanel == 0)
          prefetchStream(column);
        // A strip skips the other lines of its panel, which the processor follows too late.
        if (!Streams && kStripsInPanel > 1)
          __builtin_prefetch(column + kLineColumns * kPanelRows, 0, 3);
#pragma GCC unroll 2
        for (int half = 0; half < kHalves<T>; ++half) {
          // Loads the pairs anew. To keep them for the second half would spill a sum.
          if constexpr (kHalves<T> == 2 && Rows * Strips > 4)
            asm volatile("" : "+r"(column));
          Vec low = loadWeights(column, half), high = loadWeights(column + kLanes, half);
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

  // The result is a whole buffer, whose rows are padded to 16 floats.
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v)
      if (int64_t column = outputs[v / 2] + v % 2 * kLanes; column < width)
        store(sums[row][v], results[row] + column);
  }
}

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
