// Weights that a module joins and a checkpoint keeps apart, or the other way round.
#include "Patterns.h"

#include "kerf/Dialect/Kerf/Matrices.h"

using namespace mlir;

namespace kerf::raising {
namespace {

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

/// Whether each part is one head's, as joinLoopsOverHeads leaves them. A linear for each would hide
/// that the heads are one axis, so the lowering takes them apart once each rank has its own.
bool joinsHeads(LinearOp op) {
  auto function = op->getParentOfType<func::FuncOp>();
  auto heads = op->hasOneUse() ? dyn_cast<ReshapeOp>(*op->user_begin()) : nullptr;
  return heads && function && isInferenceGraph(function) && rankOf(heads) == rankOf(op) + 1 &&
         llvm::all_of(heads->getUsers(), llvm::IsaPred<TransposeOp>) &&
         shapeOf(heads).end()[-2] == op.getWeight().getDefiningOp()->getNumOperands();
}

bool joinsHeads(DispatchOp) { return false; }

/// A matmul with joined weights becomes one for each, so that each is read from its own tensor.
template <typename MatmulLike>
LogicalResult readEachPart(MatmulLike op, PatternRewriter &rewriter) {
  if (!hasJoinedWeights(op) || joinsHeads(op))
    return failure();
  rewriter.replaceOp(op, multiplyByParts(rewriter, op));
  return success();
}

/// Queries, keys and values that one linear gives group by group could only be assigned in whole
/// groups. Each part gets a linear of its own rows.
LogicalResult multiplyByGroups(SplitOp op, PatternRewriter &rewriter) {
  auto linear = beforeReshapes(op.getInput()).getDefiningOp<LinearOp>();
  ArrayRef<int64_t> shape = shapeOf(op.getInput()), inner = shape.drop_front(op.getDim());
  if (!linear || !linear->hasOneUse() || !op.getInput().hasOneUse() || op.getParts().size() != 3 ||
      llvm::all_equal(op.getResultTypes()) || !ShapedType::isStaticShape(inner) || op.getDim() == 0)
    return failure();
  int64_t width = shapeOf(linear).back(), group = llvm::product_of(inner);
  if (group == 0 || width == group || width != group * shape[op.getDim() - 1] ||
      op->getParentOp()->hasAttr(attr::kTrained))
    return failure();
  Range range;
  rewriter.replaceOp(
      op, llvm::map_to_vector(op.getParts(), [&](Value part) {
        range = {range.end, range.end + llvm::product_of(shapeOf(part).drop_front(op.getDim()))};
        Ranges rows;
        for (int64_t first = 0; first < width; first += group)
          appendRange(rows, {first + range.begin, first + range.end});
        SmallVector<Value> operands(linear.getOperands());
        for (auto [operand, dim] : llvm::zip(llvm::drop_begin(operands),
                                             std::array{unsigned{linear.getTransposed()}, 0U}))
          operand = SliceOp::create(rewriter, op.getLoc(), operand, dim,
                                    RangesAttr::get(op.getContext(), rows));
        Value own =
            LinearOp::create(rewriter, linear.getLoc(),
                             TypeRange(resized(linear, rankOf(linear) - 1, totalSize(rows))),
                             operands, linear.getProperties());
        return reshape(rewriter, own, shapeOf(part));
      }));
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
  patterns.add(readEachPart<LinearOp>).add(readEachPart<DispatchOp>);
  patterns.add(multiplyByGroups).add(cancelSplitOfConcat).add(cancelSliceOfConcat);
}

} // namespace kerf::raising
