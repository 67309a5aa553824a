#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_EXTRACTRANKPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

void narrowArgument(func::FuncOp function, BlockArgument argument) {
  SliceOp first = argument.use_empty() ? nullptr : dyn_cast<SliceOp>(*argument.user_begin());
  auto isAlike = [&](Operation *user) {
    return isa<SliceOp>(user) && cast<SliceOp>(user).getProperties() == first.getProperties();
  };
  if (!first || !llvm::all_of(argument.getUsers(), isAlike))
    return;
  Builder builder(function);
  function.setArgAttr(
      argument.getArgNumber(), attr::kPart,
      builder.getDictionaryAttr({builder.getNamedAttr("dim", first.getDimAttr()),
                                 builder.getNamedAttr("of", TypeAttr::get(argument.getType())),
                                 builder.getNamedAttr("ranges", first.getRanges())}));
  argument.setType(first.getType());
  for (Operation *slice : llvm::to_vector(argument.getUsers())) {
    slice->getResult(0).replaceAllUsesWith(argument);
    slice->erase();
  }
}

void narrowConstant(SliceOp slice) {
  auto constant = slice.getInput().getDefiningOp<arith::ConstantOp>();
  auto whole = constant ? dyn_cast<DenseElementsAttr>(constant.getValue()) : nullptr;
  if (!whole || whole.getElementType().isInteger(1))
    return;
  ArrayRef<int64_t> shape = whole.getType().getShape();
  int64_t bytes = llvm::product_of(shape.drop_front(slice.getDim() + 1)) *
                  whole.getType().getElementTypeBitWidth() / 8;
  std::vector<char> kept;
  for (int64_t outer :
       llvm::seq(whole.isSplat() ? 0 : llvm::product_of(shape.take_front(slice.getDim()))))
    for (Range range : slice.getRanges().getRanges())
      llvm::append_range(
          kept, whole.getRawData().slice((outer * shape[slice.getDim()] + range.begin) * bytes,
                                         range.size() * bytes));
  OpBuilder builder(slice);
  slice.replaceAllUsesWith(
      arith::ConstantOp::create(builder, constant.getLoc(),
                                whole.isSplat()
                                    ? whole.resizeSplat(slice.getType())
                                    : DenseElementsAttr::getFromRawBuffer(slice.getType(), kept))
          .getResult());
  slice.erase();
  if (constant->use_empty())
    constant.erase();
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
