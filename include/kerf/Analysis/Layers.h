// The layers of a language model, found from its graph.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// The values that cost nothing to have, so that each stage makes its own: weights, ids, and what
/// follows from those without a matrix.
llvm::DenseSet<mlir::Value> findFreeValues(mlir::func::FuncOp function);

/// A layer starts at the last place between two attentions where the fewest computed values are
/// alive, and the head at the last such place before the last projection. The embedding counts as
/// layer 0, and the head as the last.
struct Layers {
  explicit Layers(mlir::func::FuncOp function);

  /// The first op of each. A model without attention has only the embedding and the head.
  llvm::SmallVector<mlir::Operation *> starts;
  /// The elements of the weights that each reads.
  std::vector<int64_t> costs;
};

/// The op's `kerf.layer`, if it has one.
std::optional<int64_t> getLayer(mlir::Operation *op);

/// Gives each op without a `kerf.layer` that of the next op that has one.
void fillLayers(mlir::func::FuncOp function);

} // namespace kerf
