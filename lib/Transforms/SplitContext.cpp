#include "OuterAxis.h"

#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SPLITCONTEXTPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

Value gatherStripes(OpBuilder &builder, Value stripe) {
  return AllGatherOp::create(builder, stripe.getLoc(), stripe.getType(), stripe,
                             nameOf(MeshAxis::Cp), 0, ArrayRef<int64_t>());
}

/// Queries travel and keys stay, so a decode step moves a few rows however long the context is.
void attendInParts(AttentionOp op) {
  OpBuilder builder(op);
  Value queries = gatherStripes(builder, op.getQuery());
  Value positions = op.getPositions();
  while (auto share = positions.getDefiningOp<ShareOp>())
    positions = share.getInput();
  auto partial = PartialAttentionOp::create(
      builder, op.getLoc(), op.getType(),
      RankedTensorType::get(shapeOf(op).drop_back(), builder.getF32Type()), queries, op.getKey(),
      op.getValue(), positions, op.getScaleAttr(), op.getWindowAttr(), op.getGroupSizeAttr(),
      op.getHeadOffsetAttr(), op.getSoftCapAttr());
  auto merged =
      MergeAttentionOp::create(builder, op.getLoc(), partial.getResult(), partial.getLogMass());
  merged->setDiscardableAttrs(op->getDiscardableAttrDictionary());
  op.replaceAllUsesWith(merged.getResult());
  op.erase();
}

void stripe(func::FuncOp function, int /*index*/) {
  shareArguments(function, MeshAxis::Cp);
  llvm::for_each(llvm::to_vector(function.getOps<AttentionOp>()), attendInParts);
  Operation *end = function.front().getTerminator();
  OpBuilder builder(end);
  end->setOperand(0, gatherStripes(builder, end->getOperand(0)));
}

struct SplitContextPass : impl::SplitContextPassBase<SplitContextPass> {
  using Base::Base;

  void runOnOperation() override {
    auto add = [&](func::FuncOp, ArrayRef<func::FuncOp> ranks) {
      return addOuterAxis(ranks, MeshAxis::Cp, static_cast<int>(cp), stripe);
    };
    if (failed(forEachModel(getOperation(), MeshAxis::Cp, cp, add)))
      signalPassFailure();
  }
};

} // namespace
} // namespace kerf
