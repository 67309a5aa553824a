#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Threading.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_PARTITIONPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// Turns a copy of the sharded function into one rank's.
class Localizer {
public:
  Localizer(MLIRContext *context, int64_t rank) : builder(context), rank(rank) {}

  void run(func::FuncOp sharded, func::FuncOp copy) {
    cutsParts = isInferenceGraph(sharded);
    // The copy changes on the way, so layouts and global shapes are read from `sharded`.
    SmallVector<std::pair<Operation *, Operation *>> pairs;
    for (auto [global, local] : llvm::zip(sharded.getOps(), copy.getOps()))
      if (global.hasAttr(attr::kLayouts))
        pairs.emplace_back(&global, &local);
    for (auto [global, local] : pairs) {
      local->removeDiscardableAttr(attr::kLayouts);
      if (isa<ReshardOp>(local))
        replaceReshard(local, getLayout(global->getResult(0)));
      else
        localize(global, local);
    }
    for (Operation *reshard : absent)
      reshard->erase();
    eraseUnreadWeights(copy);
  }

private:
  Type localType(Value global) const {
    auto split = dyn_cast<SplitAttr>(getLayout(global));
    if (!split)
      return global.getType();
    return resized(global, split.getDim(), split.getRanks()[rank].size());
  }

  void localize(Operation *global, Operation *local) {
    for (auto [result, whole] : llvm::zip(local->getResults(), global->getResults()))
      result.setType(localType(whole));
    if (isa<SumSquaresOp, GroupSquaresOp, GroupScaleOp>(local))
      localizeNorm(local, dyn_cast<SplitAttr>(getLayout(global->getOpOperand(0))));
    if (auto split = isa<AllGatherOp>(local)
                         ? dyn_cast<SplitAttr>(getLayout(global->getOpOperand(0)))
                         : nullptr)
      countOnce(local->getOpOperand(0), split);
    auto shardable = dyn_cast<ShardableOpInterface>(local);
    if (!shardable)
      return;
    shardable.localize(global, [&](unsigned operand, unsigned dim) -> int64_t {
      auto split = dyn_cast<SplitAttr>(getLayout(global->getOpOperand(operand)));
      if (!split || split.getDim() != dim || split.getRanks()[rank].size() == 0)
        return 0;
      return split.getRanks()[rank].getRanges().front().begin;
    });
    leaveOutTerms(local);
  }

  /// For either half of a split norm.
  void localizeNorm(Operation *half, SplitAttr split) {
    if (!split)
      return;
    RangesAttr held = split.getRanks()[rank];
    if (!isa<GroupScaleOp>(half))
      held = countOnce(half->getOpOperand(0), split);
    if (auto squares = dyn_cast<GroupSquaresOp>(half))
      squares.setFeaturesAttr(held);
    else if (auto scale = dyn_cast<GroupScaleOp>(half))
      scale.setFeaturesAttr(held);
  }

  /// Of the indices that several ranks hold, only the first of them adds to a sum or a gather.
  /// Returns those that are left.
  RangesAttr countOnce(OpOperand &terms, SplitAttr split) {
    Ranges earlier;
    for (RangesAttr share : split.getRanks().take_front(rank))
      earlier = unite(earlier, share.getRanges());
    RangesAttr own = split.getRanks()[rank];
    Ranges fresh = positionsOutside(own.getRanges(), earlier);
    builder.setInsertionPoint(terms.getOwner());
    if (totalSize(fresh) < own.size())
      terms.set(slice(terms.get(), split.getDim(), RangesAttr::get(builder.getContext(), fresh)));
    return RangesAttr::get(builder.getContext(), compose(own.getRanges(), fresh));
  }

  void replaceReshard(Operation *reshard, Attribute layout) {
    Value value = reshard->getOperand(0);
    builder.setInsertionPoint(reshard);
    if (auto split = dyn_cast<SplitAttr>(layout)) {
      value = slice(value, split.getDim(), split.getRanks()[rank]);
    } else if (isa<BalancedAttr>(layout)) {
      value = ShareOp::create(builder, reshard->getLoc(), value, "tp");
    } else if (isa<PartialAttr>(layout) && rank != 0) {
      absent.insert(reshard);
      return;
    }
    reshard->getResult(0).replaceAllUsesWith(value);
    reshard->erase();
  }

  Value slice(Value whole, unsigned dim, RangesAttr ranges) {
    if (WeightOp weight = getMatrixWeight(whole); weight && hasFloats(weight))
      return narrowMatrix(builder, whole, dim, ranges.getRanges());
    if (auto joined = whole.getDefiningOp<ConcatOp>();
        joined && cutsParts && joined.getDim() == dim && llvm::all_of(joined.getParts(), isGiven) &&
        llvm::is_sorted(ranges.getRanges()))
      return sliceParts(joined, ranges.getRanges());
    return SliceOp::create(builder, whole.getLoc(), resized(whole, dim, ranges.size()), whole, dim,
                           ranges);
  }

