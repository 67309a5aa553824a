// The kernels that keep state from one step to the next.
#pragma once

#include "Lowering.h"

namespace kerf {

class SequenceOps {
public:
  explicit SequenceOps(Lowering &lowering) : all(lowering), builder(lowering.builder) {}

  mlir::LogicalResult lower(mlir::Operation *op);
  /// Whether `value` exists only inside a kernel.
  bool isFusedAway(mlir::Value value) const { return fusedAway.contains(value); }

private:
  template <typename CausalAttention>
  rt::AttentionOp attend(CausalAttention op, bool givesLogSumExps);
  void fuseLinears(AttentionOp op, rt::AttentionOp kernel);
  mlir::Value byColumns(mlir::Value matrix);

  mlir::Value lowerOp(AttentionOp op);
  mlir::Value lowerOp(PartialAttentionOp op);
  mlir::Value lowerOp(SelectKeysOp op);
  mlir::Value lowerOp(CausalConvOp op);
  mlir::Value lowerOp(LinearAttentionOp op);
  mlir::Value lowerOp(SelectiveScanOp op);

  Lowering &all;
  mlir::ImplicitLocOpBuilder &builder;
  llvm::DenseMap<mlir::Operation *, rt::AttentionOp> attentions;
  llvm::DenseSet<mlir::Value> fusedAway;
};

} // namespace kerf
