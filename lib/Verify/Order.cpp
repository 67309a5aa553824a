#include "kerf/Verify/Order.h"

#include "support/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// Whether it has some elements of a value of the original, exactly as one rank computes them. Of a
/// part of an embedding, it has those or zeros, which add up exactly in any order.
bool isExact(Value local, const Holdings &holdings) {
  return llvm::any_of(holdings[local], [&](const Holding &held) {
    bool isLookup = held.of.getDefiningOp<EmbeddingOp>();
    return isLookup || held.hasAllTerms();
  });
}

} // namespace

std::optional<Fault> checkOrder(func::FuncOp original, const Holdings &holdings) {
  auto ranks = getRankFunctions(original);
  auto isMarked = [](func::FuncOp function) { return function->hasAttr(attr::kReproducible); };
  if (!isMarked(original) && llvm::none_of(ranks, isMarked))
    return std::nullopt;
  for (func::FuncOp rank : ranks) {
    std::string where = cat("on rank ", getRank(rank).value_or(0), ": ");
    if (!isMarked(rank) || !isMarked(original))
      return Fault{rank, where + "only one of it and its original is marked as reproducible"};
    for (Operation &op : rank.getOps()) {
      auto isSplit = [&](Value local) {
        return !holdings[local].empty() && !isExact(local, holdings);
      };
      auto collective = dyn_cast<CollectiveOpInterface>(op);
      bool sums = isa<AllReduceOp, ReduceScatterOp>(op);
      if (isa<PartialAttentionOp, SumSquaresOp, GroupSquaresOp>(op) ||
          llvm::any_of(op.getResults(), isSplit) ||
          (sums &&
           (collective.getAxis() != "tp" || !op.getOperand(0).getDefiningOp<EmbeddingOp>())))
        return Fault{&op, where + "takes a sum in another order than one rank does, so the "
                                  "result is not reproducible"};
    }
  }
  return std::nullopt;
}

} // namespace kerf::verifier
