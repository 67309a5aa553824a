#include "Lowering.h"

#include "Formula.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace kerf {

Lowering::Lowering(func::FuncOp function, Target target)
    : RuntimeBody(function), mesh(getMesh(function).value_or(Mesh())), target(target),
      shares(findShares(function)) {
  for (Value result : function.front().getTerminator()->getOperands())
    findLogits(result);
}

/// Sampling wants more than 8 bits of mantissa, and a matmul can write f32 at no cost.
void Lowering::findLogits(Value result) {
  SmallVector<Value, 2> chain{result};
  while (isa_and_present<AllGatherOp, AwaitOp, ScaleOp, ActivationOp>(chain.back().getDefiningOp()))
    chain.push_back(chain.back().getDefiningOp()->getOperand(0));
  if (llvm::all_of(chain, rt::hasOneReader) && chain.back().getDefiningOp<LinearOp>())
    logits = chain;
}

Type Lowering::elementOf(Value value) {
  Type own = getElementTypeOrSelf(value);
  if (own.isInteger())
    return builder.getI64Type();
  bool isWide =
      target == Target::Cpu || llvm::is_contained(logits, value) || !isPerToken(value.getType());
  return isWide ? builder.getF32Type() : own;
}

rt::Share Lowering::shareOf(Value value) const {
  TokenShare share = shares.lookup(value);
  return share.allReplicas     ? rt::Share::AllReplicas
         : share.sequenceShard ? rt::Share::SequenceShard
         : share.contextShard  ? rt::Share::ContextShard
                               : rt::Share::Whole;
}

rt::BufferType Lowering::typeOf(Value value) {
  return rt::BufferType::get(builder.getContext(), llvm::product_of(shapeOf(value).drop_front()),
                             elementOf(value), false, shareOf(value));
}

Type Lowering::arrayTypeOf(Value value) {
  if (isPerToken(value.getType()))
    return typeOf(value);
  return RankedTensorType::get(llvm::product_of(shapeOf(value)), elementOf(value));
}

Value Lowering::arrayOf(Value value) {
  if (isStored(value))
    return vector(value, elementOf(value));
  BlockArgument argument = getArgument(value);
  if (!argument)
    return buffers.lookup(value);
  Value &column = idColumns[value];
  if (!column)
    column = rt::IdsOp::create(builder, typeOf(value), argument.getArgNumber() == 1);
  return column;
}

Value Lowering::vector(Value value, Type element) {
  int64_t size = llvm::product_of(shapeOf(value));
  auto type = RankedTensorType::get(size, element);
  if (isStored(value))
    return packs.get(value, type);
  Value computed = buffers.lookup(value);
  if (computed.getType() == type)
    return computed;
  Formula copy(size);
  copy.read(computed, {.strides = {1}});
  return copy.emit(packs.builder, value.getLoc(), type);
}

Value Lowering::floatsOf(Value value) {
  if (!value || !isPerToken(value.getType()))
    return value ? vector(value, builder.getF32Type()) : nullptr;
  rt::BufferType type = typeOf(value);
  if (type.getElementType().isF32())
    return arrayOf(value);
  Formula copy(type.getWidth());
  copy.read(arrayOf(value), {.strides = {1}});
  return copy.emit(builder, value.getLoc(),
                   rt::BufferType::get(type.getContext(), type.getWidth(), builder.getF32Type(),
                                       false, type.getShare()));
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
      views.push_back(view(arrayOf(input), (repeat * shapeOf(input)[dim] + range.begin) * row.inner,
                           range.size() * row.inner));
  return views;
}

Value Lowering::interleave(rt::BufferType type, ValueRange parts, int64_t outer) {
  return parts.size() == 1
             ? parts.front()
             : rt::ConcatOp::create(builder, type, parts, std::max<int64_t>(outer, 1));
}

BlockArgument getArgument(Value value) {
  while (isa_and_present<ShareOp, ReshapeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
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
