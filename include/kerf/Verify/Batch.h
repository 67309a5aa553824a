// Whether replicas may share out a graph's batch: whether its results for two batches, one after
// the other, are its results for each, joined.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::verifier {

struct Batch {
  /// For each argument and then each result, the dimension that has the batch, or -1.
  llvm::SmallVector<int> dims;
  /// Unless it is empty, why not. It reads on from the mesh: "needs ...".
  std::string problem;
};

/// The batch is the first dimension of each argument that has a dynamic one there.
Batch findBatch(mlir::func::FuncOp original);

} // namespace kerf::verifier
