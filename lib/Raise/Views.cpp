#include "Views.h"

#include "Patterns.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace kerf::raising {
namespace {

bool isDynamic(const Atom &atom) { return atom.size.value != nullptr; }

int64_t countStatic(Value value) {
  return llvm::product_of(llvm::make_filter_range(shapeOf(value), ShapedType::isStatic),
                          int64_t{1});
}

} // namespace

View Aligned::viewOf(TensorBuilder &b, Value base, const Groups &layout,
                     const Groups &wanted) const {
  Atoms atoms(loops);
  SmallVector<int64_t> shape;
  for (Atom &atom : atoms)
    atom.dim = Atom::kRepeated;
  for (const auto &group : layout) {
    if (group.empty())
      shape.push_back(1);
    for (int64_t loop : group) {
      atoms[loop].dim = std::ssize(shape);
      shape.push_back(atoms[loop].size.fixed);
    }
  }
  View view{b.reshape(base, shape)};
  for (const auto &group : wanted)
    view.dims.push_back(llvm::map_to_vector<2>(group, [&](int64_t loop) { return atoms[loop]; }));
  return view;
}

ViewBuilder::ViewBuilder(func::FuncOp function) : TensorBuilder(&function.front().front()) {
  // An input is also read by a norm or a residual, and a weight mostly by one op. A stack of
  // weights is read one index at a time.
  auto takesOne = [](Operation *op) {
    return isa<SliceOp, GatherOp>(op) && op->getAttrOfType<IntegerAttr>("dim").getInt() == 0 &&
           shapeOf(op->getOperand(0))[0] ==
               countStatic(op->getOperand(0)) / std::max<int64_t>(countStatic(op->getResult(0)), 1);
  };
  for (BlockArgument argument : function.getArguments()) {
    int likeness = argument.hasOneUse() || llvm::all_of(argument.getUsers(), takesOne) ? 2 : 1;
    origins[argument] = {.likeness = likeness, .looseLikeness = likeness, .changesWeight = true};
  }
}

