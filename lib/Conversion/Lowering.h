// What the lowering of kernels and that of collectives share.
#pragma once

#include "RuntimeBody.h"

#include "kerf/Analysis/Shares.h"

#include "format/Bundle.h"

namespace kerf {

/// The dimensions of one token's part of `value`, or all of them if it has no tokens.
inline llvm::ArrayRef<int64_t> rowShapeOf(mlir::Value value) {
  return shapeOf(value).drop_front(isPerToken(value.getType()) ? 1 : 0);
}

/// A static dimension in a flattened row: `outer` repeats of it, with `inner` columns an index.
struct RowGeometry {
  int64_t outer, inner;

  RowGeometry(mlir::Value value, uint64_t dim)
      : outer(llvm::product_of(rowShapeOf(value).drop_back(shapeOf(value).size() - dim))),
        inner(llvm::product_of(shapeOf(value).drop_front(dim + 1))) {}
};

/// Makes the buffers of a language model's rank function.
class Lowering : public RuntimeBody {
public:
  Lowering(mlir::func::FuncOp function, Target target);

  mlir::Type elementOf(mlir::Value value);
  rt::Share shareOf(mlir::Value value) const;
  rt::BufferType typeOf(mlir::Value value);

  /// A buffer for a value that has tokens, and else a vector.
  mlir::Type arrayTypeOf(mlir::Value value);
  /// The buffer or vector that has all of `value`.
  mlir::Value arrayOf(mlir::Value value);
  /// Of a value without tokens.
  mlir::Value vector(mlir::Value value, mlir::Type element);
  /// The buffer or vector, in f32. Null stays null.
  mlir::Value floatsOf(mlir::Value value);

  mlir::Value view(mlir::Value buffer, int64_t column, int64_t width);
  mlir::Value join(rt::BufferType type, mlir::ValueRange parts);
  /// The indices `ranges` of a dimension of `input`, as views in the order of the result's columns.
  llvm::SmallVector<mlir::Value> select(mlir::Value input, uint64_t dim,
                                        llvm::ArrayRef<Range> ranges);
  /// Concatenates `parts` along a dimension that repeats `outer` times in a row.
  mlir::Value interleave(rt::BufferType type, mlir::ValueRange parts, int64_t outer);

  Mesh mesh;
  Target target;
  /// Also the parameter of each weight that is gathered, and of each value that is computed at
  /// load.
  llvm::DenseMap<mlir::Value, mlir::Value> buffers;
  llvm::DenseMap<mlir::Value, TokenShare> shares;

private:
  void findLogits(mlir::Value result);

  llvm::DenseMap<mlir::Value, mlir::Value> idColumns;
  llvm::SmallVector<mlir::Value, 2> logits;
};

/// The argument of which `value` is all or a share, if any.
mlir::BlockArgument getArgument(mlir::Value value);

/// Whether `value` is the replicas' shards of a weight, joined or on their way.
bool isGatheredWeight(mlir::Value value);

/// Lowers a collective, a send, a receive or an await.
mlir::LogicalResult lowerCollective(Lowering &lowering, mlir::Operation *op);

} // namespace kerf
