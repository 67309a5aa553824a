#include "Patterns.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// Makes a vector that a norm or linear is multiplied by, or added to, into its weight or bias.
LogicalResult absorbVector(MapOp op, PatternRewriter &rewriter) {
  bool adds = op.getFunction() == Function::Add;
  for (auto [value, vector] : operandOrders(op, adds ? Function::Add : Function::Mul)) {
    Operation *layer = value.getDefiningOp();
    bool hasRoom = isa_and_present<RmsNormOp, LayerNormOp>(layer)
                       ? layer->getNumOperands() == 1U + adds
                       : isa_and_present<LinearOp>(layer) && adds && layer->getNumOperands() == 2;
    if (!hasRoom || value.getType() != op.getType() || !isFloat(vector) ||
        shapeOf(vector) != shapeOf(op).take_back() ||
        (getElementTypeOrSelf(vector) != op.getType().getElementType() && !isStored(vector)))
      continue;
    if (!value.hasOneUse()) {
      (void)rewriter.notifyMatchFailure(
          op, "not made a weight or bias: something else also reads the layer's result");
      continue;
    }
    Value own = convert(rewriter, vector, op.getType().getElementType());
    Operation *whole = rewriter.clone(*layer);
    whole->insertOperands(whole->getNumOperands(), own);
    rewriter.replaceOp(op, whole);
    return success();
  }
  return failure();
}

/// `value` read in f32, if it is a weight that is only transposed and converted. Else null.
Value readInF32(OpBuilder &builder, Value value) {
  if (!isFloat(value))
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

/// Whether `value` is the first or second half of the last dimension of `x`.
bool isHalfOf(Value value, Value x, unsigned which) {
  int64_t size = shapeOf(x).back(), half = size / 2;
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<SliceOp, SplitOp>(op) || op->getOperand(0) != x || size % 2 != 0 ||
      value.getType() != resized(x, shapeOf(x).size() - 1, half))
    return false;
  if (auto slice = dyn_cast<SliceOp>(op))
    return slice.getRanges().getRanges() == ArrayRef(Range{which * half, (which + 1) * half});
  return op->getNumResults() == 2 && value == op->getResult(which);
}

/// x, if `value` is concat(-b, a) for the halves a and b of x.
Value findQuarterTurned(Value value) {
  auto concat = value.getDefiningOp<ConcatOp>();
  if (!concat || concat.getParts().size() != 2 || concat.getDim() + 1 != shapeOf(value).size())
    return nullptr;
  MapOp negated = mapOf(concat.getParts()[0], Function::Neg);
  Operation *half = concat.getParts()[1].getDefiningOp();
  Value x = isa_and_present<SliceOp, SplitOp>(half) ? half->getOperand(0) : nullptr;
  return negated && x && x.getType() == value.getType() && isHalfOf(negated.getOperand(0), x, 1) &&
                 isHalfOf(concat.getParts()[1], x, 0)
             ? x
             : nullptr;
}

/// `value` before its features were taken in pairs, whose halves are then single features.
Value beforePairing(Value value) {
  auto paired = value.getDefiningOp<ReshapeOp>();
  ArrayRef<int64_t> shape = shapeOf(value);
  return paired && shape.size() > 1 && shape.back() == 2 &&
                 shapeOf(paired.getInput()).size() + 1 == shape.size() && shape.end()[-2] > 1 &&
                 shapeOf(paired.getInput()).drop_back() == shape.drop_back(2)
             ? paired.getInput()
             : value;
}

Value twice(OpBuilder &builder, Value factor) {
  return ConcatOp::create(builder, factor.getLoc(), ValueRange{factor, factor}, rankOf(factor) - 1);
}

