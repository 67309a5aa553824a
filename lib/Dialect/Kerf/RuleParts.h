// What the ops' sharding rules are built from.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::rules {

using Dims = std::vector<Term>;

inline Dims addFactors(ShardingRule &rule, llvm::ArrayRef<int64_t> shape,
                       FactorKind kind = FactorKind::Parallel) {
  Dims dims;
  for (int64_t size : shape)
    dims.push_back(rule.add(size, kind));
  return dims;
}

inline TensorRule tensor(Dims leading, const Dims &trailing = {}) {
  llvm::append_range(leading, trailing);
  return {std::move(leading), false};
}

inline TensorRule parameter(Dims dims) { return {std::move(dims), true}; }

/// The factors of a `shape` that is repeated to the single factors `dims`.
inline Dims repeatedTo(ShardingRule &rule, llvm::ArrayRef<int64_t> shape,
                       llvm::ArrayRef<Term> dims) {
  Dims own;
  for (auto [size, dim] : llvm::zip(shape, dims.take_back(shape.size())))
    own.push_back(size == rule.factors[dim.factor].size ? dim : rule.add(size, FactorKind::Whole));
  return own;
}

/// With a factor for each dimension of the result, in order, and then any others.
inline ShardingRule elementwiseRule(mlir::Operation *op) {
  ShardingRule rule;
  Dims dims = addFactors(rule, shapeOf(op->getResult(0)));
  for (mlir::Value operand : op->getOperands())
    rule.operands.push_back(tensor(repeatedTo(rule, shapeOf(operand), dims)));
  rule.results = {tensor(dims)};
  return rule;
}

/// For an op that makes `count` dimensions of its first operand, from `dim` on, into some of its
/// result. It needs those whole, and all of its other operands.
inline ShardingRule replacingRule(mlir::Operation *op, size_t dim, size_t count = 1) {
  ShardingRule rule;
  llvm::ArrayRef<int64_t> shape = shapeOf(op->getOperand(0));
  Dims before = addFactors(rule, shape.take_front(dim));
  Dims after = addFactors(rule, shape.drop_front(dim + count));
  auto around = [&](mlir::Value value) {
    Dims own =
        addFactors(rule, shapeOf(value).drop_front(dim).drop_back(after.size()), FactorKind::Whole);
    return tensor(tensor(before, own).dims, after);
  };
  rule.operands = {around(op->getOperand(0))};
  for (mlir::Value other : op->getOperands().drop_front())
    rule.operands.push_back(tensor(addFactors(rule, shapeOf(other), FactorKind::Whole)));
  rule.results = {around(op->getResult(0))};
  return rule;
}

/// The factors of an attention's query heads and key/value heads.
template <typename AnyAttention>
std::pair<Term, Term> addHeads(ShardingRule &rule, AnyAttention op) {
  // An op that already holds an irregular run of heads is not split further.
  bool regular =
      op.getHeadOffset() == 0 && op.getHeads() == op.getKvHeads() * op.getEffectiveGroupSize();
  FactorKind kind = regular ? FactorKind::Parallel : FactorKind::Whole;
  Term head = rule.add(op.getHeads(), kind);
  Term kvHead = op.getHeads() == op.getKvHeads() ? head : rule.add(op.getKvHeads(), kind);
  if (regular)
    rule.heads = {head.factor, kvHead.factor};
  return {head, kvHead};
}

template <typename AnyAttention>
void localizeHeads(AnyAttention op, mlir::Operation *original,
                   llvm::function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  auto whole = mlir::cast<AnyAttention>(original);
  int64_t groupSize = whole.getEffectiveGroupSize();
  unsigned dim = op.getQuery().getType().getRank() + AnyAttention::kHeadDim;
  op.setGroupSize(groupSize);
  op.setHeadOffset(whole.getHeadOffset() + firstIndex(0, dim) - firstIndex(1, dim) * groupSize);
}

} // namespace kerf::rules
