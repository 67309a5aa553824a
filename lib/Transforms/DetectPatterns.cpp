#include "kerf/Analysis/Patterns.h"
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_DETECTPATTERNSPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// Says why a linear gets the simple shard, and returns the reason.
StringAttr explain(Operation *linear, Obstacle obstacle) {
  auto reason =
      StringAttr::get(linear->getContext(), Twine("its output features ") + obstacle.text + " '" +
                                                obstacle.op->getName().getStringRef() + "'");
  InFlightDiagnostic remark =
      emitRemark(linear->getLoc())
      << "this linear fits no column/row pattern and gets the simple shard: " << reason.getValue();
  if (obstacle.op != linear)
    remark.attachNote(obstacle.op->getLoc()) << "the op in the way";
  return reason;
}

void noteWhole(func::FuncOp function, const Detection &detection) {
  Builder builder(function);
  llvm::MapVector<StringAttr, Attribute> reasons;
  for (auto [op, reason] : detection.whole)
    reasons[builder.getStringAttr(getDisplayName(op))] = builder.getStringAttr(reason);
  NamedAttrList entries;
  for (auto [name, reason] : reasons)
    if (!name.empty())
      entries.append(name, reason);
  function->removeAttr(attr::kWhole);
  if (!entries.empty())
    function->setAttr(attr::kWhole, entries.getDictionary(function.getContext()));
}

LogicalResult markReproducible(func::FuncOp function) {
  for (Operation &op : function.getOps())
    if (std::optional<Pin> pin = getPin(&op);
        !isa<EmbeddingOp>(op) && (pin == Pin::Rows || pin == Pin::Sliced || pin == Pin::Experts))
      return emitError(op.getLoc()) << "this op is pinned to a split of its sum, whose bits would "
                                       "depend on the ranks; drop the pin or reproducible";
  function->setAttr(attr::kReproducible, UnitAttr::get(function.getContext()));
  return success();
}

struct DetectPatternsPass : impl::DetectPatternsPassBase<DetectPatternsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (function->hasAttr(attr::kOriginal)) {
        emitError(function.getLoc())
            << "@" << function.getName() << " is already sharded; start from the unsharded model";
        signalPassFailure();
        return;
      }
    }
    bool assignsExperts = false;
    for (auto function : getOperation().getOps<func::FuncOp>())
      assignsExperts |= annotate(function);
    if (expertParallel && !assignsExperts)
      emitRemark(getOperation().getLoc())
          << "expert-parallel is ignored, since "
          << (simpleShard    ? "the simple shard splits every linear by columns"
              : reproducible ? "reproducible splits each expert by columns, and never their sum"
                             : "the model has no experts that can be assigned whole");
  }

  /// Returns whether some block assigns whole experts.
  bool annotate(func::FuncOp function) {
    bool assignsExperts = false;
    function->removeAttr(attr::kMesh);
    function->removeAttr(attr::kBlocks);
    function.walk(removeShardingAnnotations);
    function->removeAttr(attr::kReproducible);
    if (reproducible && failed(markReproducible(function))) {
      signalPassFailure();
      return assignsExperts;
    }
    Builder builder(&getContext());
    SmallVector<Attribute> blocks;
    Detection detection = detectBlocks(function, {simpleShard, expertParallel, reproducible});
    noteWhole(function, detection);
    for (const DetectedBlock &block : detection.blocks) {
      assignsExperts |= block.strategy == Strategy::ExpertParallel;
      for (auto [op, cuts] : block.ops) {
        op->setAttr(attr::kBlock, builder.getI64IntegerAttr(std::ssize(blocks)));
        op->setAttr(attr::kCuts, cuts);
      }
      StringAttr reason = block.obstacle ? explain(block.ops[0].first, *block.obstacle) : nullptr;
      blocks.push_back(
          BlockAttr::get(&getContext(), block.kind, block.strategy, block.axes, {}, reason));
    }
    for (Operation &op : function.getOps()) {
      auto index = op.getAttrOfType<IntegerAttr>(attr::kBlock);
      if (getPin(&op) == Pin::Experts &&
          (!index ||
           cast<BlockAttr>(blocks[index.getInt()]).getStrategy() != Strategy::ExpertParallel)) {
        emitError(op.getLoc())
            << "this op is pinned to whole experts, but the ops around it cannot "
               "be split that way";
        signalPassFailure();
        return assignsExperts;
      }
    }
    function.walk([&](LinearOp linear) {
      if (linear->getParentOp() != function)
        emitRemark(linear.getLoc())
            << "this linear stays whole on every rank, since it lies inside '"
            << linear->getParentOp()->getName() << "'";
    });
    if (!function.isExternal())
      function->setAttr(attr::kBlocks, builder.getArrayAttr(blocks));
    return assignsExperts;
  }
};

} // namespace
} // namespace kerf
