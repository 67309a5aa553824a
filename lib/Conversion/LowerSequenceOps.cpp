#include "LowerSequenceOps.h"

#include "Formula.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {

template <typename CausalAttention>
rt::AttentionOp SequenceOps::attend(CausalAttention op, bool givesLogSumExps) {
  rt::BufferType type = all.typeOf(op.getResult());
  SmallVector<Type> types{type};
  if (givesLogSumExps)
    types.push_back(rt::BufferType::get(builder.getContext(), op.getHeads(), builder.getF32Type(),
                                        /*outputs=*/false, type.getShare()));
  Value value = all.buffers[op.getValue()];
  std::array<Value, 6> operands{all.buffers[op.getQuery()],
                                all.buffers[op.getKey()],
                                op.isLatent() ? all.view(value, 0, op.getValueSize()) : value,
                                all.floatsOf(op.getSlopes()),
                                all.floatsOf(op.getRelativeBias()),
                                all.buffers.lookup(op.getSelection())};
  rt::AttentionOp::Properties settings{};
  llvm::transform(operands, settings.operandSegmentSizes.begin(),
                  [](Value operand) { return operand != nullptr; });
  auto kernel = rt::AttentionOp::create(
      builder, types,
      llvm::filter_to_vector(operands, [](Value operand) { return operand != nullptr; }), settings);
  kernel.setHeadSize(op.getHeadSize());
  kernel.setValueSize(op.getValueSize());
  kernel.setLatent(op.isLatent());
  kernel.setGroupSize(op.getEffectiveGroupSize());
  kernel.setHeadOffset(op.getHeadOffset());
  kernel.setWindow(op.getWindow().value_or(0));
  kernel.setChunked(op.getChunked());
  kernel.setScale(APFloat(op.getEffectiveScale()));
  kernel.setSoftCapAttr(op.getSoftCapAttr());
  kernel.setCacheType(op.getKey().getType().getElementType());
  if (rt::AttentionOp owner = attentions.lookup(op.getCacheOwner())) {
    owner.setCache(owner.getCache().value_or(attentions.size()));
    kernel.setCache(owner.getCache());
    kernel.setReuses(true);
  }
  return attentions[op] = kernel;
}

/// With the linears around a latent attention, the kernel can choose on which side to apply them.
void SequenceOps::fuseLinears(AttentionOp op, rt::AttentionOp kernel) {
  if (!op.isLatent() || op.getWindow() || op.getSinks() || op.getSlopes() || op.getRelativeBias() ||
      op.getSelection() || shapeOf(op).size() != 3 || !rt::hasOneReader(op))
    return;
  SmallVector<Value> parts{op.getQuery()};
  if (auto joined = op.getQuery().getDefiningOp<ConcatOp>(); joined && joined.getDim() == 2)
    parts = joined.getParts();
  auto before = parts.front().getDefiningOp<HeadLinearOp>();
  auto after =
      dyn_cast<HeadLinearOp>(*llvm::find_if_not(op->getUsers(), llvm::IsaPred<rt::ProbeOp>));
  if (parts.size() > 2 || !before || !before.getTransposed() || before.getUsedRows() == 0 ||
      shapeOf(before).back() != op.getValueSize() || !after || after.getTransposed() ||
      !after.getWeight().getDefiningOp<WeightOp>())
    return;
  kernel.getQueryMutable().assign(all.buffers[before.getInput()]);
  kernel.getLinearsMutable().assign({all.packs.heads(before, /*transposed=*/true),
                                     all.packs.heads(before, /*transposed=*/false),
                                     all.packs.heads(after, /*transposed=*/false)});
  if (parts.size() == 2)
    kernel.getSharedQueryMutable().assign(all.arrayOf(parts[1]));
  kernel.getResult().setType(all.typeOf(after));
  all.buffers[after] = kernel.getResult();
  fusedAway.insert(op);
}

Value SequenceOps::lowerOp(AttentionOp op) {
  rt::AttentionOp kernel = attend(op, /*givesLogSumExps=*/op.getSinks());
  if (all.target == Target::Cpu)
    fuseLinears(op, kernel);
  Value sinks = all.floatsOf(op.getSinkScores());
  if (!sinks)
    return kernel.getResult();
  return rt::AttentionMergeOp::create(builder, all.typeOf(op), kernel.getResult(),
                                      kernel.getLogSumExp(), sinks, op.getValueSize());
}

Value SequenceOps::lowerOp(PartialAttentionOp op) {
  rt::AttentionOp kernel = attend(op, /*givesLogSumExps=*/true);
  all.buffers[op.getLogMass()] = kernel.getLogSumExp();
  return kernel.getResult();
}

Value SequenceOps::lowerOp(SelectKeysOp op) {
  Value weights = all.floatsOf(op.getWeights());
  return rt::SelectKeysOp::create(builder, all.typeOf(op), all.arrayOf(op.getQuery()),
                                  all.arrayOf(op.getKey()), weights, op.getGroupSize(),
                                  op.getKey().getType().getElementType());
}

/// Of a matrix with a row for each channel: f32, with the channels of one column after another.
Value SequenceOps::byColumns(Value matrix) {
  ArrayRef<int64_t> shape = shapeOf(matrix);
  Formula copy({shape[1], shape[0]});
  Value rows = all.floatsOf(matrix);
  copy.read(rows, {.strides = {1, shape[1]}});
  return copy.emit(all.packs.builder, matrix.getLoc(), rows.getType());
}

Value SequenceOps::lowerOp(CausalConvOp op) {
  Value weight = byColumns(op.getWeight());
  return rt::ConvolutionOp::create(
      builder, all.typeOf(op), all.buffers[op.getInput()], weight, all.floatsOf(op.getBias()),
      static_cast<uint32_t>(shapeOf(op.getWeight()).back()), op.getDilation());
}

Value SequenceOps::lowerOp(LinearAttentionOp op) {
  return rt::RecurrenceOp::create(
      builder, all.typeOf(op), all.arrayOf(op.getValue()), all.arrayOf(op.getKey()),
      all.arrayOf(op.getQuery()), all.arrayOf(op.getDecay()), all.arrayOf(op.getGain()),
      /*rates=*/Value(), shapeOf(op.getKey()).back(), shapeOf(op).back(),
      op.getEffectiveGroupSize(), op.getHeadOffset(), op.getDelta());
}

Value SequenceOps::lowerOp(SelectiveScanOp op) {
  Value step = all.arrayOf(op.getStep());
  return rt::RecurrenceOp::create(
      builder, all.typeOf(op), all.arrayOf(op.getInput()), all.arrayOf(op.getKey()),
      all.arrayOf(op.getQuery()), step, step, byColumns(op.getRates()), shapeOf(op.getKey()).back(),
      /*value_size=*/1,
      /*group_size=*/shapeOf(op).back(), /*head_offset=*/0, /*delta=*/false);
}

LogicalResult SequenceOps::lower(Operation *any) {
  if (auto attention = dyn_cast<AttentionOp>(any);
      attention && attention.getSparse() && !attention.getSelection().getDefiningOp<SelectKeysOp>())
    return any->emitOpError(
        "has a kernel only for a selection that is directly a kerf.select_keys");
  return TypeSwitch<Operation *, LogicalResult>(any)
      .Case<AttentionOp, PartialAttentionOp, SelectKeysOp, CausalConvOp, LinearAttentionOp,
            SelectiveScanOp>([&](auto op) {
        Value buffer = lowerOp(op);
        all.buffers[op.getResult()] = buffer;
        return success();
      })
      .Default([](Operation *op) { return op->emitOpError("has no kernel"); });
}

} // namespace kerf
