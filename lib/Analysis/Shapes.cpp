#include "kerf/Analysis/Shapes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::graph {
namespace {

/// With `others` in place of `count` dimensions from `first` on.
Counts replaced(ArrayRef<Count> shape, size_t first, size_t count, ArrayRef<Count> others) {
  Counts result(shape.take_front(first));
  llvm::append_range(result, others);
  llvm::append_range(result, shape.drop_front(first + count));
  return result;
}

} // namespace

Shapes::Shapes(func::FuncOp function, SizeTable &table) : table(table) {
  // The first pass finds which inputs' sizes must be equal, and the second gives them one name.
  run(function);
  run(function);
}

void Shapes::run(func::FuncOp function) {
  for (BlockArgument argument : function.getArguments()) {
    Counts shape;
    for (auto [dim, size] : llvm::enumerate(shapeOf(argument)))
      shape.push_back(ShapedType::isDynamic(size)
                          ? table.ofInput(argument.getArgNumber(), static_cast<int64_t>(dim))
                          : size);
    shapes[argument] = shape;
  }
  for (Operation &op : function.front().without_terminator()) {
    name = getDisplayName(&op);
    if (auto condition = dyn_cast<RequireOp>(op))
      require(condition);
    for (Value result : op.getResults()) {
      Counts shape = infer(&op, result);
      for (auto [own, size] : llvm::zip_equal(shape, shapeOf(result))) {
        if (!ShapedType::isDynamic(size))
          equate(std::exchange(own, size), size);
        own = table.asProduct(own);
      }
      shapes[result] = shape;
    }
    findValue(&op);
  }
}