Origin ViewBuilder::originOf(Value value) {
  if (auto known = origins.find(value); known != origins.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  bool isLeaf = op->getNumOperands() == 0 && !isa<IotaOp>(op);
  bool keepsWeights = isa<MapOp, ReshapeOp, TransposeOp, SliceOp, ConcatOp, BroadcastOp>(op);
  Origin own{.likeness = keepsWeights || isLeaf ? 3 : 0,
             .looseLikeness = keepsWeights || isLeaf || isa<LinearOp, ReduceOp>(op) ? 3 : 0,
             .changesWeight = isLeaf};
  for (Value operand : op->getOperands()) {
    Origin earlier = originOf(operand);
    own.depth = std::max(own.depth, earlier.depth + 1);
    own.likeness = std::min(own.likeness, earlier.likeness);
    own.isActivation |= earlier.isActivation;
    own.isScores |= earlier.isScores;
    // A linear of a linear, or of a value that several ops read, is a layer of the model.
    bool isLayer = isa<LinearOp>(op) && (earlier.isActivation || earlier.looseLikeness < 2);
    own.looseLikeness = isLayer ? 0 : std::min(own.looseLikeness, earlier.looseLikeness);
    own.changesWeight |= keepsWeights && earlier.changesWeight && !isa<BroadcastOp>(op) &&
                         countStatic(operand) >= countStatic(value);
  }
  if (isa<CombineOp, LinearOp, MatmulOp>(op)) {
    own.isActivation = true;
    own.isScores = isa<MatmulOp>(op) && !own.isScores;
  }
  return origins[value] = own;
}

View ViewBuilder::viewOf(Value value) {
  View view{value};
  for (int64_t dim : llvm::seq(rankOf(value))) {
    Size size = shapeOf(value)[dim];
    if (ShapedType::isDynamic(size.fixed)) {
      Value &known = dynamicSizes[{value, dim}];
      size = Size(known = known ? known : sizeOf(value, dim).value);
    }
    view.dims.emplace_back(
        size.fixed != 1,
        Atom{size, dim, value.getDefiningOp<LinearOp>() && dim + 1 == rankOf(value)});
  }
  return view;
}

Size ViewBuilder::sizeOf(ArrayRef<Atom> atoms) {
  Size total = 1;
  for (const Atom &atom : atoms)
    total = total.fixed == 1                 ? atom.size
            : total.value || isDynamic(atom) ? Size(mul(valueOf(total), valueOf(atom.size)))
                                             : total.fixed * atom.size.fixed;
  return total;
}

View ViewBuilder::settled(const View &view) {
  View result{valueOf(view)};
  for (auto [dim, atoms] : llvm::enumerate(view.dims))
    result.dims.emplace_back(!atoms.empty(),
                             Atom{sizeOf(atoms), static_cast<int64_t>(dim),
                                  llvm::any_of(atoms, std::mem_fn(&Atom::isFeature))});
  return result;
}

Value ViewBuilder::valueOf(const View &view) {
  Aligned all = align({view});
  Value value = arrange(all, all.operands[0], all.dims);
  return broadcast(value,
                   llvm::map_to_vector(view.dims, [&](auto &atoms) { return sizeOf(atoms); }));
}

void ViewBuilder::split(View &view, size_t dim, size_t index, int64_t minor) {
  Atom &major = view.dims[dim][index];
  Atom rest{minor, major.dim, major.isFeature};
  major.size.fixed /= minor;
  if (!isRepeated(major)) {
    view.base =
        reshape(view.base, spliced(shapeOf(view.base), major.dim, 1, {major.size.fixed, minor}));
    for (Atoms &atoms : view.dims)
      for (Atom &atom : atoms)
        atom.dim += atom.dim > rest.dim;
    ++rest.dim;
  }
  view.dims[dim].insert(view.dims[dim].begin() + index + 1, rest);
}

std::optional<Atoms> ViewBuilder::takeMinor(View &view, size_t dim, int64_t size) {
  size_t first = view.dims[dim].size();
  for (; size > 1; size /= view.dims[dim][first].size.fixed) {
    if (first == 0 || isDynamic(view.dims[dim][first - 1]))
      return std::nullopt;
    int64_t own = view.dims[dim][first - 1].size.fixed;
    if (std::max(own, size) % std::min(own, size) != 0)
      return std::nullopt;
    if (own > size)
      split(view, dim, first - 1, size);
    else
      --first;
  }
  Atoms taken(ArrayRef(view.dims[dim]).drop_front(first));
  view.dims[dim].truncate(first);
  return taken;
}

/// The first dimension has what is left of the atoms, and the new ones gather behind it.
View ViewBuilder::reshaped(const View &view, ArrayRef<int64_t> shape) {
  View rest{view.base};
  rest.dims.emplace_back();
  SmallVector<size_t> dynamicCounts;
  for (const Atoms &atoms : view.dims) {
    if (llvm::any_of(atoms, isDynamic))
      dynamicCounts.push_back(atoms.size());
    rest.dims[0].append(atoms);
  }
  for (int64_t size : llvm::reverse(shape)) {
    std::optional<Atoms> atoms;
    if (ShapedType::isDynamic(size)) {
      size_t count = dynamicCounts.pop_back_val();
      atoms.emplace(ArrayRef(rest.dims[0]).take_back(count));
      rest.dims[0].pop_back_n(count);
    } else {
      atoms = takeMinor(rest, 0, size);
    }
    if (!atoms)
      return viewOf(reshape(valueOf(view), shape));
    rest.dims.insert(rest.dims.begin() + 1, *atoms);
  }
  rest.dims.erase(rest.dims.begin());
  return rest;
}

/// Splits atoms until all views that have any in `dim` have them of the same sizes.
bool ViewBuilder::unify(MutableArrayRef<View> views, size_t dim) {
  SmallVector<View *> having;
  for (View &view : views)
    if (!view.dims[dim].empty())
      having.push_back(&view);
  for (size_t back = 1; !having.empty(); ++back) {
    auto isDone = [&](View *view) { return view->dims[dim].size() < back; };
    if (llvm::any_of(having, isDone))
      return llvm::all_of(having, isDone);
    auto sizeIn = [&](View *view) { return view->dims[dim].end()[-back].size; };
    Size least = sizeIn(*llvm::min_element(
        having, [&](View *x, View *y) { return sizeIn(x).fixed < sizeIn(y).fixed; }));
    for (View *view : having) {
      Size own = sizeIn(view);
      // Of two dynamic atoms in a dimension, nothing says that they come in the same order.
      if (least.value ? !own.value || (own.value != least.value &&
                                       llvm::count_if(view->dims[dim], isDynamic) > 1)
                      : own.fixed % least.fixed != 0)
        return false;
      if (own.fixed != least.fixed)
        split(*view, dim, view->dims[dim].size() - back, least.fixed);
    }
  }
  return true;
}

Aligned ViewBuilder::align(SmallVector<View, 3> views) {
  size_t rank = views[0].dims.size();
  for (size_t dim : llvm::seq(rank)) {
    // Repetition alone must not split the others' atoms.
    for (View &view : views)
      if (llvm::all_of(view.dims[dim], isRepeated) && llvm::any_of(views, [&](const View &other) {
            return &other != &view && !other.dims[dim].empty();
          }))
        view.dims[dim].clear();
    if (unify(views, dim))
      continue;
    for (View &view : views)
      view = settled(view);
    return align(views);
  }
  Aligned all;
  for (const View &view : views)
    all.operands.push_back({view.base});
  for (size_t dim : llvm::seq(rank)) {
    const View *fullest = llvm::max_element(views, [&](const View &x, const View &y) {
      return x.dims[dim].size() < y.dims[dim].size();
    });
    all.dims.emplace_back();
    for (auto [index, atom] : llvm::enumerate(fullest->dims[dim])) {
      all.dims.back().push_back(std::ssize(all.loops));
      Atom &loop = all.loops.emplace_back(atom);
      for (auto [view, operand] : llvm::zip(views, all.operands)) {
        operand.dims.push_back(view.dims[dim].empty() ? Atom::kRepeated
                                                      : view.dims[dim][index].dim);
        loop.isFeature |= !view.dims[dim].empty() && view.dims[dim][index].isFeature;
      }
    }
  }
  return all;
}

Value ViewBuilder::arrange(const Aligned &all, const Operand &operand, const Groups &layout,
                           bool recomputes) {
  // A group that has some of its loops is made in runs, and those that it lacks are then repeated.
  Groups runs;
  SmallVector<Size> sizes;
  SmallVector<int64_t> counts;
  for (const auto &group : layout) {
    auto has = [&](int64_t loop) { return operand.has(loop); };
    size_t first = runs.size();
    ArrayRef<int64_t> rest = llvm::any_of(group, has) ? ArrayRef(group) : ArrayRef<int64_t>();
    do {
      ArrayRef<int64_t> run =
          rest.take_while([&](int64_t loop) { return has(loop) == has(rest[0]); });
      rest = rest.drop_front(run.size());
      Atoms atoms;
      auto &dims = runs.emplace_back();
      for (int64_t loop : run) {
        if (!has(loop))
          atoms.push_back(all.loops[loop]);
        else if (!llvm::is_contained(dims, operand.dims[loop]))
          dims.push_back(operand.dims[loop]);
      }
      sizes.push_back(sizeOf(atoms));
    } while (!rest.empty());
    counts.push_back(static_cast<int64_t>(runs.size() - first));
  }
  Value value = recomputes ? recompute(operand.base, runs) : regroup(operand.base, runs);
  if (runs.size() == layout.size())
    return value;
  for (auto [dim, run] : llvm::enumerate(runs))
    if (!run.empty())
      sizes[dim] = sizeOf(value, static_cast<int64_t>(dim));
  return merge(broadcast(value, sizes), counts);
}

/// Dimensions that stay neighbours are joined before the transpose, so that one which was split on
/// the way leaves no trace. One that is in no group has size 1.
Value ViewBuilder::regroup(Value value, const Groups &groups, bool swapsMatmul) {
  SmallVector<int64_t> listed;
  for (const auto &group : groups)
    listed.append(group);
  SmallVector<int64_t> sorted(listed);
  llvm::sort(sorted);
  auto placeOf = [&](int64_t dim) { return llvm::find(sorted, dim) - sorted.begin(); };
  // For each place, the length of the run that starts there.
  SmallVector<int64_t> lengths(sorted.size(), 0), starts, counts;
  for (const auto &group : groups) {
    size_t first = starts.size();
    for (int64_t dim : group) {
      if (starts.size() == first || placeOf(dim) != starts.back() + lengths[starts.back()])
        starts.push_back(placeOf(dim));
      ++lengths[starts.back()];
    }
    counts.push_back(static_cast<int64_t>(starts.size() - first));
  }
  auto order = llvm::map_to_vector(starts, [&](int64_t start) -> int64_t {
    return llvm::count_if(starts, [&](int64_t other) { return other < start; });
  });
  llvm::erase(lengths, 0);
  value =
      reshape(value, llvm::map_to_vector(sorted, [&](int64_t dim) { return shapeOf(value)[dim]; }));
  value = merge(value, lengths);
  auto product = value.getDefiningOp<MatmulOp>();
  auto flip = llvm::to_vector(llvm::seq(rankOf(value)));
  if (swapsMatmul && product)
    std::swap(flip.end()[-2], flip.back());
  if (swapsMatmul && product && order == flip &&
      rankOf(product.getLhs()) == rankOf(product.getRhs())) {
    Value lhs = transpose(product.getRhs(), flip);
    return merge(matmul(lhs, transpose(product.getLhs(), flip)), counts);
  }
  return merge(transpose(value, order), counts);
}

Value ViewBuilder::recompute(Value value, const Groups &groups) {
  constexpr int kLongestChain = 32;
  rootElements = countStatic(value);
  return recompute(value, groups, kLongestChain);
}

Value ViewBuilder::recompute(Value value, const Groups &groups, int limit) {
  bool isSame = std::ssize(groups) == rankOf(value);
  for (auto [dim, group] : llvm::enumerate(groups))
    isSame = isSame && (group.empty() ? shapeOf(value)[dim] == 1
                                      : ArrayRef(group) == ArrayRef(static_cast<int64_t>(dim)));
  if (isSame)
    return value;
  // A batch of 1 comes and goes on the way, and must not make two copies of one op.
  if (groups.size() > 3 && groups[0].size() == 1 && shapeOf(value)[groups[0][0]] == 1)
    return withUnit(recompute(value, Groups(ArrayRef(groups).drop_front()), limit), 0);
  if (auto known = recomputed[value].find(groups); known != recomputed[value].end())
    return known->second;
  // A slice of more than the root has takes a fused projection apart, beside other slices.
  auto slice = value.getDefiningOp<SliceOp>();
  bool isPart = slice && !originOf(value).isScores && countStatic(slice.getInput()) > rootElements;
  Value result = limit > 0 && originOf(value).isActivation && !isPart
                     ? recomputeOp(value.getDefiningOp(), groups, limit - 1)
                     : nullptr;
  result = result ? result : regroup(value, groups, /*swapsMatmul=*/true);
  return recomputed[value][groups] = result;
}

/// Of one that adds or drops sizes of 1. It may also take the features in pairs, if those stay
/// last.
Value ViewBuilder::recomputeReshape(ReshapeOp op, const Groups &groups, int limit) {
  Value input = op.getInput();
  auto realDimsOf = [](Value x) {
    return llvm::filter_to_vector(llvm::seq(rankOf(x)),
                                  [&](int64_t dim) { return shapeOf(x)[dim] != 1; });
  };
  auto from = realDimsOf(input), to = realDimsOf(op);
  bool makesPairs = to.size() == from.size() + 1 && !from.empty() && shapeOf(op).back() == 2 &&
                    groups.size() >= 2 &&
                    ArrayRef(groups).take_back(2) == ArrayRef(Groups{{to.end()[-2]}, {to.back()}});
  size_t kept = from.size() - makesPairs;
  if (to.size() != from.size() + makesPairs ||
      !llvm::equal(ArrayRef(from).take_front(kept), ArrayRef(to).take_front(kept),
                   [&](int64_t x, int64_t y) { return shapeOf(input)[x] == shapeOf(op)[y]; }))
    return nullptr;
  Groups earlier(groups.size() - makesPairs);
  for (auto [group, dims] : llvm::zip(groups, earlier))
    for (int64_t dim : group)
      if (const auto *place = llvm::find(to, dim); place != to.end())
        dims.push_back(from[place - to.begin()]);
  if (makesPairs) {
    Value source = recompute(input, earlier, limit);
    return reshape(source,
                   spliced(shapeOf(source), earlier.size() - 1, 1, {shapeOf(op)[to.end()[-2]], 2}));
  }
  // Half of a pair stays last, and otherwise the features do, where norms need them.
  if (!groups.empty() && groups.back() == Groups::value_type{rankOf(op) - 1} &&
      earlier.back().empty() && shapeOf(input).take_back() == ArrayRef<int64_t>(1))
    earlier.back().push_back(rankOf(input) - 1);
  size_t units = 0;
  for (; !earlier.empty() && earlier.back().empty(); ++units)
    earlier.pop_back();
  Value source = recompute(input, earlier, limit);
  return reshape(source,
                 spliced(shapeOf(source), earlier.size(), 0, SmallVector<int64_t>(units, 1)));
}

/// Null if the op cannot work in that layout.
Value ViewBuilder::recomputeOp(Operation *op, const Groups &groups, int limit) {
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return recomputeReshape(reshape, groups, limit);
  if (auto moved = dyn_cast<TransposeOp>(op)) {
    Groups earlier(groups);
    for (auto &group : earlier)
      for (int64_t &dim : group)
        dim = moved.getPermutation()[dim];
    return recompute(moved.getInput(), earlier, limit);
  }
  auto gather = dyn_cast<GatherOp>(op);
  bool picks = gather && gather.getIndices().size() == 1 && rankOf(gather.getIndices()[0]) == 1;
  if (!picks && !isa<MapOp, ActivationOp, ReduceOp, CumsumOp, SoftmaxOp, SliceOp, ConcatOp>(op))
    return nullptr;
  Value result = op->getResult(0);
  auto along = op->getAttrOfType<IntegerAttr>("dim");
  const auto *own = along ? llvm::find(groups, Groups::value_type{along.getInt()}) : nullptr;
  // A statistic has lost the dimension that it was taken along.
  if (own == groups.end() && isa<ReduceOp>(op) && !groups.empty() && groups.back().empty()) {
    Groups whole(groups);
    whole.back().push_back(along.getInt());
    return recomputeOp(op, whole, limit);
  }
  if (own == groups.end())
    return nullptr;
  SmallVector<Groups> ofOperands;
  for (Value operand : op->getOperands().drop_back(picks)) {
    int64_t offset = rankOf(result) - rankOf(operand);
    auto isMissing = [&](int64_t dim) {
      return shapeOf(result)[dim] != 1 && (dim < offset || shapeOf(operand)[dim - offset] == 1);
    };
    Groups &mine = ofOperands.emplace_back(groups.size());
    for (auto [group, dims] : llvm::zip(groups, mine)) {
      if (llvm::any_of(group, isMissing) && llvm::any_of(group, [&](int64_t dim) {
            return !isMissing(dim) && shapeOf(result)[dim] != 1;
          }))
        return nullptr;
      for (int64_t dim : group)
        if (dim >= offset)
          dims.push_back(dim - offset);
    }
    while (offset > 0 && !mine.empty() && mine[0].empty())
      mine.erase(mine.begin());
  }
  SmallVector<Value> operands;
  for (auto [operand, mine] : llvm::zip(op->getOperands(), ofOperands))
    operands.push_back(recompute(operand, mine, limit));
  llvm::append_range(operands, op->getOperands().take_back(picks));
  auto shape = llvm::map_to_vector(groups, [&](const auto &group) {
    auto sizes = llvm::map_to_vector(group, [&](int64_t dim) { return shapeOf(result)[dim]; });
    return ShapedType::isStaticShape(sizes) ? llvm::product_of(sizes) : ShapedType::kDynamic;
  });
  Operation *copy = clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(withShape(result, shape));
  if (along)
    copy->setAttr("dim", getI64IntegerAttr(own - groups.begin()));
  return copy->getResult(0);
}

} // namespace kerf::raising
