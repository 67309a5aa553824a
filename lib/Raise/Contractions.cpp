// A matmul of views is a contraction over loops, whatever reshapes and transposes led to it.
#include "Patterns.h"
#include "Views.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace kerf::raising {
namespace {

using Loops = Groups::value_type;

/// Each row has a slot for each expert, so a larger table is better gathered from.
constexpr int64_t kMostExperts = 1024;

class Contraction {
public:
  /// The views' dimensions are the result's, and then the one that is summed.
  Contraction(ViewBuilder &b, Aligned aligned) : b(b), all(std::move(aligned)) {
    summed = all.dims.pop_back_val();
    for (const Loops &dim : all.dims) {
      for (int64_t loop : dim) {
        bool left = all.operands[0].has(loop), right = all.operands[1].has(loop);
        if (left || right)
          (left && right ? shared : own[right]).push_back(loop);
      }
    }
    for (size_t side : {0, 1})
      sortBy(own[side], side);
    sortBy(shared, 0);
  }

  View run() {
    if (isSumOfSquares() || turnsPairs())
      return asSumOfProducts();
    for (int turn = 0; turn < 2; ++turn) {
      if (std::optional<View> product = asExperts())
        return *product;
      swapSides();
    }
    std::array likeness{likenessOf(0), likenessOf(1)};
    // Against another that may be the weight, only a likely one on the right counts.
    for (size_t side : {0, 1})
      if (int computed = computedLikenessOf(side);
          likenessOf(1 - side) == 0 || (side == 1 && computed > 1))
        likeness[side] = std::max(likeness[side], computed);
    if (likeness[0] > likeness[1])
      swapSides();
    if (std::max(likeness[0], likeness[1]) == 0)
      return asMatmul(/*joinsResult=*/true);
    if (shared.empty())
      return asLinear();
    // Grouped queries meet a KV cache, which is an argument as weights are.
    if (llvm::any_of(own[0], [&](int64_t loop) { return isFeature(loop); }))
      return asMatmul(/*joinsResult=*/true);
    Aligned given = all;
    View product = asMatmul(/*joinsResult=*/false);
    b.factors[product.base] = {factorOf(given, 0, product), factorOf(given, 1, product)};
    return product;
  }

private:
  void sortBy(Loops &loops, size_t side) const {
    ArrayRef<int64_t> dims = all.operands[side].dims;
    llvm::sort(loops, [&](int64_t x, int64_t y) { return dims[x] < dims[y]; });
  }

  /// A side as a view of the dimensions of the product's base, and then the summed one.
  View factorOf(const Aligned &given, size_t side, const View &product) const {
    const Operand &operand = given.operands[side];
    auto atomOf = [&](int64_t loop) {
      return Atom{given.loops[loop].size, operand.dims[loop], given.loops[loop].isFeature};
    };
    View view{operand.base};
    view.dims.resize(rankOf(product.base));
    for (auto [loops, atoms] : llvm::zip(given.dims, product.dims))
      for (auto [loop, atom] : llvm::zip(loops, atoms))
        if (!isRepeated(atom))
          view.dims[atom.dim].push_back(atomOf(loop));
    view.dims.push_back(llvm::map_to_vector<2>(summed, atomOf));
    return view;
  }

  void swapSides() {
    std::swap(all.operands[0], all.operands[1]);
    std::swap(own[0], own[1]);
  }

  int likenessOf(size_t side) const {
    Value base = all.operands[side].base;
    return ShapedType::isStaticShape(shapeOf(base)) && !summed.empty() ? b.originOf(base).likeness
                                                                       : 0;
  }

  /// As a matrix that the function computes from weights.
  int computedLikenessOf(size_t side) const {
    Value base = all.operands[side].base;
    bool isMatrix = shared.empty() && !summed.empty() && !own[side].empty() &&
                    ShapedType::isStaticShape(shapeOf(base));
    return isMatrix && b.originOf(base).changesWeight ? b.originOf(base).looseLikeness : 0;
  }

  bool isActivation(size_t side) const { return b.originOf(all.operands[side].base).isActivation; }

  bool isSumOfSquares() const {
    return summed.size() == 1 && all.operands[0].base == all.operands[1].base &&
           all.operands[0].dims == all.operands[1].dims;
  }

  /// Whether it multiplies each pair of features by a matrix of 2 by 2.
  bool turnsPairs() const {
    auto isPair = [&](const Loops &loops) {
      return loops.size() == 1 && all.loops[loops[0]].size.fixed == 2;
    };
    return isPair(summed) && isFeature(summed[0]) && isActivation(0) != isActivation(1) &&
           isPair(own[isActivation(0)]) &&
           llvm::any_of(shared, [&](int64_t loop) { return isFeature(loop); });
  }

