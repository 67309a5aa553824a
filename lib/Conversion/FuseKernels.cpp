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

/// Returns the norm, or the one that takes its place.
rt::NormOp fuseResidual(rt::NormOp norm) {
  auto add = norm.getInput().getDefiningOp<rt::ElementwiseOp>();
  if (!isPlainBinary(add) || add.getMultiply() || norm.getResidual() || norm.getSquares())
    return norm;
  // The sum may have other users before the norm, so the fused op goes where the sum was.
  OpBuilder builder(add);
  auto fused = rt::NormOp::create(
      builder, norm.getLoc(), add.getType(), add.getType(), add.getInput(), add.getOther(), Value(),
      norm.getAffine(), norm.getSize(), norm.getEpsilon(), norm.getCentered(), norm.getPlusOne());
  norm.getResult().replaceAllUsesWith(fused.getResult());
  add.getResult().replaceAllUsesWith(fused.getSum());
  norm.erase();
  add.erase();
  return fused;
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
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!rt::isLowered(function))
      return;
    // A deep model's ops do not fit in the cache, so each walk over them counts.
    auto norms = llvm::to_vector(function.getOps<rt::NormOp>());
    llvm::transform(norms, norms.begin(), fuseResidual);
    // These two skip a rounding, and whether they apply can depend on the mesh.
    if (!function->hasAttr(attr::kReproducible)) {
      for (Operation &op : function.front()) {
        if (auto binary = dyn_cast<rt::ElementwiseOp>(op))
          fuseActivation(binary);
        else if (auto attention = dyn_cast<rt::AttentionOp>(op))
          fuseRotary(attention);
      }
    }
    DenseSet<Operation *> feeders = rt::findProbeFeeders(function);
    for (rt::NormOp norm : norms)
      fuseAllReduce(norm, feeders);
  }
};

} // namespace
} // namespace kerf
