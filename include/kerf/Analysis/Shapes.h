// The shape of each value of a graph, in terms of the sizes of its inputs.
#pragma once

#include "kerf/Analysis/Sizes.h"
#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::graph {

class Shapes {
public:
  /// It adds to `table` what the ops require of their operands' sizes.
  Shapes(mlir::func::FuncOp function, SizeTable &table);

  const Counts &of(mlir::Value value) const { return shapes.find(value)->second; }
  /// For one integer that follows from sizes alone.
  std::optional<Count> valueOf(mlir::Value scalar) const;
  /// For one that serves as a size, though only the device knows it.
  std::optional<int> measuredEntryOf(mlir::Value scalar) const;

private:
  void run(mlir::func::FuncOp function);
  std::optional<Count> wholeNumberIn(mlir::Value scalar, int limit = 8) const;
  void findValue(mlir::Operation *op);
  void require(RequireOp op);
  Count sizeFrom(mlir::Value scalar);
  void equate(const Count &first, const Count &second);
  /// The shape to which all can be repeated, but for their last `skipped` dimensions.
  Counts common(mlir::ValueRange values, size_t skipped = 0);
  /// The type's static sizes, with `dynamic` in the other places.
  static Counts filled(mlir::Value value, llvm::ArrayRef<Count> dynamic);
  Counts dynamicSizes(mlir::Value value) const;

  Counts infer(mlir::Operation *op, mlir::Value result);
  Counts infer(BroadcastOp op);
  Counts infer(ConcatOp op);
  Counts infer(GatherOp op);
  Counts infer(MatmulOp op);
  Counts infer(HeadMatmulOp op);
  Counts infer(SdpaOp op);
  Counts infer(TakeAlongOp op);
  Counts infer(UnflattenOp op);

  SizeTable &table;
  /// The name of the op that is being read.
  std::string name;
  llvm::DenseMap<mlir::Value, Counts> shapes;
  llvm::DenseMap<mlir::Value, Count> values, measured;
};

} // namespace kerf::graph
