// An op on views works in the layout in which its main operand was computed, and repeats the others
// by itself.
#include "Patterns.h"
#include "Views.h"

#include "kerf/Analysis/Constants.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// Whether `function` gives its other operand if operand `index` is this number.
bool isNeutral(Function function, size_t index, double number) {
  switch (function) {
  case Function::Add:
    return number == 0;
  case Function::Mul:
    return number == 1;
  case Function::Sub:
    return index == 1 && number == 0;
  case Function::Div:
  case Function::Pow:
    return index == 1 && number == 1;
  case Function::Max:
    return number == -INFINITY;
  case Function::Min:
    return number == INFINITY;
  default:
    return false;
  }
}

/// The loops that any operand has, in the order of the main one's dimensions.
Groups layoutFor(ViewBuilder &b, const Aligned &all) {
  auto used = llvm::filter_to_vector(llvm::seq(std::ssize(all.loops)), [&](int64_t loop) {
    return llvm::any_of(all.operands, [&](const Operand &own) { return own.has(loop); });
  });
  auto merit = [&](const Operand &own) {
    Origin origin = b.originOf(own.base);
    return std::tuple(llvm::all_of(used, [&](int64_t loop) { return own.has(loop); }),
                      origin.isActivation, rankOf(own.base) > 0, origin.depth);
  };
  const Operand &main = *llvm::max_element(
      all.operands, [&](const Operand &x, const Operand &y) { return merit(x) < merit(y); });
  Groups layout(rankOf(main.base));
  for (int64_t loop : used)
    if (main.has(loop))
      layout[main.dims[loop]] = {loop};
  // A statistic gets back the dimension that it was taken along.
  auto missing = llvm::filter_to_vector(used, [&](int64_t loop) { return !main.has(loop); });
  if (missing.size() == 1 && !layout.empty() && layout.back().empty()) {
    layout.back().push_back(missing[0]);
    return layout;
  }
  size_t next = 0;
  for (int64_t loop : used) {
    if (main.has(loop))
      next = llvm::find(layout, Groups::value_type{loop}) - layout.begin();
    else if (next < layout.size() && layout[next].empty())
      layout[next] = {loop};
    else
      layout.insert(layout.begin() + next, {loop});
    ++next;
  }
  return layout;
}

/// A copy of `op` on other operands.
Value copyOf(ViewBuilder &b, Operation *op, ValueRange operands, ArrayRef<int64_t> shape) {
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(withShape(op->getResult(0), shape));
  return copy->getResult(0);
}

/// The result, if it is a constant or one of the operands.
Value simplify(ViewBuilder &b, MapOp op, ArrayRef<Value> operands, ArrayRef<int64_t> shape) {
  Type element = op.getType().getElementType();
  auto numbers = llvm::map_to_vector(operands, getNumber);
  if (!llvm::is_contained(numbers, std::nullopt))
    if (std::optional<double> number = evaluate(
            op.getFunction(), llvm::map_to_vector(numbers, [](auto x) { return x.value_or(0); }))) {
      if (isa<FloatType>(element))
        return b.convert(b.real(FloatAttr::get(element, *number).getValueAsDouble()), element);
      if (std::abs(*number) < INT32_MAX)
        return element.isInteger(1) ? b.truth(*number != 0)
                                    : b.convert(b.integer(static_cast<int64_t>(*number)), element);
    }
  Value kept;
  if (op.getFunction() == Function::Convert)
    kept = operands[0];
  else if (op.getFunction() == Function::Select && numbers[0])
    kept = operands[numbers[0] == 0 ? 2 : 1];
  for (size_t index : llvm::seq<size_t>(operands.size() == 2 ? 2 : 0))
    if (isNeutral(op.getFunction(), index, numbers[index].value_or(NAN)))
      kept = operands[1 - index];
  return kept && shapeOf(kept) == shape ? b.convert(kept, element) : nullptr;
}

/// A map takes a number of any type, so one that needs no rounding needs no conversion.
Value withoutConversion(Value operand) {
  MapOp convert = mapOf(operand, Function::Convert);
  std::optional<double> number = convert ? getNumber(convert.getOperand(0)) : std::nullopt;
  Type element = getElementTypeOrSelf(operand);
  return number && hasFloats(operand) == hasFloats(convert.getOperand(0)) &&
                 !element.isInteger(1) &&
                 (!hasFloats(operand) ||
                  FloatAttr::get(element, *number).getValueAsDouble() == number)
             ? convert.getOperand(0)
             : operand;
}

/// For each dimension of `whole`, the loops that it has been split into. Empty if `operand` is
/// not `whole`, with only its dimensions split and sizes of 1 added or dropped.
Groups loopsOf(const Aligned &all, const Operand &operand, Value whole) {
  auto loops = llvm::filter_to_vector(llvm::seq(std::ssize(all.loops)),
                                      [&](int64_t loop) { return operand.has(loop); });
  llvm::sort(loops, [&](int64_t x, int64_t y) { return operand.dims[x] > operand.dims[y]; });
  Groups groups;
  for (int64_t size : shapeOf(whole)) {
    groups.emplace_back();
    while (size != 1) {
      int64_t own = loops.empty() ? 0 : all.loops[loops.back()].size.fixed;
      if (own != size && (own < 1 || size < 1 || size % own != 0))
        return {};
      size = own == size ? 1 : size / own;
      groups.back().push_back(loops.pop_back_val());
    }
  }
  return loops.empty() ? groups : Groups();
}

