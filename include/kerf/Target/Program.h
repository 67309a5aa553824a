// From lowered rank functions to the contents of a bundle.
#pragma once

#include "format/Bundle.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

/// Fills in what `manifest` says about the language model `original`: its type, vocabulary,
/// context length and end tokens.
mlir::LogicalResult describeModel(mlir::func::FuncOp original, Manifest &manifest);

/// The fb::Program of a rank function that `--kerf-plan-arena` has run on.
mlir::FailureOr<std::string> serializeProgram(mlir::func::FuncOp function);

/// Fills in what `manifest` says about `original` as a graph. One error lists all ops that no graph
/// can hold.
mlir::LogicalResult describeGraph(mlir::func::FuncOp original, Manifest &manifest);

/// The fb::Graph of a rank function, as it is after partitioning.
std::string serializeGraph(mlir::func::FuncOp original, mlir::func::FuncOp function, Target target);

} // namespace kerf
