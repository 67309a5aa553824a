#include "Patterns.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// The c for which `value` is c * mean(x * x) over the last dimension, or else NaN.
float shareOfSquares(Value value, Value x) {
  value = beforeConversions(value);
  for (auto [inner, other] : operandOrders(value, Function::Mul))
    if (std::optional<float> factor = constantOf(other))
      return shareOfSquares(inner, x) * *factor;
  if (MapOp quotient = mapOf(value, Function::Div))
    return shareOfSquares(quotient.getOperand(0), x) /
           constantOf(quotient.getOperand(1)).value_or(NAN);
  auto total = value.getDefiningOp<ReduceOp>();
  if (!total || total.getKind() >= Reduction::Max || total.getDim() + 1 != shapeOf(x).size())
    return NAN;
  // A wider type may be used for the squares.
  Value squared = baseOf(beforeConversions(total.getInput()), 2);
  MapOp widened = mapOf(squared, Function::Convert);
  if (squared != x &&
      (!widened || widened.getOperand(0) != x || !widened.getType().getElementType().isF32()))
    return NAN;
  return total.getKind() == Reduction::Mean ? 1 : static_cast<float>(shapeOf(x).back());
}

/// What stands under a norm's root: share * (mean(x * x) + epsilon).
struct Statistic {
  float share, epsilon;

  static std::optional<Statistic> of(Value value, Value x) {
    auto sums = operandOrders(value, Function::Add);
    if (value)
      sums.emplace_back(value, nullptr);
    for (auto [left, right] : sums) {
      float share = shareOfSquares(left, x),
            epsilon = (right ? constantOf(right).value_or(NAN) : 0) / share;
      if (std::isnormal(share) && share > 0 && std::isfinite(epsilon) && !std::signbit(epsilon))
        return Statistic{share, epsilon};
    }
    return std::nullopt;
  }
};

/// The ways to read `op` as a value, and what that is multiplied or divided by.
SmallVector<std::pair<Value, Value>, 2> scalingsOf(MapOp op) {
  if (op.getFunction() == Function::Div)
    return {{op.getOperand(0), op.getOperand(1)}};
  return operandOrders(op, Function::Mul);
}

/// x * (root * weight) and (x * weight) * root become (x * root) * weight, also with a division.
LogicalResult weighLast(MapOp op, PatternRewriter &rewriter) {
  Function function = op.getFunction();
  auto rebuild = [&](Value x, Value root, Value weight) {
    if (x == weight || rankOf(weight) == 0 || shapeOf(weight).back() == 1 ||
        llvm::count(shapeOf(weight), 1) + 1 != rankOf(weight) || shapeOf(x) != shapeOf(op) ||
        !Statistic::of(baseOf(root, function == Function::Div ? 0.5F : -0.5F), x))
      return false;
    Value normed =
        MapOp::create(rewriter, op.getLoc(), op.getType(), function, ValueRange{x, root});
    rewriter.replaceOpWithNewOp<MapOp>(op, op.getType(), Function::Mul, ValueRange{normed, weight});
    return true;
  };
  for (auto [first, second] : scalingsOf(op)) {
    for (auto [x, weight] : operandOrders(first, Function::Mul))
      if (first.hasOneUse() &&
          (rebuild(x, second, weight) || (function == Function::Mul && rebuild(second, x, weight))))
        return success();
  }
  return failure();
}

/// Fusion may move the split into heads between a norm's statistic and its product.
LogicalResult scaleBeforeReshape(MapOp op, PatternRewriter &rewriter) {
  for (auto [split, factor] : scalingsOf(op)) {
    Value x = beforeReshapes(split), root = beforeReshapes(factor);
    if (rankOf(x) == 0 || rankOf(x) >= rankOf(op) || shapeOf(split) != shapeOf(op) ||
        rankOf(factor) != rankOf(op) ||
        !Statistic::of(baseOf(root, op.getFunction() == Function::Div ? 0.5F : -0.5F), x))
      continue;
    ArrayRef<int64_t> rows = shapeOf(x).drop_back();
    if (shapeOf(root).drop_back() != rows || shapeOf(op).take_front(rows.size()) != rows ||
        shapeOf(factor).take_front(rows.size()) != rows)
      continue;
    Value normed = MapOp::create(rewriter, op.getLoc(), withShape(op, shapeOf(x)), op.getFunction(),
                                 ValueRange{x, root});
    rewriter.replaceOp(op, reshape(rewriter, normed, shapeOf(op)));
    return success();
  }
  return failure();
}

