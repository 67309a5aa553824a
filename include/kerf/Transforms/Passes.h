// The passes that shard model IR.
#pragma once

#include "mlir/Pass/Pass.h"

namespace kerf {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kerf/Transforms/Passes.h.inc"

} // namespace kerf
