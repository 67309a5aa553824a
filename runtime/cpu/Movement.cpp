// Kernels that only move data.
#include "cpu/Kernels.h"
#include "format/Half.h"

namespace kerf::runtime::cpu {
namespace {

template <typename T>
void pack(const std::byte *rows, int64_t columns, std::byte *panel) {
  // In runs of columns, so that both sides stay in the first-level cache.
  constexpr int64_t kRun = 64;
  for (int64_t start = 0; start < columns; start += kRun) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      const T *from = reinterpret_cast<const T *>(rows) + row * columns;
      T *to = reinterpret_cast<T *>(panel) + row;
      for (int64_t column = start; column < std::min(columns, start + kRun); ++column)
        to[column * kPanelRows] = from[column];
    }
  }
}

float elementAt(const Matrix &matrix, int64_t row, int64_t column) {
  int64_t together = columnsPerWord(matrix);
  int64_t index = row / kPanelRows * kPanelRows * paddedColumns(matrix) +
                  (column / together * kPanelRows + row % kPanelRows) * together +
                  column % together;
  if (matrix.type == DType::F32)
    return reinterpret_cast<const float *>(matrix.data)[index];
  uint16_t bits = reinterpret_cast<const uint16_t *>(matrix.data)[index];
  return matrix.type == DType::BF16 ? bf16ToFloat(bits) : f16ToFloat(bits);
}

} // namespace

void packPanel(const Matrix &matrix, const std::byte *rows, std::byte *panel) {
  constexpr std::array kPacks{pack<uint8_t>, pack<uint16_t>, pack<uint32_t>};
  int64_t together = columnsPerWord(matrix);
  kPacks[matrix.elementBytes() * together / 2](rows, paddedColumns(matrix) / together, panel);
}

void run(const Embed &kernel, const StepView &step, Context &context) {
  const Matrix &table = kernel.table;
  context.pool.forEachRow(step.rows, table.columns, [&](int64_t row) {
    int64_t id = (kernel.byPosition ? step.positions : step.tokens)[row] - kernel.firstRow;
    float *out = rowOf(kernel.out, row);
    if (id < 0 || id >= table.rows) {
      std::fill_n(out, table.columns, 0);
      return;
    }
    for (int64_t column = 0; column < table.columns; ++column)
      out[column] = elementAt(table, id, column);
  });
}

void run(const Copy &kernel, const StepView &step, Context &context) {
  const int32_t *rows = kernel.out.outputs && !kernel.in.outputs ? step.outputRows : kernel.rows;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    std::copy_n(rowOf(kernel.in, rows ? rows[row] : row), kernel.out.width, rowOf(kernel.out, row));
  });
}

} // namespace kerf::runtime::cpu
