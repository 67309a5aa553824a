// The values between a dispatch and a combine, which are `[tokens, experts, ...]`.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

constexpr uint64_t kExpertDim = 1;

/// All that follows from the dispatches by `gates`, if no op but a combine by the same gates tells
/// one expert from another. Else nothing.
llvm::SetVector<mlir::Value> findPerExpert(mlir::Value gates);

/// The ops from the dispatches by some gates to the combines by them.
struct Mixture {
  explicit Mixture(mlir::Value gates);

  /// Whether a token's work could be done on another replica.
  bool canMove() const;

  mlir::Value gates;
  llvm::SetVector<mlir::Value> values;
  llvm::SetVector<mlir::Operation *> ops;
};

llvm::SmallVector<Mixture, 0> findMixtures(mlir::func::FuncOp function);

} // namespace kerf
