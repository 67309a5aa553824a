// The mistakes that sharding code makes, to plant in correct rank functions.
#pragma once

#include "Dice.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf::test {

struct FaultKind {
  const char *name;
  /// Changes the rank functions of `original`. False if they offer no place for it. It may leave
  /// invalid IR, and may by chance do no harm.
  bool (*plant)(mlir::func::FuncOp original, Dice &dice);
};

llvm::ArrayRef<FaultKind> faultKinds();

} // namespace kerf::test
