// Which values cannot be infinite, whatever the inputs and weights are.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

/// The values whose every element is NaN or fits f16, as the gates that a softmax or a sigmoid
/// gives do. Only such a factor may multiply a sum term by term: with an infinite one, terms of
/// opposite signs would add up to NaN.
llvm::DenseSet<mlir::Value> findBoundedValues(mlir::func::FuncOp function);

} // namespace kerf
