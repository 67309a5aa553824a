#include "Patterns.h"

#include "kerf/Dialect/Kerf/Matrices.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// Whether `vector` has one element for each feature of `layer`. A linear's bias, or any weight,
/// may also keep leading sizes of 1, as a row of a stack does, if it is repeated along them.
bool fitsFeatures(Value vector, Value layer) {
  ArrayRef<int64_t> shape = shapeOf(vector);
  if ((layer.getDefiningOp<LinearOp>() || isGiven(vector)) && shape != shapeOf(layer) &&
      ShapedType::isStaticShape(shape))
    while (shape.size() > 1 && shape[0] == 1)
      shape = shape.drop_front();
  return shape == shapeOf(layer).take_back();
}

/// Makes a vector that a norm or linear is multiplied by, or added to, into its weight or bias.
LogicalResult absorbVector(MapOp op, PatternRewriter &rewriter) {
  bool adds = op.getFunction() == Function::Add;
  for (auto [value, vector] : operandOrders(op, adds ? Function::Add : Function::Mul)) {
    Operation *layer = value.getDefiningOp();
    bool hasRoom = isa_and_present<RmsNormOp, LayerNormOp>(layer)
                       ? layer->getNumOperands() == 1U + adds
                       : isa_and_present<LinearOp>(layer) && adds && layer->getNumOperands() == 2;
    if (!hasRoom || value.getType() != op.getType() || !hasFloats(vector) ||
        !fitsFeatures(vector, value) ||
        (getElementTypeOrSelf(vector) != op.getType().getElementType() && !isStored(vector)))
      continue;
    if (!value.hasOneUse()) {
      (void)rewriter.notifyMatchFailure(
          op, "not made a weight or bias: something else also reads the layer's result");
      continue;
    }
    Value own = convert(rewriter, vector, op.getType().getElementType());
    if (rankOf(own) > 1)
      own = reshape(rewriter, own, shapeOf(op).take_back());
    Operation *whole = rewriter.clone(*layer);
    whole->insertOperands(whole->getNumOperands(), own);
    rewriter.replaceOp(op, whole);
    return success();
  }
  return failure();
}

/// `value` read in f32, if it is a weight that is only transposed and converted. Else null.
Value readInF32(OpBuilder &builder, Value value) {
  if (!hasFloats(value))
    return nullptr;
  if (value.getDefiningOp<WeightOp>())
    return convert(builder, value, builder.getF32Type());
  if (MapOp cast = mapOf(value, Function::Convert))
    return readInF32(builder, cast.getOperand(0));
  auto moved = value.getDefiningOp<TransposeOp>();
  Value stored = moved ? readInF32(builder, moved.getInput()) : nullptr;
  return stored ? transpose(builder, stored, moved.getPermutation()) : nullptr;
}

/// A weight is converted as it is read, so one that ends up in f32 can be read in that type.
LogicalResult retypeWeight(MapOp op, PatternRewriter &rewriter) {
  bool widens = op.getFunction() == Function::Convert && op.getType().getElementType().isF32();
  Value wide = widens ? readInF32(rewriter, op) : nullptr;
  if (!wide)
    return failure();
  rewriter.replaceOp(op, wide);
  return success();
}

/// Whether a few ops make it of weights and constants alone, as where an adapter is merged.
bool isMadeOfWeights(Value value) {
  constexpr size_t kMostOps = 32;
  llvm::SmallSetVector<Operation *, 8> ops;
  ops.insert(value.getDefiningOp());
  for (size_t next = 0; next != ops.size(); ++next) {
    if (!ops[next] || next == kMostOps)
      return false;
    for (Value operand : ops[next]->getOperands())
      ops.insert(operand.getDefiningOp());
  }
  return llvm::any_of(ops, llvm::IsaPred<WeightOp>);
}