LogicalResult raiseRmsNorm(MapOp op, PatternRewriter &rewriter) {
  bool hasRoot = false;
  for (auto [x, factor] : scalingsOf(op)) {
    Value base = baseOf(factor, op.getFunction() == Function::Div ? 0.5F : -0.5F);
    hasRoot |= base != nullptr;
    std::optional<Statistic> statistic = Statistic::of(base, x);
    if (!statistic)
      continue;
    if (!hasFloats(x) || !hasFloats(op) || ShapedType::isDynamic(shapeOf(x).back()))
      return rewriter.notifyMatchFailure(
          op, "not raised to an RMS norm: it needs floats whose last dimension is static");
    Value input = MapOp::create(rewriter, op.getLoc(), op.getType(), Function::Convert, x);
    Value normed = RmsNormOp::create(rewriter, op.getLoc(), op.getType(), input, ValueRange(),
                                     APFloat(statistic->epsilon));
    rewriter.replaceOp(op, rewriter.createOrFold<ScaleOp>(
                               op.getLoc(), normed, APFloat(1 / std::sqrt(statistic->share))));
    return success();
  }
  if (!hasRoot)
    return failure();
  return rewriter.notifyMatchFailure(
      op, "not raised to an RMS norm: the root is not of the mean or sum of x * x "
          "over the last dimension, plus a constant of 0 or more");
}

/// An RMS norm of `x - mean(x)`.
LogicalResult raiseLayerNorm(RmsNormOp op, PatternRewriter &rewriter) {
  MapOp centered = mapOf(op.getInput(), Function::Sub);
  auto mean =
      centered ? beforeConversions(centered.getOperand(1)).getDefiningOp<ReduceOp>() : nullptr;
  if (!mean || mean.getKind() != Reduction::Mean || mean.getDim() + 1 != shapeOf(op).size() ||
      beforeConversions(mean.getInput()) != beforeConversions(centered.getOperand(0)) ||
      centered.getOperand(0).getType() != op.getType())
    return failure();
  rewriter.replaceOpWithNewOp<LayerNormOp>(op, op.getType(), centered.getOperand(0), op.getAffine(),
                                           op.getEpsilon(), op.getPlusOne());
  return success();
}

/// In 16 bits, `1 + weight` would lose most of the weight.
template <typename NormOp>
LogicalResult absorbOne(NormOp op, PatternRewriter &rewriter) {
  if (op.getAffine().empty() || op.getPlusOne())
    return failure();
  for (auto [one, weight] : operandOrders(beforeConversions(op.getAffine()[0]), Function::Add)) {
    if (constantOf(one) != 1.0F || !isStored(weight) ||
        shapeOf(weight) != shapeOf(op.getAffine()[0]))
      continue;
    Value own = convert(rewriter, weight, op.getType().getElementType());
    rewriter.modifyOpInPlace(op, [&] {
      op.setOperand(1, own);
      op.setPlusOne(true);
    });
    return success();
  }
  return failure();
}

/// A norm computes in f32 anyway, so it needs no conversions to that and back.
template <typename NormOp>
LogicalResult normInOwnType(MapOp op, PatternRewriter &rewriter) {
  auto norm =
      op.getFunction() == Function::Convert ? op.getOperand(0).getDefiningOp<NormOp>() : nullptr;
  MapOp widened = norm ? mapOf(norm.getInput(), Function::Convert) : nullptr;
  if (!widened || !norm.getType().getElementType().isF32() || !hasFloats(op) ||
      widened.getOperand(0).getType() != op.getType() || !llvm::all_of(norm.getAffine(), isStored))
    return failure();
  auto affine = llvm::map_to_vector(norm.getAffine(), [&](Value vector) {
    return convert(rewriter, vector, op.getType().getElementType());
  });
  rewriter.replaceOp(op,
                     NormOp::create(rewriter, norm.getLoc(), op.getType(), widened.getOperand(0),
                                    affine, norm.getEpsilon(), norm.getPlusOne()));
  return success();
}

