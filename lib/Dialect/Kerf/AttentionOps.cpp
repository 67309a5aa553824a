// The verifiers, rules and states of the ops in KerfAttentionOps.td, and of partial attention.
#include "Constraints.h"
#include "RuleParts.h"

#include "mlir/IR/TypeUtilities.h"

#include <cmath>

using namespace mlir;

namespace kerf {

using namespace rules;

namespace {

/// Of one token.
int64_t rowBytesOf(TypedValue<RankedTensorType> value, size_t features) {
  return llvm::product_of(shapeOf(value).take_back(features)) *
         value.getType().getElementTypeBitWidth() / 8;
}

template <typename CausalAttention>
float scaleOf(CausalAttention op) {
  if (std::optional<APFloat> scale = op.getScale())
    return scale->convertToFloat();
  return static_cast<float>(1 / std::sqrt(static_cast<double>(op.getHeadSize())));
}

/// A device may lay out the cache of a sparse attention in another way.
template <typename CausalAttention>
Operation *cacheOwnerOf(CausalAttention op) {
  Operation *owner = op;
  for (Operation *user : op.getValue().getUsers())
    if (auto other = dyn_cast<CausalAttention>(user);
        other && user->getBlock() == op->getBlock() && other.getKey() == op.getKey() &&
        other.getValue() == op.getValue() && other.getWindow() == op.getWindow() &&
        other.getSparse() == op.getSparse() && other.getPositions() == op.getPositions() &&
        user->isBeforeInBlock(owner))
      owner = user;
  return owner;
}

template <typename CausalAttention>
SequenceState kvCacheOf(CausalAttention op) {
  int64_t bytes = rowBytesOf(op.getKey(), 2) + (op.isLatent() ? 0 : rowBytesOf(op.getValue(), 2));
  return {.kind = SequenceState::Kind::Pages,
          .bytes = op.getHeads() > 0 ? bytes : 0,
          .operand = op.getKeyMutable().getOperandNumber(),
          .flops = 2 * op.getHeads() * (op.getHeadSize() + op.getValueSize()),
          .window = static_cast<int64_t>(op.getWindow().value_or(0)),
          .isShared = cacheOwnerOf(op) != op,
          .mostRead = op.getSparse() ? shapeOf(op.getSelection()).back() : 0};
}

template <typename CausalAttention>
LogicalResult verifyExtras(CausalAttention op) {
  if (op.getExtras().size() !=
      size_t{op.getAlibi()} + op.getSinks() + op.getRelative() + op.getSparse())
    return op.emitOpError(
        "expects one operand for each of 'alibi', 'sinks', 'relative' and 'sparse' that is set");
  for (Value extra : op.getExtras().drop_back(op.getSparse()))
    if (!hasFloats(extra))
      return op.emitOpError("expects its slopes, sinks and relative bias to be floats");
  ArrayRef<int64_t> heads = shapeOf(op.getQuery()).drop_back();
  auto expectRows = [&](StringRef what, Value value, ArrayRef<int64_t> leading) {
    return !value ||
           (succeeded(expectFeatures(op, what, value, 1, 1)) &&
            succeeded(expectShape(op, what, value, join(leading, shapeOf(value).back()))));
  };
  Value slopes = op.getSlopes(), sinks = op.getSinkScores();
  if ((slopes && failed(expectShape(op, "the slopes", slopes, heads.back()))) ||
      (sinks && failed(expectShape(op, "the sinks", sinks,
                                   shapeOf(sinks).size() == 1 ? heads.take_back() : heads))) ||
      !expectRows("the relative bias", op.getRelativeBias(), heads) ||
      !expectRows("the selection", op.getSelection(), heads.drop_back()))
    return failure();
  if (op.getSparse() && !getElementTypeOrSelf(op.getSelection()).isInteger(64))
    return op.emitOpError("expects the selection to be of i64");
  if (op.getSparse() && (op.getWindow() || op.getAlibi() || op.getRelative()))
    return op.emitOpError("is sparse, and so can have no window, slopes or relative bias");
  return success();
}

template <typename CausalAttention>
LogicalResult verifyAttention(CausalAttention op) {
  if (failed(expectFeatures(op, "the query", op.getQuery(), 3, 2)) ||
      failed(expectFeatures(op, "the key", op.getKey(), 3, 2)) ||
      failed(expectFeatures(op, "the value", op.getValue(), 3, 2)) ||
      failed(expectFeatures(op, "the result", op.getResult(), 3, 2)))
    return failure();
  ArrayRef<int64_t> tokens = shapeOf(op.getQuery()).drop_back(2);
  int64_t valueSize = shapeOf(op.getValue()).back();
  int64_t resultSize = op.isLatent() ? std::min(op.getValueSize(), valueSize) : valueSize;
  if (failed(expectShape(op, "the key", op.getKey(),
                         join(tokens, {op.getKvHeads(), op.getHeadSize()}))) ||
      failed(expectShape(op, "the value", op.getValue(),
                         join(tokens, {op.getKvHeads(), valueSize}))) ||
      failed(expectShape(op, "the result", op.getResult(),
                         join(tokens, {op.getHeads(), resultSize}))) ||
      failed(expectShape(op, "the positions", op.getPositions(), tokens)))
    return failure();
  if (op.getHeadSize() == 0 || op.getValueSize() == 0)
    return op.emitOpError("has heads of size 0");
  if (failed(verifySoftCap(op)))
    return failure();
  if (op.getChunked() && !op.getWindow())
    return op.emitOpError("is chunked, and so needs a window");
  return success(succeeded(verifyExtras(op)) && succeeded(verifyHeads(op)));
}

} // namespace

float AttentionOp::getEffectiveScale() { return scaleOf(*this); }

SequenceState AttentionOp::getState() { return kvCacheOf(*this); }

Operation *AttentionOp::getCacheOwner() { return cacheOwnerOf(*this); }

LogicalResult AttentionOp::verify() { return verifyAttention(*this); }

ShardingRule AttentionOp::getShardingRule() {
  ShardingRule rule;
  auto whole = [&](int64_t size) { return rule.add(size, FactorKind::Whole); };
  Dims tokens = addFactors(rule, shapeOf(getPositions()));
  rule.factors.back().kind = FactorKind::Whole;
  auto [head, kvHead] = addHeads(rule, *this);
  // A latent is no head that could be assigned: all ranks have it.
  if (isLatent() && rule.heads) {
    if (getHeads() == 1)
      kvHead = whole(1);
    rule.factors[kvHead.factor].kind = FactorKind::Whole;
    rule.heads->keys = rule.heads->queries;
  }
  Term size = whole(getHeadSize());
  Term valueSize = getValueSize() == getHeadSize() ? size : whole(getValueSize());
  TensorRule key = tensor(tokens, {kvHead, size});
  rule.operands = {tensor(tokens, {head, size}), key,
                   isLatent() ? key : tensor(tokens, {kvHead, valueSize}), tensor(tokens)};
  if (getAlibi())
    rule.operands.push_back(parameter({head}));
  if (getSinks())
    rule.operands.push_back(shapeOf(getSinkScores()).size() == 1 ? parameter({head})
                                                                 : tensor(tokens, {head}));
  if (getRelative())
    rule.operands.push_back(tensor(tokens, {head, whole(shapeOf(getRelativeBias()).back())}));
  if (getSparse())
    rule.operands.push_back(tensor(tokens, {whole(shapeOf(getSelection()).back())}));
  rule.results = {tensor(tokens, {head, valueSize})};
  return rule;
}

void AttentionOp::localize(Operation *original,
                           function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  localizeHeads(*this, original, firstIndex);
}

float PartialAttentionOp::getEffectiveScale() { return scaleOf(*this); }

SequenceState PartialAttentionOp::getState() { return kvCacheOf(*this); }

Operation *PartialAttentionOp::getCacheOwner() { return cacheOwnerOf(*this); }

LogicalResult PartialAttentionOp::verify() {
  if (failed(verifyAttention(*this)) || failed(expectPerToken(*this, getQuery())) ||
      failed(expectShape(*this, "the log-sum-exp", getLogMass(), shapeOf(getQuery()).drop_back())))
    return failure();
  if (getSparse())
    return emitOpError("cannot be sparse");
  if (!getResult().hasOneUse() || !getLogMass().hasOneUse() ||
      !isa<MergeAttentionOp>(*getResult().user_begin()))
    return emitOpError("expects one kerf.merge_attention, and nothing else, to read its results");
  return success();
}

LogicalResult HeadLinearOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 2, 2)) ||
      failed(expectFeatures(*this, "the result", getResult(), 2, 2)) ||
      failed(expectMatrix(*this, "the weight", getWeight())))
    return failure();
  int64_t columns = shapeOf(getTransposed() ? getResult() : getInput()).back();
  if (failed(expectShape(*this, "the result", getResult(),
                         join(shapeOf(getInput()).drop_back(), shapeOf(*this).back()))) ||
      failed(expectShape(*this, "the weight", getWeight(), {getHeads() * getOwnedRows(), columns})))
    return failure();
  if (getHeads() > 0 && std::cmp_greater(getFirstRow(), getOwnedRows() - getUsedRows()))
    return emitOpError() << "reads past the " << getOwnedRows() << " rows that a head owns";
  return success();
}

