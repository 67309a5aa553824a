#include "OuterAxis.h"

#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SPLITCONTEXTPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

Value gatherContext(OpBuilder &builder, Value contextShard) {
  return AllGatherOp::create(builder, contextShard.getLoc(), contextShard.getType(), contextShard,
                             nameOf(MeshAxis::Cp), 0, ArrayRef<int64_t>());
}

/// Queries travel and keys stay, so a decode step moves a few rows however long the context is.
void attendInParts(AttentionOp op) {
  OpBuilder builder(op);
  Value queries = gatherContext(builder, op.getQuery());
  Value positions = op.getPositions();
  while (auto share = positions.getDefiningOp<ShareOp>())
    positions = share.getInput();
  SmallVector<Value> operands{queries, op.getKey(), op.getValue(), positions};
  for (Value extra : op.getExtras())
    operands.push_back(isPerToken(extra.getType()) ? gatherContext(builder, extra) : extra);
  std::array<Type, 2> types{op.getType(),
                            RankedTensorType::get(shapeOf(op).drop_back(), builder.getF32Type())};
  auto settings = cast_if_present<DictionaryAttr>(op->getPropertiesAsAttribute());
  auto partial =
      PartialAttentionOp::create(builder, op.getLoc(), types, operands,
                                 settings ? settings.getValue() : ArrayRef<NamedAttribute>());
  auto merged =
      MergeAttentionOp::create(builder, op.getLoc(), partial.getResult(), partial.getLogMass());
  merged->setDiscardableAttrs(op->getDiscardableAttrDictionary());
  op.replaceAllUsesWith(merged.getResult());
  op.erase();
}

void splitContext(func::FuncOp function, int /*index*/) {
  shareArguments(function, MeshAxis::Cp);
  llvm::for_each(llvm::to_vector(function.getOps<AttentionOp>()), attendInParts);
  Operation *end = function.front().getTerminator();
  OpBuilder builder(end);
  end->setOperand(0, gatherContext(builder, end->getOperand(0)));
}

struct SplitContextPass : impl::SplitContextPassBase<SplitContextPass> {
  using Base::Base;

  void runOnOperation() override {
    auto add = [&](func::FuncOp original, ArrayRef<func::FuncOp> ranks) -> LogicalResult {
      if (original->hasAttr(attr::kReproducible))
        return emitError(original.getLoc()) << "cp cannot be reproducible, since it splits each "
                                               "attention's sum over the keys; use tp or pp";
      for (SequenceOpInterface op : original.getOps<SequenceOpInterface>())
        if (auto attention = dyn_cast<AttentionOp>(*op); !attention || attention.getSparse())
          return op.emitOpError()
                 << "keeps state that cannot be split along cp, since each token needs "
                 << (op.getState().kind == SequenceState::Kind::Slot
                         ? "what the one before it left"
                         : "all earlier keys in one place")
                 << "; use tp or pp";
      return addOuterAxis(ranks, MeshAxis::Cp, static_cast<int>(cp), splitContext);
    };
    if (failed(forEachModel(getOperation(), MeshAxis::Cp, cp, add)))
      signalPassFailure();
  }
};

} // namespace
} // namespace kerf
