// Keeps the values between a dispatch and a combine as small as a token's choice.
#pragma once

#include "kerf/Analysis/Shares.h"

namespace kerf {

/// Where at most k gates are not 0, gives those values of `[tokens, experts, n]` the type `[tokens,
/// k, n]`, and picks the chosen experts' parts of what they are combined with. The ops then no
/// longer verify, so this is for the lowering alone. Returns the values that it changed.
llvm::DenseSet<mlir::Value> keepChosenExperts(mlir::func::FuncOp function,
                                              llvm::DenseMap<mlir::Value, TokenShare> &shares);

} // namespace kerf
