// Rebuilds a function's primitive ops on views. Each op then works in the layout in which its main
// operand was computed, and repeats the others by itself, so that an idiom's ops are neighbours.
#include "KnownSizes.h"
#include "Patterns.h"
#include "Views.h"

#include "kerf/Analysis/Constants.h"
#include "kerf/Raise/Raise.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;

namespace kerf {
namespace raising {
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

class Normalizer {
public:
  explicit Normalizer(func::FuncOp function)
      : function(function), b(function), known(function, b) {}

  void run() {
    SmallVector<Operation *> replaced;
    auto all = llvm::to_vector(llvm::make_pointer_range(function.front()));
    known.requireEqualInputs();
    noteSizes(function.getArguments());
    for (Operation &op : llvm::make_pointee_range(all)) {
      b.setInsertionPoint(&op);
      b.setLoc(op.getLoc());
      if (std::optional<View> view = rebuild(&op)) {
        b.originOf(view->base); // As it goes, so that no search is deep.
        views[op.getResult(0)] = *view;
        replaced.push_back(&op);
        continue;
      }
      op.walk([&](Operation *inner) {
        for (OpOperand &operand : inner->getOpOperands())
          if (auto view = views.find(operand.get()); view != views.end())
            operand.set(b.valueOf(view->second));
      });
      for (Value result : op.getResults())
        b.originOf(result);
      noteSizes(op.getResults());
      if (auto check = dyn_cast<RequireOp>(op); check && constantOf(check.getCondition()) == 1.0F)
        replaced.push_back(&op);
    }
    for (Operation *op : llvm::reverse(replaced))
      op->erase();
  }

private:
  void noteSizes(ValueRange values) {
    for (Value value : values)
      for (int64_t dim : llvm::seq(isKerfTensor(value.getType()) ? rankOf(value) : 0))
        if (Value size = known.sizeOf(value, dim))
          b.noteSize(value, dim, size);
  }

  View viewOf(Value value) {
    auto found = views.find(value);
    return found == views.end() ? b.viewOf(value) : found->second;
  }

  std::optional<View> rebuild(Operation *any) {
    auto isPlain = [](Value value) {
      return isKerfTensor(value.getType()) && !llvm::is_contained(shapeOf(value), 0);
    };
    if (!llvm::all_of(llvm::concat<Value>(any->getOperands(), any->getResults()), isPlain) ||
        !any->getDiscardableAttrDictionary().empty())
      return std::nullopt;
    if (Value size = isa<DimOp, MapOp>(any) ? known.valueOf(any->getResult(0)) : nullptr)
      return View{size};
    if (Value chosen = findChosen(any))
      return viewOf(chosen);
    return TypeSwitch<Operation *, std::optional<View>>(any)
        .Case<ReshapeOp, TransposeOp, BroadcastOp, FlattenOp, UnflattenOp, DimOp, MatmulOp, MapOp,
              ActivationOp, ReduceOp, SliceOp, GatherOp, ConcatOp>(
            [&](auto op) { return rebuildOp(op); })
        .Case<SoftmaxOp, CumsumOp>([&](auto op) { return rebuildAlong(op, op.getDim()); })
        .Default(std::nullopt);
  }

  /// What a select always gives, as where a lookup guards indices that are known.
  Value findChosen(Operation *op) {
    MapOp select = op->getNumResults() == 1 ? mapOf(op->getResult(0), Function::Select) : nullptr;
    SmallVector<int64_t> holds =
        select ? evaluateIndices(viewOf(select.getOperand(0)).base) : SmallVector<int64_t>();
    if (holds.empty() || !llvm::all_equal(holds))
      return nullptr;
    Value chosen = select.getOperand(holds[0] != 0 ? 1 : 2);
    return chosen.getType() == select.getType() ? chosen : nullptr;
  }

  /// A stack of copies is a repeat.
  View rebuildOp(ConcatOp op) {
    Value first = op.getParts()[0];
    auto isCopy = [&](Value part) {
      return part.getType() == first.getType() && beforeReshapes(part) == beforeReshapes(first);
    };
    View view = viewOf(first);
    if (op.getParts().size() < 2 || !view.dims[op.getDim()].empty() ||
        !llvm::all_of(op.getParts(), isCopy))
      return rebuildAlong(op, op.getDim());
    view.dims[op.getDim()].push_back({static_cast<int64_t>(op.getParts().size())});
    return view;
  }

