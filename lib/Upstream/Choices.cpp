// The ops that pick the largest elements, as routers and greedy decoding do.
#include "Translation.h"

#include "kerf/Analysis/Constants.h"

#include <cmath>

using namespace mlir;

namespace kerf::upstream {
namespace {

/// The values and the indices of the `count` best along the last dimension. `keys` orders them.
Values pick(Translation &b, Operation *op, Value x, Value keys, int64_t count) {
  expect(isa<FloatType>(getElementTypeOrSelf(x)), "it picks among integers");
  expectFit(op->getNumResults() == 2 && rankOf(x) > 0 && count > 0);
  expect(count <= shapeOf(x).back(), "it picks from a dynamic dimension");
  int64_t last = rankOf(x) - 1;
  Value indices = TopKOp::create(b, resized(x, last, count).clone(b.getI64Type()), keys);
  return {TakeAlongOp::create(b, x, indices, last),
          b.convert(indices, elementFor(op->getResult(1).getType()))};
}

bool isIotaAlong(Value value, int64_t dim) {
  int64_t rank = rankOf(value), size = shapeOf(value)[dim];
  while (value.getDefiningOp<BroadcastOp>() || isConversion(value))
    value = value.getDefiningOp()->getOperand(0);
  if (rankOf(value) != rank || shapeOf(value)[dim] != size)
    return false;
  while (value.getDefiningOp<ReshapeOp>() || isConversion(value))
    value = value.getDefiningOp()->getOperand(0);
  return value.getDefiningOp<IotaOp>() && shapeOf(value)[0] == size;
}

/// A reducer of a value and its index.
class Reducer {
public:
  Reducer(Translation &b, Block &body) {
    for (Value argument : body.getArguments())
      arguments.push_back(own[argument] = b.real(0));
    for (Operation &op : llvm::drop_end(body)) {
      expect(llvm::is_contained({"compare", "select", "and", "or"}, op.getName().stripDialect()),
             kOther);
      Value result = translateElementwise(b, &op, [&](Value x) { return find(x); });
      expect(result && result.getDefiningOp<MapOp>(), kOther);
      steps.push_back((own[op.getResult(0)] = result).getDefiningOp<MapOp>());
    }
    results = llvm::map_to_vector<2>(body.back().getOperands(), [&](Value x) { return find(x); });
    expectFit(arguments.size() == 4 && results.size() == 2);
  }

  /// Whether it keeps a NaN, or else the greatest `sign * value`, and the first of equal ones. It
  /// only compares and selects, so these few numbers stand for all.
  bool keepsBest(double sign) const {
    for (double x : {1.0, 2.0, double{NAN}}) {
      for (double y : {1.0, 2.0, double{NAN}}) {
        auto [value, index] = run({x, 5, y, 6});
        bool isFirst = std::isnan(x) || sign * x >= sign * y;
        double best = isFirst ? x : y;
        if (index != (isFirst ? 5 : 6) || (std::isnan(best) ? !std::isnan(value) : value != best))
          return false;
      }
    }
    return true;
  }

  static constexpr const char *kOther = "it reduces several tensors, and is no argmax or argmin";

private:
  Value find(Value value) const {
    expect(own.contains(value), kOther);
    return own.at(value);
  }

  std::pair<double, double> run(ArrayRef<double> given) const {
    DenseMap<Value, double> numbers;
    for (auto [argument, number] : llvm::zip(arguments, given))
      numbers[argument] = number;
    for (MapOp step : steps) {
      auto x = llvm::map_to_vector(step.getOperands(), [&](Value own) { return numbers[own]; });
      numbers[step] = evaluate(step.getFunction(), x).value_or(NAN);
    }
    return {numbers.lookup(results[0]), numbers.lookup(results[1])};
  }

  DenseMap<Value, Value> own;
  Values arguments, results;
  SmallVector<MapOp> steps;
};

} // namespace

Values translateTopK(Translation &b, Operation *op) {
  expectFit(op->getNumOperands() == 1 && op->getNumResults() == 2 &&
            isKerfTensor(op->getResult(0).getType()) && rankOf(op->getResult(0)) > 0);
  Value x = b.tensorOf(op->getOperand(0));
  return pick(b, op, x, x, shapeOf(op->getResult(0)).back());
}

Values translateArgmax(Translation &b, Operation *op) {
  auto dims = op->getAttrOfType<DenseI64ArrayAttr>("dimensions");
  expect(op->getNumOperands() == 4 && dims && dims.size() == 1 && op->getNumRegions() == 1 &&
             op->getRegion(0).hasOneBlock() && !op->getRegion(0).front().empty(),
         Reducer::kOther);
  auto operand = [&](int index) { return b.tensorOf(op->getOperand(index)); };
  Value x = operand(0), start = operand(2);
  int64_t dim = dims[0], last = rankOf(x) - 1;
  expectFit(dim >= 0 && dim <= last && shapeOf(operand(1)) == shapeOf(x));
  while (isConversion(start))
    start = start.getDefiningOp()->getOperand(0);
  double sign = getNumber(start) == INFINITY ? -1 : 1;
  expect(getNumber(start) == -sign * INFINITY && integerOf(operand(3)) == 0 &&
             isIotaAlong(operand(1), dim) && Reducer(b, op->getRegion(0).front()).keepsBest(sign),
         Reducer::kOther);
  auto order = llvm::to_vector(llvm::seq(last + 1));
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  x = b.transpose(x, order);
  return llvm::map_to_vector<2>(pick(b, op, x, sign > 0 ? x : b.map(Function::Neg, x), 1),
                                [&](Value result) { return b.withoutUnit(result, last); });
}

} // namespace kerf::upstream
