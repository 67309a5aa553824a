#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SINKGATHERSPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// The dimension of its user's one result that dimension `dim` of `use` becomes, if the user can
/// work on any part of it with no other operand's help.
std::optional<size_t> followDim(OpOperand &use, size_t dim) {
  auto user = dyn_cast<ShardableOpInterface>(use.getOwner());
  if (!user || user->getNumResults() != 1 || isa<SequenceOpInterface>(*user))
    return std::nullopt;
  ShardingRule rule = user.getShardingRule();
  int64_t size = shapeOf(use.get())[dim];
  for (auto [index, factor] : llvm::enumerate(rule.factors)) {
    auto hasIt = [&](const TensorRule &operand) { return operand.uses(index); };
    if (factor.size != size || factor.kind != FactorKind::Parallel || rule.heads ||
        !rule.operands[use.getOperandNumber()].dims[dim].uses(index) ||
        llvm::count_if(rule.operands, hasIt) > 1)
      continue;
    for (auto [own, term] : llvm::enumerate(rule.results[0].dims))
      if (term.uses(index) && shapeOf(user->getResult(0))[own] == size)
        return own;
  }
  return std::nullopt;
}

bool endsInLoss(OpOperand &use) {
  Operation *user = use.getOwner();
  if (auto gather = dyn_cast<AllGatherOp>(user); gather && gather.getCounts().empty())
    return gather->hasOneUse() && endsInLoss(*gather->use_begin());
  auto foreign = dyn_cast<ForeignOp>(user);
  return use.getOperandNumber() == 0 && (foreign ? foreign.getLoss() : isa<func::ReturnOp>(user));
}

void sinkGather(AllGatherOp gather) {
  // Each value on the way, with the dimension that was gathered.
  SmallVector<std::pair<Value, size_t>> chain{{gather, gather.getDim()}};
  while (true) {
    auto [value, dim] = chain.back();
    if (!value.hasOneUse())
      return;
    if (endsInLoss(*value.use_begin()))
      break;
    std::optional<size_t> next = followDim(*value.use_begin(), dim);
    if (!next)
      return;
    chain.emplace_back(value.user_begin()->getResult(0), *next);
  }
  auto [last, lastDim] = chain.back();
  if (chain.size() == 1)
    return;
  int64_t own = shapeOf(gather.getInput())[gather.getDim()];
  gather.replaceAllUsesWith(gather.getInput());
  gather.getResult().setType(cast<RankedTensorType>(last.getType()));
  last.replaceAllUsesWith(gather);
  for (auto [value, dim] : llvm::drop_begin(chain))
    value.setType(resized(value, dim, own));
  gather->moveAfter(last.getDefiningOp());
  gather.getInputMutable().assign(last);
  gather.setDim(lastDim);
}

struct SinkGathersPass : impl::SinkGathersPassBase<SinkGathersPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (AllGatherOp gather : llvm::to_vector(function.getOps<AllGatherOp>()))
        if (getRank(function) && gather.getAxis() == "tp" && !gather.getCounts().empty())
          sinkGather(gather);
  }
};

} // namespace
} // namespace kerf