  View rebuildOp(ReshapeOp op) { return b.reshaped(viewOf(op.getInput()), shapeOf(op)); }

  View rebuildOp(TransposeOp op) {
    View view = viewOf(op.getInput());
    view.dims = llvm::to_vector<4>(applyPermutation(view.dims, op.getPermutation()));
    return view;
  }

  View withRankOf(Value operand, Value result) {
    View view = viewOf(operand);
    view.dims.insert(view.dims.begin(), rankOf(result) - rankOf(operand), Atoms());
    return view;
  }

  View rebuildOp(BroadcastOp op) {
    View view = withRankOf(op.getInput(), op);
    auto given = op.getSizes().begin();
    for (auto [atoms, size] : llvm::zip(view.dims, shapeOf(op)))
      if (atoms.empty() && size != 1)
        atoms.push_back({ShapedType::isDynamic(size) ? Size(b.valueOf(viewOf(*given++))) : size});
    return view;
  }

  View rebuildOp(FlattenOp op) {
    View view = viewOf(op.getInput());
    auto *first = view.dims.begin() + op.getDim();
    for (const Atoms &atoms : ArrayRef(first + 1, op.getFactors().size() - 1))
      first->append(atoms);
    view.dims.erase(first + 1, first + op.getFactors().size());
    return view;
  }

  /// All but the first atoms, which must make up the static factors `before` it.
  static std::optional<Atoms> takeOpenFactor(Atoms &rest, ArrayRef<int64_t> before) {
    size_t kept = 0;
    for (int64_t left = llvm::product_of(before); left > 1; left /= rest[kept++].size.fixed)
      if (kept == rest.size() || rest[kept].size.value || left % rest[kept].size.fixed != 0)
        return std::nullopt;
    Atoms taken(ArrayRef(rest).drop_front(kept));
    rest.truncate(kept);
    return taken;
  }

  /// It undoes a flattening if its sizes are the same values.
  std::optional<View> rebuildOp(UnflattenOp op) {
    View view = viewOf(op.getInput());
    size_t dim = op.getDim();
    auto sizes = llvm::to_vector(op.getSizes());
    for (int64_t size : llvm::reverse(op.getFactors())) {
      Atoms &rest = view.dims[dim];
      std::optional<Atoms> atoms;
      if (ShapedType::isStatic(size))
        atoms = b.takeMinor(view, dim, size);
      else if (sizes.empty())
        atoms = takeOpenFactor(rest, op.getFactors().take_until(ShapedType::isDynamic));
      else if (rest.size() > 1 && rest.back().size.value == b.valueOf(viewOf(sizes.pop_back_val())))
        atoms = Atoms{rest.pop_back_val()};
      if (!atoms || (ShapedType::isDynamic(size) && !b.sizeOf(*atoms).value))
        return std::nullopt;
      view.dims.insert(view.dims.begin() + dim + 1, *atoms);
    }
    view.dims.erase(view.dims.begin() + dim);
    return view;
  }

  /// From the atoms, since an op that reads a tensor for its size would keep it whole.
  View rebuildOp(DimOp op) {
    return {b.valueOf(b.sizeOf(viewOf(op.getInput()).dims[op.getDim()]))};
  }

  View rebuildOp(MatmulOp op) {
    View lhs = viewOf(op.getLhs());
    return multiply(b, lhs, viewOf(op.getRhs()));
  }

  View rebuildOp(ReduceOp op) {
    MapOp product = op.getKind() == Reduction::Sum ? mapOf(op.getInput(), Function::Mul) : nullptr;
    auto isAlike = [&](Value x) {
      return getElementTypeOrSelf(x) == op.getType().getElementType();
    };
    std::optional<View> sum;
    if (product && product->hasOneUse() && views.contains(product) && isFloat(op) &&
        llvm::all_of(product.getOperands(), isAlike)) {
      View lhs = withRankOf(product.getOperand(0), product);
      sum = sumProducts(b, lhs, withRankOf(product.getOperand(1), product), op.getDim());
    }
    return sum ? *sum : rebuildAlong(op, op.getDim());
  }

