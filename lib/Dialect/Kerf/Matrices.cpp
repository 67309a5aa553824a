#include "kerf/Dialect/Kerf/Matrices.h"

using namespace mlir;

namespace kerf {
namespace {

Value narrowVector(OpBuilder &builder, Value vector, Range range) {
  Range own;
  if (auto joined = vector.getDefiningOp<ConcatOp>())
    for (Value part : joined.getParts())
      if (own = {own.end, own.end + shapeOf(part)[0]}; own == range)
        return part;
  return SliceOp::create(builder, vector.getLoc(), vector, 0,
                         RangesAttr::get(builder.getContext(), range));
}

} // namespace

bool isGiven(Value value) {
  Operation *op = value.getDefiningOp();
  auto map = dyn_cast_if_present<MapOp>(op);
  if (isa_and_present<ReshapeOp, SliceOp>(op) || (map && map.getFunction() == Function::Convert))
    return isGiven(op->getOperand(0));
  return !op || isa<WeightOp>(op) || op->hasTrait<OpTrait::ConstantLike>();
}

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

bool hasJoinedWeights(Operation *op) {
  if (!isa<LinearOp, DispatchOp>(op))
    return false;
  auto joined = op->getOperand(1).getDefiningOp<ConcatOp>();
  auto linear = dyn_cast<LinearOp>(op);
  unsigned outputs = linear ? linear.getTransposed() : cast<DispatchOp>(op).getOutDim();
  return joined && joined.getDim() == outputs && llvm::all_of(joined.getParts(), isStored);
}

Value multiplyByParts(OpBuilder &builder, Operation *op) {
  auto joined = op->getOperand(1).getDefiningOp<ConcatOp>();
  Value whole = op->getResult(0);
  size_t last = shapeOf(whole).size() - 1;
  SmallVector<Value> results;
  Range range;
  for (Value part : joined.getParts()) {
    range = {range.end, range.end + shapeOf(part)[joined.getDim()]};
    if (range.empty() && (shapeOf(whole)[last] > 0 || !results.empty()))
      continue;
    SmallVector<Value> operands(op->getOperands());
    operands[1] = part;
    if (isa<LinearOp>(op) && operands.size() > 2)
      operands[2] = narrowVector(builder, operands[2], range);
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    results.push_back(copy->getResult(0));
    results.back().setType(resized(whole, last, range.size()));
  }
  return ConcatOp::create(builder, op->getLoc(), results, last);
}

void eraseUnreadWeights(func::FuncOp function) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (op.use_empty() &&
        (isa<ConcatOp>(op) || (isa<WeightOp, ReshapeOp>(op) && getMatrixWeight(op.getResult(0)))))
      op.erase();
}

} // namespace kerf
