// Expert parallelism across the data-parallel replicas, each of which keeps its own attention.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// Reports experts whose work could not be moved to another replica.
mlir::LogicalResult checkExpertsCanBeSharded(mlir::func::FuncOp rank);

/// Leaves a rank function with its replica's share of each layer's experts, which then work on the
/// tokens of all replicas.
void shardExperts(mlir::func::FuncOp rank, int replica, int replicas);

} // namespace kerf
