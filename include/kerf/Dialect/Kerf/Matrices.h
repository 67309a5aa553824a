// Which weight a matmul reads as it is stored.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// Whether it is a weight, an argument or a constant, perhaps reshaped, sliced or converted.
bool isGiven(mlir::Value value);

/// The weight that `value` is, or whose rows it cuts into a matrix for each expert. Else null.
WeightOp getMatrixWeight(mlir::Value value);

/// For a value that has such a weight: some indices of a dimension, in the same form.
mlir::Value narrowMatrix(mlir::OpBuilder &builder, mlir::Value value, unsigned dim,
                         llvm::ArrayRef<Range> ranges);

/// Whether it is a linear or a dispatch whose weights are stored apart, and are concatenated along
/// the output features.
bool hasJoinedWeights(mlir::Operation *op);

/// What such an op gives, as a concatenation of one for each stored tensor.
mlir::Value multiplyByParts(mlir::OpBuilder &builder, mlir::Operation *op);

/// Erases the weights that nothing reads, with their reshapes and concatenations.
void eraseUnreadWeights(mlir::func::FuncOp function);

} // namespace kerf