  /// Writers also use a gather to take all of a dynamic dimension, to slice, and to repeat.
  std::optional<View> rebuildOp(GatherOp op) {
    if (op.getIndices().size() != 1 || rankOf(op.getIndices()[0]) > 1)
      return std::nullopt;
    View view = viewOf(op.getInput());
    Value indices = b.valueOf(viewOf(op.getIndices()[0]));
    const Atoms &atoms = view.dims[op.getDim()];
    if (auto places = indices.getDefiningOp<IotaOp>(); places && !places.getSizes().empty() &&
                                                       atoms.size() == 1 &&
                                                       atoms[0].size.value == places.getSizes()[0])
      return view;
    std::optional<View> picked = pick(view, op.getDim(), evaluateIndices(indices));
    if (picked && rankOf(indices) == 0)
      picked->dims.erase(picked->dims.begin() + op.getDim());
    if (picked || rankOf(indices) == 0 || ShapedType::isDynamic(shapeOf(indices)[0]))
      return picked;
    return rebuildAlong(op, op.getDim(), indices);
  }

  View rebuildOp(SliceOp op) {
    ArrayRef<Range> ranges = op.getRanges().getRanges();
    std::optional<View> picked;
    if (ranges.size() > 1 && llvm::all_of(ranges, [](Range range) { return range.size() == 1; }))
      picked = pick(viewOf(op.getInput()), op.getDim(),
                    llvm::map_to_vector(ranges, [](Range range) { return range.begin; }));
    return picked ? *picked : rebuildAlong(op, op.getDim());
  }

  /// Those indices of a dimension, if they repeat each index in place, or take one of each run, as
  /// every second feature is one half of each pair.
  std::optional<View> pick(View view, size_t dim, ArrayRef<int64_t> indices) {
    int64_t size = b.sizeOf(view.dims[dim]).fixed, count = std::ssize(indices);
    if (count == 0 || size < 1 || std::max(size, count) % std::min(size, count) != 0)
      return std::nullopt;
    int64_t copies = count / size, run = size / count;
    for (int64_t at : llvm::seq(count))
      if (indices[at] != (copies ? at / copies : at * run + indices[0]) || indices[at] < 0 ||
          indices[at] >= size)
        return std::nullopt;
    if (copies > 1)
      view.dims[dim].push_back({copies});
    if (copies > 0)
      return view;
    std::optional<Atoms> minor = b.takeMinor(view, dim, run);
    if (!minor || minor->size() != 1 || isRepeated(minor->front()))
      return std::nullopt;
    view.base = b.slice(view.base, minor->front().dim, indices[0], 1);
    return view;
  }

