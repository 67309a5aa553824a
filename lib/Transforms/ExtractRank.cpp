#include "kerf/Dialect/Kerf/TensorBuilder.h"
#include "kerf/Transforms/Passes.h"
#include "kerf/Upstream/Upstream.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_EXTRACTRANKPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// The dimension and ranges of a view's operand that give the same elements as `slice`, if any.
std::optional<std::pair<size_t, Ranges>> sliceBefore(Operation *view, SliceOp slice) {
  Ranges ranges = slice.getRanges().getRanges().vec();
  if (auto moved = dyn_cast<TransposeOp>(view))
    return {{moved.getPermutation()[slice.getDim()], ranges}};
  // One layer's part of stacked weights.
  auto takesOne = [](SliceOp op) { return shapeOf(op)[op.getDim()] == 1; };
  if (auto other = dyn_cast<SliceOp>(view);
      other &&
      (takesOne(other) == takesOne(slice) ? other.getDim() < slice.getDim() : takesOne(other)))
    return {{slice.getDim(), ranges}};
  if (auto map = dyn_cast<MapOp>(view); map && map.getFunction() == Function::Convert)
    return {{slice.getDim(), ranges}};
  if (!isa<ReshapeOp>(view) || !slice.getInput().getType().hasStaticShape())
    return std::nullopt;
  ArrayRef<int64_t> from = shapeOf(view->getOperand(0)), to = shapeOf(slice.getInput());
  int64_t before = llvm::product_of(to.take_front(slice.getDim())), whole = to[slice.getDim()];
  for (auto [dim, size] : llvm::enumerate(from)) {
    // The sliced dimension may have `size` indices several times over, each a run of its own.
    int64_t outer = llvm::product_of(from.take_front(dim));
    if (size < 2 || before == 0 || outer == 0 || outer % before != 0 || whole == 0 ||
        whole % (outer / before * size) != 0)
      continue;
    int64_t period = whole / (outer / before), run = period / size;
    Ranges own, again;
    for (Range range : ranges)
      if (range.begin < period)
        appendRange(own, {range.begin / run, std::min(range.end, period) / run});
    for (int64_t first = 0; first < whole; first += period)
      for (Range range : own)
        appendRange(again, {first + range.begin * run, first + range.end * run});
    if (again == ranges)
      return {{dim, own}};
  }
  return std::nullopt;
}

/// Moves a slice before the views that only it reads, so that it may meet an argument or a
/// constant.
void hoistSlice(SliceOp slice) {
  Operation *view = slice.getInput().getDefiningOp();
  if (auto outer = dyn_cast_if_present<SliceOp>(view); outer && outer.getDim() == slice.getDim()) {
    slice.setRangesAttr(RangesAttr::get(
        slice.getContext(), compose(outer.getRanges().getRanges(), slice.getRanges().getRanges())));
    slice.getInputMutable().assign(outer.getInput());
    hoistSlice(slice);
    return;
  }
  auto before = view && view->hasOneUse() ? sliceBefore(view, slice) : std::nullopt;
  if (!before)
    return;
  OpBuilder builder(view);
  auto earlier = SliceOp::create(builder, slice.getLoc(), view->getOperand(0), before->first,
                                 RangesAttr::get(slice.getContext(), before->second));
  view->setOperand(0, earlier);
  view->getResult(0).setType(slice.getType());
  slice.replaceAllUsesWith(view->getResult(0));
  slice.erase();
  hoistSlice(earlier);
}

/// Stacked weights are split into their layers, and slices can move only past slices.
void unstack(SplitOp split) {
  if (!isa<BlockArgument>(split.getInput()) || llvm::any_of(split.getResults(), [&](Value part) {
        return shapeOf(part)[split.getDim()] != 1;
      }))
    return;
  TensorBuilder builder(split);
  for (OpResult part : split.getResults())
    if (!part.use_empty())
      part.replaceAllUsesWith(builder.slice(split.getInput(), static_cast<int64_t>(split.getDim()),
                                            part.getResultNumber(), 1));
  split.erase();
}

