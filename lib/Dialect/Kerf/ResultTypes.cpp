// The result types that follow from an op's operands. Builders call these on operands that no
// verifier has seen, so each checks the ranks and dimensions that it indexes.
#include "Constraints.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace kerf {
namespace inference {
namespace {

/// A tensor with the element type of `like`.
Type withShape(Value like, ArrayRef<int64_t> shape) {
  return cast<ShapedType>(like.getType()).clone(shape);
}

size_t rankOf(Value value) { return shapeOf(value).size(); }

// Each of these gives null if the operands do not fit.

Type infer(LinearOp::Adaptor op) {
  if (rankOf(op.getInput()) < 1 || rankOf(op.getWeight()) != 2)
    return nullptr;
  return resized(op.getInput(), rankOf(op.getInput()) - 1,
                 shapeOf(op.getWeight())[op.getTransposed()]);
}

Type infer(EmbeddingOp::Adaptor op) {
  if (rankOf(op.getTable()) != 2)
    return nullptr;
  return withShape(op.getTable(), join(shapeOf(op.getIds()), shapeOf(op.getTable())[1]));
}

Type infer(SumSquaresOp::Adaptor op) {
  if (rankOf(op.getInput()) < 1)
    return nullptr;
  return RankedTensorType::get(join(shapeOf(op.getInput()).drop_back(), 1),
                               Float32Type::get(op.getInput().getContext()));
}

Type infer(DispatchOp::Adaptor op) {
  if (rankOf(op.getWeight()) != 3)
    return nullptr;
  return withShape(op.getInput(),
                   join(shapeOf(op.getGates()), shapeOf(op.getWeight())[1 + op.getTransposed()]));
}

Type infer(CombineOp::Adaptor op) {
  if (rankOf(op.getWeight()) != 3 || rankOf(op.getGates()) < 1)
    return nullptr;
  return withShape(op.getInput(), join(shapeOf(op.getGates()).drop_back(),
                                       shapeOf(op.getWeight())[1 + op.getTransposed()]));
}

Type withSize(Value input, uint64_t dim, int64_t size) {
  return dim < rankOf(input) ? resized(input, dim, size) : nullptr;
}

Type infer(SliceOp::Adaptor op) {
  return withSize(op.getInput(), op.getDim(), op.getRanges().size());
}

Type infer(ReduceOp::Adaptor op) { return withSize(op.getInput(), op.getDim(), 1); }

Type infer(ConcatOp::Adaptor op) {
  int64_t total = 0;
  for (Value part : op.getParts()) {
    if (op.getDim() >= rankOf(part))
      return nullptr;
    int64_t size = shapeOf(part)[op.getDim()];
    total = ShapedType::isStatic(total) && ShapedType::isStatic(size) ? total + size
                                                                      : ShapedType::kDynamic;
  }
  return op.getParts().empty() ? nullptr : withSize(op.getParts()[0], op.getDim(), total);
}

Type infer(MatmulOp::Adaptor op) {
  ArrayRef<int64_t> left = shapeOf(op.getLhs()), right = shapeOf(op.getRhs());
  if (left.size() < 2 || right.size() < 2)
    return nullptr;
  auto batch = broadcastShapes({left.drop_back(2), right.drop_back(2)});
  return batch ? withShape(op.getLhs(), join(*batch, {left.end()[-2], right.back()})) : nullptr;
}

Type infer(HeadMatmulOp::Adaptor op) {
  if (rankOf(op.getQuery()) < 3 || rankOf(op.getKey()) < 3)
    return nullptr;
  ArrayRef<int64_t> query = shapeOf(op.getQuery()), key = shapeOf(op.getKey());
  auto batch = broadcastShapes({query.drop_back(3), key.drop_back(3)});
  return batch ? withShape(op.getQuery(),
                           join(*batch, {query.end()[-3], query.end()[-2], key.back()}))
               : nullptr;
}

Type infer(SdpaOp::Adaptor op) {
  if (rankOf(op.getValue()) < 1)
    return nullptr;
  return withSize(op.getQuery(), rankOf(op.getQuery()) - 1, shapeOf(op.getValue()).back());
}

Type infer(TransposeOp::Adaptor op) {
  ArrayRef<int64_t> order = op.getPermutation();
  if (order.size() != rankOf(op.getInput()) || !isPermutationVector(order))
    return nullptr;
  return withShape(op.getInput(), applyPermutation(shapeOf(op.getInput()), order));
}

Type infer(GatherOp::Adaptor op) {
  ArrayRef<int64_t> shape = shapeOf(op.getInput());
  auto common = broadcastShapes(llvm::map_to_vector(op.getIndices(), shapeOf));
  size_t dim = op.getDim(), count = op.getIndices().size();
  if (!common || dim >= shape.size() || dim + count > shape.size())
    return nullptr;
  return withShape(op.getInput(),
                   join(join(shape.take_front(dim), *common), shape.drop_front(dim + count)));
}

Type infer(TakeAlongOp::Adaptor op) {
  size_t rank = std::max(rankOf(op.getInput()), rankOf(op.getIndices())),
         fromEnd = rank - op.getDim();
  if (op.getDim() >= rank || fromEnd > std::min(rankOf(op.getInput()), rankOf(op.getIndices())))
    return nullptr;
  auto shape =
      broadcastShapes({resized(op.getInput(), rankOf(op.getInput()) - fromEnd, 1).getShape(),
                       shapeOf(op.getIndices())});
  return shape ? withShape(op.getInput(), *shape) : nullptr;
}

/// A tensor's encoding is the host's business, and may differ.
bool areAlike(TypeRange first, TypeRange second) {
  return llvm::equal(first, second, [](Type a, Type b) {
    auto left = cast<ShapedType>(a), right = cast<ShapedType>(b);
    return left.getShape() == right.getShape() && left.getElementType() == right.getElementType();
  });
}

} // namespace
} // namespace inference

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a class
#define KERF_INFER_TYPE(Op)                                                                        \
  LogicalResult Op::inferReturnTypes(MLIRContext *, std::optional<Location> location, Adaptor op,  \
                                     SmallVectorImpl<Type> &types) {                               \
    if (types.emplace_back(inference::infer(op)))                                                  \
      return success();                                                                            \
    return emitOptionalError(location, "the operands do not fit '", getOperationName(), "'");      \
  }                                                                                                \
  bool Op::isCompatibleReturnTypes(TypeRange l, TypeRange r) { return inference::areAlike(l, r); }
// NOLINTEND(bugprone-macro-parentheses)

KERF_INFER_TYPE(CombineOp)
KERF_INFER_TYPE(ConcatOp)
KERF_INFER_TYPE(DispatchOp)
KERF_INFER_TYPE(EmbeddingOp)
KERF_INFER_TYPE(GatherOp)
KERF_INFER_TYPE(LinearOp)
KERF_INFER_TYPE(MatmulOp)
KERF_INFER_TYPE(ReduceOp)
KERF_INFER_TYPE(HeadMatmulOp)
KERF_INFER_TYPE(SdpaOp)
KERF_INFER_TYPE(SliceOp)
KERF_INFER_TYPE(SumSquaresOp)
KERF_INFER_TYPE(TakeAlongOp)
KERF_INFER_TYPE(TransposeOp)

} // namespace kerf
