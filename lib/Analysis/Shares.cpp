#include "kerf/Analysis/Shares.h"

using namespace mlir;

namespace kerf {

bool movesTokens(Operation *op) {
  return isa<AllGatherOp, ReduceScatterOp>(op) &&
         op->getAttrOfType<DenseI64ArrayAttr>("counts").empty() &&
         isPerToken(op->getResult(0).getType());
}

DenseMap<Value, TokenShare> findShares(func::FuncOp function) {
  DenseMap<Value, TokenShare> shares;
  for (Operation &op : function.getOps()) {
    auto first = llvm::find_if(op.getOperands(), [](Value v) { return isPerToken(v.getType()); });
    TokenShare share = first == op.operand_end() ? TokenShare() : shares.lookup(*first);
    StringRef axis;
    if (auto receive = dyn_cast<ReceiveOp>(op))
      share = {receive.getStripe(), receive.getRun()};
    else if (auto cut = dyn_cast<ShareOp>(op))
      axis = cut.getAxis();
    else if (movesTokens(&op) || isa<MergeAttentionOp>(op))
      axis = cast<CollectiveOpInterface>(op).getAxis();
    if (axis == "cp" || axis == "tp")
      (axis == "cp" ? share.contextShard : share.sequenceShard) = !isa<AllGatherOp>(op);
    else if (axis == "dp")
      share.allReplicas = isa<AllGatherOp>(op);
    for (Value result : op.getResults())
      if (share != TokenShare())
        shares[result] = share;
  }
  return shares;
}

} // namespace kerf
