// A quantised parameter's rows, as the records that a device loads.
#pragma once

#include "weights/PieceReader.h"

namespace kerf::runtime {

class CodedRows {
public:
  /// Sets the coding of `matrix`, but for the pointer to its order.
  CodedRows(std::span<const PieceReader> pieces, Matrix &matrix);

  /// For the device. Empty if positions are columns.
  std::span<const int32_t> order() const;
  /// A RowReader.
  void operator()(int64_t first, int64_t count, std::byte *to, int64_t stride) const;

private:
  void write(const CodeBlock &block, int64_t firstRow, std::byte *to, int64_t stride) const;

  std::span<const PieceReader> pieces;
  const Matrix &matrix;
  std::vector<int32_t> orders;
  bool isInOrder = true;
};

} // namespace kerf::runtime
