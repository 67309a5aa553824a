// Each op's sharding rule.
#include "RuleParts.h"

#include <numeric>

using namespace mlir;

namespace kerf {

using namespace rules;

namespace {

ShardingRule normRule(Operation *op, FactorKind features) {
  ShardingRule rule = elementwiseRule(op);
  rule.factors.back().kind = features;
  for (TensorRule &affine : llvm::drop_begin(rule.operands))
    affine.isParameter = true;
  return rule;
}

/// Fills the rules of `parts`, and returns that of the tensor which they make up along `dim`.
TensorRule concatenation(ShardingRule &rule, ValueRange parts, size_t dim,
                         std::vector<TensorRule> &partRules) {
  ArrayRef<int64_t> shape = shapeOf(parts.front());
  Dims dims = addFactors(rule, shape);
  Dims pieces;
  for (Value part : parts) {
    if (!pieces.empty())
      dims[dim] = rule.add(shapeOf(part)[dim]);
    pieces.push_back(dims[dim]);
    partRules.push_back(tensor(dims));
  }
  bool isDynamic =
      llvm::any_of(parts, [&](Value part) { return ShapedType::isDynamic(shapeOf(part)[dim]); });
  for (const Term &piece : isDynamic ? pieces : Dims())
    rule.factors[piece.factor].kind = FactorKind::Whole;
  dims[dim] = isDynamic ? rule.add(ShapedType::kDynamic) : Term::concat(pieces);
  return tensor(dims);
}

/// One shape of a reshape, consumed factor by factor from its major end.
class ShapeCursor {
public:
  explicit ShapeCursor(ArrayRef<int64_t> shape) : rest(shape), factors(shape.size()) {}

  bool done() const { return dim == rest.size(); }
  /// What is left of the current dimension.
  int64_t size() const { return done() ? 0 : rest[dim]; }

  void take(const Term &factor, int64_t factorSize) {
    factors[dim].push_back(factor);
    rest[dim] = rest[dim] == factorSize ? 1 : rest[dim] / factorSize;
    dim += rest[dim] == 1;
  }

  /// Takes the rest of the current dimension as a factor that the other shape does not share.
  int64_t takeWhole(ShardingRule &rule) {
    int64_t taken = size();
    take(rule.add(taken, FactorKind::Whole), taken);
    return taken;
  }

  TensorRule finish(ShardingRule &rule) {
    while (!done())
      takeWhole(rule);
    Dims dims;
    for (Dims &parts : factors)
      dims.push_back(Term::product(std::move(parts)));
    return tensor(dims);
  }

private:
  SmallVector<int64_t> rest;
  std::vector<Dims> factors;
  size_t dim = 0;
};

/// Appends the factors of static dimensions that have equally many elements.
void reshapeRun(ShardingRule &rule, ArrayRef<int64_t> before, ArrayRef<int64_t> after) {
  ShapeCursor from(before), to(after);
  bool hasElements = !llvm::is_contained(before, 0);
  while (hasElements && !from.done() && !to.done()) {
    // Factors of size 1 are kept: a single key/value head is still an axis.
    int64_t shared = from.size() == to.size() ? from.size() : std::gcd(from.size(), to.size());
    if (shared != 1 || from.size() == 1 || to.size() == 1) {
      Term factor = rule.add(shared);
      from.take(factor, shared);
      to.take(factor, shared);
      continue;
    }
    // As in 3x2 -> 2x3, nothing is shared until both shapes have covered as many elements.
    int64_t taken = from.takeWhole(rule), given = to.takeWhole(rule);
    while (taken != given) {
      if (taken < given)
        taken *= from.takeWhole(rule);
      else
        given *= to.takeWhole(rule);
    }
  }
  llvm::append_range(rule.operands[0].dims, from.finish(rule).dims);
  llvm::append_range(rule.results[0].dims, to.finish(rule).dims);
}

} // namespace

ShardingRule LinearOp::getShardingRule() {
  ShardingRule rule;
  Dims leading = addFactors(rule, shapeOf(getInput()).drop_back());
  Term in = rule.add(shapeOf(getInput()).back(), FactorKind::Sum);
  Term out = rule.add(shapeOf(getResult()).back());
  rule.operands = {tensor(leading, {in}),
                   parameter(getTransposed() ? Dims{in, out} : Dims{out, in})};
  if (getBias())
    rule.operands.push_back(parameter({out}));
  rule.results = {tensor(leading, {out})};
  return rule;
}

ShardingRule EmbeddingOp::getShardingRule() {
  // A lookup is a product with a one-hot vector, so it sums over the rows.
  ShardingRule rule;
  Dims leading = addFactors(rule, shapeOf(getIds()));
  Term rows = rule.add(shapeOf(getTable())[0], FactorKind::Sum);
  Term width = rule.add(shapeOf(getTable())[1]);
  rule.operands = {parameter({rows, width}), tensor(leading)};
  rule.results = {tensor(leading, {width})};
  return rule;
}

void EmbeddingOp::localize(Operation *, function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  setFirstRow(getFirstRow() + firstIndex(0, 0));
}

ShardingRule RmsNormOp::getShardingRule() { return normRule(*this, FactorKind::Pooled); }

ShardingRule LayerNormOp::getShardingRule() { return normRule(*this, FactorKind::Whole); }

ShardingRule GroupNormOp::getShardingRule() { return normRule(*this, FactorKind::Pooled); }

ShardingRule RotaryOp::getShardingRule() {
  ShardingRule rule;
  Dims leading = addFactors(rule, shapeOf(getPositions()),
                            getLongAfter() ? FactorKind::Whole : FactorKind::Parallel);
  Term head = rule.add(shapeOf(getInput()).end()[-2]);
  Term size = rule.add(shapeOf(getInput()).back(), FactorKind::Whole);
  rule.operands = {tensor(leading, {head, size}), tensor(leading)};
  rule.results = {tensor(leading, {head, size})};
  return rule;
}

ShardingRule AddOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.additive = getLhs().getType() == getRhs().getType();
  return rule;
}

ShardingRule MulOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.bilinear = true;
  return rule;
}

ShardingRule ActivationOp::getShardingRule() { return elementwiseRule(*this); }

ShardingRule ScaleOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.linear = true;
  return rule;
}

ShardingRule ReshapeOp::getShardingRule() {
  ShardingRule rule{.operands = {{}}, .results = {{}}, .linear = true};
  ArrayRef<int64_t> from = shapeOf(getInput()), to = shapeOf(getResult());
  while (true) {
    auto before = from.take_until(ShapedType::isDynamic),
         after = to.take_until(ShapedType::isDynamic);
    reshapeRun(rule, before, after);
    if (before.size() == from.size())
      return rule;
    rule.operands[0].dims.push_back(
        rule.results[0].dims.emplace_back(rule.add(ShapedType::kDynamic)));
    from = from.drop_front(before.size() + 1);
    to = to.drop_front(after.size() + 1);
  }
}

ShardingRule SliceOp::getShardingRule() { return replacingRule(*this, getDim()); }

ShardingRule SplitOp::getShardingRule() {
  ShardingRule rule;
  rule.operands = {concatenation(rule, getParts(), getDim(), rule.results)};
  return rule;
}

ShardingRule ConcatOp::getShardingRule() {
  ShardingRule rule{.linear = true};
  rule.results = {concatenation(rule, getParts(), getDim(), rule.operands)};
  return rule;
}

} // namespace kerf
