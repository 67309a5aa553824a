// The verifiers, rules and states of the ops in KerfRecurrentOps.td.
#include "Constraints.h"
#include "RuleParts.h"

using namespace mlir;

namespace kerf {

using namespace rules;

namespace {

/// Of so many numbers, which are split as the first operand is.
SequenceState slotOf(int64_t elements, int64_t flops) {
  return {.kind = SequenceState::Kind::Slot, .bytes = 4 * elements, .operand = 0, .flops = flops};
}

Term addTokens(ShardingRule &rule, Value positions) {
  return rule.add(shapeOf(positions).front(), FactorKind::Whole);
}

} // namespace

LogicalResult CausalConvOp::verify() {
  constexpr int64_t kLongestReach = 1 << 16;
  if (failed(expectTokensOf(*this, "the input", getInput(), 1)) ||
      failed(expectFeatures(*this, "the weight", getWeight(), 2, 2)))
    return failure();
  int64_t channels = shapeOf(getInput()).back(), taps = shapeOf(getWeight()).back();
  if (taps == 0 || taps > kLongestReach / getDilation())
    return emitOpError() << "expects its taps to span from 1 to " << kLongestReach << " tokens";
  return success(succeeded(expectShape(*this, "the weight", getWeight(), {channels, taps})) &&
                 (!getBias() || succeeded(expectShape(*this, "the bias", getBias(), channels))));
}

ShardingRule CausalConvOp::getShardingRule() {
  ShardingRule rule;
  Term tokens = addTokens(rule, getPositions()), channel = rule.add(shapeOf(getInput()).back());
  Term taps = rule.add(shapeOf(getWeight()).back(), FactorKind::Whole);
  rule.operands = {tensor({tokens, channel}), tensor({tokens}), parameter({channel, taps})};
  rule.operands.resize(getNumOperands(), parameter({channel}));
  rule.results = {rule.operands[0]};
  return rule;
}

SequenceState CausalConvOp::getState() {
  int64_t channels = shapeOf(getWeight())[0], taps = shapeOf(getWeight())[1];
  return slotOf(channels * (taps - 1) * getDilation(), 2 * channels * taps);
}

LogicalResult LinearAttentionOp::verify() {
  if (failed(expectTokensOf(*this, "the value", getValue(), 2)) ||
      failed(expectTokensOf(*this, "the key", getKey(), 2)))
    return failure();
  ArrayRef<int64_t> heads = shapeOf(getValue()).drop_back();
  int64_t size = shapeOf(getKey()).back();
  if (size == 0 || shapeOf(getValue()).back() == 0)
    return emitOpError("has heads of size 0");
  SmallVector<int64_t> decay = join(heads, size);
  decay.truncate(shapeOf(getDecay()).size() == 3 ? 3 : 2);
  return success(succeeded(expectShape(*this, "the query", getQuery(), shapeOf(getKey()))) &&
                 succeeded(expectShape(*this, "the decay", getDecay(), decay)) &&
                 succeeded(expectShape(*this, "the gain", getGain(), heads)) &&
                 succeeded(verifyHeads(*this)));
}

ShardingRule LinearAttentionOp::getShardingRule() {
  ShardingRule rule;
  Term tokens = addTokens(rule, getPositions());
  auto [head, keyHead] = addHeads(rule, *this);
  Term size = rule.add(shapeOf(getKey()).back(), FactorKind::Whole);
  TensorRule value = tensor({tokens, head, rule.add(shapeOf(*this).back(), FactorKind::Whole)});
  TensorRule key = tensor({tokens, keyHead, size}), gain = tensor({tokens, head});
  TensorRule decay = shapeOf(getDecay()).size() == 3 ? tensor(gain.dims, {size}) : gain;
  rule.operands = {value, key, key, decay, gain, tensor({tokens})};
  rule.results = {value};
  return rule;
}

void LinearAttentionOp::localize(Operation *original,
                                 function_ref<int64_t(unsigned, unsigned)> firstIndex) {
  localizeHeads(*this, original, firstIndex);
}

SequenceState LinearAttentionOp::getState() {
  int64_t elements = getHeads() * shapeOf(getKey()).back() * shapeOf(getValue()).back();
  return slotOf(elements, (getDelta() ? 7 : 5) * elements);
}

LogicalResult SelectiveScanOp::verify() {
  if (failed(expectTokensOf(*this, "the input", getInput(), 1)) ||
      failed(expectTokensOf(*this, "the key", getKey(), 1)))
    return failure();
  int64_t channels = shapeOf(getInput()).back(), size = shapeOf(getKey()).back();
  if (size == 0)
    return emitOpError("has a state of size 0");
  return success(succeeded(expectShape(*this, "the step", getStep(), shapeOf(getInput()))) &&
                 succeeded(expectShape(*this, "the rates", getRates(), {channels, size})) &&
                 succeeded(expectShape(*this, "the query", getQuery(), shapeOf(getKey()))));
}

ShardingRule SelectiveScanOp::getShardingRule() {
  ShardingRule rule;
  Term tokens = addTokens(rule, getPositions()), channel = rule.add(shapeOf(getInput()).back());
  Term size = rule.add(shapeOf(getKey()).back(), FactorKind::Whole);
  TensorRule input = tensor({tokens, channel}), key = tensor({tokens, size});
  rule.operands = {input, input, parameter({channel, size}), key, key, tensor({tokens})};
  rule.results = {input};
  return rule;
}

SequenceState SelectiveScanOp::getState() {
  // An exponential costs about as much as twenty other operations.
  int64_t elements = llvm::product_of(shapeOf(getRates()));
  return slotOf(elements, 25 * elements);
}

} // namespace kerf
