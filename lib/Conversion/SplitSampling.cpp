#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SPLITSAMPLINGPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

/// The candidates of a distributed argmax hold token ids as f32.
constexpr int64_t kMostTokens = 1 << 24;

/// The rank's last collective, if that gathers the logits, and the ops from there to its result.
/// Otherwise nothing.
SmallVector<Operation *> findGathering(func::FuncOp rank) {
  SmallVector<Operation *> ops;
  for (Value value = rank.front().getTerminator()->getOperand(0);
       ops.empty() || !isa<rt::AllGatherOp>(ops.front()); value = ops.front()->getOperand(0)) {
    Operation *op = value.getDefiningOp();
    bool isUnary = isa<rt::ElementwiseOp, rt::AwaitOp>(op) && op->getNumOperands() == 1;
    if (!(isUnary || isa<rt::AllGatherOp>(op)) || !rt::hasOneReader(value) ||
        op->hasAttr(rt::kOnly))
      return {};
    ops.insert(ops.begin(), op);
  }
  auto gather = cast<rt::AllGatherOp>(ops.front());
  rt::BufferType type = gather.getResult().getType();
  bool isLast =
      llvm::none_of(llvm::make_range(std::next(gather->getIterator()), rank.front().end()),
                    [](Operation &op) { return rt::isCollective(&op); });
  if (!isLast || gather.getAxis() != "tp" || !type.getOutputs() || type.getWidth() > kMostTokens)
    return {};
  return ops;
}

void addDistributedArgmax(func::FuncOp function, ArrayRef<Operation *> gathering) {
  auto gather = cast<rt::AllGatherOp>(gathering.front());
  ArrayRef<int64_t> counts = gather.getCounts();
  int64_t rank = getRank(function).value_or(0) % std::ssize(counts);
  ImplicitLocOpBuilder builder(gather.getLoc(), function.front().getTerminator());
  auto markGreedy = [&](Operation *op) {
    op->setDiscardableAttr(rt::kOnly, builder.getStringAttr("greedy"));
    return op->getResult(0);
  };
  Value logits = gather.getInput();
  for (Operation *op : gathering) {
    op->setDiscardableAttr(rt::kOnly, builder.getStringAttr("logits"));
    // A soft cap keeps the order of the logits, but its rounding can make new ties.
    if (isa<rt::ElementwiseOp>(op)) {
      Operation *own = builder.clone(*op);
      own->setOperand(0, logits);
      own->getResult(0).setType(logits.getType());
      logits = markGreedy(own);
    }
  }
  auto candidates = rt::BufferType::get(builder.getContext(), 2 * std::ssize(counts),
                                        builder.getF32Type(), true, rt::Share::Whole);
  Value own = markGreedy(rt::LocalArgmaxOp::create(builder, candidates, logits,
                                                   llvm::sum_of(counts.take_front(rank)), rank));
  markGreedy(rt::AllReduceOp::create(builder, candidates, own));
}

struct SplitSamplingPass : impl::SplitSamplingPassBase<SplitSamplingPass> {
  void runOnOperation() override {
    llvm::MapVector<Attribute, SmallVector<func::FuncOp>> lastStages;
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (rt::isLowered(function) && getRank(function) && function.getNumResults() == 1)
        lastStages[function->getAttr(attr::kOriginal)].push_back(function);
    // The ranks of IR that was sharded by hand may end differently, and must still agree.
    for (ArrayRef<func::FuncOp> ranks : llvm::make_second_range(lastStages)) {
      auto gatherings = llvm::map_to_vector(ranks, findGathering);
      if (llvm::none_of(gatherings, [](ArrayRef<Operation *> ops) { return ops.empty(); }))
        for (auto [rank, gathering] : llvm::zip(ranks, gatherings))
          addDistributedArgmax(rank, gathering);
    }
  }
};

} // namespace
} // namespace kerf
