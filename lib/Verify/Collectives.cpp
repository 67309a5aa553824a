#include "Collectives.h"

#include "support/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// The type that is the same on all ranks.
Type wholeType(Operation *op) {
  return isa<AllGatherOp, ReceiveOp>(op) ? op->getResult(0).getType() : op->getOperand(0).getType();
}

/// Whether the ranks' operands are different tokens or keys of the same elements and terms.
bool bringsTheSame(Operation *op) {
  auto gather = dyn_cast<AllGatherOp>(op);
  return isa<MergeAttentionOp>(op) || (gather && gather.getCounts().empty());
}

bool canMeet(const Tokens &tokens, Operation *op, Operation *first) {
  if (op->hasAttr(attr::kBackward) != first->hasAttr(attr::kBackward))
    return false;
  if (auto receive = dyn_cast<ReceiveOp>(op); receive && isa<SendOp>(first)) {
    Tokens::Axes sent = tokens.of(first->getOperand(0));
    return wholeType(op) == wholeType(first) &&
           receive.getStripe() == (sent & Tokens::only(MeshAxis::Cp)).any() &&
           receive.getRun() == (sent & Tokens::only(MeshAxis::Tp)).any();
  }
  auto collective = dyn_cast<CollectiveOpInterface>(op);
  return collective && op->getName() == first->getName() &&
         collective.getAxis() == cast<CollectiveOpInterface>(first).getAxis() &&
         wholeType(op) == wholeType(first) && op->getAttr("dim") == first->getAttr("dim") &&
         op->getAttr("counts") == first->getAttr("counts") &&
         tokens.of(op->getOperand(0)) == tokens.of(first->getOperand(0));
}

std::optional<Holding> join(Holding gathered, const Holding &next, uint64_t dim) {
  Indices along = std::exchange(gathered.box[dim], next.box[dim]);
  if (gathered != next)
    return std::nullopt;
  along.append(next.box[dim]);
  gathered.box[dim] = along;
  return gathered;
}

/// Sums or joins what the ranks hold, in rank order.
class Combination {
public:
  Combination(Interpreter &interpreter, ArrayRef<Operation *> ops, size_t firstRank)
      : interpreter(interpreter), ops(ops), firstRank(firstRank) {}

  /// Returns the index of the op whose operand does not go with the earlier ones', if any.
  std::optional<size_t> run() {
    combined = HoldingList(interpreter.known[ops[0]->getOperand(0)]);
    for (size_t rank : llvm::seq<size_t>(1, ops.size())) {
      HoldingList next;
      for (const Holding &sofar : combined)
        if (std::optional<Holding> both = extend(sofar, rank))
          addOnce(next, *both);
      if (next.empty())
        return rank;
      combined = std::move(next);
    }
    return std::nullopt;
  }

  std::string explain(size_t rank) const {
    Value operand = ops[rank]->getOperand(0);
    const Holding &sofar = combined.front(), *own = interpreter.find(operand, sofar.of);
    std::string earlier = rank == 1 ? cat("rank ", firstRank, " has") : "the ranks before it have";
    if (own && own->box == sofar.box && isa<AllReduceOp, ReduceScatterOp>(ops[0]))
      return cat("adds ",
                 interpreter.original.describeTerms(sofar.of, own->terms.within(sofar.terms)),
                 ", which ", earlier, " added already");
    return cat("brings ", Original::describe(own ? *own : interpreter.known[operand].front()),
               ", but ", earlier, " ", Original::describe(sofar));
  }

  const HoldingList &result() const { return combined; }

private:
  std::optional<Holding> extend(const Holding &sofar, size_t rank) const {
    if (bringsTheSame(ops[0]))
      return llvm::is_contained(interpreter.known[ops[rank]->getOperand(0)], sofar)
                 ? std::optional(sofar)
                 : std::nullopt;
    auto gather = dyn_cast<AllGatherOp>(ops[0]);
    for (const Holding &own : interpreter.known[ops[rank]->getOperand(0)])
      if (own.of == sofar.of)
        if (auto both = gather ? join(sofar, own, gather.getDim()) : addTerms(sofar, own))
          return both;
    return std::nullopt;
  }

