// Language models that no importer would write.
#pragma once

#include "Dice.h"

#include "mlir/IR/BuiltinOps.h"

namespace kerf::test {

constexpr int32_t kVocabulary = 23;

/// A language model and a graph each have ops that the other cannot run. `Common` has neither's,
/// and runs as a graph.
enum class GraphKind : uint8_t { LanguageModel, Graph, Common };

/// A module with @main, in f32. Each op has a name of its own.
mlir::OwningOpRef<mlir::ModuleOp> buildRandomGraph(mlir::MLIRContext &context, Dice &dice,
                                                   GraphKind kind);

} // namespace kerf::test
