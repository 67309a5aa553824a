#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Planning/Deal.h"
#include "kerf/Transforms/Passes.h"

#include "format/Numbers.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_PLANPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

Deal dealLeader(BlockAttr block, size_t index, int ranks, int64_t minLocalSize) {
  AxisAttr axis = block.getAxes()[index];
  int64_t least = ceilDiv(minLocalSize, axis.getUnitSize());
  if (block.getStrategy() == Strategy::ExpertParallel && axis.getHeads() == 0)
    return dealEvenly(axis.getUnits(), ranks);
  if (axis.getHeads() == 0)
    return dealAligned(axis.getUnits(), axis.getUnitSize(), ranks, least);
  // Of several followers, the one with the most heads costs the most to replicate.
  int64_t kvUnits = 0;
  for (AxisAttr follower : block.getAxes())
    if (follower.getLeader() == index)
      kvUnits = std::max(kvUnits, follower.getUnits());
  return dealQueryHeads(axis.getUnits(), kvUnits ? axis.getUnits() / kvUnits : 1, ranks, least);
}

Deal dealAxis(BlockAttr block, size_t index, int ranks, int64_t minLocalSize) {
  AxisAttr axis = block.getAxes()[index];
  std::optional<unsigned> leader = axis.getLeader();
  if (!leader)
    return dealLeader(block, index, ranks, minLocalSize);
  return followQueryHeads(dealLeader(block, *leader, ranks, minLocalSize),
                          block.getAxes()[*leader].getUnits() / axis.getUnits(), axis.getUnits(),
                          ceilDiv(minLocalSize, axis.getUnitSize()));
}

BlockAttr withDeals(BlockAttr block, int ranks, int64_t minLocalSize) {
  MLIRContext *context = block.getContext();
  SmallVector<SplitAttr> deals;
  for (size_t index : llvm::seq(block.getAxes().size())) {
    SmallVector<RangesAttr> shares;
    for (Range run : dealAxis(block, index, ranks, minLocalSize))
      shares.push_back(RangesAttr::get(context, ArrayRef(&run, run.empty() ? 0 : 1)));
    deals.push_back(SplitAttr::get(context, 0, shares));
  }
  return BlockAttr::get(context, block.getKind(), block.getStrategy(), block.getAxes(), deals,
                        block.getReason());
}

SplitAttr applyDeals(CutAttr cut, BlockAttr block, int ranks) {
  SmallVector<RangesAttr> shares;
  for (int rank : llvm::seq(ranks)) {
    Ranges ranges;
    int64_t start = 0;
    for (auto [axis, stride] : llvm::zip(cut.getAxes(), cut.getStrides())) {
      for (Range run : block.getDeals()[axis].getRanks()[rank].getRanges())
        appendRange(ranges, {start + run.begin * stride, start + run.end * stride});
      start += block.getAxes()[axis].getUnits() * stride;
    }
    shares.push_back(RangesAttr::get(cut.getContext(), ranges));
  }
  return SplitAttr::get(cut.getContext(), cut.getDim(), shares);
}

struct PlanPass : impl::PlanPassBase<PlanPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(checkOptions())) {
      signalPassFailure();
      return;
    }
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (isOriginal(function) && failed(plan(function, static_cast<int>(tp))))
        signalPassFailure();
  }

  LogicalResult checkOptions() {
    if (tp < 1 || tp > kMaxRanks)
      return emitError(getOperation().getLoc())
             << "tp must be from 1 to " << kMaxRanks << ", not " << tp.getValue();
    if (minLocalSize < 1 || minLocalSize > INT32_MAX)
      return emitError(getOperation().getLoc()) << "min-local-size must be from 1 to " << INT32_MAX
                                                << ", not " << minLocalSize.getValue();
    return success();
  }

  LogicalResult plan(func::FuncOp function, int ranks) {
    auto detected = function->getAttrOfType<ArrayAttr>(attr::kBlocks);
    if (!detected || function->hasAttr(attr::kMesh))
      return emitError(function.getLoc())
             << "@" << function.getName() << " needs --kerf-detect-patterns before --kerf-plan";
    if (int64_t ops = llvm::range_size(function.getOps()); ops * ranks > kMaxRankOps)
      return emitError(function.getLoc())
             << ranks << " ranks of " << ops << " ops each are past the limit of " << kMaxRankOps
             << " ops in all; use fewer ranks";

    // Attributes are uniqued, so identical layers are planned once.
    DenseMap<Attribute, BlockAttr> dealt;
    SmallVector<Attribute> blocks;
    for (BlockAttr block : detected.getAsRange<BlockAttr>()) {
      BlockAttr &known = dealt[block];
      known = known ? known : withDeals(block, ranks, minLocalSize);
      blocks.push_back(known);
    }
    Builder builder(&getContext());
    DenseMap<std::pair<Attribute, Attribute>, SplitAttr> splits;
    for (Operation &op : function.getOps()) {
      auto cuts = cast_if_present<ArrayAttr>(op.removeDiscardableAttr(attr::kCuts));
      auto index = cast_if_present<IntegerAttr>(op.removeDiscardableAttr(attr::kBlock));
      // One rank holds everything: there is nothing to lay out.
      if (!cuts || !index || ranks == 1)
        continue;
      auto block = cast<BlockAttr>(blocks[index.getInt()]);
      SmallVector<Attribute> layouts(cuts.getValue());
      for (Attribute &layout : layouts) {
        if (auto cut = dyn_cast<CutAttr>(layout)) {
          SplitAttr &known = splits[{cut, block}];
          layout = known = known ? known : applyDeals(cut, block, ranks);
        }
      }
      op.setDiscardableAttr(attr::kLayouts, builder.getArrayAttr(layouts));
    }
    function->setAttr(attr::kBlocks, builder.getArrayAttr(blocks));
    setMesh(function, {{ranks, 1, 1, 1}});
    return success();
  }
};

} // namespace
} // namespace kerf