  /// So that a rank holds only its own of the weights of single heads.
  Value sliceParts(ConcatOp joined, ArrayRef<Range> ranges) {
    int64_t end = 0;
    auto parts = llvm::map_to_vector(joined.getParts(), [&](Value part) {
      int64_t first = std::exchange(end, end + shapeOf(part)[joined.getDim()]);
      Ranges own;
      for (Range range : ranges)
        if (range.begin < end && range.end > first)
          appendRange(own,
                      {std::max(range.begin, first) - first, std::min(range.end, end) - first});
      return slice(part, joined.getDim(), RangesAttr::get(builder.getContext(), own));
    });
    return ConcatOp::create(builder, joined.getLoc(), parts, joined.getDim());
  }

  /// Takes out the terms that only the first rank adds: a bias, or one side of an addition.
  void leaveOutTerms(Operation *op) {
    auto isAbsent = [&](Value value) { return absent.contains(value.getDefiningOp()); };
    if (llvm::none_of(op->getOperands(), isAbsent))
      return;
    if (!isa<AddOp>(op)) {
      op->eraseOperand(op->getNumOperands() - 1);
      return;
    }
    op->getResult(0).replaceAllUsesWith(op->getOperand(isAbsent(op->getOperand(0)) ? 1 : 0));
    op->erase();
  }

  OpBuilder builder;
  int64_t rank;
  /// Only the lowering of graphs takes joined weights apart again.
  bool cutsParts = false;
  llvm::SmallSetVector<Operation *, 8> absent;
};

bool isFirstRanksTerm(Value value) {
  return value.getDefiningOp<ReshardOp>() && isa<PartialAttr>(getLayout(value));
}

bool canLeaveOut(OpOperand &term) {
  Operation *op = term.getOwner();
  if (isa<AddOp>(op))
    return !llvm::all_of(op->getOperands(), isFirstRanksTerm);
  return isa<LinearOp>(op) && term.getOperandNumber() == 2;
}

LogicalResult checkConverted(func::FuncOp sharded) {
  for (Operation &op : sharded.getOps()) {
    for (OpOperand &operand : op.getOpOperands()) {
      if (isFirstRanksTerm(operand.get()) && !canLeaveOut(operand))
        return op.emitOpError("takes a value that is made partial, but does not add it to a sum");
      if (getLayout(operand) != getLayout(operand.get()))
        return op.emitOpError() << "expects operand " << operand.getOperandNumber() << " in "
                                << getLayout(operand) << ", but it is in "
                                << getLayout(operand.get());
    }
  }
  return success();
}

LogicalResult partition(func::FuncOp sharded) {
  if (failed(checkConverted(sharded)))
    return failure();
  StringRef name = sharded->getAttrOfType<FlatSymbolRefAttr>(attr::kOriginal).getValue();
  Builder builder(sharded.getContext());
  SmallVector<func::FuncOp> copies(getRankCount(sharded).value_or(0));
  for (int64_t rank : llvm::reverse(llvm::seq(std::ssize(copies)))) {
    copies[rank] = deriveDeclaration(sharded, name + "_rank" + Twine(rank));
    if (!copies[rank])
      return failure();
    copies[rank]->setAttr(attr::kRank, builder.getI64IntegerAttr(rank));
  }
  parallelFor(sharded.getContext(), 0, copies.size(), [&](size_t rank) {
    // Cloning a region that is isolated from above only reads it, so threads can share one.
    IRMapping values;
    sharded.getBody().cloneInto(&copies[rank].getBody(), values);
    Localizer(sharded.getContext(), static_cast<int64_t>(rank)).run(sharded, copies[rank]);
  });
  sharded.erase();
  return success();
}

struct PartitionPass : impl::PartitionPassBase<PartitionPass> {
  void runOnOperation() override {
    DenseSet<Attribute> derivedFrom;
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    for (auto function : functions)
      derivedFrom.insert(function->getAttr(attr::kOriginal));
    for (auto function : functions) {
      if (isOriginal(function) && !derivedFrom.contains(SymbolRefAttr::get(function))) {
        emitError(function.getLoc()) << "@" << function.getName()
                                     << " needs --kerf-insert-collectives before --kerf-partition";
        signalPassFailure();
      } else if (function->hasAttr(attr::kOriginal) && !getRank(function) &&
                 failed(partition(function))) {
        signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace kerf
