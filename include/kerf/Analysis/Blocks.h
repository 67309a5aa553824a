// A function's detected blocks, in the terms of planning.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Planning/Assigner.h"

namespace kerf {

/// One for each of the function's `kerf.blocks`, which it must have.
std::vector<BlockShape> findBlockShapes(mlir::func::FuncOp function);

/// What `value` is a slice, a reshape or another layout of, or else itself.
mlir::Value sourceOf(mlir::Value value);

} // namespace kerf
