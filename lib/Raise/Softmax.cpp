// A softmax is powers over their sum. The other spellings are first brought to that quotient.
#include "Patterns.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// An exponential that is 0 wherever one of its masks says so.
struct Powers {
  MapOp exp;
  SmallVector<Mask, 2> masks;

  static Powers of(Value value) {
    value = beforeConversions(value);
    Powers own{mapOf(value, Function::Exp)};
    auto within = [&](Value inner, Mask mask) {
      if (own.exp || shapeOf(inner) != shapeOf(value) ||
          !getElementTypeOrSelf(mask.first).isInteger(1))
        return;
      own = of(inner);
      if (own.exp)
        own.masks.push_back(mask);
    };
    if (auto [inner, mask] = maskedBy(value, 0); inner)
      within(inner, mask);
    for (auto [inner, factor] : operandOrders(value, Function::Mul)) {
      while (MapOp converted = mapOf(factor, Function::Convert)) {
        if (!hasFloats(factor))
          break;
        factor = converted.getOperand(0);
      }
      within(inner, {factor, true});
    }
    return own;
  }
};

/// A softmax is the same whatever is subtracted from a whole row, so that need not be its maximum.
Value withoutShift(Value x, size_t dim) {
  MapOp shifted = mapOf(x, Function::Sub);
  if (!shifted || shapeOf(shifted.getOperand(0)) != shapeOf(x))
    return x;
  ArrayRef<int64_t> shift = shapeOf(shifted.getOperand(1));
  size_t fromEnd = shapeOf(x).size() - dim;
  return shift.size() < fromEnd || shift[shift.size() - fromEnd] == 1 ? shifted.getOperand(0) : x;
}

/// The softmax, if `divisor` is the sum of `dividend`.
Value buildSoftmax(PatternRewriter &rewriter, Operation *op, Value dividend, Value divisor) {
  ReduceOp sum = reductionOf(beforeConversions(divisor), Reduction::Sum);
  Powers above = Powers::of(dividend), below = sum ? Powers::of(sum.getInput()) : Powers();
  if (!above.exp || above.exp != below.exp)
    return nullptr;
  Value x = withoutShift(above.exp.getOperand(0), sum.getDim());
  // What is minus infinity already needs no mask on its power.
  for (auto inner = maskedBy(x, -INFINITY); inner.first; inner = maskedBy(inner.first, -INFINITY)) {
    llvm::erase(above.masks, inner.second);
    llvm::erase(below.masks, inner.second);
  }
  if (!hasFloats(x) || above.masks != below.masks)
    return nullptr;
  TensorBuilder b(op);
  b.setListener(rewriter.getListener());
  for (auto [mask, keeps] : above.masks) {
    Value never = b.real(-INFINITY);
    x = keeps ? b.select(mask, x, never) : b.select(mask, never, x);
  }
  return SoftmaxOp::create(b, x, sum.getDim());
}

LogicalResult raiseSoftmax(MapOp op, PatternRewriter &rewriter) {
  for (auto [dividend, divisor] : quotientsOf(op)) {
    if (Value softmax = hasFloats(op) ? buildSoftmax(rewriter, op, dividend, divisor) : nullptr) {
      rewriter.replaceOp(op, convert(rewriter, softmax, op.getType().getElementType()));
      return success();
    }
  }
  return failure();
}

/// (powers @ values) / sum(powers) becomes softmax @ values.
LogicalResult divideBeforeMatmul(MapOp op, PatternRewriter &rewriter) {
  for (auto [dividend, divisor] : quotientsOf(op)) {
    auto product = beforeConversions(dividend).getDefiningOp<MatmulOp>();
    ReduceOp sum = reductionOf(beforeConversions(divisor), Reduction::Sum);
    if (!product || !product->hasOneUse() || !sum || sum.getDim() + 1 != shapeOf(sum).size() ||
        !hasFloats(op) || shapeOf(product) != shapeOf(op) || rankOf(product.getRhs()) < 2)
      continue;
    Value softmax = buildSoftmax(rewriter, op, product.getLhs(), divisor);
    if (!softmax)
      continue;
    Value weights = convert(rewriter, softmax, getElementTypeOrSelf(product.getLhs()));
    Operation *whole = rewriter.clone(*product);
    whole->setOperand(0, weights);
    rewriter.replaceOp(op, convert(rewriter, whole->getResult(0), op.getType().getElementType()));
    return success();
  }
  return failure();
}

/// The sum, if `value` is the logarithm of a sum of powers.
ReduceOp sumUnderLog(Value value) {
  MapOp log = mapOf(beforeConversions(value), Function::Log);
  Value total = log ? beforeConversions(log.getOperand(0)) : nullptr;
  if (MapOp size = mapOf(total, Function::Abs))
    total = size.getOperand(0);
  ReduceOp sum = reductionOf(total, Reduction::Sum);
  return sum && Powers::of(sum.getInput()).exp ? sum : nullptr;
}

/// exp(x - log(sum(exp(x)))), also with a shift that is taken from both x and added to the
/// logarithm.
LogicalResult raiseLogSumExp(MapOp op, PatternRewriter &rewriter) {
  Value exponent =
      op.getFunction() == Function::Exp ? beforeConversions(op.getOperand(0)) : nullptr;
  auto [kept, mask] = maskedBy(exponent, -INFINITY);
  MapOp difference = mapOf(kept ? kept : exponent, Function::Sub);
  if (!difference)
    return failure();
  Value x = difference.getOperand(0), taken = beforeConversions(difference.getOperand(1));
  auto readings = operandOrders(taken, Function::Add);
  readings.emplace_back(taken, nullptr);
  for (auto [log, shift] : readings) {
    ReduceOp sum = sumUnderLog(log);
    MapOp power = sum ? Powers::of(sum.getInput()).exp : nullptr;
    Value summed = power ? power.getOperand(0) : nullptr;
    MapOp shifted = mapOf(summed, Function::Sub);
    if (shift ? !shifted || shifted.getOperand(0) != x || shifted.getOperand(1) != shift ||
                    withoutShift(summed, sum.getDim()) != x
              : summed != x)
      continue;
    if (Value softmax = buildSoftmax(rewriter, op, power, sum)) {
      TensorBuilder b(op);
      b.setListener(rewriter.getListener());
      if (Value zero = kept ? b.real(0) : nullptr)
        softmax =
            mask.second ? b.select(mask.first, softmax, zero) : b.select(mask.first, zero, softmax);
      rewriter.replaceOp(op, convert(rewriter, softmax, op.getType().getElementType()));
      return success();
    }
  }
  return failure();
}

} // namespace

void addSoftmaxPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseSoftmax).add(divideBeforeMatmul).add(raiseLogSumExp);
}

} // namespace kerf::raising