  /// As a product and a reduction, in which the patterns of norms and rotations find it.
  View asSumOfProducts() {
    if (!isActivation(0) && isActivation(1))
      swapSides();
    Loops loops(shared);
    loops.append(own[0]);
    sortBy(loops, 0);
    Groups layout;
    for (int64_t loop : llvm::concat<int64_t>(loops, own[1], summed))
      layout.push_back({loop});
    for (int64_t loop : own[1])
      all.loops[loop].isFeature = true;
    Value x = b.arrange(all, all.operands[0], layout);
    x = b.mul(x, isSumOfSquares() ? x : b.arrange(all, all.operands[1], layout));
    layout.back().clear();
    return all.viewOf(b, b.reduce(Reduction::Sum, x, rankOf(x) - 1), layout, all.dims);
  }

  /// If the right side has, for each row, the one of some weights that an index picks.
  std::optional<View> asExperts() {
    const Operand &weights = all.operands[1];
    auto picked = beforeReshapes(weights.base).getDefiningOp<GatherOp>();
    Value stack = picked ? picked.getInput() : nullptr;
    if (!stack || rankOf(stack) != 3 || picked.getDim() != 0 || picked.getIndices().size() != 1 ||
        !ShapedType::isStaticShape(shapeOf(stack)) || shapeOf(stack)[0] > kMostExperts ||
        b.originOf(stack).likeness == 0 || !b.originOf(picked.getIndices()[0]).isActivation ||
        shapeOf(weights.base).take_back(2) != shapeOf(stack).take_back(2))
      return std::nullopt;
    int64_t first = rankOf(weights.base) - 2;
    auto isOfMatrix = [&](int64_t loop) { return weights.dims[loop] >= first; };
    Loops in = llvm::filter_to_vector<2>(summed, isOfMatrix),
          out = llvm::filter_to_vector<2>(own[1], isOfMatrix);
    if (in.size() != 1 || out.size() != 1)
      return std::nullopt;
    Groups rows;
    SmallVector<Size> sizes;
    for (int64_t loop : llvm::concat<int64_t>(own[0], shared, own[1], summed)) {
      if (!isOfMatrix(loop)) {
        rows.push_back({loop});
        sizes.push_back(all.loops[loop].size);
      }
    }
    Operand choices{b.reshape(picked.getIndices()[0], shapeOf(weights.base).drop_back(2)),
                    weights.dims};
    choices.dims[in[0]] = choices.dims[out[0]] = Atom::kRepeated;
    int64_t experts = shapeOf(stack)[0];
    // The gather checks the indices, as that of the weights did.
    Value chosen = b.gather(b.iota(experts), b.arrange(all, choices, rows), 0);
    Value gates = b.map(Function::Eq, {b.withUnit(chosen, rankOf(chosen)), b.iota(experts)});
    sizes.emplace_back(experts);
    gates = b.broadcast(b.convert(gates, getElementTypeOrSelf(stack)), sizes);
    Groups layout(rows);
    layout.append({{}, in});
    sizes.push_back(all.loops[in[0]].size);
    Value x = b.broadcast(b.arrange(all, all.operands[0], layout), sizes);
    Value product = CombineOp::create(
        b, withShape(x, spliced(shapeOf(x), rows.size(), 2, all.loops[out[0]].size.fixed)), x,
        stack, gates, weights.dims[in[0]] == first);
    for (auto [dim, group] : llvm::enumerate(rows)) {
      if (llvm::is_contained(summed, group[0])) {
        product = b.reduce(Reduction::Sum, product, static_cast<int64_t>(dim));
        group.clear();
      }
    }
    rows.push_back(out);
    all.loops[out[0]].isFeature = true;
    return all.viewOf(b, product, rows, all.dims);
  }

  View asLinear() {
    const Operand &input = all.operands[0], &weight = all.operands[1];
    sortBy(summed, 1);
    bool isTransposed = !own[1].empty() && weight.dims[summed[0]] < weight.dims[own[1][0]];
    // Dimensions of size 1 stay where they are, as long as the features are last.
    Groups layout;
    for (int64_t dim : llvm::seq(rankOf(input.base))) {
      const auto *loop = llvm::find(input.dims, dim);
      if (loop == input.dims.end() && summed.size() == 1)
        layout.emplace_back();
      else if (llvm::is_contained(own[0], loop - input.dims.begin()))
        layout.push_back({loop - input.dims.begin()});
    }
    layout.push_back(summed);
    // Heads that were taken apart into groups are joined again right after their attention.
    Value x = b.arrange(all, input, layout, /*recomputes=*/summed.size() > 1);
    Value matrix =
        b.arrange(all, weight, isTransposed ? Groups{summed, own[1]} : Groups{own[1], summed});
    // A constant that is a matrix can be loaded as one.
    auto reshape = matrix.getDefiningOp<ReshapeOp>();
    auto constant = reshape ? reshape.getInput().getDefiningOp<arith::ConstantOp>() : nullptr;
    if (auto values = constant ? dyn_cast<DenseElementsAttr>(constant.getValue()) : nullptr)
      matrix = arith::ConstantOp::create(b, values.reshape(reshape.getType()));
    layout.back() = own[1];
    for (int64_t loop : own[1])
      all.loops[loop].isFeature = true;
    return all.viewOf(b, LinearOp::create(b, x, matrix, Value(), isTransposed), layout, all.dims);
  }

