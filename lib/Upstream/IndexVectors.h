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

/// The index vectors, if `places` are their places in a row-major tensor of this shape. Else null.
mlir::Value findVectors(mlir::Value places, llvm::ArrayRef<int64_t> shape);

/// What is known of integers along one of their dimensions, whose size is static and above 1.
enum class Course : uint8_t { Unknown, Repeats, Counts };
Course courseOf(mlir::Value value, int64_t dim);

} // namespace kerf::upstream
