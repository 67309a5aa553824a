// The weights of a function that is being lowered, in a block of their own.
#pragma once

#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include "mlir/IR/IRMapping.h"

namespace kerf {

class Packs {
public:
  explicit Packs(mlir::MLIRContext *context) : builder(context) {
    builder.setInsertionPointToEnd(&block);
  }

  /// A pack that nothing else reads.
  mlir::Value create(mlir::Value stored, mlir::RankedTensorType type, bool transposed = false,
                     bool quantized = false) {
    return rt::PackOp::create(builder, stored.getLoc(), type, copy(stored),
                              llvm::ArrayRef<int64_t>{0}, llvm::ArrayRef{transposed}, quantized);
  }

  /// One pack for each weight and form, so that a tied weight is stored once.
  mlir::Value get(mlir::Value stored, mlir::RankedTensorType type, bool transposed = false,
                  bool quantized = false) {
    mlir::Value &packed = known[{stored, type, transposed + 2 * quantized}];
    return packed = packed ? packed : create(stored, type, transposed, quantized);
  }

  /// For a matmul, which can read a weight's codes.
  mlir::Value matrix(mlir::Value value, bool transposed = false) {
    WeightOp weight = getMatrixWeight(value);
    llvm::SmallVector<int64_t> shape(shapeOf(value));
    if (transposed)
      std::swap(shape.end()[-2], shape.back());
    return get(weight, weight.getType().clone(shape), transposed, keepsCodes(weight, transposed));
  }

  /// Each head's matrix of `linear`, as it is stored or `transposed`.
  mlir::Value heads(HeadLinearOp linear, bool transposed) {
    mlir::Value &packed = known[{linear, nullptr, transposed}];
    if (packed)
      return packed;
    Ranges rows;
    for (int64_t head : llvm::seq(linear.getHeads())) {
      int64_t first = head * linear.getOwnedRows() + static_cast<int64_t>(linear.getFirstRow());
      appendRange(rows, {first, first + linear.getUsedRows()});
    }
    mlir::OwningOpRef<WeightOp> weight = linear.getWeight().getDefiningOp<WeightOp>().clone();
    weight->narrow(0, rows);
    std::array shape{linear.getHeads(), linear.getUsedRows(), shapeOf(*weight).back()};
    if (transposed)
      std::swap(shape[1], shape[2]);
    return packed = create(*weight, weight->getType().clone(shape), transposed,
                           keepsCodes(*weight, transposed));
  }

  mlir::Block block;
  /// It adds to `block`, where the ops that run at load go too.
  mlir::OpBuilder builder;

private:
  mlir::Value copy(mlir::Value stored) {
    mlir::Operation *op = stored.getDefiningOp();
    mlir::IRMapping operands;
    for (mlir::Value operand : op->getOperands())
      operands.map(operand, copy(operand));
    return builder.clone(*op, operands)->getResult(0);
  }

  llvm::DenseMap<std::tuple<mlir::Value, mlir::Type, int>, mlir::Value> known;
};

} // namespace kerf
