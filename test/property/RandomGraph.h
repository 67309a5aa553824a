// Language models that no importer would write.
#pragma once

#include "Dice.h"

#include "mlir/IR/BuiltinOps.h"

namespace kerf::test {

constexpr int32_t kVocabulary = 23;

/// A module with @main, in f32. Each op has a name of its own. With `allOps` it may have those that
/// only a graph can run, and its arguments have names.
mlir::OwningOpRef<mlir::ModuleOp> buildRandomGraph(mlir::MLIRContext &context, Dice &dice,
                                                   bool allOps);

/// Makes a bundle of `module` a graph and no language model.
void nameArguments(mlir::ModuleOp module);

} // namespace kerf::test
