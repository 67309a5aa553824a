#include "PartialSums.h"

#include "kerf/Analysis/Layers.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_INSERTCOLLECTIVESPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

void setLayouts(Operation *op, ArrayRef<Attribute> layouts) {
  op->setDiscardableAttr(attr::kLayouts, ArrayAttr::get(op->getContext(), layouts));
}

/// Gives each norm of split features the sum of their squares, which is partial until it is used.
void poolNorms(func::FuncOp function) {
  for (RmsNormOp norm : llvm::make_early_inc_range(function.getOps<RmsNormOp>())) {
    size_t last = norm.getType().getRank() - 1;
    auto split = dyn_cast<SplitAttr>(getLayout(norm.getResult()));
    if (!split || split.getDim() != last)
      continue;
    OpBuilder builder(norm);
    auto squares =
        SumSquaresOp::create(builder, norm.getLoc(),
                             resized(norm, last, 1).clone(builder.getF32Type()), norm.getInput());
    auto scale = RmsScaleOp::create(builder, norm.getLoc(), norm.getType(), norm.getInput(),
                                    squares, norm.getAffine(), shapeOf(norm)[last],
                                    norm.getEpsilon(), norm.getPlusOne());
    SmallVector<Attribute> layouts(norm->getAttrOfType<ArrayAttr>(attr::kLayouts).getValue());
    setLayouts(squares, {layouts.front(), PartialAttr::get(norm.getContext())});
    layouts.insert(layouts.begin() + 1, ReplicatedAttr::get(norm.getContext()));
    setLayouts(scale, layouts);
    norm.replaceAllUsesWith(scale.getResult());
    norm.erase();
  }
}

/// The same for norms of groups, unless the ranks have whole groups.
void poolGroupNorms(func::FuncOp function) {
  for (GroupNormOp norm : llvm::make_early_inc_range(function.getOps<GroupNormOp>())) {
    size_t last = norm.getType().getRank() - 1;
    int64_t size = norm.getSizeAttr().getInt(), width = shapeOf(norm).back();
    auto split = dyn_cast<SplitAttr>(getLayout(norm.getResult()));
    auto hasWholeGroups = [&](RangesAttr share) {
      return llvm::all_of(share.getRanges(), [&](Range range) {
        return range.begin % size == 0 && range.end % size == 0;
      });
    };
    if (!split || split.getDim() != last || llvm::all_of(split.getRanks(), hasWholeGroups))
      continue;
    OpBuilder builder(norm);
    auto all = RangesAttr::get(norm.getContext(), Range{0, width});
    auto squares = GroupSquaresOp::create(
        builder, norm.getLoc(), resized(norm, last, width / size).clone(builder.getF32Type()),
        norm.getInput(), all, size);
    auto scale = GroupScaleOp::create(builder, norm.getLoc(), norm.getInput(), squares, all, size,
                                      norm.getEpsilon());
    setLayouts(squares, {split, PartialAttr::get(norm.getContext())});
    setLayouts(scale, {split, ReplicatedAttr::get(norm.getContext()), split});
    norm.replaceAllUsesWith(scale.getResult());
    norm.erase();
  }
}

/// Gives a run of the tokens to each op that would otherwise repeat a sum's work on every rank.
void balanceTokens(func::FuncOp function) {
  Attribute balanced = BalancedAttr::get(function.getContext());
  auto isDistributed = [](Value value) { return isa<PartialAttr, BalancedAttr>(getLayout(value)); };
  for (auto op : function.getOps<ShardableOpInterface>()) {
    if (op->hasAttr(attr::kLayouts) || llvm::none_of(op->getOperands(), isDistributed) ||
        !isTokenwise(op) || op.getShardingRule().contraction())
      continue;
    SmallVector<Attribute> layouts;
    for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
      layouts.push_back(isPerToken(value.getType()) ? balanced
                                                    : ReplicatedAttr::get(op->getContext()));
    setLayouts(op, layouts);
  }
}

