#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace kerf::upstream {

/// Inlines the calls and StableHLO composites of the module's functions, but for recursion, and
/// erases the private functions that this leaves unused. Upstream's inliner crashes on ops that are
/// not registered. A composite is first offered to `replace`, which returns whether it did.
mlir::LogicalResult inlineCalls(mlir::ModuleOp module,
                                llvm::function_ref<bool(mlir::Operation *)> replace);

} // namespace kerf::upstream