  bool isFeature(int64_t loop) const {
    return all.loops[loop].isFeature && !all.loops[loop].size.value;
  }

  /// Moves the features among `loops` to the end of `to`.
  void moveFeatures(Loops &loops, Loops &to) const {
    llvm::copy_if(loops, std::back_inserter(to), [&](int64_t loop) { return isFeature(loop); });
    llvm::erase_if(loops, [&](int64_t loop) { return isFeature(loop); });
  }

  /// Gives the operand one dimension for its heads, also in the norms and rotations that made it.
  /// With a single key/value head, that dimension is new.
  void joinHeads(Operand &operand, const Loops &heads) {
    Loops dims;
    int64_t firstFeature = rankOf(operand.base);
    for (int64_t loop : llvm::seq(std::ssize(all.loops))) {
      if (operand.has(loop) && isFeature(loop))
        firstFeature = std::min(firstFeature, operand.dims[loop]);
    }
    for (int64_t loop : heads)
      if (operand.has(loop))
        dims.push_back(operand.dims[loop]);
    int64_t first = dims.empty() ? firstFeature : dims[0], count = std::ssize(dims);
    if (count == 1 || first == rankOf(operand.base) ||
        !llvm::equal(dims, llvm::seq(first, first + count)))
      return;
    Groups groups;
    for (int64_t dim : llvm::seq(rankOf(operand.base)))
      if (!llvm::is_contained(dims, dim))
        groups.push_back({dim});
    groups.insert(groups.begin() + first, dims);
    operand.base = b.recompute(operand.base, groups);
    for (int64_t &dim : operand.dims)
      dim = dim < first ? dim : dim < first + count ? first : dim + 1 - count;
    for (int64_t loop : count == 0 ? heads : Loops())
      operand.dims[loop] = first;
  }

  bool isWritersDim(const Loops &loops) const {
    return llvm::is_contained(all.dims, loops) &&
           llvm::none_of(loops, [&](int64_t loop) { return all.loops[loop].size.value; });
  }

  /// Makes one loop of them, if the writer has them in a row. Later ops then see them as one.
  void joinLoops(Loops &loops) {
    for (Loops &dim : all.dims) {
      auto *first = std::search(dim.begin(), dim.end(), loops.begin(), loops.end());
      if (first == dim.end())
        continue;
      dim.erase(first + 1, first + loops.size());
      while (loops.size() > 1)
        all.loops[loops[0]].size.fixed *= all.loops[loops.pop_back_val()].size.fixed;
      return;
    }
  }

  /// As [batch..., heads, rows, columns], with the queries or the attention weights on the left.
  View asMatmul(bool joinsResult) {
    auto isScores = [&](size_t side) { return b.originOf(all.operands[side].base).isScores; };
    auto anyFeature = [&](const Loops &loops) {
      return llvm::any_of(loops, [&](int64_t loop) { return isFeature(loop); });
    };
    bool givesScores = !isScores(0) && !isScores(1);
    if (givesScores ? !anyFeature(own[0]) && (anyFeature(own[1]) || own[1].empty()) : !isScores(0))
      swapSides();
    Loops heads;
    moveFeatures(shared, heads);
    // Queries that share a key/value head have a loop that the keys lack.
    if (!givesScores || anyFeature(summed))
      moveFeatures(own[0], heads);
    for (size_t side : {0, 1})
      if (!heads.empty() && !isScores(side))
        joinHeads(all.operands[side], heads);

    Groups layout, matrix(2);
    // Tokens that come in pages, or in a grid of patches, are the rows or the columns together.
    for (size_t side : {0, 1}) {
      if (joinsResult && own[side].size() > 1 && isWritersDim(own[side]))
        matrix[side] = std::exchange(own[side], {});
      else if (!own[side].empty())
        matrix[side] = {own[side].pop_back_val()};
    }
    for (int64_t loop : llvm::concat<int64_t>(shared, own[0], own[1]))
      layout.push_back({loop});
    if (!heads.empty())
      layout.push_back(heads);
    auto with = [&](const Loops &rows, const Loops &columns) {
      Groups whole(layout);
      whole.append({rows, columns});
      return whole;
    };
    Value lhs = b.arrange(all, all.operands[0], with(matrix[0], summed), isScores(0));
    Value rhs = b.arrange(all, all.operands[1], with(summed, matrix[1]));
    if (joinsResult && !heads.empty())
      joinLoops(layout.back());
    for (Loops &loops : matrix)
      if (loops.size() > 1)
        joinLoops(loops);
    return all.viewOf(b, b.matmul(lhs, rhs), with(matrix[0], matrix[1]), all.dims);
  }

