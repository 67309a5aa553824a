// Kernels that only move data.
#include "cpu/Kernels.h"
#include "support/Half.h"

namespace kerf::runtime::cpu {
namespace {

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

void run(const Embed &kernel, const StepView &step, Context &context) {
  const Matrix &table = kernel.table;
  context.pool.forEachRow(kernel.out.rows(step), table.columns, [&](int64_t row) {
    int64_t id =
        kernel.ids ? kernel.ids[row] : (kernel.byPosition ? step.positions : step.tokens)[row];
    float *out = rowOf(kernel.out, row);
    if (id < kernel.firstRow || id - kernel.firstRow >= table.rows) {
      std::fill_n(out, table.columns, 0);
      return;
    }
    for (int64_t column = 0; column < table.columns; ++column)
      out[column] = elementAt(table, id - kernel.firstRow, column);
  });
}

void run(const Copy &kernel, const StepView &step, Context &context) {
  const int32_t *rows = kernel.out.outputs && !kernel.in.outputs ? step.outputRows : kernel.rows;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    std::copy_n(rowOf(kernel.in, rows ? rows[row] : row), kernel.out.width, rowOf(kernel.out, row));
  });
}

} // namespace kerf::runtime::cpu
