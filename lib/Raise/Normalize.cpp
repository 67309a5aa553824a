// Rebuilds a function's primitive ops on views, so that an idiom's ops become neighbours.
#include "KnownSizes.h"
#include "Patterns.h"
#include "Views.h"

#include "kerf/Analysis/Constants.h"
#include "kerf/Raise/Raise.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace raising {
namespace {

/// The values whose squares are summed, also after a mean is taken off, each with that dimension.
DenseMap<Value, size_t> findNormed(func::FuncOp function) {
  DenseMap<Value, size_t> normed;
  for (ReduceOp sum : function.getOps<ReduceOp>()) {
    Value squares = beforeConversions(sum.getInput());
    MapOp power = mapOf(squares, Function::Pow);
    Value x = power ? power.getOperand(0) : baseOf(squares, 2);
    if (!x || sum.getKind() >= Reduction::Max)
      continue;
    if (MapOp centered = mapOf(beforeConversions(x), Function::Sub))
      x = centered.getOperand(0);
    if (shapeOf(x) == shapeOf(squares))
      normed[beforeConversions(x)] = sum.getDim();
  }
  return normed;
}

class Normalizer {
public:
  explicit Normalizer(func::FuncOp function)
      : function(function), b(function), known(function, b), normed(findNormed(function)) {}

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
        if (view->dims.empty() && rankOf(view->base) == 0)
          known.note(op.getResult(0), view->base);
        replaced.push_back(&op);
        continue;
      }
      if (auto check = dyn_cast<RequireOp>(op))
        known.noteCheck(check);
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
    View view = found == views.end() ? b.viewOf(value) : found->second;
    if (auto dim = normed.find(value); dim != normed.end())
      views[value] = view = withLast(view, dim->second);
    return view;
  }

  /// The same elements, with `dim` last in their base, where a norm needs it.
  View withLast(const View &view, size_t dim) {
    const Atoms &atoms = view.dims[dim];
    if (atoms.size() != 1 || isRepeated(atoms[0]) || atoms[0].dim + 1 == rankOf(view.base))
      return view;
    Aligned all = b.align({view});
    const Operand &own = all.operands[0];
    Groups layout;
    for (int64_t place : llvm::seq(rankOf(own.base)))
      if (const auto *loop = llvm::find(own.dims, place);
          loop != own.dims.end() && place != atoms[0].dim)
        layout.push_back({loop - own.dims.begin()});
    layout.push_back(all.dims[dim]);
    return all.viewOf(b, b.arrange(all, own, layout), layout, all.dims);
  }

  Value sizeIn(Value scalar) {
    Value size = known.valueOf(scalar);
    return size ? size : b.valueOf(viewOf(scalar));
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
        atoms.push_back({ShapedType::isDynamic(size) ? Size(sizeIn(*given++)) : size});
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
      else if (rest.size() > 1 && rest.back().size.value == sizeIn(sizes.pop_back_val()))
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
    if (product && product->hasOneUse() && views.contains(product) && hasFloats(op) &&
        llvm::all_of(product.getOperands(), isAlike)) {
      View lhs = withRankOf(product.getOperand(0), product);
      View rhs = withRankOf(product.getOperand(1), product);
      sum = sumMatmuls(b, lhs, rhs, op.getDim());
      sum = sum ? sum : sumMatmuls(b, rhs, lhs, op.getDim());
      sum = sum ? sum : sumProducts(b, lhs, rhs, op.getDim());
    }
    if (!sum && op.getKind() == Reduction::Sum)
      sum = sumMatmuls(b, viewOf(op.getInput()), std::nullopt, op.getDim());
    return sum ? *sum : rebuildAlong(op, op.getDim());
  }

  /// Writers also use a gather to take all of a dynamic dimension, to slice, and to repeat.
  std::optional<View> rebuildOp(GatherOp op) {
    if (op.getIndices().size() > 1) {
      View input = viewOf(op.getInput());
      auto indices = llvm::map_to_vector<3>(op.getIndices(), [&](Value x) { return viewOf(x); });
      std::optional<View> view = gatherOneByOne(b, op, input, indices);
      return view ? view : leaveOutBatch(b, op, input, indices);
    }
    if (op.getIndices().empty() || rankOf(op.getIndices()[0]) > 1)
      return std::nullopt;
    View view = viewOf(op.getInput());
    Value indices = b.valueOf(viewOf(op.getIndices()[0]));
    const Atoms &atoms = view.dims[op.getDim()];
    if (auto places = indices.getDefiningOp<IotaOp>();
        places && !places.getSizes().empty() && atoms.size() == 1 &&
        atoms[0].size.value == b.viewOf(places).dims[0][0].size.value)
      return view;
    std::optional<View> picked = pick(b, view, op.getDim(), evaluateIndices(indices));
    if (picked && rankOf(indices) == 0)
      picked->dims.erase(picked->dims.begin() + op.getDim());
    if (picked || rankOf(indices) == 0)
      return picked;
    if (Value size = known.sizeOf(op.getIndices()[0], 0))
      b.noteSize(indices, 0, size);
    return rebuildAlong(op, op.getDim(), indices);
  }

  View rebuildOp(SliceOp op) {
    ArrayRef<Range> ranges = op.getRanges().getRanges();
    std::optional<View> picked;
    if (ranges.size() > 1 && llvm::all_of(ranges, [](Range range) { return range.size() == 1; }))
      picked = pick(b, viewOf(op.getInput()), op.getDim(),
                    llvm::map_to_vector(ranges, [](Range range) { return range.begin; }));
    return picked ? *picked : rebuildAlong(op, op.getDim());
  }

  template <typename Elementwise>
  View rebuildOp(Elementwise op) {
    return applyToElements(b, op, llvm::map_to_vector<3>(op->getOperands(), [&](Value x) {
                             return withRankOf(x, op);
                           }));
  }

  View rebuildAlong(Operation *op, size_t dim, Value indices = nullptr) {
    auto parts = llvm::map_to_vector<3>(op->getOperands().drop_back(indices ? 1 : 0),
                                        [&](Value x) { return viewOf(x); });
    View view = applyAlong(b, op, parts, dim, indices);
    if (Value size =
            isa<ConcatOp>(op) ? known.sizeOf(op->getResult(0), static_cast<int64_t>(dim)) : nullptr)
      view.dims[dim].front().size = Size(size);
    return view;
  }

  func::FuncOp function;
  ViewBuilder b;
  KnownSizes known;
  DenseMap<Value, size_t> normed;
  DenseMap<Value, View> views;
};

} // namespace
} // namespace raising

void normalizeLayouts(func::FuncOp function) { raising::Normalizer(function).run(); }

} // namespace kerf
