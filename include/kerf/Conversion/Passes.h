// The passes from rank functions to a planned program.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kerf {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kerf/Conversion/Passes.h.inc"

} // namespace kerf
