// Reads what the cost model needs off the ops' rules.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Planning/Work.h"

namespace kerf {

/// Copies the ops' cuts to an attribute that planning leaves alone. It follows detection.
void keepCuts(mlir::func::FuncOp function);

/// `sharded` is what `--kerf-insert-collectives` made of such a function, for any tp above 1.
ModelWork readWork(mlir::func::FuncOp sharded, std::vector<BlockShape> blocks);

} // namespace kerf
