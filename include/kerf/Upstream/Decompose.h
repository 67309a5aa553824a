// The composite ops in terms of primitive ones.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

namespace kerf::upstream {

/// What `op` computes, in primitive ops and loops. Empty if it is a primitive, or has no such form.
llvm::SmallVector<mlir::Value, 2> decompose(TensorBuilder &b, mlir::Operation *op);

/// Gets the index and the states, which it updates, and gives the result's part at that index.
using LoopBody = llvm::function_ref<mlir::Value(mlir::Value, llvm::MutableArrayRef<mlir::Value>)>;

/// A tensor of these sizes, made by a loop along `dim`. Each part lacks that dimension.
mlir::Value loopAlong(TensorBuilder &b, mlir::Type element, llvm::ArrayRef<Size> sizes, int64_t dim,
                      llvm::ArrayRef<mlir::Value> states, LoopBody body);

} // namespace kerf::upstream
