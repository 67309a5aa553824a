// The rules of other dialects' ops, from what upstream's interfaces and traits say.
#include "RuleParts.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "mlir/Interfaces/IndexingMapOpInterface.h"

using namespace mlir;

namespace kerf {
namespace {

/// A loop can be split if each result has it, and if nothing reads its index or computes with it.
ShardingRule ruleOfLoops(IndexingMapOpInterface op, DestinationStyleOpInterface outputs) {
  ShardingRule rule;
  rules::Dims loops = rules::addFactors(rule, op.getStaticLoopRanges());
  auto keepWhole = [&](size_t loop) { rule.factors[loop].kind = FactorKind::Whole; };
  op->walk([&](Operation *inner) {
    if (inner->getName().getStringRef() == "linalg.index" &&
        inner->getParentOfType<IndexingMapOpInterface>() == op)
      keepWhole(inner->getAttrOfType<IntegerAttr>("dim").getInt());
  });
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = op.getMatchingIndexingMap(&operand);
    TensorRule &own = rule.operands.emplace_back();
    for (auto [index, size] : llvm::zip(map.getResults(), op.getStaticOperandShape(&operand))) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      bool isPlain =
          loop && !own.uses(loop.getPosition()) && rule.factors[loop.getPosition()].size == size;
      own.dims.push_back(isPlain ? loops[loop.getPosition()] : rule.add(size, FactorKind::Whole));
      for (size_t other : llvm::seq(loops.size()))
        if (!isPlain && index.isFunctionOfDim(other))
          keepWhole(other);
    }
    if (!outputs.isDpsInit(&operand))
      continue;
    for (size_t loop : llvm::seq(loops.size()))
      if (!own.uses(loop))
        keepWhole(loop);
    rule.results.push_back(own);
  }
  return rule;
}

ShardingRule ruleOfElements(Operation *op) {
  ShardingRule rule;
  rules::Dims dims = rules::addFactors(rule, shapeOf(op->getResult(0)));
  for (Value operand : op->getOperands())
    rule.operands.push_back(
        rules::tensor(isa<ShapedType>(operand.getType()) ? dims : rules::Dims()));
  rule.results.assign(op->getNumResults(), rules::tensor(dims));
  return rule;
}

} // namespace

std::optional<ShardingRule> findShardingRule(Operation *op) {
  if (auto shardable = dyn_cast<ShardableOpInterface>(op))
    return shardable.getShardingRule();
  // A rank takes its part of an operand with kerf.slice.
  auto canBeCut = [](Type type) { return !isa<ShapedType>(type) || isKerfTensor(type); };
  if (op->getNumResults() == 0 || !llvm::all_of(op->getResultTypes(), isKerfTensor) ||
      !llvm::all_of(op->getOperandTypes(), canBeCut) || !isMemoryEffectFree(op))
    return std::nullopt;
  auto outputs = dyn_cast<DestinationStyleOpInterface>(op);
  if (auto loops = dyn_cast<IndexingMapOpInterface>(op); loops && outputs)
    return ruleOfLoops(loops, outputs);
  auto isLikeResult = [&](Value value) {
    return !isa<ShapedType>(value.getType()) || shapeOf(value) == shapeOf(op->getResult(0));
  };
  if (op->hasTrait<OpTrait::Elementwise>() &&
      llvm::all_of(llvm::concat<Value>(op->getOperands(), op->getResults()), isLikeResult))
    return ruleOfElements(op);
  return std::nullopt;
}

} // namespace kerf
