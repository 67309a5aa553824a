// The verifiers and sharding rules of KerfExpertOps.td.
#include "Constraints.h"
#include "RuleParts.h"

using namespace mlir;

namespace kerf {

using namespace rules;

namespace {

template <typename ExpertOp>
LogicalResult verifyExperts(ExpertOp op) {
  ArrayRef<int64_t> stack = shapeOf(op.getWeight());
  if (stack.size() != 3)
    return op.emitOpError() << "expects the weight to be one matrix for each expert, but it is "
                            << op.getWeight().getType();
  if (failed(expectFeatures(op, "the gates", op.getGates(), 1, 1)))
    return failure();
  SmallVector<int64_t> shared(shapeOf(op.getGates()).drop_back()), each = join(shared, stack[0]);
  bool combines = isa<CombineOp>(op);
  return success(succeeded(expectShape(op, "the gates", op.getGates(), each)) &&
                 succeeded(expectShape(op, "the input", op.getInput(),
                                       join(combines ? each : shared, stack[op.getInDim()]))) &&
                 succeeded(expectShape(op, "the result", op.getResult(),
                                       join(combines ? shared : each, stack[op.getOutDim()]))));
}

template <typename ExpertOp>
ShardingRule expertsRule(ExpertOp op) {
  ShardingRule rule;
  bool combines = isa<CombineOp>(op);
  ArrayRef<int64_t> stack = shapeOf(op.getWeight());
  Dims leading = addFactors(rule, shapeOf(op.getGates()).drop_back());
  Term in = rule.add(stack[op.getInDim()], FactorKind::Sum), out = rule.add(stack[op.getOutDim()]);
  Term expert = rule.add(stack[0], combines ? FactorKind::Sum : FactorKind::Parallel);
  Dims each = tensor(leading, {expert}).dims;
  rule.operands = {tensor(combines ? each : leading, {in}),
                   parameter(op.getTransposed() ? Dims{expert, in, out} : Dims{expert, out, in}),
                   {.dims = each, .isParameter = true, .isGate = true}};
  rule.results = {tensor(combines ? leading : each, {out})};
  rule.experts = expert.factor;
  return rule;
}

} // namespace

int64_t getMostChosen(Value gates) {
  int64_t experts = shapeOf(gates).back();
  while (
      isa_and_present<SliceOp, ReshardOp, ShareOp, AllGatherOp, AwaitOp>(gates.getDefiningOp())) {
    // Of several ranks' features, each may have chosen some.
    if (auto gather = gates.getDefiningOp<AllGatherOp>(); gather && gather.getDim() != 0)
      return experts;
    gates = gates.getDefiningOp()->getOperand(0);
  }
  if (auto route = gates.getDefiningOp<RouteOp>())
    return std::min(experts, static_cast<int64_t>(route.getTopK()));
  auto scatter = gates.getDefiningOp<ScatterOp>();
  return scatter ? std::min(experts, shapeOf(scatter.getIndices()).back()) : experts;
}

LogicalResult RouteOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 1, 1)))
    return failure();
  if (std::cmp_greater(getTopK(), shapeOf(getInput()).back()))
    return emitOpError() << "chooses " << getTopK() << " of " << shapeOf(getInput()).back()
                         << " experts";
  return success();
}

LogicalResult DispatchOp::verify() { return verifyExperts(*this); }

LogicalResult CombineOp::verify() { return verifyExperts(*this); }

ShardingRule RouteOp::getShardingRule() {
  ShardingRule rule = elementwiseRule(*this);
  rule.factors.back().kind = FactorKind::Whole;
  rule.chooses = true;
  return rule;
}

ShardingRule DispatchOp::getShardingRule() { return expertsRule(*this); }

ShardingRule CombineOp::getShardingRule() { return expertsRule(*this); }

} // namespace kerf
