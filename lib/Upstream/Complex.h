// What the two passes share that replace complex tensors by their real and imaginary parts.
#pragma once

#include "mlir/IR/Builders.h"

namespace kerf::upstream {

/// Part 0 is the real one.
using ComplexParts = std::array<mlir::Value, 2>;

/// Whether it is a ranked tensor of complex f32.
bool hasComplexFloats(mlir::Type type);
mlir::DenseElementsAttr complexPart(mlir::DenseElementsAttr values, int part);

/// A copy of an op of one result that has this part in place of each complex tensor.
mlir::Operation *copyForPart(mlir::OpBuilder &builder, mlir::Operation *op, int part,
                             const llvm::DenseMap<mlir::Value, ComplexParts> &parts);

/// Erases those that nothing else reads. They are in the order of the function.
void eraseUnused(llvm::ArrayRef<mlir::Operation *> ops);

} // namespace kerf::upstream