/// What scales the rows of attention's result is computed in the layout of its weights, where it
/// can be seen to be their sum.
std::optional<View> weighRows(ViewBuilder &b, Operation *op, const Aligned &all) {
  auto map = dyn_cast<MapOp>(op);
  if (!map || (map.getFunction() != Function::Div && map.getFunction() != Function::Mul))
    return std::nullopt;
  for (size_t side : {0, 1}) {
    const Operand &main = all.operands[side], &factor = all.operands[1 - side];
    auto product = beforeReshapes(main.base).getDefiningOp<MatmulOp>();
    if (!product || !b.originOf(product.getLhs()).isScores || !b.originOf(factor.base).isScores)
      continue;
    Groups layout = loopsOf(all, main, product), rows = layout;
    if (layout.empty() || llvm::any_of(llvm::seq(std::ssize(all.loops)), [&](int64_t loop) {
          return factor.has(loop) != (main.has(loop) && !llvm::is_contained(layout.back(), loop));
        }))
      continue;
    rows.back().clear();
    std::array<Value, 2> operands;
    operands[side] = product;
    operands[1 - side] = b.arrange(all, factor, rows, /*recomputes=*/true);
    return all.viewOf(b, copyOf(b, op, operands, shapeOf(product)), layout, all.dims);
  }
  return std::nullopt;
}

/// Whether the atoms of the other dimensions have the same sizes already.
bool canAlign(ArrayRef<View> parts, size_t dim) {
  auto isAlike = [](const Atom &x, const Atom &y) { return x.size.fixed == y.size.fixed; };
  auto isDynamic = [](const Atom &atom) { return atom.size.value != nullptr; };
  for (const View &view : parts.drop_front())
    for (auto [other, atoms] : llvm::enumerate(view.dims))
      if (other != dim && (!llvm::equal(atoms, parts[0].dims[other], isAlike) ||
                           llvm::count_if(atoms, isDynamic) > 1))
        return false;
  return true;
}

} // namespace

View applyToElements(ViewBuilder &b, Operation *op, SmallVector<View, 3> views) {
  Aligned all = b.align(std::move(views));
  if (std::optional<View> view = weighRows(b, op, all))
    return *view;
  Groups layout = layoutFor(b, all);
  auto shape = llvm::map_to_vector(layout, [&](const auto &group) {
    return group.empty() ? 1 : all.loops[group[0]].size.fixed;
  });
  SmallVector<Value> operands;
  for (const Operand &operand : all.operands) {
    Groups own(layout);
    while (std::ssize(own) > rankOf(operand.base) &&
           llvm::none_of(own[0], [&](int64_t loop) { return operand.has(loop); }))
      own.erase(own.begin());
    operands.push_back(b.arrange(all, operand, own));
  }
  shape.erase(shape.begin(),
              shape.end() - rankOf(*llvm::max_element(
                                operands, [](Value x, Value y) { return rankOf(x) < rankOf(y); })));
  Value result;
  if (auto map = dyn_cast<MapOp>(op)) {
    llvm::transform(operands, operands.begin(), withoutConversion);
    result = simplify(b, map, operands, shape);
  }
  return all.viewOf(b, result ? result : copyOf(b, op, operands, shape), layout, all.dims);
}

/// The op's dimension is one more loop, whose size differs between the operands.
View applyAlong(ViewBuilder &b, Operation *op, SmallVector<View, 3> parts, size_t dim,
                Value indices) {
  for (View &view : parts) {
    // Pairs are stacked where their halves were computed.
    if (isa<ConcatOp>(op) && dim + 1 == view.dims.size() && view.dims[dim].empty() &&
        shapeOf(view.base).take_back() == ArrayRef<int64_t>(1))
      view.dims[dim].push_back({1, rankOf(view.base) - 1});
    if (view.dims[dim].size() != 1 || isRepeated(view.dims[dim][0]) ||
        (parts.size() > 1 && llvm::any_of(view.dims, [&](const Atoms &atoms) {
           return llvm::any_of(atoms, isRepeated);
         })))
      view = b.settled(view);
  }
  if (!canAlign(parts, dim))
    for (View &view : parts)
      view = b.settled(view);
  // It stands as a dynamic atom, which is never split.
  SmallVector<Atom> given;
  Size marker(b.integer(0));
  for (View &view : parts) {
    Atom own = view.dims[dim].empty() ? Atom{1, static_cast<int64_t>(dim)} : view.dims[dim][0];
    view.dims[dim] = {{marker, own.dim, own.isFeature}};
    given.push_back(own);
  }
  Aligned all = b.align(parts);
  Groups layout = layoutFor(b, all);
  int64_t loop = all.dims[dim][0];
  int64_t place = llvm::find(layout, Groups::value_type{loop}) - layout.begin();
  auto operands = llvm::map_to_vector(
      all.operands, [&](const Operand &own) { return b.arrange(all, own, layout); });
  if (indices)
    operands.push_back(indices);
  Size size = shapeOf(op->getResult(0))[dim];
  if (ShapedType::isDynamic(size.fixed) && indices) {
    size = b.viewOf(indices).dims[0][0].size;
  } else if (ShapedType::isDynamic(size.fixed)) {
    size = given[0].size;
    for (const Atom &more : llvm::drop_begin(given))
      size = Size(b.add(b.valueOf(size), b.valueOf(more.size)));
  }
  Value value = copyOf(b, op, operands, resized(operands[0], place, size.fixed).getShape());
  value.getDefiningOp()->setAttr("dim", b.getI64IntegerAttr(place));
  all.loops[loop].size = size;
  if (size.fixed == 1)
    all.dims[dim].clear();
  return all.viewOf(b, value, layout, all.dims);
}

} // namespace kerf::raising