/// Recomputes a returned value on every rank from gathered operands, if those are smaller. So only
/// the new keys of a KV cache travel.
class EarlyGathers {
public:
  void run(func::FuncOp function) {
    for (auto end : function.getOps<func::ReturnOp>())
      for (OpOperand &result : end->getOpOperands())
        result.set(wholeOf(result.get()));
  }

private:
  static double sizeOf(Value value) {
    // Only the order of sizes matters, and a dynamic length is taken to exceed a static one.
    constexpr double kDynamicSize = 1024;
    double size = 1;
    if (auto joined = value.getDefiningOp<ConcatOp>())
      return llvm::sum_of(llvm::map_range(joined.getParts(), sizeOf));
    for (int64_t own : shapeOf(value))
      size *= ShapedType::isDynamic(own) ? kDynamicSize : static_cast<double>(own);
    return size;
  }

  /// The fewest elements to gather for it.
  double costOf(Value value) {
    if (!isa<SplitAttr>(getLayout(value)))
      return 0;
    if (auto known = costs.find(value); known != costs.end())
      return known->second;
    double cost = sizeOf(value);
    if (auto op = value.getDefiningOp<ShardableOpInterface>())
      if (ShardingRule rule = op.getShardingRule();
          !rule.contraction() && !rule.heads && !isa<ForeignOp>(*op))
        cost = std::min(cost, llvm::sum_of(llvm::map_range(op->getOperands(),
                                                           [&](Value x) { return costOf(x); })));
    return costs[value] = cost;
  }

  Value wholeOf(Value value) {
    if (!isa<SplitAttr>(getLayout(value)) || costOf(value) == sizeOf(value))
      return value;
    if (!copies.contains(value)) {
      Operation *copy = OpBuilder(value.getDefiningOp()).clone(*value.getDefiningOp());
      copy->removeDiscardableAttr(attr::kLayouts);
      for (OpOperand &operand : copy->getOpOperands())
        operand.set(wholeOf(operand.get()));
      copies.map(value.getDefiningOp()->getResults(), copy->getResults());
    }
    return copies.lookup(value);
  }

  DenseMap<Value, double> costs;
  IRMapping copies;
};

/// What each rank adds to the earlier ones' shares, if their ranges follow each other in rank
/// order.
std::optional<SmallVector<int64_t>> consecutiveCounts(SplitAttr split) {
  SmallVector<int64_t> counts;
  int64_t end = 0;
  for (RangesAttr share : split.getRanks()) {
    if (share.size() > 0 && (share.getRanges().size() != 1 || share.getRanges()[0].begin > end))
      return std::nullopt;
    end += counts.emplace_back(share.size() > 0 ? std::max<int64_t>(share.limit() - end, 0) : 0);
  }
  return counts;
}

/// `value` as every rank's whole copy. Null after an error.
Value replicate(OpBuilder &builder, Value value) {
  Attribute layout = getLayout(value);
  if (isa<ReplicatedAttr>(layout))
    return value;
  Operation *collective = nullptr;
  builder.setInsertionPointAfterValue(value);
  if (auto split = dyn_cast<SplitAttr>(layout)) {
    auto counts = consecutiveCounts(split);
    if (!counts) {
      emitError(value.getLoc()) << "a value in " << split << " is needed in another layout, but "
                                << "only consecutive shares can be gathered";
      return nullptr;
    }
    collective = AllGatherOp::create(builder, value.getLoc(), value.getType(), value, "tp",
                                     split.getDim(), *counts);
  } else if (isa<BalancedAttr>(layout)) {
    collective = AllGatherOp::create(builder, value.getLoc(), value.getType(), value, "tp", 0,
                                     ArrayRef<int64_t>());
  } else {
    collective = AllReduceOp::create(builder, value.getLoc(), value);
  }
  setLayouts(collective, {layout, ReplicatedAttr::get(value.getContext())});
  return collective->getResult(0);
}

