// Where a graph's value lies in a buffer, and the ways to look at it without a copy.
#pragma once

#include "kerf/Analysis/Sizes.h"

namespace kerf::graph {

/// Rows and columns count apart, since later passes may widen a buffer's rows.
struct Distance {
  Count rows, columns;

  Distance operator*(const Count &times) const { return {rows * times, columns * times}; }
  bool operator==(const Distance &) const = default;
};

struct Tensor {
  /// A buffer, or a vector that is built at load. Null for one `number` in all places, and for a
  /// result that has yet to be made.
  mlir::Value array;
  /// A float, an integer, or an entry of the size table as an index.
  mlir::Attribute number;
  Counts shape;
  llvm::SmallVector<Distance, 0> strides;
  Distance offset;

  /// Row-major, in the columns of one row.
  static Tensor dense(llvm::ArrayRef<Count> shape);
  /// With a row for each run of its last dimension.
  static Tensor inRows(llvm::ArrayRef<Count> shape);

  bool operator==(const Tensor &) const = default;
  size_t rank() const { return shape.size(); }
  /// Whether its elements lie as those of `other` do, but for the offset.
  bool hasStridesOf(const Tensor &other) const;

  Tensor narrowed(size_t dim, const Count &begin, const Count &size) const;
  /// The first index of `dim`, without that dimension.
  Tensor without(size_t dim) const;
  /// With a dimension of size 1 before `dim`.
  Tensor withUnit(size_t dim) const;
  Tensor transposed(llvm::ArrayRef<int64_t> permutation) const;
  /// With dimension `from` moved, so that it is `to`.
  Tensor moved(size_t from, size_t to) const;
  Tensor repeatedTo(llvm::ArrayRef<Count> sizes) const;
  /// Nothing if that needs a copy.
  std::optional<Tensor> reshaped(llvm::ArrayRef<Count> sizes) const;

  /// Its offset and each dimension's size and stride, after its number if it has one.
  mlir::Attribute toLayout(mlir::Builder &builder, SizeTable &table) const;
};

/// Joins those of the first `count` dimensions that all of `tensors` run through as one, and drops
/// those of size 1. That makes a kernel's inner loop longer.
void coalesce(llvm::MutableArrayRef<Tensor> tensors, size_t count);

} // namespace kerf::graph
