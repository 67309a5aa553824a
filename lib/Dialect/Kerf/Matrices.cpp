#include "kerf/Dialect/Kerf/Matrices.h"

using namespace mlir;

namespace kerf {

WeightOp getMatrixWeight(Value value) {
  auto reshape = value.getDefiningOp<ReshapeOp>();
  if (!reshape)
    return value.getDefiningOp<WeightOp>();
  ArrayRef<int64_t> rows = shapeOf(reshape.getInput()), stack = shapeOf(value);
  return rows.size() == 2 && stack.size() == 3 && rows.back() == stack.back()
             ? reshape.getInput().getDefiningOp<WeightOp>()
             : nullptr;
}

Value narrowMatrix(OpBuilder &builder, Value value, unsigned dim, ArrayRef<Range> ranges) {
  auto part = cast<WeightOp>(builder.clone(*getMatrixWeight(value)));
  if (value.getDefiningOp<WeightOp>()) {
    part.narrow(dim, ranges);
    return part;
  }
  int64_t height = shapeOf(value)[1];
  Ranges stored;
  for (int64_t matrix : llvm::seq(dim == 1 ? shapeOf(value)[0] : 1))
    for (auto [begin, end] : ranges)
      appendRange(stored, dim == 0 ? Range{begin * height, end * height}
                                   : Range{matrix * height + begin, matrix * height + end});
  part.narrow(dim == 2 ? 1 : 0, stored);
  return ReshapeOp::create(builder, value.getLoc(), resized(value, dim, totalSize(ranges)), part);
}

void eraseUnreadWeights(func::FuncOp function) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (op.use_empty() && isa<WeightOp, ReshapeOp>(op) && getMatrixWeight(op.getResult(0)))
      op.erase();
}

} // namespace kerf
