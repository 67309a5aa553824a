#include "kerf/Analysis/Blocks.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/Interfaces/ControlFlowInterfaces.h"
#include "mlir/Interfaces/IndexingMapOpInterface.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_PLANPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

BlockAttr withAssignments(BlockAttr block, const std::vector<Assignment> &assigned) {
  MLIRContext *context = block.getContext();
  SmallVector<SplitAttr> assignments;
  for (const Assignment &assignment : assigned) {
    SmallVector<RangesAttr> shares;
    for (Range run : assignment)
      shares.push_back(RangesAttr::get(context, ArrayRef(&run, run.empty() ? 0 : 1)));
    assignments.push_back(SplitAttr::get(context, 0, shares));
  }
  return BlockAttr::get(context, block.getKind(), block.getStrategy(), block.getAxes(), assignments,
                        block.getReason());
}

SplitAttr applyAssignments(CutAttr cut, BlockAttr block, int ranks) {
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

/// Every rank would do all the work. The op in the way is the first that may hide a matmul.
void warnIfNothingIsSplit(ModuleOp module, int64_t ranks) {
  auto functions = llvm::filter_to_vector(module.getOps<func::FuncOp>(), isOriginal);
  if (ranks == 1 || functions.empty() || llvm::any_of(functions, [](func::FuncOp function) {
        auto blocks = function->getAttrOfType<ArrayAttr>(attr::kBlocks);
        return !blocks || !blocks.empty();
      }))
    return;
  Operation *obstacle = nullptr;
  auto merit = [](Operation *op) {
    StringRef name = op->getName().stripDialect();
    auto loops = dyn_cast<IndexingMapOpInterface>(op);
    bool sums =
        loops && op->getNumOperands() > 2 &&
        loops.getIndexingMapsArray().back().getNumResults() < loops.getStaticLoopRanges().size();
    if (sums || name.contains("matmul") || name.starts_with("dot") || isa<LinearOp>(op))
      return 3;
    if (isa<CallOpInterface, RegionBranchOpInterface>(op) || name == "while")
      return 2;
    bool hidesWork = llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>) &&
                     op->getNumOperands() > 0 && !isa_and_present<KerfDialect>(op->getDialect());
    return hidesWork && !findShardingRule(op) ? 1 : 0;
  };
  for (func::FuncOp function : functions)
    for (Operation &op : function.getOps())
      obstacle = merit(&op) > (obstacle ? merit(obstacle) : 0) ? &op : obstacle;
  InFlightDiagnostic warning = emitWarning(obstacle ? obstacle->getLoc() : functions[0].getLoc())
                               << "nothing is split, so each of the " << ranks
                               << " ranks does all the work: ";
  if (!obstacle)
    warning << "the module has no linear";
  else if (isa<LinearOp>(obstacle))
    warning << "this 'kerf.linear' stays whole";
  else
    warning << "'" << obstacle->getName() << "' is in the way. --kerf-raise makes linears of the "
            << "matmuls with weights that it can read, outside loops that it cannot unroll";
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
    warnIfNothingIsSplit(getOperation(), tp);
  }

  std::vector<int64_t> shares() { return {split.begin(), split.end()}; }

  LogicalResult checkOptions() {
    if (tp < 1 || tp > kMaxRanks)
      return emitError(getOperation().getLoc())
             << "tp must be from 1 to " << kMaxRanks << ", not " << tp.getValue();
    if (minLocalSize < 1 || minLocalSize > INT32_MAX)
      return emitError(getOperation().getLoc()) << "min-local-size must be from 1 to " << INT32_MAX
                                                << ", not " << minLocalSize.getValue();
    if (std::optional<std::string> problem = checkSplit(shares(), tp))
      return emitError(getOperation().getLoc()) << *problem;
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

    Assigner assigner({ranks, minLocalSize, shares(), wholeGroups});
    std::map<std::pair<const void *, std::vector<Assignment>>, BlockAttr> assigned;
    SmallVector<Attribute> blocks;
    for (auto [block, shape] : llvm::zip(detected, findBlockShapes(function))) {
      auto &[key, known] =
          *assigned.try_emplace({block.getAsOpaquePointer(), assigner.assign(shape)}).first;
      known = known ? known : withAssignments(cast<BlockAttr>(block), key.second);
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
          layout = known = known ? known : applyAssignments(cut, block, ranks);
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