  Interpreter &interpreter;
  ArrayRef<Operation *> ops;
  size_t firstRank;
  HoldingList combined;
};

} // namespace

bool meetsOthers(Operation *op) { return isa<CollectiveOpInterface, SendOp, ReceiveOp>(op); }

std::string describeCall(Operation *op) {
  if (!meetsOthers(op))
    return "returns";
  std::string text;
  llvm::raw_string_ostream out(text);
  out << "issues " << op->getName().stripDialect() << " of " << wholeType(op);
  if (auto counts = op->getAttrOfType<DenseI64ArrayAttr>("counts"); counts && !counts.empty()) {
    out << " along dim " << op->getAttrOfType<IntegerAttr>("dim").getInt() << " with counts ";
    llvm::interleaveComma(counts.asArrayRef(), out);
  }
  if (auto collective = dyn_cast<CollectiveOpInterface>(op);
      collective && collective.getAxis() != "tp")
    out << " over " << collective.getAxis();
  if (op->hasAttr(attr::kBackward))
    out << " with a backward pass";
  return text + " (" + getDisplayName(op) + ")";
}

std::optional<Fault> checkMeeting(const Tokens &tokens, ArrayRef<Call> calls) {
  auto describe = [&](Operation *op) {
    Tokens::Axes axes = meetsOthers(op) && op->getNumOperands() ? tokens.of(op->getOperand(0)) : 0;
    return describeCall(op) + (axes.any() ? " with " + Tokens::describe(axes) : "");
  };
  auto [firstRank, first] = calls.front();
  for (auto [rank, op] : calls.drop_front())
    if (!canMeet(tokens, op, first) && (meetsOthers(op) || meetsOthers(first)))
      return Fault{op, cat("on rank ", rank, ": ", describe(op), " while rank ", firstRank, " ",
                           describe(first), ", so the ranks would deadlock")};
  return std::nullopt;
}

void runMeeting(Interpreter &interpreter, ArrayRef<Call> calls) {
  auto ops = llvm::map_to_vector(calls, [](Call call) { return call.op; });
  if (isa<SendOp>(ops[0])) {
    interpreter.copy(ops[0]->getOperand(0), ops[1]->getResult(0));
    interpreter.tokens.set(ops[1]->getResults(), interpreter.tokens.of(ops[0]->getOperand(0)));
    return;
  }
  auto operands = llvm::map_to_vector(ops, [](Operation *op) { return op->getOperand(0); });
  std::optional<size_t> cause = interpreter.causeOf(operands);
  for (auto [rank, op] : calls) {
    if (std::string problem = interpreter.tokens.run(op); !problem.empty()) {
      interpreter.blame(cause ? *cause : cause.emplace(interpreter.note(op, rank, problem)));
      interpreter.known.wouldDeadlock = true;
    }
  }
  Combination combination(interpreter, ops, calls.front().rank);
  if (!cause && combination.run()) {
    interpreter.deepen(operands);
    // Even if nothing reads the result: unlike values may have unlike dynamic sizes.
    if (std::optional<size_t> odd = combination.run())
      interpreter.blame(
          cause.emplace(interpreter.note(ops[*odd], calls[*odd].rank, combination.explain(*odd))));
  }

  int64_t end = 0;
  for (auto [rank, op] : llvm::enumerate(ops)) {
    HoldingList holdings = combination.result();
    if (auto scatter = dyn_cast<ReduceScatterOp>(op); scatter && !scatter.getCounts().empty()) {
      int64_t begin = std::exchange(end, end + scatter.getCounts()[rank]);
      for (Holding &holding : holdings)
        holding.box[scatter.getDim()] = holding.box[scatter.getDim()].at({begin, end});
    }
    if (cause)
      interpreter.poison(op->getResults(), *cause);
    else
      interpreter.assign(op->getResult(0), std::move(holdings));
  }
}

} // namespace kerf::verifier
