// Weights that a module joins and a checkpoint keeps apart, or the other way round.
#include "Patterns.h"

using namespace mlir;

namespace kerf::raising {
namespace {

/// The dimension of the weight that has the output features.
unsigned outDimOf(LinearOp op) { return op.getTransposed(); }
unsigned outDimOf(DispatchOp op) { return op.getOutDim(); }

template <typename ExpertOp>
LogicalResult absorbTranspose(ExpertOp op, PatternRewriter &rewriter) {
  auto flipped = op.getWeight().template getDefiningOp<TransposeOp>();
  if (!flipped || flipped.getPermutation() != ArrayRef<int64_t>{0, 2, 1})
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getWeightMutable().assign(flipped.getInput());
    op.setTransposed(!op.getTransposed());
  });
  return success();
}

/// A matmul with joined weights becomes one for each, so that each is read from its own tensor.
template <typename MatmulLike>
LogicalResult multiplyByParts(MatmulLike op, PatternRewriter &rewriter) {
  auto joined = op.getWeight().template getDefiningOp<ConcatOp>();
  if (!joined || joined.getDim() != outDimOf(op) || !llvm::all_of(joined.getParts(), isStored))
    return failure();
  size_t last = shapeOf(op).size() - 1;
  SmallVector<Value> results;
  Range range;
  for (Value part : joined.getParts()) {
    range = {range.end, range.end + shapeOf(part)[joined.getDim()]};
    SmallVector<Value> operands(op.getOperands());
    operands[1] = part;
    if (std::is_same_v<MatmulLike, LinearOp> && operands.size() > 2)
      operands[2] = SliceOp::create(rewriter, op.getLoc(), operands[2], 0,
                                    RangesAttr::get(op.getContext(), range));
    results.push_back(MatmulLike::create(rewriter, op.getLoc(),
                                         TypeRange(resized(op, last, range.size())), operands,
                                         op.getProperties()));
  }
  rewriter.replaceOpWithNewOp<ConcatOp>(op, results, last);
  return success();
}

LogicalResult cancelSplitOfConcat(SplitOp op, PatternRewriter &rewriter) {
  auto joined = op.getInput().getDefiningOp<ConcatOp>();
  if (!joined || joined.getDim() != op.getDim() ||
      !llvm::equal(joined.getOperandTypes(), op.getResultTypes()))
    return failure();
  rewriter.replaceOp(op, joined.getParts());
  return success();
}

LogicalResult cancelSliceOfConcat(SliceOp op, PatternRewriter &rewriter) {
  auto joined = op.getInput().getDefiningOp<ConcatOp>();
  if (!joined || joined.getDim() != op.getDim())
    return failure();
  Range range;
  for (Value part : joined.getParts()) {
    range = {range.end, range.end + shapeOf(part)[op.getDim()]};
    if (op.getRanges().getRanges() == ArrayRef(range)) {
      rewriter.replaceOp(op, part);
      return success();
    }
  }
  return failure();
}

} // namespace

void addWeightPatterns(RewritePatternSet &patterns) {
  patterns.add(absorbTranspose<DispatchOp>).add(absorbTranspose<CombineOp>);
  patterns.add(multiplyByParts<LinearOp>).add(multiplyByParts<DispatchOp>);
  patterns.add(cancelSplitOfConcat).add(cancelSliceOfConcat);
}

} // namespace kerf::raising
