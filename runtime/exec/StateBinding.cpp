#include "exec/StateBinding.h"

namespace kerf::runtime {
namespace {

LatentLinears latentLinears(const fb::Attention &op, const View &out, Operands &operands) {
  const fb::LatentLinears *stored = op.linears();
  if (!stored)
    return {};
  requireIntact(op.is_latent() && op.value_size() > 0 && op.value_size() <= op.head_size() &&
                    isExtent(op.head_size()) && !op.window() && op.slopes() < 0 &&
                    !op.relative_bias() && !op.selection() && !op.log_sum_exps(),
                "an attention has settings that do not go together");
  const Matrix &query = operands.parameters.get(stored->query(), true),
               &key = operands.parameters.get(stored->key(), true),
               &value = operands.parameters.get(stored->value(), true);
  int64_t heads = value.count, latent = op.value_size(), shared = op.head_size() - latent;
  requireIntact(heads > 0 && query.count == heads && key.count == heads && key.rows > 0 &&
                    query.columns == key.rows && query.rows == latent && key.columns == latent &&
                    value.columns == latent && heads * value.rows == out.width &&
                    (stored->shared_query() || shared == 0),
                "an attention does not match its linears");
  return {query, key, value, operands.like(stored->shared_query(), out, heads * shared)};
}

/// Integers, with the rows of `other`.
View positions(const fb::View *stored, const View &other, Operands &operands) {
  requireIntact(!stored ||
                    (stored->column() == 0 && stored->width() > 0 && stored->width() % 2 == 0),
                "a selection holds no integers");
  return stored ? operands.statistic(stored, other, stored->width()) : View();
}

/// A buffer of a kernel whose state cannot be split along cp.
View ofWholeRequests(const fb::View *stored, Operands &operands) {
  View out = operands.view(stored);
  requireIntact(Operands::hasIds(out) && out.share == Share::Whole &&
                    operands.mesh[MeshAxis::Cp] == 1 && out.width > 0,
                "a layer with state needs all tokens");
  return out;
}

} // namespace

Attention bindState(const fb::Attention &op, Operands &operands) {
  View out = operands.view(op.out()), own = out;
  bool isShard = operands.contextShard().count > 1, reuses = op.cache_owner() >= 0;
  own.share = isShard ? Share::ContextShard : Share::Whole;
  View key = operands.like(op.key(), own, op.key()->width());
  requireIntact(out.share == Share::Whole && (!isShard || op.log_sum_exps()) &&
                    !((isShard || reuses) && op.rotation()),
                "an attention does not match the mesh");
  int64_t size = Operands::divisor(op.head_size(), key), kvHeads = key.width / size;
  int64_t valueSize = op.value_size() ? op.value_size() : size;
  LatentLinears linears = latentLinears(op, out, operands);
  int64_t heads = out.width / Operands::divisor(linears ? linears.value.rows : valueSize, out);
  requireIntact(Operands::hasIds(out) && isExtent(op.window()) &&
                    (op.window() > 0 || !op.chunked()) && isExtent(op.head_offset()) &&
                    isExtent(op.group_size()) && isExtent(size) && isExtent(valueSize) &&
                    heads + op.head_offset() <= kvHeads * op.group_size(),
                "query heads do not match their key/value heads");
  requireIntact(
      (!op.rotation() || (size == valueSize && !op.is_latent())) &&
          (!op.is_latent() || (kvHeads == 1 && valueSize <= size)) &&
          (!op.selection() || (!isShard && !op.window() && op.slopes() < 0 && !op.relative_bias())),
      "an attention has settings that do not go together");
  Attention kernel{.query =
                       operands.like(op.query(), out, heads * (linears ? linears.key.rows : size)),
                   .key = key,
                   .value = operands.like(op.value(), key, kvHeads * valueSize),
                   .headSize = size,
                   .groupSize = op.group_size(),
                   .headOffset = op.head_offset(),
                   .window = op.window(),
                   .scale = op.scale(),
                   .rotation = operands.rotation(op.rotation(), size),
                   .cacheType = typeOf(op.cache_type()),
                   .out = out,
                   .softCap = op.soft_cap(),
                   .contextShard = operands.contextShard(),
                   .logSumExps = operands.statistic(op.log_sum_exps(), out, heads),
                   .isChunked = op.chunked(),
                   .slopes = operands.floats(op.slopes(), heads),
                   .valueSize = valueSize,
                   .isLatent = op.is_latent(),
                   .selection = positions(op.selection(), out, operands),
                   .linears = linears};
  if (const fb::View *bias = op.relative_bias()) {
    kernel.relativeBias = operands.statistic(bias, out, bias->width());
    Operands::divisor(heads, kernel.relativeBias);
  }
  return kernel;
}

SelectKeys bindState(const fb::SelectKeys &op, Operands &operands) {
  View query = ofWholeRequests(op.query(), operands),
       key = operands.like(op.key(), query, op.key()->width());
  SelectKeys kernel{.query = query,
                    .key = key,
                    .weights = operands.statistic(
                        op.weights(), query, query.width / Operands::divisor(key.width, query)),
                    .groupSize = op.group_size(),
                    .cacheType = typeOf(op.cache_type()),
                    .out = positions(op.out(), query, operands)};
  requireIntact(operands.device.computesIn(query.type) && op.group_size() > 0 &&
                    kernel.groupsWanted() > 0 && (kernel.places() + 1) % op.group_size() == 0,
                "a selection does not match its groups");
  return kernel;
}

AttentionMerge bindState(const fb::AttentionMerge &op, Operands &operands) {
  View out = operands.view(op.out());
  int64_t heads = out.width / Operands::divisor(op.head_size(), out);
  View sinks = operands.statistic(op.token_sinks(), out, heads);
  if (op.sinks() >= 0)
    sinks = {const_cast<std::byte *>(operands.vector(op.sinks(), heads, DType::F32)), 0, heads};
  return AttentionMerge{
      operands.like(op.in(), out),
      operands.statistic(op.log_sum_exps(), out, heads * operands.contextShard().count),
      op.head_size(),
      operands.contextShard(),
      out,
      sinks};
}

Convolution bindState(const fb::Convolution &op, Operands &operands) {
  View out = ofWholeRequests(op.out(), operands);
  requireIntact(op.weight() >= 0 && op.taps() > 0 && op.dilation() > 0 &&
                    op.taps() <= kMaxStepTokens / op.dilation(),
                "a convolution has bad taps");
  return Convolution{.in = operands.like(op.in(), out),
                     .weight = operands.floats(op.weight(), op.taps() * out.width),
                     .bias = operands.floats(op.bias(), out.width),
                     .taps = op.taps(),
                     .dilation = op.dilation(),
                     .out = out};
}

Recurrence bindState(const fb::Recurrence &op, Operands &operands) {
  constexpr int64_t kMostState = 1 << 30;
  View out = ofWholeRequests(op.out(), operands);
  auto ofAnyType = [&](const fb::View *stored, int64_t width) {
    View rows = out;
    rows.type = typeOf(stored->type());
    requireIntact(operands.device.computesIn(rows.type), "an instruction's buffers do not match");
    return operands.like(stored, rows, width);
  };
  View key = ofAnyType(op.key(), op.key()->width());
  int64_t size = Operands::divisor(op.key_size(), key),
          heads = out.width / Operands::divisor(op.value_size(), out);
  requireIntact(isExtent(size) && size * out.width <= kMostState && isExtent(op.head_offset()) &&
                    isExtent(op.group_size()) &&
                    heads + op.head_offset() <= key.width / size * op.group_size() &&
                    (op.rates() < 0 || (heads == out.width && key.width == size && !op.is_delta())),
                "a recurrence's heads do not match their keys");
  bool isByFeature = op.rates() < 0 && op.decay()->width() > heads;
  return Recurrence{.value = operands.like(op.value(), out),
                    .key = key,
                    .query = ofAnyType(op.query(), key.width),
                    .decay = ofAnyType(op.decay(), isByFeature ? heads * size : heads),
                    .gain = ofAnyType(op.gain(), heads),
                    .keySize = size,
                    .valueSize = op.value_size(),
                    .groupSize = op.group_size(),
                    .headOffset = op.head_offset(),
                    .isDelta = op.is_delta(),
                    .rates = operands.floats(op.rates(), size * heads),
                    .out = out};
}

} // namespace kerf::runtime
