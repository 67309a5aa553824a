// The ops' folders and canonicalisation patterns.
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Dialect/Kerf/Matrices.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/RegionKindInterface.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace kerf {
namespace {

/// Once sharding has begun, ops stay as they are. The verifier pairs each op of a rank with one of
/// the original, and a reshape that does nothing on a rank's shapes may do something on the whole.
bool isFrozen(Operation *op) {
  auto function = op->getParentOfType<func::FuncOp>();
  // Ops of a graph region may read each other in a circle, and would fold for ever.
  if (!function || mayBeGraphRegion(*op->getParentRegion()))
    return true;
  // Rank functions stand near their original. Searching the module would take quadratic time.
  constexpr int kReach = 32;
  Operation *before = function, *after = function;
  for (int step = 0; step < kReach && function->getBlock(); ++step) {
    for (Operation *near : {before, after})
      if (near && (near->hasAttr(attr::kBlocks) || near->hasAttr(attr::kMesh)))
        return true;
    before = before ? before->getPrevNode() : nullptr;
    after = after ? after->getNextNode() : nullptr;
  }
  return false;
}

/// The first operand, if that has the result's type.
Value unchangedInput(Operation *op) {
  Value input = op->getOperand(0);
  return input.getType() == op->getResult(0).getType() && !isFrozen(op) ? input : nullptr;
}

/// The weight that `op` takes apart, if its parts can be read at load instead.
WeightOp weightToNarrow(Operation *op) {
  auto weight = op->getOperand(0).getDefiningOp<WeightOp>();
  return weight && hasFloats(weight) && !isFrozen(op) ? weight : nullptr;
}

} // namespace

OpFoldResult BroadcastOp::fold(FoldAdaptor) { return unchangedInput(*this); }

OpFoldResult SliceOp::fold(FoldAdaptor) { return unchangedInput(*this); }

OpFoldResult ConcatOp::fold(FoldAdaptor) {
  return getParts().size() == 1 ? unchangedInput(*this) : nullptr;
}

OpFoldResult MapOp::fold(FoldAdaptor) {
  return getFunction() == Function::Convert ? unchangedInput(*this) : nullptr;
}

OpFoldResult ScaleOp::fold(FoldAdaptor) {
  return getFactor().isExactlyValue(1) ? unchangedInput(*this) : nullptr;
}

OpFoldResult TransposeOp::fold(FoldAdaptor) {
  return isIdentityPermutation(getPermutation()) ? unchangedInput(*this) : nullptr;
}

LogicalResult SplitOp::fold(FoldAdaptor, SmallVectorImpl<OpFoldResult> &results) {
  if (Value input = getParts().size() == 1 ? unchangedInput(*this) : nullptr)
    results.emplace_back(input);
  return success(!results.empty());
}

OpFoldResult ReshapeOp::fold(FoldAdaptor) {
  if (Value input = unchangedInput(*this))
    return input;
  auto earlier = getInput().getDefiningOp<ReshapeOp>();
  if (!earlier || isFrozen(*this))
    return nullptr;
  getInputMutable().assign(earlier.getInput());
  return getResult();
}

OpFoldResult UnflattenOp::fold(FoldAdaptor) {
  auto earlier = getInput().getDefiningOp<FlattenOp>();
  // With two dynamic sizes, equal types would not mean equal sizes.
  if (!earlier || earlier.getDim() != getDim() || earlier.getInput().getType() != getType() ||
      !getSizes().empty() || isFrozen(*this))
    return nullptr;
  return earlier.getInput();
}

LogicalResult TransposeOp::canonicalize(TransposeOp op, PatternRewriter &rewriter) {
  auto earlier = op.getInput().getDefiningOp<TransposeOp>();
  if (!earlier || isFrozen(op))
    return failure();
  rewriter.replaceOpWithNewOp<TransposeOp>(
      op, op.getType(), earlier.getInput(),
      applyPermutation(earlier.getPermutation(), op.getPermutation()));
  return success();
}

LogicalResult SliceOp::canonicalize(SliceOp op, PatternRewriter &rewriter) {
  WeightOp weight = weightToNarrow(op);
  if (!weight)
    return failure();
  rewriter.replaceOp(op, narrowMatrix(rewriter, weight, op.getDim(), op.getRanges().getRanges()));
  return success();
}

LogicalResult SplitOp::canonicalize(SplitOp op, PatternRewriter &rewriter) {
  WeightOp weight = weightToNarrow(op);
  if (!weight)
    return failure();
  Range range;
  rewriter.replaceOp(op, llvm::map_to_vector(op.getParts(), [&](Value part) {
                       range = {range.end, range.end + shapeOf(part)[op.getDim()]};
                       return narrowMatrix(rewriter, weight, op.getDim(), range);
                     }));
  return success();
}

LogicalResult LinearOp::canonicalize(LinearOp op, PatternRewriter &rewriter) {
  auto flipped = op.getWeight().getDefiningOp<TransposeOp>();
  if (!flipped || isIdentityPermutation(flipped.getPermutation()) || isFrozen(op))
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getWeightMutable().assign(flipped.getInput());
    op.setTransposed(!op.getTransposed());
  });
  return success();
}

} // namespace kerf