LogicalResult raiseLinear(MatmulOp op, PatternRewriter &rewriter) {
  auto flipped = op.getRhs().getDefiningOp<TransposeOp>();
  if (shapeOf(op.getRhs()).size() != 2)
    return failure();
  Value matrix = flipped ? flipped.getInput() : op.getRhs();
  if (!ShapedType::isStaticShape(shapeOf(matrix)) ||
      !(isa<BlockArgument>(matrix) || isMadeOfWeights(matrix)))
    return rewriter.notifyMatchFailure(op, "not raised to a linear: its matrix is no weight");
  rewriter.replaceOpWithNewOp<LinearOp>(op, op.getType(), op.getLhs(), op.getRhs(), Value(), true);
  return success();
}

/// Slices need their dimension whole, but a split passes each part's axes on.
LogicalResult raiseSplit(SliceOp op, PatternRewriter &rewriter) {
  // Only the first slice looks at the others, of which an unrolled loop leaves thousands.
  if (ArrayRef<Range> own = op.getRanges().getRanges(); own.size() != 1 || own[0].begin != 0)
    return failure();
  Value whole = op.getInput();
  SmallVector<SliceOp> slices;
  for (Operation *user : whole.getUsers())
    if (auto slice = dyn_cast<SliceOp>(user); slice && slice.getDim() == op.getDim() &&
                                              slice.getRanges().getRanges().size() == 1 &&
                                              slice->getBlock() == op->getBlock())
      slices.push_back(slice);
  auto rangeOf = [](SliceOp slice) { return slice.getRanges().getRanges().front(); };
  llvm::sort(slices,
             [&](SliceOp first, SliceOp second) { return rangeOf(first) < rangeOf(second); });
  if (slices.size() < 2)
    return failure();
  int64_t end = 0;
  bool areAdjacent = true;
  for (SliceOp slice : slices)
    areAdjacent &= rangeOf(slice).begin == std::exchange(end, rangeOf(slice).end);
  if (!areAdjacent || end != shapeOf(whole)[op.getDim()])
    return rewriter.notifyMatchFailure(op,
                                       "not raised to a split: the slices overlap or leave gaps");
  rewriter.setInsertionPointAfterValue(whole);
  auto split = SplitOp::create(
      rewriter, op.getLoc(),
      llvm::map_to_vector(slices, [](SliceOp slice) -> Type { return slice.getType(); }), whole,
      op.getDim());
  for (auto [slice, part] : llvm::zip(slices, split.getParts()))
    rewriter.replaceOp(slice, part);
  return success();
}

/// Partial sums pass through `kerf.add`, and all three have faster kernels than a map.
LogicalResult raiseArithmetic(MapOp op, PatternRewriter &rewriter) {
  bool adds = op.getFunction() == Function::Add;
  if (std::optional<float> divisor =
          op.getFunction() == Function::Div ? constantOf(op.getOperand(1)) : std::nullopt;
      divisor && std::isnormal(1 / *divisor) && op.getOperand(0).getType() == op.getType()) {
    rewriter.replaceOpWithNewOp<ScaleOp>(op, op.getOperand(0), APFloat(1 / *divisor));
    return success();
  }
  for (auto [x, other] : operandOrders(op, adds ? Function::Add : Function::Mul)) {
    if (!hasFloats(op) || x.getType() != op.getType())
      continue;
    std::optional<float> factor = constantOf(other);
    if (factor && !adds)
      rewriter.replaceOpWithNewOp<ScaleOp>(op, x, APFloat(*factor));
    else if (factor == 0.0F && !hasFloats(other)) // Where Python's `sum` starts.
      rewriter.replaceOp(op, x);
    else if (factor ||
             other.getType() != withShape(op, shapeOf(op).take_back(shapeOf(other).size())))
      continue;
    else if (adds)
      rewriter.replaceOpWithNewOp<AddOp>(op, op.getType(), x, other);
    else
      rewriter.replaceOpWithNewOp<MulOp>(op, op.getType(), x, other);
    return success();
  }
  return failure();
}

} // namespace

void addLayerPatterns(RewritePatternSet &patterns) {
  patterns.add(absorbVector).add(raiseLinear).add(retypeWeight);
}

void addFinalPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseSplit).add(raiseArithmetic);
}

} // namespace kerf::raising
