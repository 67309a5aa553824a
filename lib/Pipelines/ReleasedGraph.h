// Upgrades a graph bundle of Kerf 0.1.0, whose ranks are lists of nodes and no programs.
#pragma once

#include "kerf/Pipelines/Compile.h"

namespace kerf {

/// Writes `options.bundle` with the plan, the target and the weights of `options.model`.
std::optional<CompileResult> upgradeGraph(const CompileOptions &options,
                                          mlir::MLIRContext &context);

} // namespace kerf
