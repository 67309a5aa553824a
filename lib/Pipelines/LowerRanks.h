// From rank functions to the programs of a bundle.
#pragma once

#include "format/Bundle.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/AnalysisManager.h"

namespace kerf {

/// Erases the functions of replicas that have the same ops as the first, whose programs they share.
void eraseAlikeReplicas(mlir::func::FuncOp entry, mlir::AnalysisManager moduleAnalyses);

/// Lowers the ranks of `entry` for the manifest's target, and fills in the rest of it. That uses
/// up their functions. After `eraseAlikeReplicas`, the programs may be those of one replica.
mlir::FailureOr<std::vector<Bundle::Program>> lowerRanks(mlir::func::FuncOp entry,
                                                         Manifest &manifest);

} // namespace kerf
