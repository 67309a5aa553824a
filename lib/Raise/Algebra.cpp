// Other spellings of a mean, a variance, the activations and a stack.
#include "Patterns.h"

#include "kerf/Analysis/Constants.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

LogicalResult raiseMean(MapOp op, PatternRewriter &rewriter) {
  bool divides = op.getFunction() == Function::Div;
  for (auto [x, other] : divides ? quotientsOf(op) : operandOrders(op, Function::Mul)) {
    ReduceOp sum = reductionOf(x, Reduction::Sum);
    float number = constantOf(other).value_or(0);
    if (!sum || !hasFloats(op) || sum.getType() != op.getType())
      continue;
    auto count = static_cast<float>(shapeOf(sum.getInput())[sum.getDim()]);
    if (count < 1 || number != (divides ? count : 1 / count))
      continue;
    rewriter.replaceOpWithNewOp<ReduceOp>(op, Reduction::Mean, sum.getInput(), sum.getDim());
    return success();
  }
  return failure();
}

/// mean(x * x) - mean(x) * mean(x) becomes a mean of squares, which is never negative.
LogicalResult centerVariance(MapOp op, PatternRewriter &rewriter) {
  for (auto [x, zero] : operandOrders(op, Function::Max)) {
    ReduceOp mean = reductionOf(x, Reduction::Mean);
    if (mean && constantOf(zero) == 0.0F && baseOf(mean.getInput(), 2) &&
        x.getType() == op.getType()) {
      rewriter.replaceOp(op, x);
      return success();
    }
  }
  if (op.getFunction() != Function::Sub)
    return failure();
  ReduceOp squares = reductionOf(op.getOperand(0), Reduction::Mean),
           mean = reductionOf(baseOf(op.getOperand(1), 2), Reduction::Mean);
  if (!squares || !mean || squares.getDim() != mean.getDim() || mean.getType() != op.getType() ||
      baseOf(squares.getInput(), 2) != mean.getInput())
    return failure();
  TensorBuilder b(op);
  b.setListener(rewriter.getListener());
  Value centered = b.sub(mean.getInput(), mean);
  rewriter.replaceOpWithNewOp<ReduceOp>(op, Reduction::Mean, b.mul(centered, centered),
                                        mean.getDim());
  return success();
}

/// x, if `value` is 1 + exp(-x).
Value logisticOf(Value value) {
  for (auto [one, other] : operandOrders(value, Function::Add)) {
    MapOp power = mapOf(other, Function::Exp);
    MapOp negated = power ? mapOf(power.getOperand(0), Function::Neg) : nullptr;
    if (negated && constantOf(one) == 1.0F)
      return negated.getOperand(0);
  }
  return nullptr;
}

/// x, if `op` is a sigmoid that cannot overflow: (x >= 0 ? 1 : e) / (1 + e), with e = exp(-|x|).
Value steadyLogisticOf(MapOp op) {
  MapOp size = mapOf(logisticOf(op.getOperand(1)), Function::Abs);
  MapOp select = mapOf(op.getOperand(0), Function::Select);
  MapOp test = select ? mapOf(select.getOperand(0), Function::Le) : nullptr;
  bool matches =
      size && test && constantOf(test.getOperand(0)) == 0.0F &&
      test.getOperand(1) == size.getOperand(0) && constantOf(select.getOperand(1)) == 1.0F &&
      mapOf(select.getOperand(2), Function::Exp) &&
      llvm::is_contained(op.getOperand(1).getDefiningOp()->getOperands(), select.getOperand(2));
  return matches ? size.getOperand(0) : nullptr;
}

LogicalResult raiseActivation(MapOp op, PatternRewriter &rewriter) {
  auto become = [&](Activation function, Value x) {
    if (x.getType() != op.getType())
      return failure();
    rewriter.replaceOpWithNewOp<ActivationOp>(op, function, x);
    return success();
  };
  for (auto [x, gate] : operandOrders(op, Function::Mul))
    if (auto own = gate.getDefiningOp<ActivationOp>();
        own && own.getFunction() == Activation::Sigmoid && own.getInput() == x)
      return become(Activation::Silu, x);
  if (op.getFunction() != Function::Div)
    return failure();
  if (Value x = steadyLogisticOf(op))
    return become(Activation::Sigmoid, x);
  Value x = logisticOf(op.getOperand(1));
  if (!x || (op.getOperand(0) != x && constantOf(op.getOperand(0)) != 1.0F))
    return failure();
  return become(op.getOperand(0) == x ? Activation::Silu : Activation::Sigmoid, x);
}

/// A select by the index in a last dimension of 2 stacks its operands, as in a view of complex
/// numbers as pairs.
LogicalResult raiseStack(MapOp op, PatternRewriter &rewriter) {
  if (op.getFunction() != Function::Select || rankOf(op.getOperand(0)) == 0 ||
      shapeOf(op.getOperand(0)).back() != 2)
    return failure();
  size_t last = rankOf(op) - 1;
  SmallVector<int64_t> holds = evaluateIndices(op.getOperand(0));
  std::array<Value, 2> parts{op.getOperand(1), op.getOperand(2)};
  if (holds.size() != 2 || (holds[0] == 0) == (holds[1] == 0) ||
      llvm::any_of(parts, [&](Value part) { return part.getType() != resized(op, last, 1); }))
    return failure();
  if (holds[0] == 0)
    std::swap(parts[0], parts[1]);
  rewriter.replaceOpWithNewOp<ConcatOp>(op, ValueRange(parts), last);
  return success();
}

} // namespace

void addAlgebraPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseMean).add(centerVariance).add(raiseActivation).add(raiseStack);
}

} // namespace kerf::raising
