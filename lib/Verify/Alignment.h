// Which dimension of an op's result each dimension of an operand goes into.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::verifier {

/// Each element of the result depends on all of this dimension, or on its only index.
constexpr int kNeededWhole = -1;
/// Key/value heads, which have a check of their own.
constexpr int kCheckedElsewhere = -2;

/// For an op of the original function. One that this does not name counts as elementwise.
llvm::SmallVector<int> alignmentOf(mlir::Operation *op, size_t operand);

} // namespace kerf::verifier
