#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_FUSEKERNELSPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

/// Whether `op` combines two buffers and does nothing else.
bool isPlainBinary(rt::ElementwiseOp op) {
  return op && op.getOther() && isa<rt::BufferType>(op.getOther().getType()) && !op.getFunction() &&
         op.getScale().isExactlyValue(1);
}

void fuseResidual(rt::NormOp norm) {
  auto add = norm.getInput().getDefiningOp<rt::ElementwiseOp>();
  if (!isPlainBinary(add) || add.getMultiply() || norm.getResidual() || norm.getSquares())
    return;
  // The sum may have other users before the norm, so the fused op goes where the sum was.
  OpBuilder builder(add);
  auto fused = rt::NormOp::create(
      builder, norm.getLoc(), add.getType(), add.getType(), add.getInput(), add.getOther(), Value(),
      norm.getAffine(), norm.getSize(), norm.getEpsilon(), norm.getCentered(), norm.getPlusOne());
  norm.getResult().replaceAllUsesWith(fused.getResult());
  add.getResult().replaceAllUsesWith(fused.getSum());
}

void fuseAllReduce(rt::NormOp norm, const DenseSet<Operation *> &feeders) {
  auto alwaysRuns = [&](Operation *op) { return !isa<rt::ProbeOp>(op) && !feeders.contains(op); };
  for (Value term : {norm.getInput(), norm.getResidual()}) {
    auto reduce = norm.getResidual() ? term.getDefiningOp<rt::AllReduceOp>() : nullptr;
    auto isKernel = [&](Operation &op) {
      return !isa<WeightOp, rt::PackOp>(op) && alwaysRuns(&op);
    };
    if (!reduce || llvm::count_if(term.getUsers(), alwaysRuns) != 1 ||
        std::any_of(std::next(reduce->getIterator()), norm->getIterator(), isKernel))
      continue;
    norm.getResidualMutable().assign(term == norm.getInput() ? norm.getResidual()
                                                             : norm.getInput());
    norm.getInputMutable().assign(term);
    reduce.setFused(true);
    return;
  }
}

void fuseActivation(rt::ElementwiseOp binary) {
  if (!isPlainBinary(binary))
    return;
  for (unsigned side : {0, 1}) {
    auto unary = binary->getOperand(side).getDefiningOp<rt::ElementwiseOp>();
    if (!unary || unary.getOther() || !rt::hasOneReader(unary))
      continue;
    binary->setOperands({unary.getInput(), binary->getOperand(1 - side)});
    binary.setFunction(unary.getFunction());
    binary.setScaleAttr(unary.getScaleAttr());
    return;
  }
}

void fuseRotary(rt::AttentionOp attention) {
  auto query = attention.getQuery().getDefiningOp<rt::RotaryOp>();
  auto key = attention.getKey().getDefiningOp<rt::RotaryOp>();
  if (!query || !key || attention.getFrequencies() ||
      query.getProperties() != key.getProperties() ||
      query.getHeadSize() != attention.getHeadSize())
    return;
  attention.getQueryMutable().assign(query.getInput());
  attention.getKeyMutable().assign(key.getInput());
  attention.setFrequenciesAttr(query.getFrequenciesAttr());
  attention.setRotaryScaleAttr(query.getRotaryScaleAttr());
  attention.setLongFrequenciesAttr(query.getLongFrequenciesAttr());
  attention.setLongAfterAttr(query.getLongAfterAttr());
}

struct FuseKernelsPass : impl::FuseKernelsPassBase<FuseKernelsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!rt::isLowered(function))
      return;
    llvm::for_each(function.getOps<rt::NormOp>(), fuseResidual);
    rt::eraseDeadOps(function);
    llvm::for_each(function.getOps<rt::ElementwiseOp>(), fuseActivation);
    llvm::for_each(function.getOps<rt::AttentionOp>(), fuseRotary);
    rt::eraseDeadOps(function);
    DenseSet<Operation *> feeders = rt::findProbeFeeders(function);
    for (auto norm : function.getOps<rt::NormOp>())
      fuseAllReduce(norm, feeders);
  }
};

} // namespace
} // namespace kerf
