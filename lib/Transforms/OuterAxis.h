// What the passes share that add an axis to a mesh.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// Calls `add` for each original function, with its rank functions, if `size` ranks along `axis`
/// can be put around their mesh. It reports why not.
mlir::LogicalResult forEachModel(
    mlir::ModuleOp module, MeshAxis axis, int64_t size,
    llvm::function_ref<mlir::LogicalResult(mlir::func::FuncOp, llvm::ArrayRef<mlir::func::FuncOp>)>
        add);

/// Replaces `ranks` by `size` copies of each. `specialize` gets each copy and its index along
/// `axis`, on several threads.
mlir::LogicalResult addOuterAxis(llvm::ArrayRef<mlir::func::FuncOp> ranks, MeshAxis axis, int size,
                                 llvm::function_ref<void(mlir::func::FuncOp, int)> specialize);

/// Makes all that reads the function's arguments read a share of them.
void shareArguments(mlir::func::FuncOp function, MeshAxis axis);

} // namespace kerf