/// A single head is an axis only while it has a dimension, and a norm of the flat features would
/// need an all-reduce.
template <typename NormOp>
LogicalResult normAfterReshape(ReshapeOp op, PatternRewriter &rewriter) {
  auto norm = op.getInput().getDefiningOp<NormOp>();
  if (!norm || !norm->hasOneUse() || shapeOf(op).size() <= shapeOf(norm).size() ||
      shapeOf(op).back() != shapeOf(norm).back() ||
      llvm::all_of(op->getUsers(), llvm::IsaPred<ReshapeOp>))
    return failure();
  rewriter.replaceOp(op, NormOp::create(rewriter, norm.getLoc(), op.getType(),
                                        reshape(rewriter, norm.getInput(), shapeOf(op)),
                                        norm.getAffine(), norm.getEpsilon(), norm.getPlusOne()));
  return success();
}

/// The size of the heads of the recurrent op that `value` comes from, element by element, or 0.
int64_t findRecurrentHeadSize(Value value, int depth = 12) {
  Operation *op = value.getDefiningOp();
  if (isa_and_present<LinearAttentionOp>(op))
    return shapeOf(value).back();
  if (depth > 0 && isa_and_present<MapOp, AddOp, MulOp, ReshapeOp>(op))
    for (Value operand : op->getOperands())
      if (int64_t size = findRecurrentHeadSize(operand, depth - 1))
        return size;
  return 0;
}

/// As a dimension of their own, groups of several heads could only be assigned whole.
LogicalResult raiseGroupNorm(ReshapeOp op, PatternRewriter &rewriter) {
  auto norm = op.getInput().getDefiningOp<RmsNormOp>();
  if (!norm || !norm->hasOneUse() || !norm.getAffine().empty() ||
      shapeOf(op).back() <= shapeOf(norm).back())
    return failure();
  int64_t size = shapeOf(norm).back(), headSize = findRecurrentHeadSize(norm.getInput());
  if (headSize == 0 || headSize >= size || shapeOf(op).back() % size != 0)
    return failure();
  rewriter.replaceOp(op, GroupNormOp::create(rewriter, norm.getLoc(),
                                             reshape(rewriter, norm.getInput(), shapeOf(op)), size,
                                             norm.getEpsilon()));
  return success();
}

template <typename NormOp>
void addPatternsOf(RewritePatternSet &patterns) {
  patterns.add(absorbOne<NormOp>).add(normInOwnType<NormOp>).add(normAfterReshape<NormOp>);
}

} // namespace

Value baseOf(Value value, float exponent) {
  if (MapOp power = mapOf(value, Function::Pow);
      power && constantOf(power.getOperand(1)) == exponent)
    return power.getOperand(0);
  if (MapOp product = mapOf(value, Function::Mul);
      product && exponent == 2 && product.getOperand(0) == product.getOperand(1))
    return product.getOperand(0);
  if (MapOp root = mapOf(value, exponent > 0 ? Function::Sqrt : Function::Rsqrt);
      root && std::abs(exponent) == 0.5F)
    return root.getOperand(0);
  if (exponent == 1)
    return value;
  MapOp inverse = mapOf(value, Function::Div);
  return inverse && constantOf(inverse.getOperand(0)) == 1.0F
             ? baseOf(inverse.getOperand(1), -exponent)
             : nullptr;
}

void addNormPatterns(RewritePatternSet &patterns) {
  patterns.add(weighLast)
      .add(scaleBeforeReshape)
      .add(raiseRmsNorm)
      .add(raiseLayerNorm)
      .add(raiseGroupNorm);
  addPatternsOf<RmsNormOp>(patterns);
  addPatternsOf<LayerNormOp>(patterns);
}

} // namespace kerf::raising
