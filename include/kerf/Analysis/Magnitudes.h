// How large values can be, whatever the inputs and weights are.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

constexpr double kLargestF16 = 65504;

/// For each value that is known to fit f16, as the gates of a softmax or a sigmoid do, a magnitude
/// that none of its elements exceeds. They may still be NaN.
llvm::DenseMap<mlir::Value, double> findMagnitudes(mlir::func::FuncOp function);

} // namespace kerf
