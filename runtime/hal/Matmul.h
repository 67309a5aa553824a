// A Dot as a batch of matmuls, which a device can then run in tiles.
#pragma once

#include "hal/TensorKernels.h"

#include <optional>
#include <utility>

namespace kerf::runtime {

struct Matmul {
  /// Its places are the batch.
  Dot dot;
  int64_t rows = 1, columns = 1;
  /// Strides. Only `left` varies along the rows, and only `right` along the columns.
  int64_t leftRow = 0, rightColumn = 0, outRow = 0, outColumn = 0;

  /// Nothing if tiles would be mostly empty.
  static std::optional<Matmul> of(Dot dot) {
    constexpr int64_t kFewestColumns = 8;
    auto longestOf = [&](const Strided &own, const Strided &other) {
      int best = -1;
      for (int dim = 0; dim < dot.extents.dims; ++dim)
        if (own.strides[dim] != 0 && other.strides[dim] == 0 &&
            dot.extents.sizes[dim] > (best < 0 ? 1 : dot.extents.sizes[best]))
          best = dim;
      return best;
    };
    int row = longestOf(dot.left, dot.right), column = longestOf(dot.right, dot.left);
    auto isWide = [&](int dim) { return dim >= 0 && dot.extents.sizes[dim] >= kFewestColumns; };
    if (isWide(row) && (!isWide(column) || dot.out.strides[row] == 1)) {
      std::swap(dot.left, dot.right);
      std::swap(dot.leftStep, dot.rightStep);
      std::swap(row, column);
    }
    if (!isWide(column) || !dot.left.data || !dot.right.data || dot.depth == 0)
      return std::nullopt;
    Matmul own{
        .dot = dot, .rightColumn = dot.right.strides[column], .outColumn = dot.out.strides[column]};
    own.columns = std::exchange(own.dot.extents.sizes[column], 1);
    if (row >= 0) {
      own.rows = std::exchange(own.dot.extents.sizes[row], 1);
      own.leftRow = dot.left.strides[row];
      own.outRow = dot.out.strides[row];
    }
    return own;
  }
};

} // namespace kerf::runtime
