#include "Collectives.h"

#include "format/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

std::optional<Fault> checkOriginal(func::FuncOp original) {
  if (!original.getBody().hasOneBlock())
    return Fault{original, "has several blocks, and only a function of one can be verified"};
  std::optional<Fault> fault;
  original.walk([&](CollectiveOpInterface op) {
    fault = {op, "is in a function for one device, where it has no ranks to meet"};
  });
  original.walk([&](Operation *op) {
    if (isa<SumSquaresOp, RmsScaleOp>(op))
      fault = {op, "is half of a split norm, and a function for one device has kerf.rms_norm"};
  });
  return fault;
}

/// Fills `ranks` with exactly one function of the original's form for each rank.
std::optional<Fault> findRanks(func::FuncOp original, SmallVector<func::FuncOp> &ranks) {
  for (auto function : original->getBlock()->getOps<func::FuncOp>()) {
    std::optional<int64_t> rank = getRank(function);
    if (!rank || function->getAttr(attr::kOriginal) != SymbolRefAttr::get(original))
      continue;
    int64_t count = getRankCount(function).value_or(0);
    if (ranks.empty())
      ranks.resize(count);
    if (count != std::ssize(ranks))
      return Fault{function,
                   cat("is one of ", count, " ranks, and another is one of ", ranks.size())};
    if (ranks[*rank])
      return Fault{function, cat("is a second function for rank ", *rank)};
    if (function.getFunctionType() != original.getFunctionType() ||
        !function.getBody().hasOneBlock())
      return Fault{function, cat("on rank ", *rank, ": is not one block with the signature of @",
                                 original.getName().str())};
    ranks[*rank] = function;
  }
  if (const auto *absent = llvm::find(ranks, nullptr); absent != ranks.end() || ranks.empty())
    return Fault{original, cat("@", original.getName().str(), " has no function for rank ",
                               absent - ranks.begin())};
  return std::nullopt;
}

void follow(func::FuncOp function, MutableArrayRef<func::FuncOp> ranks, Holdings &holdings) {
  Original original(function, *holdings.statistics);
  Interpreter interpreter(original, holdings);
  holdings.byValue.reserve(ranks.size() * function.front().getOperations().size());
  SmallVector<Operation *> next;
  SmallVector<size_t> effects(ranks.size());
  for (func::FuncOp rank : ranks) {
    next.push_back(&rank.front().front());
    for (auto [local, whole] : llvm::zip(rank.getArguments(), function.getArguments()))
      interpreter.assign(local, {original.everything(whole)});
  }
  while (true) {
    for (auto [rank, op] : llvm::enumerate(next))
      for (; !isCollective(op) && op->getNextNode(); op = op->getNextNode())
        interpreter.run(op, rank, effects[rank]);
    if (std::optional<Fault> fault = checkMeeting(next)) {
      holdings.fault = holdings.fault.value_or(*fault);
      holdings.wouldDeadlock = true;
      return;
    }
    if (!isCollective(next.front()))
      break;
    runCollective(interpreter, next);
    for (Operation *&op : next)
      op = op->getNextNode();
  }
  // The earliest problem on any rank comes first: the others may be only its consequences.
  SmallVector<Value> results;
  for (Operation *op : next)
    llvm::append_range(results, op->getOperands());
  if (std::optional<size_t> cause = interpreter.causeOf(results)) {
    interpreter.blame(*cause);
    return;
  }
  for (auto [rank, op] : llvm::enumerate(next))
    interpreter.finish(op, function.front().getTerminator(), rank, effects[rank]);
}

} // namespace

Holdings deriveHoldings(func::FuncOp original) {
  Holdings holdings;
  SmallVector<func::FuncOp> ranks;
  holdings.fault = checkOriginal(original);
  if (!holdings.fault)
    holdings.fault = findRanks(original, ranks);
  if (!holdings.fault)
    follow(original, ranks, holdings);
  return holdings;
}

} // namespace kerf::verifier
