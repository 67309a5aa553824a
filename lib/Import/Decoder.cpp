#include "Decoder.h"

#include <cmath>

using mlir::Value;

namespace kerf {
namespace {

/// Over all layers, since each expert's tensors are checked and planned by name.
constexpr int64_t kMaxExpertsInModel = 1 << 18;

} // namespace

Decoder::Decoder(const Config &config, ModelBuilder &model, const Defaults &defaults)
    : config(config), model(model), vocabSize(config.size("vocab_size", defaults.vocabSize)),
      hidden(config.size("hidden_size", defaults.hidden)),
      intermediate(config.size("intermediate_size", defaults.intermediate)),
      layers(config.size("num_hidden_layers", defaults.layers, Config::kMaxLayers)),
      heads(config.size("num_attention_heads", defaults.heads, Config::kMaxHeads)),
      kvHeads(readKvHeads(config, "num_key_value_heads", heads, defaults.kvHeads)),
      context(config.size("max_position_embeddings", defaults.context, INT32_MAX)),
      epsilon(config.number("rms_norm_eps", defaults.epsilon, /*mayBeZero=*/true)),
      tied(config.flag("tie_word_embeddings", defaults.tied)),
      activation(readActivation(config, defaults.activationKey, defaults.activation)),
      windows(layers) {
  int64_t most = std::min(Config::kMaxSize / heads, Config::kMaxHeadSize);
  spec.headSize = config.size("head_dim", defaults.headSize.value_or(hidden / heads), most);
  if (spec.headSize == 0 || spec.headSize > Config::kMaxHeadSize)
    divideByHeads(config, "num_attention_heads", hidden, heads);
  spec.scale = 1 / std::sqrt(static_cast<double>(spec.headSize));
  spec.rotation = readRotation(config, defaults.rope, spec.headSize, context);
}

void Decoder::readWindows(std::optional<int64_t> window, llvm::function_ref<bool(int64_t)> slides) {
  std::vector<std::string> types = config.texts("layer_types");
  if (config.isSet("layer_types") && std::ssize(types) != layers)
    config.refuse("layer_types", ", but must have ", layers, " entries, one a layer");
  for (int64_t layer = 0; layer < layers; ++layer) {
    bool hasWindow = types.empty() ? slides(layer) : types[layer] == "sliding_attention";
    if (!types.empty() && (hasWindow ? !window : types[layer] != "full_attention"))
      config.leaveToExport(
          "layer_types", ", but layer ", layer, " cannot be ", types[layer],
          ": Kerf implements full_attention and, given a window, sliding_attention");
    windows[layer] = hasWindow ? window : std::nullopt;
  }
}

Experts Decoder::readExperts(const char *countKey, int64_t count, int64_t topK) const {
  count = config.size(countKey, count, std::min(kMaxExperts, kMaxExpertsInModel / layers));
  topK = config.size("num_experts_per_tok", topK);
  if (topK > count)
    config.refuse("num_experts_per_tok", ", but a token cannot take ", topK, " of ", count,
                  " experts");
  return {count, topK, intermediate};
}

void Decoder::normHeads() {
  spec.headNorm = [this](const std::string &path, Value input) { return norm(path, input); };
}

Decoder::Qkv Decoder::project(const std::string &path, Value input) {
  return {model.linear(path + ".q_proj", input, heads * spec.headSize, qkvBias),
          model.linear(path + ".k_proj", input, kvHeads * spec.headSize, qkvBias),
          model.linear(path + ".v_proj", input, kvHeads * spec.headSize, qkvBias)};
}

Value Decoder::attend(int64_t layer, const std::string &path, const Qkv &qkv) {
  spec.window = windows[layer];
  return model.linear(path + ".o_proj", model.attention(path, qkv[0], qkv[1], qkv[2], spec), hidden,
                      outputBias);
}

Value Decoder::gatedMlp(const std::string &path, Value input) {
  Value gate = model.linear(path + ".gate_proj", input, intermediate, mlpBias);
  Value up = model.linear(path + ".up_proj", input, intermediate, mlpBias);
  Value gated =
      model.mul(path + ".gated", model.activation(path + ".act_fn", activation, gate), up);
  return model.linear(path + ".down_proj", gated, hidden, mlpBias);
}

Value Decoder::mixture(const std::string &path, Value input, const Experts &experts) {
  auto [count, topK, width, normalize, names] = experts;
  std::string all = path + ".experts.";
  // transformers 5 can also save a layer's experts as two tensors, with gate above up in the first.
  bool isFused = model.isStored(all + "gate_up_proj");
  Value gates = model.route(path + ".gate", input, count, topK, normalize);
  auto dispatch = [&](int64_t part) {
    WeightOp stack =
        isFused ? model.weight(all + "gate_up_proj", {count, 2 * width, hidden})
                : model.weight(cat(all, "{}.", names[part], ".weight"), {count, width, hidden});
    if (isFused)
      stack.narrow(1, Range{part * width, (part + 1) * width});
    return model.dispatch(all + names[part], input, stack, gates);
  };
  Value gate = dispatch(0), up = dispatch(1);
  Value gated = model.mul(all + "gated", model.activation(all + "act_fn", activation, gate), up);
  Value down = model.weight(isFused ? all + "down_proj" : cat(all, "{}.", names[2], ".weight"),
                            {count, hidden, width});
  return model.combine(all + names[2], gated, down, gates);
}

void Decoder::describePreNorm(const Layer &attention, const Layer &mlp) {
  Value x = embed();
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::string path = cat("model.layers.", layer), attn = path + ".self_attn";
    Value h = norm(path + ".input_layernorm", x);
    x = model.add(attn + ".residual", x,
                  attention ? attention(layer, path, h) : attend(layer, attn, project(attn, h)));
    h = norm(path + ".post_attention_layernorm", x);
    x = model.add(path + ".mlp.residual", x,
                  mlp ? mlp(layer, path, h) : gatedMlp(path + ".mlp", h));
  }
  finish(x);
}

std::optional<int64_t> readWindow(const Config &config, std::optional<int64_t> fallback) {
  if (!config.isSet("sliding_window"))
    return config.isNull("sliding_window") ? std::nullopt : fallback;
  return config.size("sliding_window", 0, INT32_MAX);
}

int64_t readKvHeads(const Config &config, const char *key, int64_t heads,
                    std::optional<int64_t> fallback) {
  int64_t kvHeads = config.size(key, config.has(key) ? heads : fallback.value_or(heads));
  if (heads % kvHeads != 0)
    config.refuse(key, config.has(key) ? "" : cat(", which means ", kvHeads),
                  ", but must divide num_attention_heads, ", heads);
  return kvHeads;
}

Decoder::Qkv projectByGroup(ModelBuilder &model, const std::string &path, Value input,
                            int64_t heads, int64_t kvHeads, int64_t headSize, bool hasBias) {
  int64_t queries = heads / kvHeads * headSize, group = queries + 2 * headSize;
  auto part = [&](const char *name, int64_t first, int64_t width) {
    Ranges rows;
    for (int64_t start = first; start < kvHeads * group; start += group)
      rows.push_back({start, start + width});
    return model.linearPart(path, name, input, kvHeads * group, hasBias, rows);
  };
  return {part("q", 0, queries), part("k", queries, headSize),
          part("v", queries + headSize, headSize)};
}

} // namespace kerf
