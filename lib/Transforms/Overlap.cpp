#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/IR/Threading.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_OVERLAPPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// Lowering needs the ops that see all tokens to stay between the same collectives on all ranks.
bool mayWait(Operation *op) { return isPure(op) && !needsAllTokens(op); }

/// Holds back the awaits, and all that depends on them, until an op that cannot wait needs one.
void awaitLate(func::FuncOp function) {
  llvm::SetVector<Operation *> held;
  auto isHeld = [&](Value value) { return held.contains(value.getDefiningOp()); };
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(function.getOps()))) {
    bool depends = llvm::any_of(op->getOperands(), isHeld);
    if (depends && mayWait(op))
      held.insert(op);
    else if (depends || isa<func::ReturnOp>(op))
      for (Operation *earlier : held.takeVector())
        earlier->moveBefore(op);
    if (!isa<CollectiveOpInterface>(op) || llvm::any_of(op->getUsers(), llvm::IsaPred<AwaitOp>))
      continue;
    OpBuilder builder(op->getNextNode());
    auto await = AwaitOp::create(builder, op->getLoc(), op->getResult(0));
    op->getResult(0).replaceAllUsesExcept(await, await);
    held.insert(await);
  }
}

struct OverlapPass : impl::OverlapPassBase<OverlapPass> {
  void runOnOperation() override {
    for (auto original : getOperation().getOps<func::FuncOp>()) {
      if (!isOriginal(original))
        continue;
      SmallVector<func::FuncOp> ranks = getRankFunctions(original);
      llvm::erase_if(ranks, [](func::FuncOp rank) {
        return !rank || rank.isExternal() || rank.getOps<CollectiveOpInterface>().empty();
      });
      if (ranks.empty() || !isLanguageModel(original))
        emitRemark(original.getLoc())
            << "overlap is ignored, since it needs a language model whose ranks have collectives";
      else
        parallelForEach(&getContext(), ranks, awaitLate);
    }
  }
};

} // namespace
} // namespace kerf
