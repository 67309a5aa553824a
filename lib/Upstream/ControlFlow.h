#pragma once

#include "mlir/IR/Operation.h"

namespace kerf::upstream {

/// Whether it is a loop or a branch of scf or StableHLO.
bool isControlFlow(mlir::Operation *op);

/// Puts copies of the ops that `op` would run before it, and returns the values of its results.
/// `translate` gets each copy in turn, and may replace it. It throws an Error unless constants
/// decide what runs.
llvm::SmallVector<mlir::Value> unroll(mlir::Operation *op,
                                      llvm::function_ref<void(mlir::Operation *)> translate);

} // namespace kerf::upstream
