#include "Lowering.h"

using namespace mlir;

namespace kerf {

Lowering::Lowering(func::FuncOp function, Target target)
    : function(function), mesh(getMesh(function).value_or(Mesh())),
      builder(function.getLoc(), function.getContext()), packs(function.getContext()),
      shares(findShares(function)), target(target) {
  builder.setInsertionPointToEnd(kernels.get());
  for (Value result : function.front().getTerminator()->getOperands())
    findLogits(result);
}

void Lowering::commit() {
  Block &body = function.front();
  body.clear();
  body.eraseArguments(0, body.getNumArguments());
  body.getOperations().splice(body.end(), packs.block.getOperations());
  body.getOperations().splice(body.end(), kernels->getOperations());
  function.removeArgAttrsAttr();
  function.setType(builder.getFunctionType({}, body.getTerminator()->getOperandTypes()));
}

/// Sampling wants more than 8 bits of mantissa, and a matmul can write f32 at no cost.
void Lowering::findLogits(Value result) {
  SmallVector<Value, 2> chain{result};
  while (isa_and_present<AllGatherOp, AwaitOp, ScaleOp, ActivationOp>(chain.back().getDefiningOp()))
    chain.push_back(chain.back().getDefiningOp()->getOperand(0));
  if (llvm::all_of(chain, rt::hasOneReader) && chain.back().getDefiningOp<LinearOp>())
    logits = chain;
}

FloatType Lowering::elementOf(Value value) {
  if (target == Target::Cpu || llvm::is_contained(logits, value))
    return builder.getF32Type();
  return cast<FloatType>(cast<ShapedType>(value.getType()).getElementType());
}

rt::Share Lowering::shareOf(Value value) const {
  TokenShare share = shares.lookup(value);
  return share.sequenceShard  ? rt::Share::SequenceShard
         : share.contextShard ? rt::Share::ContextShard
                              : rt::Share::Whole;
}

rt::BufferType Lowering::typeOf(Value value) {
  return rt::BufferType::get(builder.getContext(), llvm::product_of(shapeOf(value).drop_front()),
                             elementOf(value), false, shareOf(value));
}

Value Lowering::view(Value buffer, int64_t column, int64_t width) {
  auto type = cast<rt::BufferType>(buffer.getType());
  return width == type.getWidth()
             ? buffer
             : rt::ViewOp::create(builder, type.withWidth(width), buffer, column);
}

Value Lowering::join(rt::BufferType type, ValueRange parts) {
  return parts.size() == 1 ? parts.front() : rt::ConcatOp::create(builder, type, parts);
}

SmallVector<Value> Lowering::select(Value input, uint64_t dim, ArrayRef<Range> ranges) {
  RowGeometry row(input, dim);
  SmallVector<Value> views;
  for (int64_t repeat : llvm::seq(row.outer))
    for (Range range : ranges)
      views.push_back(view(buffers[input], (repeat * shapeOf(input)[dim] + range.begin) * row.inner,
                           range.size() * row.inner));
  return views;
}

Value Lowering::interleave(rt::BufferType type, ValueRange parts, int64_t outer) {
  SmallVector<Value> views;
  for (int64_t repeat : llvm::seq(outer)) {
    for (Value part : parts) {
      int64_t width = cast<rt::BufferType>(part.getType()).getWidth() / outer;
      views.push_back(view(part, repeat * width, width));
    }
  }
  return join(type, views);
}

BlockArgument getArgument(Value value) {
  while (auto share = value.getDefiningOp<ShareOp>())
    value = share.getInput();
  return dyn_cast<BlockArgument>(value);
}

bool isGatheredWeight(Value value) {
  if (auto await = value.getDefiningOp<AwaitOp>())
    value = await.getInput();
  auto gather = value.getDefiningOp<AllGatherOp>();
  return gather && gather.getAxis() == nameOf(MeshAxis::Dp) &&
         gather.getInput().getDefiningOp<WeightOp>();
}

} // namespace kerf
