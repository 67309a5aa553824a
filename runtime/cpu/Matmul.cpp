// Matmuls of two tensors in any layout. Neither was packed at load, so each task packs its own
// part.
#include "cpu/Tensors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Matmul.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

constexpr int kRows = 6;
/// A block of the right side stays in the first-level cache.
constexpr int64_t kColumns = kRowVectors * kLanes, kDepth = 128, kTaskRows = 32 * kRows;

/// As [depth][kColumns]. What follows the last column is never written to the result.
void packBlock(const Matmul &op, const float *right, int64_t columns, int64_t depth, float *to) {
  int64_t step = op.dot.rightStep;
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t at = 0; at < depth; at += step == 1 ? kLanes : 1) {
      float *own = to + at * kColumns + column;
      auto place = [&](int64_t lane) {
        return right + std::min(column + lane, columns - 1) * op.rightColumn + at * step;
      };
      if (step == 1)
        transposeSquare(place, own, kColumns);
      else if (op.rightColumn == 1)
        store(load(place(0)), own);
      else
        for (int64_t lane = 0; lane < kLanes; ++lane)
          own[lane] = *place(lane);
    }
  }
}

void multiplyPart(const Matmul &op, const float *left, const float *right, float *out, int64_t rows,
                  int64_t columns) {
  HWY_ALIGN std::array<float, kDepth * kColumns> block{};
  HWY_ALIGN std::array<float, kTaskRows * kColumns> totals;
  std::array<float, kRows * kDepth> gathered;
  std::fill_n(totals.begin(), rows * kColumns, 0);
  for (int64_t first = 0, step = op.dot.leftStep; first < op.dot.depth; first += kDepth) {
    int64_t depth = std::min(kDepth, op.dot.depth - first);
    packBlock(op, right + first * op.dot.rightStep, columns, depth, block.data());
    for (int64_t row = 0; row < rows; row += kRows)
      withCount<kRows>(rows - row, [&](auto count) {
        std::array<const float *, count> inputs;
        for (int i = 0; i < count; ++i) {
          const float *own = left + (row + i) * op.leftRow + first * step;
          for (int64_t at = 0; at < depth && step != 1; ++at)
            gathered[i * kDepth + at] = own[at * step];
          inputs[i] = step == 1 ? own : &gathered[i * kDepth];
        }
        multiplyRows<float, kRowVectors>(
            inputs, block.data(), kColumns, depth,
            [to = &totals[row * kColumns]](size_t i, int64_t at, Vec sums)
                HWY_ATTR { store(load(to + i * kColumns + at) + sums, to + i * kColumns + at); });
      });
  }
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      out[row * op.outRow + column * op.outColumn] = totals[row * kColumns + column];
}

void runMatmul(const Matmul &op, ThreadPool &pool) {
  int64_t across = ceilDiv(op.columns, kColumns), down = ceilDiv(op.rows, kTaskRows);
  pool.forEach(op.dot.extents.count() * down * across, [&](int64_t task, int) {
    portable::Place place(op.dot.extents, task / (down * across));
    int64_t row = task / across % down * kTaskRows, column = task % across * kColumns;
    auto start = [&](const Strided &own) {
      return reinterpret_cast<float *>(own.data) + place.offsetIn(own);
    };
    multiplyPart(op, start(op.dot.left) + row * op.leftRow,
                 start(op.dot.right) + column * op.rightColumn,
                 start(op.dot.out) + row * op.outRow + column * op.outColumn,
                 std::min(kTaskRows, op.rows - row), std::min(kColumns, op.columns - column));
  });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runMatmul);

void multiply(const Matmul &kernel, ThreadPool &pool) {
  HWY_DYNAMIC_DISPATCH(runMatmul)(kernel, pool);
}

} // namespace kerf::runtime::cpu
#endif
