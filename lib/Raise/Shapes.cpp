#include "Patterns.h"

using namespace mlir;

namespace kerf::raising {
namespace {

/// Consecutive dimensions of `source`, all but the first static, that an op has made into one.
struct Merge {
  Value source;
  size_t dim;
  ArrayRef<int64_t> factors;

  static std::optional<Merge> of(Value value) {
    if (auto flatten = value.getDefiningOp<FlattenOp>();
        flatten && ShapedType::isStaticShape(flatten.getFactors().drop_front()))
      return Merge{flatten.getInput(), flatten.getDim(), flatten.getFactors()};
    // Of static reshapes, only the one that makes a batch of matrices.
    auto reshape = value.getDefiningOp<ReshapeOp>();
    ArrayRef<int64_t> from = reshape ? shapeOf(reshape.getInput()) : ArrayRef<int64_t>(),
                      to = shapeOf(value);
    if (from.size() != 4 || to.size() != 3 || from.take_back(2) != to.take_back(2) ||
        !ShapedType::isStaticShape(from.take_front(2)))
      return std::nullopt;
    return Merge{reshape.getInput(), 0, from.take_front(2)};
  }

  bool isStatic() const { return ShapedType::isStatic(factors.front()); }

  /// Does the same to `value`, from `first` on.
  Value apply(OpBuilder &builder, Value value, size_t first) const {
    auto shape = spliced(shapeOf(value), first, factors.size(),
                         isStatic() ? llvm::product_of(factors) : ShapedType::kDynamic);
    return isStatic()
               ? reshape(builder, value, shape)
               : FlattenOp::create(builder, value.getLoc(), withShape(value, shape), value, first);
  }

  /// Does the opposite to dimension `own` of `value`, which may also be 1.
  Value undo(OpBuilder &builder, Value value, size_t own) const {
    if (shapeOf(value)[own] == 1)
      return reshape(builder, value,
                     spliced(shapeOf(value), own, 1, SmallVector<int64_t>(factors.size(), 1)));
    auto shape = spliced(shapeOf(value), own, 1, factors);
    return isStatic() ? reshape(builder, value, shape)
                      : UnflattenOp::create(builder, value.getLoc(), withShape(value, shape), value,
                                            ValueRange(), own);
  }
};

// torch.nn's attention flattens batch and heads into one dimension. The heads
// cannot be split there if it is dynamic, nor grouped, so the next three move the flattening down
// until it cancels.

LogicalResult transposeBeforeFlatten(TransposeOp op, PatternRewriter &rewriter) {
  std::optional<Merge> merge = Merge::of(op.getInput());
  if (!merge)
    return failure();
  auto dim = static_cast<int64_t>(merge->dim);
  int64_t extra = std::ssize(merge->factors) - 1;
  SmallVector<int64_t> permutation;
  for (int64_t from : op.getPermutation())
    llvm::append_range(permutation, llvm::seq_inclusive(from + (from > dim ? extra : 0),
                                                        from + (from >= dim ? extra : 0)));
  rewriter.replaceOp(
      op, merge->apply(rewriter, transpose(rewriter, merge->source, permutation),
                       llvm::find(op.getPermutation(), dim) - op.getPermutation().begin()));
  return success();
}

LogicalResult gatherBeforeFlatten(GatherOp op, PatternRewriter &rewriter) {
  std::optional<Merge> merge = Merge::of(op.getInput());
  if (!merge || merge->dim >= op.getDim())
    return failure();
  Value wider = GatherOp::create(rewriter, op.getLoc(), merge->source, op.getIndices(),
                                 op.getDim() + merge->factors.size() - 1);
  rewriter.replaceOp(op, merge->apply(rewriter, wider, merge->dim));
  return success();
}

template <typename Op>
LogicalResult computeBeforeFlatten(Op op, PatternRewriter &rewriter) {
  // A mask alone must not move the scores away from their matmul.
  auto source = llvm::find_if(op->getOperands(), [](Value operand) {
    std::optional<Merge> merge = Merge::of(operand);
    return merge && !(std::is_same_v<Op, MapOp> && merge->isStatic() &&
                      merge->source.getDefiningOp<BroadcastOp>());
  });
  if (source == op->operand_end())
    return failure();
  Merge merge = *Merge::of(*source);
  ArrayRef<int64_t> factors = merge.factors;
  size_t fromEnd = shapeOf(*source).size() - merge.dim, dim = shapeOf(op).size() - fromEnd;
  if (shapeOf(op)[dim] != shapeOf(*source)[merge.dim])
    return failure();
  if constexpr (std::is_same_v<Op, SoftmaxOp>)
    if (op.getDim() <= dim)
      return rewriter.notifyMatchFailure(op, "the batch stays flat: the softmax runs along it");
  if (std::is_same_v<Op, MatmulOp> && fromEnd <= 2)
    return rewriter.notifyMatchFailure(op, "a flat dimension stays: it is one of the matrices'");

  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
    size_t rank = shapeOf(operand).size();
    return rank < fromEnd ? operand : merge.undo(rewriter, operand, rank - fromEnd);
  });
  Op wider = Op::create(rewriter, op.getLoc(),
                        TypeRange(withShape(op, spliced(shapeOf(op), dim, 1, factors))), operands,
                        op->getAttrs());
  if constexpr (std::is_same_v<Op, SoftmaxOp>)
    wider.setDim(op.getDim() + factors.size() - 1);
  rewriter.replaceOp(op, merge.apply(rewriter, wider, dim));
  return success();
}

} // namespace

Value convert(OpBuilder &builder, Value value, Type element) {
  RankedTensorType type = cast<RankedTensorType>(value.getType()).clone(element);
  if (type == value.getType())
    return value;
  auto weight = value.getDefiningOp<WeightOp>();
  if (!weight)
    return MapOp::create(builder, value.getLoc(), type, Function::Convert, value);
  return WeightOp::create(builder, weight.getLoc(), TypeRange(type), ValueRange(),
                          weight.getProperties());
}

Value reshape(OpBuilder &builder, Value value, ArrayRef<int64_t> shape) {
  return ReshapeOp::create(builder, value.getLoc(), withShape(value, shape), value);
}

Value transpose(OpBuilder &builder, Value value, ArrayRef<int64_t> permutation) {
  return TransposeOp::create(builder, value.getLoc(), value, permutation);
}

SmallVector<int64_t> spliced(ArrayRef<int64_t> shape, size_t dim, size_t count,
                             ArrayRef<int64_t> sizes) {
  SmallVector<int64_t> result(shape.take_front(dim));
  llvm::append_range(result, sizes);
  llvm::append_range(result, shape.drop_front(dim + count));
  return result;
}

void addShapePatterns(RewritePatternSet &patterns) {
  MLIRContext *context = patterns.getContext();
  for (RegisteredOperationName op : context->getRegisteredOperations())
    if (op.getDialectNamespace() == KerfDialect::getDialectNamespace())
      op.getCanonicalizationPatterns(patterns, context);
}

void addFlatteningPatterns(RewritePatternSet &patterns) {
  patterns.add(transposeBeforeFlatten).add(gatherBeforeFlatten);
  patterns.add(computeBeforeFlatten<MapOp>)
      .add(computeBeforeFlatten<MatmulOp>)
      .add(computeBeforeFlatten<SoftmaxOp>);
}

} // namespace kerf::raising
