// Which linear ops should work on partial sums, so that two of those share an all-reduce.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/MapVector.h"

namespace kerf {

/// Ops that have no layouts yet, each with those of its operands and results.
using Carriers = llvm::MapVector<mlir::Operation *, llvm::SmallVector<mlir::Attribute>>;

Carriers findCarriersOfSums(mlir::func::FuncOp function);

} // namespace kerf