LogicalResult raiseRotation(MapOp op, PatternRewriter &rewriter) {
  auto isFactor = [&](Value value, Value of) {
    bool isOfPairs = shapeOf(of).back() == 2 && shapeOf(value).take_back() == ArrayRef<int64_t>(1);
    return isFloat(value) && (isOfPairs || shapeOf(value).take_back() == shapeOf(of).take_back());
  };
  bool hasConcat = false;
  for (auto [straight, crossed] : operandOrders(op, Function::Add))
    for (auto [x, cos] : operandOrders(beforePairing(straight), Function::Mul))
      for (auto [turned, sin] : operandOrders(crossed, Function::Mul)) {
        hasConcat |= turned.getDefiningOp<ConcatOp>() != nullptr;
        Value whole = findQuarterTurned(turned);
        if (!whole || whole.getType() != op.getType() ||
            beforeReshapes(whole) != beforeReshapes(x) ||
            shapeOf(x) != shapeOf(beforePairing(straight)) || !isFloat(x) || !isFloat(straight) ||
            !isFloat(crossed) || !isFactor(cos, x) || !isFactor(sin, op))
          continue;
        auto fitted = [&](Value factor) {
          int64_t size = shapeOf(factor).back();
          return size == shapeOf(op).back() ? factor
                 : size == 1 ? twice(rewriter, factor)
                             : reshape(rewriter, factor,
                                       spliced(shapeOf(factor), rankOf(factor) - 1, 1,
                                               shapeOf(op).take_back(2)));
        };
        Value cosines = fitted(cos);
        rewriter.replaceOpWithNewOp<RotateOp>(op, op.getType(), whole, cosines, fitted(sin));
        return success();
      }
  if (!hasConcat)
    return failure();
  return rewriter.notifyMatchFailure(
      op,
      "not raised to a rotation: it is not x * cos + concat(-b, a) * sin for the halves a and b "
      "of x, with factors as wide as x");
}

/// concat(a * cos - b * sin, b * cos + a * sin), for the halves a and b of one tensor.
LogicalResult raiseRotationOfHalves(ConcatOp op, PatternRewriter &rewriter) {
  MapOp left = op.getParts().size() == 2 ? mapOf(op.getParts()[0], Function::Sub) : nullptr;
  if (!left || !isFloat(op) || op.getDim() + 1 != shapeOf(op).size())
    return failure();
  auto isProduct = [](Value value, Value x, Value y) {
    return isFloat(value) &&
           llvm::is_contained(operandOrders(value, Function::Mul), std::pair(x, y));
  };
  for (auto [a, cos] : operandOrders(left.getOperand(0), Function::Mul)) {
    Value x = isa_and_present<SliceOp, SplitOp>(a.getDefiningOp())
                  ? a.getDefiningOp()->getOperand(0)
                  : nullptr;
    if (!x || x.getType() != op.getType() || !isHalfOf(a, x, 0))
      continue;
    for (auto [b, sin] : operandOrders(left.getOperand(1), Function::Mul))
      for (auto [straight, crossed] : operandOrders(op.getParts()[1], Function::Add))
        if (isHalfOf(b, x, 1) && isProduct(straight, b, cos) && isProduct(crossed, a, sin) &&
            llvm::all_of(std::array{cos, sin}, [&](Value factor) {
              return isFloat(factor) && shapeOf(factor).take_back() == shapeOf(a).take_back();
            })) {
          Value cosines = twice(rewriter, cos);
          rewriter.replaceOpWithNewOp<RotateOp>(op, op.getType(), x, cosines, twice(rewriter, sin));
          return success();
        }
  }
  return failure();
}

LogicalResult raiseLinear(MatmulOp op, PatternRewriter &rewriter) {
  auto flipped = op.getRhs().getDefiningOp<TransposeOp>();
  if (shapeOf(op.getRhs()).size() != 2)
    return failure();
  Value matrix = flipped ? flipped.getInput() : op.getRhs();
  if (!isStored(matrix) &&
      !(isa<BlockArgument>(matrix) && ShapedType::isStaticShape(shapeOf(matrix))))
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
    if (!isFloat(op) || x.getType() != op.getType())
      continue;
    std::optional<float> factor = constantOf(other);
    if (factor && !adds)
      rewriter.replaceOpWithNewOp<ScaleOp>(op, x, APFloat(*factor));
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
  patterns.add(absorbVector)
      .add(raiseRotation)
      .add(raiseRotationOfHalves)
      .add(raiseLinear)
      .add(retypeWeight);
}

void addFinalPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseSplit).add(raiseArithmetic);
}

} // namespace kerf::raising
