// Makes the buffers of a graph's rank function, and copies between their layouts.
#pragma once

#include "../RuntimeBody.h"
#include "Tensor.h"
#include "kerf/Analysis/Shapes.h"

#include "format/Target.h"

namespace kerf::graph {

/// A result before its op is made.
struct Result {
  mlir::Type type;
  Tensor tensor;

  Tensor in(mlir::Value array) const {
    Tensor made = tensor;
    made.array = array;
    return made;
  }
};

class Buffers : public RuntimeBody {
public:
  Buffers(mlir::func::FuncOp function, Target target);

  /// Puts the new ops in place of the function's body.
  void commit();

  /// The type in which the device holds the value's elements.
  mlir::Type elementOf(mlir::Value value) const;
  Tensor tensorOf(mlir::Value value);
  /// Whether it depends only on weights.
  static bool isAtLoad(const Tensor &tensor);
  mlir::ArrayAttr layoutsOf(llvm::ArrayRef<Tensor> tensors);

  // Places for a result.
  Result dense(llvm::ArrayRef<Count> shape, mlir::Type element, bool atLoad = false);
  /// As the tuned kernels and the collectives want it. The last size is static.
  Result inRows(llvm::ArrayRef<Count> shape, mlir::Type element);
  /// For an op of these `operands` that takes any layout.
  Result placeFor(llvm::ArrayRef<Count> shape, mlir::Type element, llvm::ArrayRef<Tensor> operands);

  /// Copies each of `parts` to the `places` in `result`, which have their shapes.
  Tensor assemble(const Result &result, llvm::ArrayRef<Tensor> parts,
                  llvm::ArrayRef<Tensor> places);
  Tensor copy(const Tensor &tensor, const Result &result) {
    return assemble(result, tensor, result.tensor);
  }

  // Each copies only if it must.
  Tensor reshape(const Tensor &tensor, llvm::ArrayRef<Count> shape, mlir::Type element);
  /// A buffer of its own, in the layout of `dense`.
  mlir::Value asDense(const Tensor &tensor, mlir::Type element);
  /// A buffer or a view, in the layout of `inRows`.
  mlir::Value asRows(const Tensor &tensor, mlir::Type element);
  /// Null if that would need a copy.
  mlir::Value viewRows(const Tensor &tensor, mlir::Type element);
  /// Null unless the value is known at load.
  mlir::Value asVector(mlir::Value value, mlir::Type element);

  SizeTable table;
  Shapes shapes;
  llvm::DenseMap<mlir::Value, Tensor> tensors;

private:
  rt::BufferType bufferOf(const Count &rows, int64_t width, mlir::Type element);

  Target target;
  /// So that linears of one value have one input, and can be merged.
  std::vector<std::pair<Tensor, mlir::Value>> lastRows;
};

} // namespace kerf::graph
