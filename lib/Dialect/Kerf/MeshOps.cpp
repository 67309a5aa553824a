// The ops on shares of the tokens, and what makes a function a language model.
#include "Constraints.h"

using namespace mlir;

namespace kerf {

bool isPerToken(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() > 0 && tensor.isDynamicDim(0) &&
         tensor.getNumDynamicDims() == 1;
}

bool hasLanguageModelSignature(func::FuncOp function) {
  FunctionType type = function.getFunctionType();
  auto isIds = [](Type ids) {
    return isPerToken(ids) && cast<ShapedType>(ids).getRank() == 1 &&
           cast<ShapedType>(ids).getElementType().isSignlessInteger();
  };
  return (llvm::is_contained({1U, 2U}, type.getNumInputs()) &&
          llvm::all_of(type.getInputs(), isIds) && type.getNumResults() == 1 &&
          isPerToken(type.getResult(0)) && cast<ShapedType>(type.getResult(0)).getRank() == 2 &&
          isa<FloatType>(cast<ShapedType>(type.getResult(0)).getElementType()) &&
          function.getBody().hasOneBlock());
}

bool isLanguageModel(func::FuncOp function) {
  return hasLanguageModelSignature(function) && !function.getArgAttr(0, attr::kName);
}

bool isInferenceGraph(func::FuncOp function) {
  return !isLanguageModel(function) && !function->hasAttr(attr::kTrained);
}

bool isTokenwise(Operation *op) {
  auto isStatic = [](Type type) {
    return isa<RankedTensorType>(type) && cast<RankedTensorType>(type).hasStaticShape();
  };
  if (isa<SequenceOpInterface>(op) || !llvm::all_of(op->getResultTypes(), isPerToken) ||
      !llvm::all_of(op->getOperandTypes(), [&](Type t) { return isPerToken(t) || isStatic(t); }))
    return false;
  auto shardable = dyn_cast<ShardableOpInterface>(op);
  // A rotation may need a request's length, which a step gives for each token.
  if (!shardable || isa<RotaryOp>(op))
    return isa<RotaryOp, SumSquaresOp, RmsScaleOp, GroupSquaresOp, GroupScaleOp,
               CollectiveOpInterface>(op);
  ShardingRule rule = shardable.getShardingRule();
  const Term &tokens = rule.results.front().dims.front();
  return tokens.kind == Term::Kind::Factor &&
         rule.factors[tokens.factor].kind == FactorKind::Parallel &&
         llvm::all_of(llvm::zip(op->getOperandTypes(), rule.operands), [&](auto operand) {
           auto [type, own] = operand;
           return isStatic(type) || own.dims.front().uses(tokens.factor);
         });
}

LogicalResult ShareOp::verify() {
  if (!llvm::is_contained({"dp", "cp", "tp"}, getAxis()))
    return emitOpError("expects the axis dp, cp or tp");
  return expectPerToken(*this, getInput());
}

LogicalResult MergeAttentionOp::verify() {
  auto partial = getInput().getDefiningOp<PartialAttentionOp>();
  if (!partial || !llvm::equal(partial->getResults(), getOperands()))
    return emitOpError("expects the results of one kerf.partial_attention");
  return success();
}

LogicalResult SendOp::verify() { return expectPerToken(*this, getInput()); }

LogicalResult ReceiveOp::verify() { return expectPerToken(*this, getResult()); }

LogicalResult AwaitOp::verify() {
  if (!getInput().getDefiningOp<CollectiveOpInterface>() || !getInput().hasOneUse())
    return emitOpError("expects the result of a collective that nothing else reads");
  return success();
}

} // namespace kerf
