// Which weight a matmul reads as it is stored.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// The weight that `value` is, or whose rows it cuts into a matrix for each expert. Else null.
WeightOp getMatrixWeight(mlir::Value value);

/// For a value that has such a weight: some indices of a dimension, in the same form.
mlir::Value narrowMatrix(mlir::OpBuilder &builder, mlir::Value value, unsigned dim,
                         llvm::ArrayRef<Range> ranges);

/// Erases the weights that nothing reads, with their reshapes.
void eraseUnreadWeights(mlir::func::FuncOp function);

} // namespace kerf
