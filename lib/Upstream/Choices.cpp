// The ops that pick or sort the largest elements, as routers and greedy decoding do.
#include "Translation.h"

#include "kerf/Analysis/Constants.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;

namespace kerf::upstream {
namespace {

/// The time of a sort grows with the square of its length.
constexpr int64_t kLongestSort = 1024;

Value topOfFloats(Translation &b, Value keys, int64_t count) {
  return TopKOp::create(b, resized(keys, rankOf(keys) - 1, count).clone(b.getI64Type()), keys);
}

/// The maximum or minimum of the last dimension, and its first index. Unlike `kerf.top_k`, this
/// takes integers and a dynamic size.
Values findExtreme(Translation &b, Reduction kind, Value x) {
  int64_t last = rankOf(x) - 1;
  x = hasFloats(x) ? x : b.convert(x, b.getI64Type());
  Size size = b.sizeOf(x, last);
  Value best = b.reduce(kind, x, last), isBest = b.map(Function::Eq, {x, best});
  // A NaN makes the extreme NaN, which equals nothing.
  if (hasFloats(x))
    isBest = b.map(Function::Or, {isBest, b.map(Function::Ne, {x, x})});
  return {best, b.reduce(Reduction::Min, b.select(isBest, b.iota(size), b.valueOf(size)), last)};
}

/// A radix sort, by three digits that f32 holds exactly. Only the highest has a sign.
Value topOfIntegers(Translation &b, Value keys, int64_t count) {
  int64_t last = rankOf(keys) - 1, size = shapeOf(keys).back();
  expect(size <= kLongestSort, "it picks among more than 1024 integers");
  Value rest = b.convert(keys, b.getI64Type()), base = b.integer(1 << 22), order;
  for (bool isHighest : {false, false, true}) {
    Value digits = isHighest ? rest : b.map(Function::Rem, {rest, base});
    Value step = topOfFloats(b, b.convert(digits, b.getF32Type()), isHighest ? count : size);
    order = order ? TakeAlongOp::create(b, order, step, last) : step;
    if (!isHighest)
      rest = TakeAlongOp::create(b, b.map(Function::FloorDiv, {rest, base}), step, last);
  }
  return order;
}

/// The values and the indices of the `count` best along the last dimension. `keys` orders them.
Values pick(Translation &b, Value x, Value keys, int64_t count) {
  expectFit(rankOf(x) > 0 && count > 0);
  expect(count <= shapeOf(x).back(), "it picks from a dynamic dimension");
  Value indices = hasFloats(x) ? topOfFloats(b, keys, count)
                  : count == 1 ? findExtreme(b, Reduction::Max, keys)[1]
                               : topOfIntegers(b, keys, count);
  return {TakeAlongOp::create(b, x, indices, rankOf(x) - 1), indices};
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

constexpr const char *kNoArgmax = "it reduces several tensors, and is no argmax or argmin";

/// A value and its index.
template <typename T>
using Entry = std::array<T, 2>;

/// The body of a reduction that may be an argmax. Writers spell that in many ways, so it is run.
class Reducer {
public:
  /// The three entries are values of `body`.
  Reducer(Translation &b, Block &body, Entry<Value> earlier, Entry<Value> later,
          Entry<Value> kept) {
    constexpr size_t kMostOps = 32;
    constexpr StringRef kNames = "and andi cmpf cmpi compare index_cast maximum maximumf maxsi "
                                 "minimum minimumf minsi or ori select";
    DenseMap<Value, Value> own;
    auto find = [&](Value value) {
      expect(own.contains(value), kNoArgmax);
      return own.at(value);
    };
    expect(body.getOperations().size() < kMostOps, kNoArgmax);
    for (Value given : llvm::concat<Value>(earlier, later))
      arguments.push_back(own[given] = b.real(0));
    for (Operation &op : llvm::drop_end(body)) {
      if (op.getNumResults() == 1 && own.contains(op.getResult(0)))
        continue;
      Value result = llvm::is_contained(llvm::split(kNames, ' '), op.getName().stripDialect())
                         ? translateElementwise(b, &op, find)
                         : nullptr;
      expect(result != nullptr, kNoArgmax);
      own[op.getResult(0)] = result;
    }
    results = {find(kept[0]), find(kept[1])};
  }

  /// Whether it keeps the greatest `sign * value`, and the first of equal ones. It only compares
  /// and selects, so three numbers stand for all. Writers differ on NaN, which wins in Kerf.
  bool keepsBest(double sign) const {
    for (double x : {-1, 1, 2}) {
      for (double y : {-1, 1, 2}) {
        DenseMap<Value, double> known;
        for (auto [argument, number] : llvm::zip(arguments, std::array{x, 5.0, y, 6.0}))
          known[argument] = number;
        if (Entry<double>{run(results[0], known), run(results[1], known)} !=
            (sign * x >= sign * y ? Entry<double>{x, 5} : Entry<double>{y, 6}))
          return false;
      }
    }
    return true;
  }

private:
  static double run(Value value, DenseMap<Value, double> &known) {
    if (known.contains(value))
      return known.at(value);
    std::optional<double> number = getNumber(value);
    if (auto map = value.getDefiningOp<MapOp>())
      number =
          evaluate(map.getFunction(),
                   llvm::map_to_vector(map.getOperands(), [&](Value x) { return run(x, known); }));
    return known[value] = number.value_or(NAN);
  }

  Values arguments;
  Entry<Value> results;
};

/// The best values along `dim`, and their indices as i64. `start` is what the reduction starts
/// from.
Values findBest(Translation &b, Value x, int64_t dim, Entry<Value> start, const Reducer &reducer) {
  double sign = reducer.keepsBest(1) ? 1 : -1;
  expect(reducer.keepsBest(sign) && uniformNumberIn(start[1]) == 0, kNoArgmax);
  Function better = sign > 0 ? Function::Max : Function::Min;
  int64_t last = rankOf(x) - 1;
  auto order = llvm::to_vector(llvm::seq(last + 1));
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  x = b.transpose(x, order);
  auto type = dyn_cast<FloatType>(getElementTypeOrSelf(x));
  Values best = type && ShapedType::isStatic(shapeOf(x).back())
                    ? pick(b, x, sign > 0 ? x : b.map(Function::Neg, x), 1)
                    : findExtreme(b, sign > 0 ? Reduction::Max : Reduction::Min, x);
  for (Value &own : best)
    own = b.withoutUnit(own, last);
  if (!type) {
    Value kept = b.map(better, {best[0], start[0]});
    return {kept, b.select(b.map(Function::Eq, {kept, start[0]}), b.integer(0), best[1])};
  }
  double worst = -sign * uniformNumberIn(start[0]).value_or(0);
  expect(worst >= APFloat::getLargest(type.getFloatSemantics()).convertToDouble(), kNoArgmax);
  if (std::isfinite(worst))
    best[0] = b.map(better, {best[0], b.real(-sign * worst)});
  return best;
}

/// A predicate in lower case, as "lt" or "oge", if `op` compares in the order of Kerf's types.
std::string predicateOf(Operation *op) {
  if (auto floats = dyn_cast_if_present<arith::CmpFOp>(op))
    return stringifyEnum(floats.getPredicate()).str();
  if (auto integers = dyn_cast_if_present<arith::CmpIOp>(op)) {
    StringRef name = stringifyEnum(integers.getPredicate());
    return name.starts_with(integers.getLhs().getType().isInteger(1) ? "u" : "s") ? name.str() : "";
  }
  if (!op || op->getName().stripDialect() != "compare" || op->getNumOperands() != 2)
    return "";
  return directionOf(op);
}

/// Without the selects by which JAX gives all zeros one sign, and all NaNs one too.
Value withoutCanonicalForms(Value key, int limit = 2) {
  Operation *select = key.getDefiningOp();
  if (limit == 0 || !select || select->getName().stripDialect() != "select" ||
      select->getNumOperands() != 3)
    return key;
  auto numberIn = [](Value value) {
    Operation *op = value.getDefiningOp();
    auto all = op && op->getName().stripDialect() == "constant"
                   ? op->getAttrOfType<SplatElementsAttr>("value")
                   : nullptr;
    return all && isa<FloatType>(all.getElementType())
               ? all.getSplatValue<FloatAttr>().getValueAsDouble()
               : 1;
  };
  Value x = withoutCanonicalForms(select->getOperand(2), limit - 1);
  Operation *test = select->getOperand(0).getDefiningOp();
  std::string predicate = predicateOf(test);
  double put = numberIn(select->getOperand(1));
  bool isCanonical = (predicate == "eq" && put == 0 && numberIn(test->getOperand(1)) == 0) ||
                     (predicate == "ne" && std::isnan(put) && test->getOperand(1) == x);
  return isCanonical && test->getOperand(0) == x ? x : key;
}

/// Whether the greatest of a sort's first tensor come first.
bool sortsDown(Block &body) {
  constexpr const char *kOther = "it does more than compare its first tensor's elements";
  expect(!body.empty() && body.back().getNumOperands() == 1 && body.getNumArguments() >= 2 &&
             body.getOperations().size() < 32,
         kOther);
  Operation *test = body.back().getOperand(0).getDefiningOp();
  std::string predicate = predicateOf(test);
  StringRef relation = StringRef(predicate).take_back(2);
  expect(llvm::is_contained({"lt", "le", "gt", "ge"}, relation), kOther);
  auto keys = llvm::map_to_vector(test->getOperands(),
                                  [](Value key) { return withoutCanonicalForms(key); });
  expect(std::is_permutation(keys.begin(), keys.end(), body.args_begin()), kOther);
  return relation.starts_with("g") == (keys[0] == body.getArgument(0));
}

Values inTypesOf(Translation &b, Operation *op, Values results) {
  expectFit(op->getNumResults() == results.size());
  for (auto [result, type] : llvm::zip(results, op->getResultTypes()))
    result = b.convert(result, elementFor(type));
  return results;
}

} // namespace

Values translateTopK(Translation &b, Operation *op) {
  expectFit(op->getNumOperands() == 1 && op->getNumResults() == 2 &&
            isKerfTensor(op->getResult(0).getType()) && rankOf(op->getResult(0)) > 0);
  Value x = b.tensorOf(op->getOperand(0));
  return inTypesOf(b, op, pick(b, x, x, shapeOf(op->getResult(0)).back()));
}

Values translateSort(Translation &b, Operation *op) {
  expectFit(op->getNumOperands() > 0 && op->getNumRegions() == 1 && op->getRegion(0).hasOneBlock());
  Value x = b.tensorOf(op->getOperand(0));
  auto stated = op->getAttrOfType<IntegerAttr>("dimension");
  int64_t rank = rankOf(x), dim = stated ? stated.getValue().trySExtValue().value_or(rank) : -1;
  expectFit(dim >= -rank && dim < rank);
  dim = (dim + rank) % rank;
  expect(shapeOf(x)[dim] > 0 && shapeOf(x)[dim] <= kLongestSort,
         "it sorts more than 1024 elements, or a dynamic number");
  auto swap = llvm::to_vector(llvm::seq(rank));
  std::swap(swap[dim], swap.back());
  Value keys = b.transpose(x, swap);
  // A top-k takes the first of equal ones first, so going up it must see them from the end.
  bool goesUp = !sortsDown(op->getRegion(0).front());
  Value last = b.integer(shapeOf(x)[dim] - 1);
  auto reversed = [&](Value own) {
    return b.gather(own, b.sub(last, b.iota(shapeOf(x)[dim])), rank - 1);
  };
  keys = goesUp ? reversed(keys) : keys;
  Value order = pick(b, keys, keys, shapeOf(x)[dim])[1];
  order = b.transpose(goesUp ? b.sub(last, reversed(order)) : order, swap);
  Values sorted;
  for (Value operand : op->getOperands()) {
    expectFit(shapeOf(b.tensorOf(operand)) == shapeOf(x));
    sorted.push_back(TakeAlongOp::create(b, b.tensorOf(operand), order, dim));
  }
  return inTypesOf(b, op, sorted);
}

Values translateStableHloArgmax(Translation &b, Operation *op) {
  auto dims = op->getAttrOfType<DenseI64ArrayAttr>("dimensions");
  expect(op->getNumOperands() == 4 && dims && dims.size() == 1 && op->getNumRegions() == 1 &&
             op->getRegion(0).hasOneBlock(),
         kNoArgmax);
  Block &body = op->getRegion(0).front();
  auto operand = [&](int index) { return b.tensorOf(op->getOperand(index)); };
  Value x = operand(0);
  expectFit(dims[0] >= 0 && dims[0] < rankOf(x) && shapeOf(operand(1)) == shapeOf(x) &&
            body.getNumArguments() == 4 && !body.empty() && body.back().getNumOperands() == 2);
  expect(isIotaAlong(operand(1), dims[0]), kNoArgmax);
  Reducer reducer(b, body, {body.getArgument(0), body.getArgument(1)},
                  {body.getArgument(2), body.getArgument(3)},
                  {body.back().getOperand(0), body.back().getOperand(1)});
  return inTypesOf(b, op, findBest(b, x, dims[0], {operand(2), operand(3)}, reducer));
}

Values translateLinalgArgmax(Translation &b, Operation *any) {
  auto op = dyn_cast<linalg::GenericOp>(any);
  if (!op || op.getNumDpsInits() != 2 || op.getNumReductionLoops() != 1)
    return {};
  SmallVector<unsigned> dims;
  op.getReductionDims(dims);
  Block &body = *op.getBody();
  // The index is that of the loop, or an element of a second input.
  int64_t inputs = op.getNumDpsInputs();
  auto places = body.getOps<linalg::IndexOp>();
  Value place;
  if (inputs == 1 && llvm::hasSingleElement(places) && (*places.begin()).getDim() == dims[0])
    place = *places.begin();
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  if (inputs == 2 && maps[1].isIdentity() && isIotaAlong(b.tensorOf(op.getInputs()[1]), dims[0]))
    place = body.getArgument(1);
  if (!place || !maps[0].isIdentity() || maps[inputs] != maps[0].dropResult(dims[0]) ||
      maps.back() != maps[inputs])
    return {};
  expect(!body.getArgument(0).getType().isInteger(1), "it picks among values of i1");
  bool indexLeads = false;
  auto entryOf = [&](ValueRange both) { return Entry<Value>{both[indexLeads], both[!indexLeads]}; };
  auto read = [&] {
    return Reducer(b, body, entryOf(body.getArguments().drop_front(inputs)),
                   {body.getArgument(0), place}, entryOf(body.back().getOperands()));
  };
  Reducer reducer = read();
  indexLeads = !reducer.keepsBest(1) && !reducer.keepsBest(-1);
  reducer = indexLeads ? read() : reducer;
  auto [value, index] = entryOf(op.getOutputs());
  Value x = b.tensorOf(op.getInputs()[0]);
  // torch-mlir writes a softmax's maximum in this way, also of a dynamic dimension.
  if (op->getResult(!indexLeads).use_empty() && hasFloats(x) && reducer.keepsBest(1)) {
    Value most = b.withoutUnit(b.reduce(Reduction::Max, x, dims[0]), dims[0]);
    Values results(2);
    results[indexLeads] = b.map(Function::Max, {most, b.tensorOf(value)});
    return results;
  }
  Values best = findBest(b, x, dims[0], {b.tensorOf(value), b.tensorOf(index)}, reducer);
  return inTypesOf(b, op, {best[indexLeads], best[!indexLeads]});
}

} // namespace kerf::upstream
