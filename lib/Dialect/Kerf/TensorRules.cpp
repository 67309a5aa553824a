// The sharding rules of KerfTensorOps.td.
#include "RuleParts.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

using namespace mlir;

namespace kerf {

using namespace rules;

ShardingRule MapOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.bilinear = getFunction() == Function::Mul;
  for (unsigned kept : {1, 2})
    if (getFunction() == Function::Select && getNumber(getOperand(3 - kept)) == 0 &&
        getOperand(kept).getType() == getType())
      rule.masked = kept;
  return rule;
}

ShardingRule ForeignOp::getShardingRule() {
  if (getElementwise())
    return elementwiseRule(*this);
  ShardingRule rule;
  for (Value input : getInputs())
    rule.operands.push_back(tensor(addFactors(rule, shapeOf(input), FactorKind::Whole)));
  for (Value output : getOutputs())
    rule.results.push_back(tensor(addFactors(rule, shapeOf(output), FactorKind::Whole)));
  return rule;
}

ShardingRule ReduceOp::getShardingRule() { return replacingRule(*this, getDim()); }

ShardingRule CumsumOp::getShardingRule() { return replacingRule(*this, getDim()); }

ShardingRule SoftmaxOp::getShardingRule() { return replacingRule(*this, getDim()); }

ShardingRule MatmulOp::getShardingRule() {
  ShardingRule rule;
  Dims batch = addFactors(rule, shapeOf(*this).drop_back(2));
  // Rows and columns could be split too, but a head's features would then compete with the heads.
  Term rows = rule.add(shapeOf(*this).end()[-2], FactorKind::Whole);
  Term columns = rule.add(shapeOf(*this).back(), FactorKind::Whole);
  Term depth = rule.add(shapeOf(getLhs()).back(), FactorKind::Whole);
  rule.operands = {
      tensor(repeatedTo(rule, shapeOf(getLhs()).drop_back(2), batch), {rows, depth}),
      tensor(repeatedTo(rule, shapeOf(getRhs()).drop_back(2), batch), {depth, columns})};
  rule.results = {tensor(batch, {rows, columns})};
  return rule;
}

ShardingRule HeadMatmulOp::getShardingRule() {
  ShardingRule rule;
  Dims batch = addFactors(rule, shapeOf(*this).drop_back(3));
  auto [head, kvHead] = addHeads(rule, *this);
  Term rows = rule.add(shapeOf(*this).end()[-2], FactorKind::Whole);
  Term columns = rule.add(shapeOf(*this).back(), FactorKind::Whole);
  Term depth = rule.add(shapeOf(getQuery()).back(), FactorKind::Whole);
  rule.operands = {
      tensor(repeatedTo(rule, shapeOf(getQuery()).drop_back(3), batch), {head, rows, depth}),
      tensor(repeatedTo(rule, shapeOf(getKey()).drop_back(3), batch), {kvHead, depth, columns})};
  rule.results = {tensor(batch, {head, rows, columns})};
  return rule;
}

void HeadMatmulOp::localize(Operation *original,
                            function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  localizeHeads(*this, original, firstIndex);
}

ShardingRule RotateOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.factors[getType().getRank() - 1].kind = FactorKind::Whole;
  return rule;
}

ShardingRule SdpaOp::getShardingRule() {
  ShardingRule rule;
  Dims batch = addFactors(rule, shapeOf(getQuery()).drop_back(3));
  auto [head, kvHead] = addHeads(rule, *this);
  auto whole = [&](Value value, int dim) {
    return rule.add(shapeOf(value).end()[dim], FactorKind::Whole);
  };
  Term queries = whole(getQuery(), -2), keys = whole(getKey(), -2);
  Term size = whole(getQuery(), -1), width = whole(getValue(), -1);
  rule.operands = {tensor(batch, {head, queries, size}), tensor(batch, {kvHead, keys, size}),
                   tensor(batch, {kvHead, keys, width})};
  for (Value mask : getMasks())
    rule.operands.push_back(
        tensor(repeatedTo(rule, shapeOf(mask), tensor(batch, {head, queries, keys}).dims)));
  rule.results = {tensor(batch, {head, queries, width})};
  return rule;
}

void SdpaOp::localize(Operation *original, function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  localizeHeads(*this, original, firstIndex);
}

ShardingRule TransposeOp::getShardingRule() {
  ShardingRule rule{.linear = true};
  Dims from = addFactors(rule, shapeOf(getInput())), to;
  for (int64_t dim : getPermutation())
    to.push_back(from[dim]);
  rule.operands = {tensor(from)};
  rule.results = {tensor(to)};
  return rule;
}

ShardingRule BroadcastOp::getShardingRule() {
  // Nothing would tell a rank which of the copies it holds.
  ShardingRule rule = elementwiseRule(*this);
  for (const Term &dim : rule.results[0].dims)
    if (!rule.operands[0].uses(dim.factor))
      rule.factors[dim.factor].kind = FactorKind::Whole;
  return rule;
}

ShardingRule FlattenOp::getShardingRule() {
  return replacingRule(*this, getDim(), getFactors().size());
}

ShardingRule UnflattenOp::getShardingRule() { return replacingRule(*this, getDim()); }

ShardingRule TopKOp::getShardingRule() {
  ShardingRule rule = replacingRule(*this, getType().getRank() - 1);
  rule.chooses = true;
  return rule;
}

ShardingRule ScatterOp::getShardingRule() {
  ShardingRule rule;
  Dims leading = addFactors(rule, shapeOf(*this).drop_back());
  TensorRule given = tensor(leading, {rule.add(shapeOf(getInput()).back(), FactorKind::Whole)});
  rule.operands = {given, given};
  rule.results = {tensor(leading, {rule.add(shapeOf(*this).back(), FactorKind::Whole)})};
  return rule;
}

ShardingRule TakeAlongOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.factors[getDim()].kind = FactorKind::Whole;
  return rule;
}

ShardingRule GatherOp::getShardingRule() {
  return replacingRule(*this, getDim(), getIndices().size());
}

} // namespace kerf
