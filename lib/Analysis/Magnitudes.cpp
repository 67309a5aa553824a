#include "kerf/Analysis/Magnitudes.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

constexpr double kLargestF16 = 65504;

struct Bound {
  double magnitude = INFINITY;
  bool mayBeNegative = true;

  static Bound of(double number) { return {std::abs(number), number < 0}; }
  Bound operator+(Bound other) const {
    return {magnitude + other.magnitude, mayBeNegative || other.mayBeNegative};
  }
  Bound operator*(Bound other) const {
    return {magnitude * other.magnitude, mayBeNegative || other.mayBeNegative};
  }
  Bound operator-() const { return {magnitude, true}; }
};

constexpr Bound kFraction{1, false};

class Bounds {
public:
  /// Operands come first. False if it has no bound.
  bool add(OpResult result) {
    Type element = getElementTypeOrSelf(result);
    Bound bound = element.isInteger(1)      ? kFraction
                  : isa<FloatType>(element) ? derive(result.getOwner())
                                            : Bound();
    return bound.magnitude <= kLargestF16 && known.try_emplace(result, bound).second;
  }

private:
  Bound of(Value value) const { return known.lookup(value); }

  Bound ofAny(ValueRange values) const {
    Bound all{0, false};
    for (Value value : values)
      all = {std::max(all.magnitude, of(value).magnitude),
             all.mayBeNegative || of(value).mayBeNegative};
    return all;
  }

  Bound ofSum(Value terms, int64_t count) const {
    return ShapedType::isDynamic(count) ? Bound() : of(terms) * Bound::of(count);
  }

  /// Whether `total` is the sum of `terms` along a dimension, perhaps with an epsilon.
  bool isTotal(Value total, Value terms) const {
    Operation *op = total.getDefiningOp();
    auto map = dyn_cast_if_present<MapOp>(op);
    if (map ? map.getFunction() == Function::Add : isa_and_present<AddOp>(op))
      op = of(op->getOperand(1)).mayBeNegative ? nullptr : op->getOperand(0).getDefiningOp();
    auto sum = dyn_cast_if_present<ReduceOp>(op);
    return sum && sum.getKind() == Reduction::Sum && sum.getInput() == terms;
  }

  Bound derive(Function function, ValueRange x) const {
    switch (function) {
    case Function::Convert:
      return of(x[0]);
    case Function::Add:
      return of(x[0]) + of(x[1]);
    case Function::Sub:
      return of(x[0]) + -of(x[1]);
    case Function::Mul:
      return of(x[0]) * of(x[1]);
    case Function::Div:
      return !of(x[0]).mayBeNegative && isTotal(x[1], x[0]) ? kFraction : Bound();
    case Function::Select:
      return ofAny(x.drop_front());
    default:
      return {};
    }
  }

  Bound derive(Operation *any) const {
    return TypeSwitch<Operation *, Bound>(any)
        .Case([](ConstantOp op) {
          return Bound::of(op.getValue().getValues<APFloat>()[0].convertToDouble());
        })
        .Case([](SoftmaxOp) { return kFraction; })
        .Case([](ActivationOp op) {
          return op.getFunction() == Activation::Sigmoid ? kFraction
                 : op.getFunction() == Activation::Tanh  ? -kFraction
                                                         : Bound();
        })
        .Case<BroadcastOp, FlattenOp, GatherOp, ReshapeOp, SplitOp, TakeAlongOp, TransposeOp,
              UnflattenOp>([&](Operation *op) { return of(op->getOperand(0)); })
        .Case([&](ConcatOp op) { return ofAny(op.getParts()); })
        .Case([&](ScaleOp op) {
          return of(op.getInput()) * Bound::of(op.getFactor().convertToDouble());
        })
        .Case([&](AddOp op) { return derive(Function::Add, op->getOperands()); })
        .Case([&](MulOp op) { return derive(Function::Mul, op->getOperands()); })
        .Case([&](MapOp op) { return derive(op.getFunction(), op.getInputs()); })
        .Case([&](ScatterOp op) { return ofSum(op.getInput(), shapeOf(op.getInput()).back()); })
        .Case([&](ReduceOp op) { return ofSum(op.getInput(), shapeOf(op.getInput())[op.getDim()]); })
        .Default([](Operation *) { return Bound(); });
  }

  DenseMap<Value, Bound> known;
};

} // namespace

DenseSet<Value> findBoundedValues(func::FuncOp function) {
  Bounds bounds;
  DenseSet<Value> bounded;
  for (Operation &op : function.getOps())
    for (OpResult result : op.getResults())
      if (bounds.add(result))
        bounded.insert(result);
  return bounded;
}

} // namespace kerf