std::optional<Count> Shapes::valueOf(Value scalar) const {
  auto found = values.find(scalar);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> Shapes::measuredEntryOf(Value scalar) const {
  return measured.lookup(scalar).entry();
}

/// torch-mlir takes the length of a range through a vector, and through f64 as ceil(n / 1).
std::optional<Count> Shapes::wholeNumberIn(Value scalar, int limit) const {
  if (values.contains(scalar) || !table.cancelsSizes || limit == 0)
    return valueOf(scalar);
  if (auto reshape = scalar.getDefiningOp<ReshapeOp>())
    return wholeNumberIn(reshape.getInput(), limit - 1);
  auto map = scalar.getDefiningOp<MapOp>();
  Type element = getElementTypeOrSelf(scalar);
  if (!map || (!element.isF32() && !element.isInteger(64)))
    return std::nullopt;
  std::optional<Count> inner = wholeNumberIn(map.getOperand(0), limit - 1);
  // A large constant could be there to be rounded.
  if (inner &&
      llvm::any_of(inner->terms, [](const auto &term) { return !llvm::isInt<12>(term.second); }))
    return std::nullopt;
  if (inner && map.getFunction() == Function::Neg)
    return *inner * -1;
  bool keeps =
      map.getFunction() == Function::Convert || map.getFunction() == Function::Floor ||
      (map.getFunction() == Function::Div && wholeNumberIn(map.getOperand(1), limit - 1) == 1);
  return keeps ? inner : std::nullopt;
}

void Shapes::findValue(Operation *op) {
  Value result = op->getNumResults() == 1 ? op->getResult(0) : nullptr;
  if (!result || !shapeOf(result).empty() || !getElementTypeOrSelf(result).isInteger())
    return;
  bool isTruth = getElementTypeOrSelf(result).isInteger(1);
  if (auto constant = dyn_cast<ConstantOp>(op)) {
    auto number = cast<DenseElementsAttr>(constant.getValue()).getSplatValue<APInt>();
    values[result] = isTruth ? !number.isZero() : number.getSExtValue();
  } else if (auto dim = dyn_cast<DimOp>(op)) {
    values[result] = of(dim.getInput())[dim.getDim()];
  } else if (auto map = dyn_cast<MapOp>(op)) {
    Counts operands;
    for (Value operand : map.getInputs()) {
      bool isWhole =
          getElementTypeOrSelf(operand).isInteger() || map.getFunction() == Function::Convert;
      std::optional<Count> own = isWhole ? wholeNumberIn(operand) : std::nullopt;
      if (!own)
        return;
      operands.push_back(*own);
    }
    Count value = table.apply(static_cast<MapFunction>(map.getFunction()), operands);
    values[result] = isTruth ? table.apply(MapFunction::Ne, {value, 0}) : value;
  }
}

void Shapes::require(RequireOp op) {
  std::optional<Count> holds = valueOf(op.getCondition());
  if (!holds)
    return;
  auto map = op.getCondition().getDefiningOp<MapOp>();
  if (map && map.getFunction() == Function::Eq)
    table.requireEqual(values.lookup(map.getOperand(0)), values.lookup(map.getOperand(1)),
                       op.getMessage().str());
  else
    table.requireEqual(*holds, 1, op.getMessage().str());
}

Count Shapes::sizeFrom(Value scalar) {
  if (!values.contains(scalar) && !measured.contains(scalar))
    measured[scalar] = table.measured();
  Count size = valueOf(scalar).value_or(measured.lookup(scalar));
  if (!scalar.getDefiningOp<DimOp>())
    table.requireEqual(table.apply(MapFunction::Le, {0, size}), 1, name + ": a size is negative");
  return size;
}

void Shapes::equate(const Count &first, const Count &second) {
  table.requireEqual(first, second, name + ": its operands need the same size, and have ",
                     /*showsSizes=*/true);
}

/// A dynamic size of 1 is not repeated: a rank that leaves an addition out would not notice.
Counts Shapes::common(ValueRange all, size_t skipped) {
  SmallVector<std::optional<Count>> reversed;
  for (Value value : all) {
    ArrayRef<int64_t> shape = shapeOf(value).drop_back(std::min(skipped, shapeOf(value).size()));
    reversed.resize(std::max(reversed.size(), shape.size()));
    for (auto [dim, size] : llvm::enumerate(shape)) {
      std::optional<Count> &shared = reversed[shape.size() - 1 - dim];
      if (size != 1 && shared)
        equate(*shared, of(value)[dim]);
      else if (size != 1)
        shared = of(value)[dim];
    }
  }
  return llvm::map_to_vector<0>(llvm::reverse(reversed),
                                [](const std::optional<Count> &size) { return size.value_or(1); });
}

Counts Shapes::filled(Value value, ArrayRef<Count> dynamic) {
  return llvm::map_to_vector<0>(shapeOf(value), [&](int64_t size) {
    return ShapedType::isDynamic(size) ? dynamic.consume_front() : Count(size);
  });
}

Counts Shapes::dynamicSizes(Value value) const {
  Counts sizes;
  for (auto [own, size] : llvm::zip(of(value), shapeOf(value)))
    if (ShapedType::isDynamic(size))
      sizes.push_back(own);
  return sizes;
}

Counts Shapes::infer(BroadcastOp op) {
  Counts shape;
  ValueRange::iterator next = ValueRange(op.getSizes()).begin();
  auto shift = std::ssize(shapeOf(op)) - std::ssize(shapeOf(op.getInput()));
  for (int64_t dim = -shift; int64_t size : shapeOf(op)) {
    bool isKept = dim >= 0 && shapeOf(op.getInput())[dim] != 1;
    shape.push_back(isKept                        ? of(op.getInput())[dim]
                    : ShapedType::isDynamic(size) ? sizeFrom(*next++)
                                                  : size);
    ++dim;
  }
  return shape;
}

Counts Shapes::infer(ConcatOp op) {
  Counts shape = of(op.getParts().front());
  for (Value part : op.getParts().drop_front()) {
    for (auto [dim, size] : llvm::enumerate(of(part))) {
      if (dim == op.getDim())
        shape[dim] = shape[dim] + size;
      else
        equate(shape[dim], size);
    }
  }
  return shape;
}

Counts Shapes::infer(GatherOp op) {
  return replaced(of(op.getInput()), op.getDim(), op.getIndices().size(), common(op.getIndices()));
}

Counts Shapes::infer(MatmulOp op) {
  const Counts &left = of(op.getLhs()), &right = of(op.getRhs());
  equate(left.back(), right.end()[-2]);
  Counts shape = common(op->getOperands(), 2);
  shape.append({left.end()[-2], right.back()});
  return shape;
}

Counts Shapes::infer(HeadMatmulOp op) {
  const Counts &query = of(op.getQuery()), &key = of(op.getKey());
  equate(query.back(), key.end()[-2]);
  Counts shape = common(op->getOperands(), 3);
  shape.append({query.end()[-3], query.end()[-2], key.back()});
  return shape;
}

Counts Shapes::infer(SdpaOp op) {
  Counts shape = common(op->getOperands(), 3);
  const Counts &query = of(op.getQuery()), &key = of(op.getKey()), &value = of(op.getValue());
  equate(key.end()[-2], value.end()[-2]);
  for (Value mask : op.getMasks())
    for (auto [own, size, wanted] : llvm::zip(llvm::reverse(of(mask)), llvm::reverse(shapeOf(mask)),
                                              std::array{key.end()[-2], query.end()[-2]}))
      if (size != 1)
        equate(own, wanted);
  shape.append({query.end()[-3], query.end()[-2], value.back()});
  return shape;
}

Counts Shapes::infer(TakeAlongOp op) {
  Counts shape(shapeOf(op).size(), 1);
  for (Value operand : {Value(op.getInput()), Value(op.getIndices())}) {
    size_t shift = shape.size() - shapeOf(operand).size();
    for (auto [dim, size] : llvm::enumerate(of(operand))) {
      Count &shared = shape[dim + shift];
      if (dim + shift == op.getDim() || shared == 1)
        shared = size;
      else if (shapeOf(operand)[dim] != 1)
        equate(shared, size);
    }
  }
  return shape;
}

Counts Shapes::infer(UnflattenOp op) {
  Counts factors, shape = of(op.getInput());
  std::optional<size_t> open;
  ValueRange::iterator next = ValueRange(op.getSizes()).begin();
  for (int64_t size : op.getFactors()) {
    bool isOpen = ShapedType::isDynamic(size) && !open;
    open = isOpen ? factors.size() : open;
    factors.push_back(isOpen                        ? 1
                      : ShapedType::isDynamic(size) ? table.asProduct(sizeFrom(*next++))
                                                    : size);
  }
  Count whole = shape[op.getDim()], others = productOf(factors);
  std::optional<Count> rest = whole.dividedBy(others);
  if (!rest)
    rest = table.apply(MapFunction::FloorDiv, {whole, table.apply(MapFunction::Max, {others, 1})});
  table.requireEqual(whole, *rest * others,
                     name + ": a size is not the product of its parts, which are ",
                     /*showsSizes=*/true);
  factors[open.value_or(0)] = *rest;
  return replaced(shape, op.getDim(), 1, factors);
}

Counts Shapes::infer(Operation *any, Value result) {
  return TypeSwitch<Operation *, Counts>(any)
      .Case<BroadcastOp, ConcatOp, GatherOp, HeadMatmulOp, MatmulOp, SdpaOp, TakeAlongOp,
            UnflattenOp>([&](auto op) { return infer(op); })
      .Case<AddOp, MapOp, MulOp>([&](auto) { return common(any->getOperands()); })
      .Case([&](TransposeOp op) {
        return applyPermutation<Count>(of(op.getInput()), op.getPermutation());
      })
      .Case([&](IotaOp op) {
        return filled(op, op.getSizes().empty() ? Count() : sizeFrom(op.getSizes()[0]));
      })
      .Case([&](ReduceOp op) {
        Counts shape = of(op.getInput());
        Count length = std::exchange(shape[op.getDim()], 1);
        if (op.getKind() >= Reduction::Max && length.number().value_or(0) == 0)
          table.requireEqual(table.apply(MapFunction::Lt, {0, length}), 1,
                             name + ": there is no " + stringifyReduction(op.getKind()).str() +
                                 " of no elements");
        return shape;
      })
      .Case([&](FlattenOp op) {
        ArrayRef<Count> shape = of(op.getInput());
        size_t count = op.getFactors().size();
        return replaced(shape, op.getDim(), count, productOf(shape.slice(op.getDim(), count)));
      })
      // The operands and the results of all others have the same dynamic sizes, in the same order.
      .Default([&](Operation *) {
        Counts shared;
        for (Value operand : any->getOperands()) {
          Counts own = dynamicSizes(operand);
          for (auto [first, second] : llvm::zip(shared, own))
            equate(first, second);
          shared = shared.empty() ? own : shared;
        }
        return filled(result, shared);
      });
}

} // namespace kerf::graph
