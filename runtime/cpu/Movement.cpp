// Kernels that only move data.
#include "cpu/Kernels.h"
#include "support/Half.h"

namespace kerf::runtime::cpu {
namespace {

/// `Together` columns of a row lie side by side in its panel.
template <typename T, int Together, auto Widen>
void readRow(const Matrix &matrix, int64_t row, float *to) {
  const T *from = reinterpret_cast<const T *>(matrix.data + row / kPanelRows * panelBytes(matrix)) +
                  row % kPanelRows * Together;
  for (int64_t column = 0, columns = matrix.columns; column < columns; ++column)
    to[column] = Widen(from[column / Together * Together * kPanelRows + column % Together]);
}

float keep(float value) { return value; }

} // namespace

void run(const Embed &kernel, const StepView &step, Context &context) {
  static constexpr std::array kReaders{readRow<float, 1, keep>, readRow<uint16_t, 2, bf16ToFloat>,
                                       readRow<uint16_t, 1, f16ToFloat>};
  const Matrix &table = kernel.table;
  context.pool.forEachRow(kernel.out.rows(step), table.columns, [&](int64_t row) {
    int64_t id =
        kernel.ids ? kernel.ids[row] : (kernel.byPosition ? step.positions : step.tokens)[row];
    float *out = rowOf(kernel.out, row);
    if (id < kernel.firstRow || id - kernel.firstRow >= table.rows) {
      std::fill_n(out, table.columns, 0);
      return;
    }
    kReaders[static_cast<size_t>(table.type)](table, id - kernel.firstRow, out);
  });
}

void run(const Copy &kernel, const StepView &step, Context &context) {
  const int32_t *rows = kernel.out.outputs && !kernel.in.outputs ? step.outputRows : kernel.rows;
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width, [&](int64_t row) {
    std::copy_n(rowOf(kernel.in, rows ? rows[row] : row), kernel.out.width, rowOf(kernel.out, row));
  });
}

} // namespace kerf::runtime::cpu
