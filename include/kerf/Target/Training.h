// A rank's function for a trainer, which does the arithmetic and its derivatives itself.
#pragma once

#include "mlir/IR/BuiltinOps.h"

#include <optional>
#include <string>

namespace kerf {

constexpr int kTrainingVersion = 1;

/// Verifies the sharding and the gradients of @main, and returns the JSON that docs/training.md
/// describes. `rank` counts within a replica. Nothing after an error.
std::optional<std::string> exportTraining(mlir::ModuleOp module, int64_t rank);

} // namespace kerf
