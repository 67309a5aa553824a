#include "format/Target.h"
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

/// One that is probed stays, for traced runs.
void eraseIfUnused(Operation *op) {
  if (op->use_empty())
    op->erase();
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
  norm.erase();
  add.erase();
}

/// The ops that only probes need.
using Feeders = DenseSet<Operation *>;

bool alwaysRuns(Operation *op, const Feeders &feeders) {
  return !isa<rt::ProbeOp>(op) && !feeders.contains(op);
}

/// Whether no kernel runs between the two.
bool areAdjacent(Operation *first, Operation *second, const Feeders &feeders) {
  return std::none_of(std::next(first->getIterator()), second->getIterator(), [&](Operation &op) {
    return !isa<WeightOp, rt::PackOp>(op) && alwaysRuns(&op, feeders);
  });
}

void fuseAllReduce(rt::NormOp norm, const Feeders &feeders) {
  auto isReader = [&](Operation *op) { return alwaysRuns(op, feeders); };
  for (Value term : {norm.getInput(), norm.getResidual()}) {
    auto reduce = norm.getResidual() ? term.getDefiningOp<rt::AllReduceOp>() : nullptr;
    if (!reduce || llvm::count_if(term.getUsers(), isReader) != 1 ||
        !areAdjacent(reduce, norm, feeders))
      continue;
    norm.getResidualMutable().assign(term == norm.getInput() ? norm.getResidual()
                                                             : norm.getInput());
    norm.getInputMutable().assign(term);
    reduce.setFused(true);
    return;
  }
}

void fuseLinear(Operation *producer, const Feeders &feeders) {
  for (Operation *user : producer->getResult(0).getUsers())
    if (auto linear = dyn_cast<rt::LinearOp>(user);
        linear && alwaysRuns(linear, feeders) && areAdjacent(producer, linear, feeders))
      linear.setFused(true);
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
    eraseIfUnused(unary);
    return;
  }
}

void fuseRotary(rt::AttentionOp attention) {
  auto query = attention.getQuery().getDefiningOp<rt::RotaryOp>();
  auto key = attention.getKey().getDefiningOp<rt::RotaryOp>();
  // Along cp, the keys have other rows than the queries.
  if (!query || !key || attention.getFrequencies() || attention.getReuses() ||
      attention.getLatent() || attention.getValueSize() != attention.getHeadSize() ||
      query.getType().getShare() != key.getType().getShare() ||
      query.getProperties() != key.getProperties() ||
      query.getHeadSize() != attention.getHeadSize())
    return;
  attention.getQueryMutable().assign(query.getInput());
  attention.getKeyMutable().assign(key.getInput());
  attention.setFrequenciesAttr(query.getFrequenciesAttr());
  attention.setRotaryScaleAttr(query.getRotaryScaleAttr());
  attention.setLongFrequenciesAttr(query.getLongFrequenciesAttr());
  attention.setLongAfterAttr(query.getLongAfterAttr());
  attention.setInterleaved(query.getInterleaved());
  if (key != query)
    eraseIfUnused(key);
  eraseIfUnused(query);
}

struct FuseKernelsPass : impl::FuseKernelsPassBase<FuseKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    std::optional<Target> parsed = parseTarget(target.getValue());
    if (!parsed) {
      emitError(function.getLoc()) << "target '" << target << "' is not cpu or cuda";
      signalPassFailure();
      return;
    }
    if (!rt::isLowered(function))
      return;
    llvm::for_each(llvm::to_vector(function.getOps<rt::NormOp>()), fuseResidual);
    // These two skip a rounding, and whether they apply can depend on the mesh.
    if (!function->hasAttr(attr::kReproducible)) {
      for (Operation &op : function.front()) {
        if (auto binary = dyn_cast<rt::ElementwiseOp>(op))
          fuseActivation(binary);
        else if (auto attention = dyn_cast<rt::AttentionOp>(op))
          fuseRotary(attention);
      }
    }
    Feeders feeders = rt::findProbeFeeders(function);
    for (Operation &op : function.front()) {
      if (auto norm = dyn_cast<rt::NormOp>(op))
        fuseAllReduce(norm, feeders);
      if (parsed == Target::Cpu && isa<rt::NormOp, rt::ElementwiseOp>(op))
        fuseLinear(&op, feeders);
    }
  }
};

} // namespace
} // namespace kerf
