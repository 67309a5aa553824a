// Finds norms, rotations, attention and linears among small ops.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

/// Brings a function of one block to a form that does not depend on where its writer put reshapes,
/// transposes and broadcasts, or on which side of a matmul. Matmuls with weights become linears.
void normalizeLayouts(mlir::func::FuncOp function);

/// With `explains`, each idiom that almost matched gets a remark that says why it did not.
void raiseIdioms(mlir::Operation *root, bool explains, bool isNormalized = false);

} // namespace kerf