ShardingRule HeadLinearOp::getShardingRule() {
  ShardingRule rule;
  Dims heads = addFactors(rule, shapeOf(getInput()).drop_back());
  Term in = rule.add(shapeOf(getInput()).back(), FactorKind::Whole);
  Term out = rule.add(shapeOf(*this).back(), FactorKind::Whole);
  Term rows = Term::product({heads.back(), rule.add(getOwnedRows(), FactorKind::Whole)});
  rule.operands = {tensor(heads, {in}), parameter({rows, getTransposed() ? out : in})};
  rule.results = {tensor(heads, {out})};
  return rule;
}

LogicalResult SelectKeysOp::verify() {
  if (failed(expectTokensOf(*this, "the query", getQuery(), 2)) ||
      failed(expectTokensOf(*this, "the result", getResult(), 1)))
    return failure();
  ArrayRef<int64_t> query = shapeOf(getQuery());
  if (query[1] == 0 || query[2] == 0)
    return emitOpError("has no heads, or heads of size 0");
  if (int64_t places = shapeOf(*this).back() + 1;
      places % getGroupSize() != 0 || places / getGroupSize() < 2)
    return emitOpError() << "expects a result for one or more groups of " << getGroupSize()
                         << ", and " << getGroupSize() - 1 << " more positions";
  return success(succeeded(expectShape(*this, "the key", getKey(), {query[0], query[2]})) &&
                 succeeded(expectShape(*this, "the weights", getWeights(), query.drop_back())));
}

ShardingRule SelectKeysOp::getShardingRule() {
  ShardingRule rule;
  Dims query = addFactors(rule, shapeOf(getQuery()), FactorKind::Whole);
  rule.operands = {tensor(query), tensor({query[0], query[2]}), tensor({query[0], query[1]}),
                   tensor({query[0]})};
  rule.results = {tensor({query[0], rule.add(shapeOf(*this).back(), FactorKind::Whole)})};
  rule.chooses = true;
  return rule;
}

SequenceState SelectKeysOp::getState() {
  return {.kind = SequenceState::Kind::Pages,
          .bytes = rowBytesOf(getKey(), 1),
          .operand = getKeyMutable().getOperandNumber(),
          .flops = 2 * llvm::product_of(shapeOf(getQuery()).drop_front()) / getGroupSize()};
}

} // namespace kerf
