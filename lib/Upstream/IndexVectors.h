// Writers spell a slice of a tensor as a list of each element's indices. These find in such a list
// what it was made of.
#pragma once

#include "Translation.h"

namespace kerf::upstream {

inline bool isReal(int64_t size) { return size != 1; }

/// Without the conversions between integers and the repeats that made it.
mlir::Value beforeRepeats(mlir::Value value);

/// Component `index` of the index vectors, which lie along `dim`, from the part that has it.
mlir::Value componentOf(TensorBuilder &b, mlir::Value vectors, int64_t dim, int64_t index);

/// Places in a row-major tensor, as the index vectors that they are made from.
struct FlatPlaces {
  /// Null if they are not made so.
  mlir::Value vectors;
  /// That of the tensor.
  llvm::SmallVector<int64_t> shape;

  static FlatPlaces of(mlir::Value places, int64_t elements);
};

/// What is known of integers along one of their dimensions, whose size is static and above 1.
struct Course {
  /// Whether they stay the same along it.
  bool repeats = false;
  /// If each is this number plus its index along it.
  std::optional<int64_t> first;
};
Course courseOf(mlir::Value value, int64_t dim);

} // namespace kerf::upstream
