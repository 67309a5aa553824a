// Copies a block of a matmul's input into the order in which tiles read it. Like Simd-inl.h, it is
// included once for every instruction set.
#if defined(KERF_CPU_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_BLOCK_INL_H
#undef KERF_CPU_BLOCK_INL_H
#else
#define KERF_CPU_BLOCK_INL_H
#endif

#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

/// The inputs that the codes from `position` on stand for.
inline Vec gatherLanes(const Coding &coding, const float *row, int64_t position) {
  std::array<float, kLanes> lanes{};
  for (int64_t lane = 0; lane < std::min(kLanes, coding.depth - position); ++lane)
    if (int32_t column = coding.order[position + lane]; column >= 0)
      lanes[lane] = row[column];
  return load(lanes.data());
}

/// Some rows and columns of the input, for weights of T, in tiles of nearly equal height.
template <typename T>
struct Block {
  Block(const Product &kernel, int64_t firstRow, int64_t endRow)
      : kernel(&kernel), firstRow(firstRow), rows(endRow - firstRow),
        tiles(ceilDiv(rows, kTileRows)) {
    for (int64_t tile = 0; tile <= tiles; ++tile)
      starts[tile] = rows * tile / tiles;
  }

  int64_t heightOf(int64_t tile) const { return starts[tile + 1] - starts[tile]; }
  float *inputOf(int64_t tile) const { return packed + starts[tile] * wordsInRow(); }

  /// Fetches each next row meanwhile, which may lie anywhere.
  void packTile(int64_t tile) const {
    for (int64_t row = starts[tile]; row < starts[tile + 1]; ++row)
      packRow(tile, row, std::min(row + 1, rows - 1));
  }

  /// For a row that has been fetched.
  void packRow(int64_t row) const { packRow(((row + 1) * tiles - 1) / rows, row, row); }

  /// Part `index` of `parts` of all that packing `row` reads.
  Stretches stretchesOf(int64_t row, int64_t index, int64_t parts) const {
    int64_t width = produces() ? kernel->in.width : depth * kInputs;
    int64_t lines = ceilDiv(width, kLineWords * parts), skipped = index * lines * kLineWords;
    Stretches all{.lines =
                      std::min(lines, ceilDiv(std::max<int64_t>(width - skipped, 0), kLineWords))};
    if (!produces())
      all.starts[all.count++] = kernel->input(firstRow + row) + firstColumn * kInputs + skipped;
    for (int each = 0; produces() && each < kernel->producer->count; ++each)
      all.starts[all.count++] = rowOf(kernel->producer->operands[each], firstRow + row) + skipped;
    return all;
  }

  const Product *kernel;
  int64_t firstRow, rows, tiles;
  std::array<int64_t, kBlockRows / kTileRows + 1> starts;
  /// A pair counts as one column.
  int64_t firstColumn = 0, depth = 0;
  float *packed = nullptr;

private:
  static constexpr int64_t kInputs = kIsPair<T> ? 2 : 1;

  bool produces() const { return kernel->producer && firstColumn == 0; }
  int64_t wordsInRow() const { return roundUp(depth * kHalves<T>, kLineWords); }

  /// Zeros follow the input's last column.
  void packRow(int64_t tile, int64_t row, int64_t nextRow) const {
    if (produces())
      kernel->producer->run(firstRow + row);
    const Coding &coding = kernel->weight.coding;
    int64_t first = firstColumn * kInputs, left = kernel->in.width - first, height = heightOf(tile);
    const float *whole = kernel->input(firstRow + row), *from = whole + first;
    float *to = inputOf(tile) + (row - starts[tile]) * kLineWords;
    auto pack = [&](int64_t word, int64_t end, auto get) HWY_ATTR {
      for (; word < end; word += kLineWords)
        for (int64_t at = word; at < word + kLineWords; at += kLanes)
          store(std::is_same_v<T, DotPair> ? roundToPairs(get(2 * at), get(2 * at + kLanes))
                                           : get(at),
                to + word * height + at - word);
    };
    // Whole lines need no checks.
    int64_t present = coding.order ? 0 : left / (std::is_same_v<T, DotPair> ? 2 : 1);
    int64_t plain = std::clamp<int64_t>(present, 0, wordsInRow()) / kLineWords * kLineWords;
    const float *next = kernel->input(firstRow + nextRow) + first;
    pack(0, plain, [=](int64_t column) HWY_ATTR {
      __builtin_prefetch(next + column);
      return load(from + column);
    });
    pack(plain, wordsInRow(), [&](int64_t column) HWY_ATTR {
      if (coding.order)
        return gatherLanes(coding, whole, first + column);
      return column < left ? loadFirst(from + column, left - column) : splat(0);
    });
  }
};

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
