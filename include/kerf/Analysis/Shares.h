// Which of its replica's tokens each value of a rank function has.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

/// Whether they are a share along cp, and along tp, or instead the tokens of all replicas.
struct TokenShare {
  bool contextShard = false, sequenceShard = false, allReplicas = false;
  bool operator==(const TokenShare &) const = default;
};

/// It follows each op's first operand that has tokens, and checks nothing.
llvm::DenseMap<mlir::Value, TokenShare> findShares(mlir::func::FuncOp function);

/// Whether `op` is an all-gather or a reduce-scatter along the tokens.
bool movesTokens(mlir::Operation *op);

} // namespace kerf
