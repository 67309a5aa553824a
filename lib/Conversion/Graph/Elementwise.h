// Lowers a graph's elementwise ops: each to a tuned kernel, or a chain of them to one formula.
#pragma once

#include "../Formula.h"
#include "Buffers.h"

namespace kerf::graph {

class ElementwiseOps {
public:
  explicit ElementwiseOps(Buffers &buffers) : all(buffers) {}

  static bool takes(mlir::Operation *op);
  void lower(mlir::Operation *op);

  /// One function of tensors that are made already.
  Tensor apply(MapFunction function, llvm::ArrayRef<Tensor> operands, llvm::ArrayRef<Count> shape,
               mlir::Type element);

private:
  struct Cost {
    int inputs = 0, steps = 0;
  };
  /// Gets a formula and the terms of the inputs.
  using Steps = llvm::function_ref<void(Formula &, llvm::ArrayRef<Formula::Term>)>;

  bool canJoinItsReader(mlir::Operation *op) const;
  bool lowerTuned(mlir::Operation *op);
  void emit(mlir::Operation *op);
  Tensor emit(llvm::ArrayRef<Tensor> operands, llvm::ArrayRef<Count> shape, mlir::Type element,
              bool isIntegral, Steps steps);

  Buffers &all;
  /// The values that are computed only in their reader's formula.
  llvm::DenseMap<mlir::Value, Cost> pending;
};

} // namespace kerf::graph
