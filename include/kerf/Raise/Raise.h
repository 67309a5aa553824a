// Finds norms, rotations, attention and linears among small ops.
#pragma once

#include "mlir/IR/Operation.h"

namespace kerf {

/// With `explains`, each idiom that almost matched gets a remark that says why it did not.
void raiseIdioms(mlir::Operation *root, bool explains);

} // namespace kerf
