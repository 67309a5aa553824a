#include "Collectives.h"

#include "kerf/Verify/Batch.h"

#include "support/Error.h"

#include "mlir/IR/Threading.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

std::optional<Fault> checkOriginal(func::FuncOp original) {
  if (!original.getBody().hasOneBlock())
    return Fault{original, "has several blocks, and only a function of one can be verified"};
  std::optional<Fault> fault;
  original.walk([&](Operation *op) {
    if (meetsOthers(op) || isa<ShareOp>(op))
      fault = {op, "is in a function for one device, where it has no ranks to meet"};
    if (isa<SumSquaresOp, RmsScaleOp, GroupSquaresOp, GroupScaleOp>(op))
      fault = {op, "is half of a split norm, and a function for one device has kerf.rms_norm"};
  });
  return fault;
}

/// Fills `ranks` with exactly one function of the original's form for each rank.
std::optional<Fault> findRanks(func::FuncOp original, SmallVector<func::FuncOp> &ranks) {
  Mesh mesh;
  for (auto function : original->getBlock()->getOps<func::FuncOp>()) {
    std::optional<int64_t> rank = getRank(function);
    if (!rank || function->getAttr(attr::kOriginal) != SymbolRefAttr::get(original))
      continue;
    Mesh own = getMesh(function).value_or(Mesh());
    mesh = ranks.empty() ? own : mesh;
    ranks.resize(mesh.ranks());
    if (own.ranks() != mesh.ranks())
      return Fault{function,
                   cat("is one of ", own.ranks(), " ranks, and another is one of ", mesh.ranks())};
    if (own != mesh)
      return Fault{function, cat("has the mesh ", own.str(), ", and another has ", mesh.str())};
    if (mesh[MeshAxis::Cp] * mesh[MeshAxis::Pp] > 1 && !hasLanguageModelSignature(original))
      return Fault{function, cat("has the mesh ", own.str(), ", which needs a language model")};
    if (*rank == 0 && mesh[MeshAxis::Dp] > 1 && !isLanguageModel(original))
      if (std::string problem = findBatch(original).problem; !problem.empty())
        return Fault{function, cat("has the mesh ", own.str(), ", which ", problem)};
    if (ranks[*rank])
      return Fault{function, cat("is a second function for rank ", *rank)};
    bool returns = mesh.isLast(static_cast<int>(*rank), MeshAxis::Pp);
    if (function.getArgumentTypes() != original.getArgumentTypes() ||
        function.getResultTypes() != (returns ? original.getResultTypes() : ArrayRef<Type>()) ||
        !function.getBody().hasOneBlock())
      return Fault{function, cat("on rank ", *rank, ": is not one block with the signature of @",
                                 original.getName().str(), returns ? "" : " without its result")};
    ranks[*rank] = function;
  }
  if (const auto *absent = llvm::find(ranks, nullptr); absent != ranks.end() || ranks.empty())
    return Fault{original, cat("@", original.getName().str(), " has no function for rank ",
                               absent - ranks.begin())};
  return std::nullopt;
}

/// Replicas that never meet, and have the same ops as the first, are right if that one is.
bool areReplicasAlike(ArrayRef<func::FuncOp> ranks, size_t inOne) {
  for (func::FuncOp rank : ranks.take_front(inOne))
    for (auto collective : rank.getOps<CollectiveOpInterface>())
      if (collective.getAxis() == StringRef(nameOf(MeshAxis::Dp)))
        return false;
  return succeeded(
      failableParallelForEachN(ranks.front()->getContext(), inOne, ranks.size(), [&](size_t rank) {
        return success(OperationEquivalence::isRegionEquivalentTo(
            &ranks[rank]->getRegion(0), &ranks[rank % inOne]->getRegion(0),
            OperationEquivalence::IgnoreLocations));
      }));
}

/// Runs each rank up to its next meeting, and each meeting once all its ranks are there.
class Walk {
public:
  Walk(func::FuncOp function, MutableArrayRef<func::FuncOp> ranks, Holdings &holdings)
      : function(function), holdings(holdings), mesh(getMesh(ranks.front()).value_or(Mesh())),
        original(function, holdings), interpreter(original, holdings, mesh), effects(ranks.size()) {
    for (func::FuncOp rank : ranks) {
      next.push_back(&rank.front().front());
      for (auto [local, whole] : llvm::zip(rank.getArguments(), function.getArguments()))
        interpreter.assign(local, {original.everything(whole)});
    }
  }

