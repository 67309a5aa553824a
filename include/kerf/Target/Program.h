// From lowered rank functions to the contents of a bundle.
#pragma once

#include "format/Bundle.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

/// Fills in what `manifest` says about the language model `original`: its type, vocabulary,
/// context length and end tokens.
mlir::LogicalResult describeModel(mlir::func::FuncOp original, Manifest &manifest);

/// The same for a graph: its type, inputs and outputs.
mlir::LogicalResult describeGraph(mlir::func::FuncOp original, Manifest &manifest);

/// The fb::Program of a rank function that `--kerf-plan-arena` has run on.
mlir::FailureOr<std::string> serializeProgram(mlir::func::FuncOp function);

} // namespace kerf