/// Gives each use of `value` the layout that it expects, converting once for each layout.
LogicalResult convertUses(Value value) {
  OpBuilder builder(value.getContext());
  SmallVector<OpOperand *> uses;
  // A bias is one term of its linear's sum, so one that is a partial sum itself is reduced first.
  for (OpOperand &use : value.getUses())
    if (getLayout(use) != getLayout(value) ||
        (isa<PartialAttr>(getLayout(use)) && isa<LinearOp>(use.getOwner())))
      uses.push_back(&use);
  if (uses.empty())
    return success();
  auto wantsRun = [](OpOperand *use) { return isa<BalancedAttr>(getLayout(*use)); };
  if (isa<PartialAttr>(getLayout(value)) && llvm::any_of(uses, wantsRun)) {
    builder.setInsertionPointAfterValue(value);
    Value run = ReduceScatterOp::create(builder, value.getLoc(), value.getType(), value, "tp", 0,
                                        ArrayRef<int64_t>());
    setLayouts(run.getDefiningOp(), {getLayout(value), BalancedAttr::get(value.getContext())});
    for (OpOperand *use : uses)
      use->set(run);
    return convertUses(run);
  }
  Value whole = replicate(builder, value);
  if (!whole)
    return failure();
  Attribute replicated = ReplicatedAttr::get(value.getContext());
  llvm::SmallDenseMap<Attribute, Value> converted{{replicated, whole}};
  for (OpOperand *use : uses) {
    Value &known = converted[getLayout(*use)];
    if (!known) {
      builder.setInsertionPointAfterValue(whole);
      known = ReshardOp::create(builder, value.getLoc(), whole);
      setLayouts(known.getDefiningOp(), {replicated, getLayout(*use)});
    }
    use->set(known);
  }
  return success();
}

LogicalResult insertCollectives(func::FuncOp original, bool sequenceParallel) {
  if (!getRankCount(original))
    return emitError(original.getLoc())
           << "@" << original.getName() << " needs --kerf-plan before --kerf-insert-collectives";
  func::FuncOp function = deriveFunction(original, original.getName() + "_sharded");
  if (!function)
    return failure();
  function->setAttr(attr::kOriginal, SymbolRefAttr::get(original));
  function->removeAttr(attr::kBlocks);
  function->removeAttr(attr::kWhole);
  original->removeAttr(attr::kMesh);
  original.walk([](Operation *op) {
    removeShardingAnnotations(op);
    op->removeDiscardableAttr(attr::kLayer);
    op->removeDiscardableAttr(attr::kPin);
  });
  function.walk([&](Operation *op) {
    sequenceParallel |= getPin(op) == Pin::Tokens;
    op->removeDiscardableAttr(attr::kPin);
  });

  EarlyGathers().run(function);
  poolNorms(function);
  poolGroupNorms(function);
  if (!function->hasAttr(attr::kReproducible))
    for (const auto &[op, layouts] : findCarriersOfSums(function))
      setLayouts(op, layouts);
  if (sequenceParallel && getRankCount(function) > 1 && isLanguageModel(original))
    balanceTokens(function);
  else if (sequenceParallel)
    emitRemark(original.getLoc())
        << "sequence-parallel is ignored, since it needs a language model "
        << "and more than one rank along tp";
  SmallVector<Value> values;
  for (Block &block : function) {
    llvm::append_range(values, block.getArguments());
    for (Operation &op : block)
      llvm::append_range(values, op.getResults());
  }
  if (!llvm::all_of(values, [](Value value) { return succeeded(convertUses(value)); }))
    return failure();
  fillLayers(function);
  return success();
}

struct InsertCollectivesPass : impl::InsertCollectivesPassBase<InsertCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      if (isOriginal(function) && failed(insertCollectives(function, sequenceParallel)))
        signalPassFailure();
  }
};

} // namespace
} // namespace kerf
