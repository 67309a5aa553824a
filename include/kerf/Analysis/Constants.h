// The values of what follows from constants alone.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

namespace kerf {

/// As the runtime computes it, for the functions that constants mostly meet.
std::optional<double> evaluate(Function function, llvm::ArrayRef<double> x);

/// The elements of a short vector of integers, whose other sizes may be 1. Empty if they are not
/// known.
llvm::SmallVector<int64_t> evaluateIndices(mlir::Value vector);

/// Nothing unless it is a tensor of no dimensions, whose small integer is known.
std::optional<int64_t> integerOf(mlir::Value scalar);

} // namespace kerf
