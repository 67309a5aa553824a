#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SELECTOUTPUTSPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

rt::BufferType forOutputs(Type type) {
  auto buffer = cast<rt::BufferType>(type);
  return rt::BufferType::get(type.getContext(), buffer.getWidth(), buffer.getElementType(), true,
                             buffer.getShare());
}

/// An op on buffers needs every token unless it says otherwise. The merge counts as part of its
/// attention, so that a trace has the same rows on every mesh.
bool needsAllRows(Operation &op) {
  auto isBuffer = llvm::IsaPred<rt::BufferType>;
  if (llvm::none_of(op.getOperandTypes(), isBuffer) && llvm::none_of(op.getResultTypes(), isBuffer))
    return false;
  if (isa<rt::ScatterRowsOp>(op) && op.getOperand(0).getDefiningOp<rt::AttentionMergeOp>())
    return true;
  return !op.hasTrait<rt::RowWise>() && !isa<func::ReturnOp>(op);
}

/// A rank cannot pick the outputs of other replicas, so work that has begun on their tokens goes on
/// with all of them.
Operation *afterOtherReplicas(Operation *last) {
  for (Operation *op = last->getNextNode(); op; op = op->getNextNode())
    for (Value operand : op->getOperands())
      if (auto type = dyn_cast<rt::BufferType>(operand.getType());
          type && type.getShare() == rt::Share::AllReplicas &&
          !last->isBeforeInBlock(operand.getDefiningOp()))
        last = op;
  return last;
}

/// Its probes must record the same rows as where that linear is a kernel of its own.
bool comesFromFusedLinear(Value value, Operation *last) {
  auto attention = dyn_cast<rt::AttentionOp>(last);
  return attention && !attention.getLinears().empty() &&
         rt::getUnderlyingBuffer(value).first == attention.getResult();
}

struct SelectOutputsPass : impl::SelectOutputsPassBase<SelectOutputsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!rt::isLowered(function) || function->hasAttr(rt::kSizes))
      return;
    Block &body = function.front();
    auto backwards = llvm::reverse(body);
    auto found = llvm::find_if(backwards, needsAllRows);
    if (found == backwards.end())
      return;
    Operation *last = afterOtherReplicas(&*found);

    OpBuilder builder(&getContext());
    DenseMap<Value, Value> selected;
    for (Operation &op : llvm::make_range(std::next(last->getIterator()), body.end())) {
      if (auto await = dyn_cast<rt::AwaitOp>(op)) {
        await.getResult().setType(await.getInput().getType());
        continue;
      }
      builder.setInsertionPoint(&op);
      for (OpOperand &operand : op.getOpOperands()) {
        auto type = dyn_cast<rt::BufferType>(operand.get().getType());
        if (!type || type.getOutputs() || isa<rt::SelectOutputsOp>(op) ||
            (isa<rt::ProbeOp>(op) && !comesFromFusedLinear(operand.get(), last)))
          continue;
        Value &rows = selected[operand.get()];
        if (!rows)
          rows = rt::SelectOutputsOp::create(builder, operand.get().getLoc(), forOutputs(type),
                                             operand.get());
        operand.set(rows);
      }
      for (Value result : op.getResults())
        if (isa<rt::BufferType>(result.getType()))
          result.setType(forOutputs(result.getType()));
    }
    function.setType(builder.getFunctionType({}, body.getTerminator()->getOperandTypes()));
  }
};

} // namespace
} // namespace kerf
