#include "Collectives.h"

#include "format/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// The type that is the same on all ranks.
Type wholeType(Operation *op) {
  return isa<AllGatherOp>(op) ? op->getResult(0).getType() : op->getOperand(0).getType();
}

std::string describeCall(Operation *op) {
  if (!isCollective(op))
    return "returns";
  std::string text;
  llvm::raw_string_ostream out(text);
  out << "issues " << op->getName().stripDialect() << " of " << wholeType(op);
  if (!isa<AllReduceOp>(op)) {
    out << " along dim " << op->getAttrOfType<IntegerAttr>("dim").getInt() << " with counts ";
    llvm::interleaveComma(op->getAttrOfType<DenseI64ArrayAttr>("counts").asArrayRef(), out);
  }
  return text + " (" + getDisplayName(op) + ")";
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
  Combination(Interpreter &interpreter, ArrayRef<Operation *> ops)
      : interpreter(interpreter), ops(ops) {}

  /// Returns the rank whose operand does not go with the earlier ones', if any.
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
    const char *earlier = rank == 1 ? "rank 0 has" : "the ranks before it have";
    if (own && own->box == sofar.box && !isa<AllGatherOp>(ops[0]))
      return cat("adds ",
                 interpreter.original.describeTerms(sofar.of, own->terms.within(sofar.terms)),
                 ", which ", earlier, " added already");
    return cat("brings ", Original::describe(own ? *own : interpreter.known[operand].front()),
               ", but ", earlier, " ", Original::describe(sofar));
  }

  const HoldingList &result() const { return combined; }

private:
  std::optional<Holding> extend(const Holding &sofar, size_t rank) const {
    auto gather = dyn_cast<AllGatherOp>(ops[0]);
    for (const Holding &own : interpreter.known[ops[rank]->getOperand(0)])
      if (own.of == sofar.of)
        if (auto both = gather ? join(sofar, own, gather.getDim()) : addTerms(sofar, own))
          return both;
    return std::nullopt;
  }

  Interpreter &interpreter;
  ArrayRef<Operation *> ops;
  HoldingList combined;
};

} // namespace

bool isCollective(Operation *op) { return isa<AllReduceOp, AllGatherOp, ReduceScatterOp>(op); }

std::optional<Fault> checkMeeting(ArrayRef<Operation *> ops) {
  Operation *first = ops.front();
  for (auto [rank, op] : llvm::enumerate(ops)) {
    auto collective = dyn_cast<CollectiveOpInterface>(op);
    if (collective && collective.getAxis() != "tp")
      return Fault{
          op, cat("on rank ", rank, ": the mesh has no axis '", collective.getAxis().str(), "'")};
    bool meets = op->getName() == first->getName();
    if (meets && collective)
      meets = wholeType(op) == wholeType(first) && op->getAttr("dim") == first->getAttr("dim") &&
              op->getAttr("counts") == first->getAttr("counts");
    if (!meets)
      return Fault{op, cat("on rank ", rank, ": ", describeCall(op), " while rank 0 ",
                           describeCall(first), ", so the ranks would deadlock")};
  }
  return std::nullopt;
}

void runCollective(Interpreter &interpreter, ArrayRef<Operation *> ops) {
  auto operands = llvm::map_to_vector(ops, [](Operation *op) { return op->getOperand(0); });
  std::optional<size_t> cause = interpreter.causeOf(operands);
  Combination combination(interpreter, ops);
  if (!cause && combination.run()) {
    interpreter.deepen(operands);
    // Even if nothing reads the result: unlike values may have unlike dynamic sizes.
    if (std::optional<size_t> odd = combination.run())
      interpreter.blame(
          cause.emplace(interpreter.note(ops[*odd], *odd, combination.explain(*odd))));
  }

  int64_t end = 0;
  for (auto [rank, op] : llvm::enumerate(ops)) {
    HoldingList holdings = combination.result();
    if (auto scatter = dyn_cast<ReduceScatterOp>(op)) {
      int64_t begin = std::exchange(end, end + scatter.getCounts()[rank]);
      for (Holding &holding : holdings)
        holding.box[scatter.getDim()] = holding.box[scatter.getDim()].at({begin, end});
    }
    if (cause)
      interpreter.spoil(op->getResults(), *cause);
    else
      interpreter.assign(op->getResult(0), std::move(holdings));
  }
}

} // namespace kerf::verifier
