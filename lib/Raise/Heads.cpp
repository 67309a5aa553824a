// Key/value heads that a writer repeats for its query heads become groups, which ranks can share.
#include "Patterns.h"

using namespace mlir;

namespace kerf::raising {
namespace {

/// A value whose dimension `dim` has each index of a smaller one `count` times in a row.
struct Repeat {
  int64_t count;
  std::function<Value(OpBuilder &)> buildSmaller;
};

std::optional<Repeat> matchRepeat(Value value, size_t dim) {
  if (auto moved = value.getDefiningOp<TransposeOp>()) {
    std::optional<Repeat> inner = matchRepeat(moved.getInput(), moved.getPermutation()[dim]);
    if (!inner)
      return std::nullopt;
    return Repeat{inner->count, [inner, order = moved.getPermutation()](OpBuilder &builder) {
                    return transpose(builder, inner->buildSmaller(builder), order);
                  }};
  }
  if (MapOp converted = mapOf(value, Function::Convert)) {
    std::optional<Repeat> inner = matchRepeat(converted.getOperand(0), dim);
    if (!inner)
      return std::nullopt;
    return Repeat{inner->count, [inner, type = getElementTypeOrSelf(value)](OpBuilder &builder) {
                    return convert(builder, inner->buildSmaller(builder), type);
                  }};
  }
  if (auto rotary = value.getDefiningOp<RotaryOp>(); rotary && dim + 2 == shapeOf(value).size()) {
    std::optional<Repeat> inner = matchRepeat(rotary.getInput(), dim);
    if (!inner)
      return std::nullopt;
    return Repeat{inner->count, [inner, rotary](OpBuilder &builder) mutable -> Value {
                    Value smaller = inner->buildSmaller(builder);
                    return RotaryOp::create(builder, rotary.getLoc(), TypeRange(smaller.getType()),
                                            ValueRange{smaller, rotary.getPositions()},
                                            rotary.getProperties());
                  }};
  }
  auto merged = value.getDefiningOp<ReshapeOp>();
  auto copies = (merged ? merged.getInput() : value).getDefiningOp<BroadcastOp>();
  size_t repeated = merged ? dim + 1 : dim;
  if (!copies || shapeOf(copies).size() != shapeOf(value).size() + (merged ? 1 : 0))
    return std::nullopt;
  int64_t count = shapeOf(copies)[repeated], heads = merged ? shapeOf(copies)[dim] : 1;
  if (count < 1 || heads < 1 || copies.getInput().getType() != resized(copies, repeated, 1) ||
      shapeOf(value) != ArrayRef(spliced(shapeOf(copies), dim, repeated - dim + 1, heads * count)))
    return std::nullopt;
  return Repeat{
      count, [source = copies.getInput(), type = resized(value, dim, heads)](OpBuilder &builder) {
        return reshape(builder, source, type.getShape());
      }};
}

template <typename AnyAttention>
LogicalResult groupHeads(AnyAttention op, PatternRewriter &rewriter) {
  size_t dim = shapeOf(op).size() + AnyAttention::kHeadDim;
  std::optional<Repeat> keys = matchRepeat(op.getKey(), dim),
                        values = matchRepeat(op.getValue(), dim);
  if (!keys && !values)
    return failure();
  if (!keys || !values || keys->count != values->count)
    return rewriter.notifyMatchFailure(op, "heads not grouped: keys and values repeat unequally");
  if (op.getGroupSize() || op.getHeadOffset() != 0)
    return rewriter.notifyMatchFailure(op, "heads not grouped: the op states its own groups");
  rewriter.modifyOpInPlace(op, [&] {
    op.getKeyMutable().assign(keys->buildSmaller(rewriter));
    op.getValueMutable().assign(values->buildSmaller(rewriter));
  });
  return success();
}

SmallVector<int64_t> withoutUnits(ArrayRef<int64_t> shape) {
  return llvm::filter_to_vector(shape, [](int64_t size) { return size != 1; });
}

/// Whether a static broadcast gives `value`, through transposes and sizes of 1.
bool isViewOfCopies(Value value) {
  Operation *op = value.getDefiningOp();
  if (auto copies = dyn_cast_if_present<BroadcastOp>(op))
    return copies.getSizes().empty();
  return (isa_and_present<TransposeOp>(op) ||
          (isa_and_present<ReshapeOp>(op) &&
           withoutUnits(shapeOf(value)) == withoutUnits(shapeOf(op->getOperand(0))))) &&
         isViewOfCopies(op->getOperand(0));
}

/// Such a value, with a size of 1 wherever it is repeated.
Value originalOf(TensorBuilder &b, Value value) {
  Operation *op = value.getDefiningOp();
  Value input = op->getOperand(0);
  if (isa<BroadcastOp>(op))
    return b.reshape(input, spliced(shapeOf(input), 0, 0,
                                    SmallVector<int64_t>(rankOf(value) - rankOf(input), 1)));
  Value original = originalOf(b, input);
  if (auto moved = dyn_cast<TransposeOp>(op))
    return b.transpose(original, moved.getPermutation());
  SmallVector<int64_t> shape(shapeOf(value));
  auto *place = shape.begin();
  for (auto [size, own] : llvm::zip(shapeOf(input), shapeOf(original))) {
    if (size == 1)
      continue;
    place = std::find(place, shape.end(), size);
    *place++ = own;
  }
  return b.reshape(original, shape);
}

/// A concatenation takes its rank's slice of copies, but only right after they are made.
LogicalResult repeatLast(ConcatOp op, PatternRewriter &rewriter) {
  for (OpOperand &part : op->getOpOperands()) {
    if (part.get().getDefiningOp<BroadcastOp>() || !isViewOfCopies(part.get()))
      continue;
    TensorBuilder b(op);
    b.setListener(rewriter.getListener());
    Value copies =
        BroadcastOp::create(b, part.get().getType(), originalOf(b, part.get()), ValueRange());
    rewriter.modifyOpInPlace(op, [&] { part.set(copies); });
    return success();
  }
  return failure();
}

bool repeatsHeads(Value value) {
  return rankOf(value) >= 3 && matchRepeat(value, rankOf(value) - 3);
}

/// Returns the op that replaces it, if its operands have heads.
Operation *raiseHeadMatmul(MatmulOp op, IRRewriter &rewriter) {
  ArrayRef<int64_t> left = shapeOf(op.getLhs()), right = shapeOf(op.getRhs());
  if (left.size() < 3 || right.size() < 3 || left.end()[-3] < 2 ||
      (right.end()[-3] != left.end()[-3] && right.end()[-3] != 1))
    return op;
  rewriter.setInsertionPoint(op);
  std::optional<Repeat> repeat = matchRepeat(op.getRhs(), right.size() - 3);
  Value key = repeat ? repeat->buildSmaller(rewriter) : op.getRhs();
  return rewriter.replaceOpWithNewOp<HeadMatmulOp>(op, op.getLhs(), key, IntegerAttr(),
                                                   IntegerAttr());
}

} // namespace

void addHeadPatterns(RewritePatternSet &patterns) {
  patterns.add(groupHeads<SdpaOp>).add(groupHeads<AttentionOp>).add(repeatLast);
}

bool raiseHeadMatmuls(func::FuncOp function) {
  IRRewriter rewriter(function.getContext());
  DenseSet<Operation *> projected;
  auto isProjected = [&](Value value) { return projected.contains(value.getDefiningOp()); };
  bool hasChanged = false;
  for (Operation &op : llvm::make_early_inc_range(function.getOps())) {
    if (!isa<LinearOp>(op) && llvm::none_of(op.getOperands(), isProjected))
      continue;
    auto product = dyn_cast<MatmulOp>(op);
    // Within each token of a language model, it stays a primitive op, which has a kernel there.
    bool isCandidate = product && isProjected(product.getLhs()) &&
                       (isProjected(product.getRhs()) || repeatsHeads(product.getRhs())) &&
                       !(isLanguageModel(function) && isPerToken(product.getType()));
    Operation *now = isCandidate ? raiseHeadMatmul(product, rewriter) : &op;
    hasChanged |= isa<HeadMatmulOp>(now);
    projected.insert(now);
  }
  return hasChanged;
}

} // namespace kerf::raising