void eraseUnreadSlices(func::FuncOp function) {
  auto slices = llvm::to_vector(function.getOps<SliceOp>());
  for (SliceOp slice : llvm::reverse(slices))
    if (slice->use_empty())
      slice.erase();
}

/// To the indices that any of its users reads, if they are all slices of one dimension.
void narrowArgument(func::FuncOp function, BlockArgument argument) {
  SliceOp first = argument.use_empty() ? nullptr : dyn_cast<SliceOp>(*argument.user_begin());
  Ranges all;
  for (Operation *user : argument.getUsers()) {
    auto slice = dyn_cast<SliceOp>(user);
    if (!slice || slice.getDim() != first.getDim())
      return;
    all = unite(all, slice.getRanges().getRanges());
  }
  if (!first || (totalSize(all) == shapeOf(argument)[first.getDim()] &&
                 first.getType() != argument.getType()))
    return;
  Builder builder(function);
  function.setArgAttr(
      argument.getArgNumber(), attr::kPart,
      builder.getDictionaryAttr(
          {builder.getNamedAttr("dim", first.getDimAttr()),
           builder.getNamedAttr("of", TypeAttr::get(argument.getType())),
           builder.getNamedAttr("ranges", RangesAttr::get(function.getContext(), all))}));
  argument.setType(resized(argument, first.getDim(), totalSize(all)));
  for (Operation *user : llvm::to_vector(argument.getUsers())) {
    auto slice = cast<SliceOp>(user);
    Ranges unread = positionsOutside(all, slice.getRanges().getRanges());
    slice.setRangesAttr(RangesAttr::get(
        function.getContext(), positionsOutside(ArrayRef(Range{0, totalSize(all)}), unread)));
    if (unread.empty()) {
      slice.replaceAllUsesWith(argument);
      slice.erase();
    }
  }
}

struct ExtractRankPass : impl::ExtractRankPassBase<ExtractRankPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
    auto isKept = [&](func::FuncOp function) { return getRank(function) == rank.getValue(); };
    if (llvm::none_of(functions, isKept)) {
      emitError(module.getLoc()) << "there is no function of rank " << rank.getValue()
                                 << "; ranks count from 0, and --kerf-auto-shard makes them";
      signalPassFailure();
      return;
    }
    DenseSet<Attribute> originals;
    for (func::FuncOp function : functions) {
      if (!getRank(function))
        continue;
      originals.insert(function->getAttr(attr::kOriginal));
      if (!isKept(function)) {
        function.erase();
        continue;
      }
      llvm::for_each(llvm::to_vector(function.getOps<SplitOp>()), unstack);
      llvm::for_each(llvm::to_vector(function.getOps<SliceOp>()), hoistSlice);
      eraseUnreadSlices(function);
      llvm::for_each(llvm::to_vector(function.getOps<SliceOp>()), narrowConstant);
      for (BlockArgument argument : function.getArguments())
        narrowArgument(function, argument);
      function.setType(FunctionType::get(&getContext(), function.front().getArgumentTypes(),
                                         function.getResultTypes()));
    }
    while (eraseUncalled(originals)) {
    }
  }

  /// Returns whether it erased any, which may have been the last caller of another.
  bool eraseUncalled(const DenseSet<Attribute> &originals) {
    DenseSet<Attribute> used;
    getOperation().walk([&](Operation *op) {
      if (!isa<func::FuncOp>(op))
        op->getAttrDictionary().walk([&](FlatSymbolRefAttr symbol) { used.insert(symbol); });
    });
    auto uncalled =
        llvm::filter_to_vector(getOperation().getOps<func::FuncOp>(), [&](func::FuncOp function) {
          return originals.contains(SymbolRefAttr::get(function)) &&
                 !used.contains(SymbolRefAttr::get(function));
        });
    for (func::FuncOp function : uncalled)
      function.erase();
    return !uncalled.empty();
  }
};

} // namespace
} // namespace kerf
