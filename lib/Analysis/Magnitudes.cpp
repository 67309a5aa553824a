#include "kerf/Analysis/Magnitudes.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

struct Bound {
  double magnitude = INFINITY;
  bool mayBeNegative = true;

  static Bound of(double number) { return {std::isnan(number) ? 0 : std::abs(number), number < 0}; }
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
  /// Operands come first.
  void add(OpResult result) {
    Operation *op = result.getOwner();
    // A NaN may become any integer.
    bool truncates = !hasFloats(result) && llvm::any_of(op->getOperands(), hasFloats);
    Bound bound = getElementTypeOrSelf(result).isInteger(1) ? kFraction
                  : truncates                               ? Bound()
                                                            : derive(op);
    if (bound.magnitude <= kLargestF16)
      known[result] = bound;
  }

  DenseMap<Value, double> magnitudes() const {
    DenseMap<Value, double> all;
    for (auto [value, bound] : known)
      all[value] = bound.magnitude;
    return all;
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

  static Bound ofSum(Bound term, int64_t count) {
    return ShapedType::isDynamic(count) ? Bound() : term * Bound::of(static_cast<double>(count));
  }

  /// Whether `total` is the sum of `terms` along a dimension, perhaps with an epsilon.
  bool isTotal(Value total, Value terms) const {
    Operation *op = total.getDefiningOp();
    auto map = dyn_cast_if_present<MapOp>(op);
    if (map ? map.getFunction() == Function::Add || map.getFunction() == Function::Max
            : isa_and_present<AddOp>(op))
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
          std::optional<double> number = getNumber(op);
          return number ? Bound::of(*number) : Bound();
        })
        .Case([](SoftmaxOp) { return kFraction; })
        .Case([](ActivationOp op) {
          return op.getFunction() == Activation::Sigmoid ? kFraction
                 : op.getFunction() == Activation::Tanh  ? -kFraction
                                                         : Bound();
        })
        .Case<BroadcastOp, FlattenOp, GatherOp, ReshapeOp, SliceOp, SplitOp, TakeAlongOp,
              TransposeOp, UnflattenOp>([&](Operation *op) { return of(op->getOperand(0)); })
        .Case([&](ConcatOp op) { return ofAny(op.getParts()); })
        .Case([&](ScaleOp op) {
          return of(op.getInput()) * Bound::of(op.getFactor().convertToDouble());
        })
        .Case([&](AddOp op) { return derive(Function::Add, op->getOperands()); })
        .Case([&](MulOp op) { return derive(Function::Mul, op->getOperands()); })
        .Case([&](MapOp op) { return derive(op.getFunction(), op.getInputs()); })
        .Case<HeadMatmulOp, MatmulOp>([&](Operation *op) {
          return ofSum(derive(Function::Mul, op->getOperands()), shapeOf(op->getOperand(0)).back());
        })
        .Case([&](ScatterOp op) { return ofSum(of(op.getInput()), shapeOf(op.getInput()).back()); })
        .Case([&](ReduceOp op) {
          return ofSum(of(op.getInput()), shapeOf(op.getInput())[op.getDim()]);
        })
        .Default([](Operation *) { return Bound(); });
  }

  DenseMap<Value, Bound> known;
};

} // namespace

DenseMap<Value, double> findMagnitudes(func::FuncOp function) {
  Bounds bounds;
  for (Operation &op : function.getOps())
    for (OpResult result : op.getResults())
      bounds.add(result);
  return bounds.magnitudes();
}

} // namespace kerf