  void run() {
    for (bool hasMet = true; hasMet;) {
      for (auto [rank, op] : llvm::enumerate(next))
        for (; !meetsOthers(op) && op->getNextNode(); op = op->getNextNode())
          interpreter.run(op, rank, effects[rank]);
      hasMet = false;
      for (size_t rank : llvm::seq(next.size()))
        hasMet |= meetFrom(rank);
    }
    if (std::optional<Fault> fault = findDeadlock()) {
      holdings.fault = holdings.fault.value_or(*fault);
      holdings.wouldDeadlock = true;
      return;
    }
    finish();
  }

private:
  /// The axis of a rank's next op, if that is a meeting which the mesh allows.
  std::optional<MeshAxis> axisOf(size_t rank) const {
    if (auto collective = dyn_cast<CollectiveOpInterface>(next[rank]))
      return interpreter.tokens.findAxis(collective.getAxis());
    int stage = mesh.indexOf(static_cast<int>(rank), MeshAxis::Pp);
    bool hasPartner = isa<SendOp>(next[rank]) ? stage + 1 < mesh[MeshAxis::Pp]
                                              : isa<ReceiveOp>(next[rank]) && stage > 0;
    return hasPartner ? std::optional(MeshAxis::Pp) : std::nullopt;
  }

  /// The next ops of the ranks that `rank` is waiting for, and its own.
  SmallVector<Call> callsAround(size_t rank, MeshAxis axis) const {
    SmallVector<Call> calls;
    auto self = static_cast<int>(rank);
    int sender = isa<ReceiveOp>(next[rank]) ? self - mesh.stride(axis) : self;
    for (size_t member : isa<SendOp, ReceiveOp>(next[rank])
                             ? std::vector{sender, sender + mesh.stride(axis)}
                             : mesh.groupOf(self, axis))
      calls.push_back({member, next[member]});
    return calls;
  }

  /// Runs the meeting of which `rank` is the first, if all are there.
  bool meetFrom(size_t rank) {
    std::optional<MeshAxis> axis = axisOf(rank);
    if (!axis || isa<ReceiveOp>(next[rank]) ||
        (!isa<SendOp>(next[rank]) && mesh.indexOf(static_cast<int>(rank), *axis) > 0))
      return false;
    SmallVector<Call> calls = callsAround(rank, *axis);
    if (!llvm::all_of(calls, [&](Call call) { return axisOf(call.rank) == axis; }) ||
        checkMeeting(interpreter.tokens, calls))
      return false;
    runMeeting(interpreter, calls);
    for (Call call : calls)
      next[call.rank] = call.op->getNextNode();
    return true;
  }

  /// A stage that waits for another is the cause only if no collective is.
  std::optional<Fault> findDeadlock() const {
    for (auto [rank, op] : llvm::enumerate(next)) {
      auto collective = dyn_cast<CollectiveOpInterface>(op);
      if (meetsOthers(op) && !axisOf(rank))
        return Fault{op, cat("on rank ", rank, ": the mesh has no ",
                             collective ? cat("axis '", collective.getAxis().str(), "'")
                                        : "stage at the other end")};
    }
    for (bool ofStages : {false, true})
      for (auto [rank, op] : llvm::enumerate(next))
        if (std::optional<MeshAxis> axis = axisOf(rank);
            axis && isa<SendOp, ReceiveOp>(op) == ofStages)
          if (std::optional<Fault> fault =
                  checkMeeting(interpreter.tokens, callsAround(rank, *axis)))
            return fault;
    const auto *stuck = llvm::find_if(next, meetsOthers);
    if (stuck == next.end())
      return std::nullopt;
    return Fault{*stuck, cat("on rank ", stuck - next.begin(), ": ", describeCall(*stuck),
                             ", which no other rank meets")};
  }

  void finish() {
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

  func::FuncOp function;
  Holdings &holdings;
  Mesh mesh;
  Original original;
  Interpreter interpreter;
  SmallVector<Operation *> next;
  SmallVector<size_t> effects;
};

} // namespace

Holdings deriveHoldings(func::FuncOp original, Replicas replicas) {
  Holdings holdings;
  SmallVector<func::FuncOp> ranks;
  holdings.fault = checkOriginal(original);
  if (!holdings.fault)
    holdings.fault = findRanks(original, ranks);
  if (holdings.fault)
    return holdings;
  size_t inOne = getMesh(ranks.front()).value_or(Mesh()).stride(MeshAxis::Dp);
  holdings.skipsReplicas =
      replicas == Replicas::Distinct && inOne < ranks.size() && areReplicasAlike(ranks, inOne);
  if (holdings.skipsReplicas)
    ranks.resize(inOne);
  Walk(original, ranks, holdings).run();
  return holdings;
}

} // namespace kerf::verifier
