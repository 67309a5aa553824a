// Lowers the rank function of a graph to `kerf_rt`.
#pragma once

#include "format/Target.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf::graph {

/// Whether `lower` takes the op as it is.
bool hasKernel(mlir::Operation *op);

/// For a function whose ops all have kernels.
void lower(mlir::func::FuncOp function, Target target);

} // namespace kerf::graph
