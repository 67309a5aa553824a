// Lowers the ops that have no tuned kernel to those on strided operands, and fuses elementwise
// chains.
#pragma once

#include "Formula.h"
#include "Lowering.h"

namespace kerf {

class Primitives {
public:
  explicit Primitives(Lowering &lowering);

  /// Whether `op` is for this class. One that has a tuned kernel is, where that lets it fuse.
  bool takes(mlir::Operation *op) const { return own.contains(op); }
  mlir::LogicalResult lower(mlir::Operation *op);

private:
  Formula::Term termOf(Formula &formula, mlir::Value operand, mlir::Value result, bool fuses);
  Formula describe(mlir::Operation *op, bool fuses);
  void define(mlir::Value result, const Formula &formula);
  /// `ranges` are of dimension `dim` of `input`.
  void defineSlice(mlir::Value result, mlir::Value input, uint64_t dim,
                   llvm::ArrayRef<Range> ranges);
  void defineAlong(mlir::Operation *op, rt::AlongKind kind, size_t dim);
  void defineProduct(MatmulOp op);
  void defineRotation(RotateOp op);

  Lowering &all;
  llvm::DenseSet<mlir::Operation *> own;
  /// Of the values that a reader may compute again inside its own kernel.
  llvm::DenseMap<mlir::Value, Formula> formulas;
};

} // namespace kerf