  /// The loops that any operand has, in the order of the main one's dimensions.
  Groups layoutFor(const Aligned &all) {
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
  Value copyOf(Operation *op, ValueRange operands, ArrayRef<int64_t> shape) {
    Operation *copy = b.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(withShape(op->getResult(0), shape));
    return copy->getResult(0);
  }

  /// The result, if it is a constant or one of the operands.
  Value simplify(MapOp op, ArrayRef<Value> operands, ArrayRef<int64_t> shape) {
    Type element = op.getType().getElementType();
    auto numbers = llvm::map_to_vector(operands, getNumber);
    if (!llvm::is_contained(numbers, std::nullopt))
      if (std::optional<double> number =
              evaluate(op.getFunction(),
                       llvm::map_to_vector(numbers, [](auto x) { return x.value_or(0); }))) {
        if (isa<FloatType>(element))
          return b.convert(b.real(FloatAttr::get(element, *number).getValueAsDouble()), element);
        if (std::abs(*number) < INT32_MAX)
          return element.isInteger(1)
                     ? b.truth(*number != 0)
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
  static Value withoutConversion(Value operand) {
    MapOp convert = mapOf(operand, Function::Convert);
    std::optional<double> number = convert ? getNumber(convert.getOperand(0)) : std::nullopt;
    Type element = getElementTypeOrSelf(operand);
    return number && isFloat(operand) == isFloat(convert.getOperand(0)) && !element.isInteger(1) &&
                   (!isFloat(operand) ||
                    FloatAttr::get(element, *number).getValueAsDouble() == number)
               ? convert.getOperand(0)
               : operand;
  }

  /// For each dimension of `whole`, the loops that it has been split into. Empty if `operand` is
  /// not `whole`, with only its dimensions split and sizes of 1 added or dropped.
  static Groups loopsOf(const Aligned &all, const Operand &operand, Value whole) {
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
  std::optional<View> weighRows(Operation *op, const Aligned &all) {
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
      return all.viewOf(b, copyOf(op, operands, shapeOf(product)), layout, all.dims);
    }
    return std::nullopt;
  }

  template <typename Elementwise>
  View rebuildOp(Elementwise op) {
    Aligned all = b.align(
        llvm::map_to_vector<3>(op->getOperands(), [&](Value x) { return withRankOf(x, op); }));
    if (std::optional<View> view = weighRows(op, all))
      return *view;
    Groups layout = layoutFor(all);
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
                shape.end() - rankOf(*llvm::max_element(operands, [](Value x, Value y) {
                  return rankOf(x) < rankOf(y);
                })));
    Value result;
    if constexpr (std::is_same_v<Elementwise, MapOp>) {
      llvm::transform(operands, operands.begin(), withoutConversion);
      result = simplify(op, operands, shape);
    }
    return all.viewOf(b, result ? result : copyOf(op, operands, shape), layout, all.dims);
  }

  /// The op's dimension is one more loop, whose size differs between the operands.
  View rebuildAlong(Operation *op, size_t dim, Value indices = nullptr) {
    SmallVector<View, 3> parts;
    OperandRange tensors = op->getOperands().drop_back(indices ? 1 : 0);
    for (Value operand : tensors) {
      View &view = parts.emplace_back(viewOf(operand));
      // Pairs are stacked where their halves were computed.
      if (isa<ConcatOp>(op) && dim + 1 == view.dims.size() && view.dims[dim].empty() &&
          shapeOf(view.base).take_back() == ArrayRef<int64_t>(1))
        view.dims[dim].push_back({1, rankOf(view.base) - 1});
      if (view.dims[dim].size() != 1 || isRepeated(view.dims[dim][0]) ||
          (tensors.size() > 1 && llvm::any_of(view.dims, [&](const Atoms &atoms) {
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
    Groups layout = layoutFor(all);
    int64_t loop = all.dims[dim][0];
    int64_t place = llvm::find(layout, Groups::value_type{loop}) - layout.begin();
    auto operands = llvm::map_to_vector(
        all.operands, [&](const Operand &own) { return b.arrange(all, own, layout); });
    if (indices)
      operands.push_back(indices);
    Size size = shapeOf(op->getResult(0))[dim];
    if (ShapedType::isDynamic(size.fixed)) {
      size = given[0].size;
      for (const Atom &more : llvm::drop_begin(given))
        size = Size(b.add(b.valueOf(size), b.valueOf(more.size)));
    }
    Value value = copyOf(op, operands, resized(operands[0], place, size.fixed).getShape());
    value.getDefiningOp()->setAttr("dim", b.getI64IntegerAttr(place));
    all.loops[loop].size = size;
    if (size.fixed == 1)
      all.dims[dim].clear();
    return all.viewOf(b, value, layout, all.dims);
  }

  /// Whether the atoms of the other dimensions have the same sizes already.
  static bool canAlign(ArrayRef<View> parts, size_t dim) {
    auto isAlike = [](const Atom &x, const Atom &y) { return x.size.fixed == y.size.fixed; };
    auto isDynamic = [](const Atom &atom) { return atom.size.value != nullptr; };
    for (const View &view : parts.drop_front())
      for (auto [other, atoms] : llvm::enumerate(view.dims))
        if (other != dim && (!llvm::equal(atoms, parts[0].dims[other], isAlike) ||
                             llvm::count_if(atoms, isDynamic) > 1))
          return false;
    return true;
  }

  func::FuncOp function;
  ViewBuilder b;
  KnownSizes known;
  DenseMap<Value, View> views;
};

} // namespace
} // namespace raising

void normalizeLayouts(func::FuncOp function) { raising::Normalizer(function).run(); }

} // namespace kerf
