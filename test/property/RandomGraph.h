// Language models that no importer would write.
#pragma once

#include "Dice.h"

#include "mlir/IR/BuiltinOps.h"

namespace kerf::test {

constexpr int32_t kVocabulary = 23;

/// A module with @main, in f32. Each op has a name of its own.
mlir::OwningOpRef<mlir::ModuleOp> buildRandomGraph(mlir::MLIRContext &context, Dice &dice);

} // namespace kerf::test
