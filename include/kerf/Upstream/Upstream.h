// From linalg, TOSA and StableHLO to the kerf dialect, and back to linalg. docs/mlir.md says which
// ops are read.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/MemoryBuffer.h"

namespace kerf {

class SliceOp;

/// The dialects that the functions below read or write, but for StableHLO.
void registerUpstreamDialects(mlir::DialectRegistry &registry);

/// Lets a context parse StableHLO, CHLO, Shardy and torch-mlir's tm_tensor without their libraries.
/// Call it after those that the host has are registered.
void registerStandInDialects(mlir::DialectRegistry &registry);

/// Rewrites the large i1 constants that a later MLIR printed, so that this one can parse them.
std::unique_ptr<llvm::MemoryBuffer> packBooleans(std::unique_ptr<llvm::MemoryBuffer> file);

/// Whether it has an op on tensors of a dialect that `translateToKerf` reads.
bool hasUpstreamTensorOps(mlir::Operation *root);

/// Inlines calls, unrolls loops, and puts primitive kerf ops in place of those ops. One that it
/// cannot translate stays, with a warning. Returns the functions that it changed.
mlir::FailureOr<llvm::SmallVector<mlir::func::FuncOp>> translateToKerf(mlir::ModuleOp module);

/// If its input is a dense `arith.constant`, puts a smaller one in place of `slice`.
void narrowConstant(SliceOp slice);

/// Makes each dense `arith.constant` a `kerf.weight` with those values, which a bundle can hold.
mlir::LogicalResult embedConstants(mlir::ModuleOp module, bool integersToo = true);

/// Leaves nothing of Kerf's in the module.
mlir::LogicalResult convertToLinalg(mlir::ModuleOp module);

} // namespace kerf