  ViewBuilder &b;
  Aligned all;
  /// The loops that are summed, that both sides have otherwise, and that only one has.
  Loops summed, shared;
  std::array<Loops, 2> own;
};

} // namespace

std::optional<View> sumMatmuls(ViewBuilder &b, const View &terms, std::optional<View> gates,
                               size_t dim) {
  auto found = b.factors.find(terms.base);
  if (found == b.factors.end())
    return std::nullopt;
  auto [input, weights] = found->second;
  for (View *side : {&input, &weights}) {
    View wanted = terms;
    wanted.base = side->base;
    for (Atoms &atoms : wanted.dims)
      for (Atom &atom : atoms)
        atom.dim = isRepeated(atom) ? atom.dim : side->dims[atom.dim][0].dim;
    wanted.dims.push_back(side->dims.back());
    *side = wanted;
  }
  auto has = [](const View &view, size_t own) { return !llvm::all_of(view.dims[own], isRepeated); };
  for (size_t own : llvm::seq(terms.dims.size())) {
    bool hasGates = gates && has(*gates, own);
    if (own == dim ? !has(input, own) || llvm::any_of(weights.dims[own], isRepeated) ||
                         llvm::any_of(input.dims[own], isRepeated)
                   : (has(weights, own) && (has(input, own) || hasGates)) ||
                         (hasGates && !has(input, own)))
      return std::nullopt;
  }
  if (gates) {
    gates->dims.emplace_back();
    // Only the kind and the element type of this op are used.
    Value model = b.map(Function::Mul, {b.real(0), b.real(0)}, getElementTypeOrSelf(input.base));
    input = applyToElements(b, model.getDefiningOp(), {input, *gates});
  }
  for (View *side : {&input, &weights})
    side->dims.back().insert(side->dims.back().begin(), side->dims[dim].begin(),
                             side->dims[dim].end());
  input.dims[dim].clear();
  weights.dims[dim].clear();
  View sum = Contraction(b, b.align({input, weights})).run();
  // The gates may be repeated along what the terms lack.
  for (size_t own : llvm::seq(terms.dims.size()))
    if (gates && own != dim && sum.dims[own].empty())
      sum.dims[own] = gates->dims[own];
  return sum;
}

std::optional<View> sumProducts(ViewBuilder &b, View lhs, View rhs, size_t dim) {
  auto hasWhatOtherLacks = [](const View &own, const View &other) {
    return llvm::any_of(llvm::zip(own.dims, other.dims), [](auto both) {
      return !llvm::all_of(std::get<0>(both), isRepeated) &&
             llvm::all_of(std::get<1>(both), isRepeated);
    });
  };
  for (View *view : {&lhs, &rhs})
    if (view->dims[dim].empty() || llvm::any_of(view->dims[dim], isRepeated))
      return std::nullopt;
  if (!hasWhatOtherLacks(lhs, rhs) || !hasWhatOtherLacks(rhs, lhs))
    return std::nullopt;
  for (View *view : {&lhs, &rhs})
    view->dims.push_back(std::exchange(view->dims[dim], Atoms()));
  return Contraction(b, b.align({lhs, rhs})).run();
}

View multiply(ViewBuilder &b, View lhs, View rhs) {
  if (llvm::any_of(lhs.dims.back(), isRepeated))
    lhs = b.settled(lhs);
  if (llvm::any_of(rhs.dims.end()[-2], isRepeated))
    rhs = b.settled(rhs);
  lhs.dims.insert(lhs.dims.end() - 1, Atoms());
  rhs.dims.push_back(std::exchange(rhs.dims.end()[-2], Atoms()));
  size_t rank = std::max(lhs.dims.size(), rhs.dims.size());
  for (View *view : {&lhs, &rhs})
    view->dims.insert(view->dims.begin(), rank - view->dims.size(), Atoms());
  for (auto [terms, gates] : {std::pair(lhs, rhs), std::pair(rhs, lhs)}) {
    if (std::optional<View> sum = sumMatmuls(b, terms, gates, rank - 1)) {
      sum->dims.pop_back();
      return *sum;
    }
  }
  return Contraction(b, b.align({lhs, rhs})).run();
}

} // namespace kerf::raising
