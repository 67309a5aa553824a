// Llama, and the families that differ from it in defaults, biases and windows.
#include "Families.h"
#include "Rope.h"

#include <cmath>

using mlir::Value;

namespace kerf {
namespace {

/// The sizes are transformers' defaults for the family, used where the config has no such key.
struct Variant {
  int64_t vocabSize = 32000;
  int64_t intermediateSize = 11008;
  int64_t contextLength = 2048;
  std::optional<int64_t> kvHeads;
  bool qkvBias = false;
  bool outputBias = false;
  bool mlpBias = false;
  /// For each layer; empty for none at all.
  std::vector<std::optional<int64_t>> windows;
};

int64_t layerCount(const Config &config) {
  return config.size("num_hidden_layers", 32, Config::kMaxLayers);
}

/// A missing key means 4096, but null means no window.
std::optional<int64_t> readWindow(const Config &config) {
  if (config.has("sliding_window") && !config.isSet("sliding_window"))
    return std::nullopt;
  return config.size("sliding_window", 4096, INT32_MAX);
}

/// `layer_types` decides where present; else the layers from `firstSliding` on have the window.
std::vector<std::optional<int64_t>>
windowsByLayer(const Config &config, std::optional<int64_t> window, int64_t firstSliding) {
  std::vector<std::optional<int64_t>> windows(layerCount(config));
  std::vector<std::string> types = config.texts("layer_types");
  if (config.isSet("layer_types") && types.size() != windows.size())
    config.refuse("layer_types", ", but must have ", windows.size(), " entries, one a layer");
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    bool slides = types.empty() ? layer >= firstSliding : types[layer] == "sliding_attention";
    if (!types.empty() && (slides ? !window : types[layer] != "full_attention"))
      config.refuse("layer_types", ", but layer ", layer, " cannot be ", types[layer],
                    ": Kerf implements full_attention and, given a window, sliding_attention");
    windows[layer] = slides ? window : std::nullopt;
  }
  return windows;
}

void describe(const Config &config, ModelBuilder &model, const Variant &variant) {
  int64_t layers = layerCount(config);
  int64_t hidden = config.size("hidden_size", 4096);
  int64_t intermediate = config.size("intermediate_size", variant.intermediateSize);
  int64_t heads = config.size("num_attention_heads", 32, Config::kMaxHeads);
  const char *kvKey = "num_key_value_heads";
  int64_t kvHeads = config.size(kvKey, config.has(kvKey) ? heads : variant.kvHeads.value_or(heads));
  if (heads % kvHeads != 0)
    config.refuse(kvKey, config.has(kvKey) ? "" : cat(", which means ", kvHeads),
                  ", but must divide num_attention_heads, ", heads);
  int64_t headSize = config.size("head_dim", hidden / heads, Config::kMaxSize / heads);
  if (headSize == 0)
    divideByHeads(config, "num_attention_heads", hidden, heads);
  int64_t context = config.size("max_position_embeddings", variant.contextLength, INT32_MAX);
  double epsilon = config.number("rms_norm_eps", 1e-6, /*mayBeZero=*/true);
  Activation activation = readActivation(config, "hidden_act", "silu");
  ModelBuilder::AttentionSpec spec{headSize, 1 / std::sqrt(static_cast<double>(headSize)),
                                   std::nullopt, readRotaryFrequencies(config, headSize, context)};

  Value x = model.embedTokens("model.embed_tokens", config.size("vocab_size", variant.vocabSize),
                              hidden, config.flag("tie_word_embeddings", false));
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::string path = cat("model.layers.", layer), attn = path + ".self_attn", mlp = path + ".mlp";
    spec.window = variant.windows.empty() ? std::nullopt : variant.windows[layer];

    Value h = model.rmsNorm(path + ".input_layernorm", x, epsilon);
    Value q = model.linear(attn + ".q_proj", h, heads * headSize, variant.qkvBias);
    Value k = model.linear(attn + ".k_proj", h, kvHeads * headSize, variant.qkvBias);
    Value v = model.linear(attn + ".v_proj", h, kvHeads * headSize, variant.qkvBias);
    h = model.attention(attn, q, k, v, spec);
    x = model.add(attn + ".residual", x,
                  model.linear(attn + ".o_proj", h, hidden, variant.outputBias));

    h = model.rmsNorm(path + ".post_attention_layernorm", x, epsilon);
    Value gate = model.linear(mlp + ".gate_proj", h, intermediate, variant.mlpBias);
    Value up = model.linear(mlp + ".up_proj", h, intermediate, variant.mlpBias);
    h = model.mul(mlp + ".gated", model.activation(mlp + ".act_fn", activation, gate), up);
    x = model.add(mlp + ".residual", x,
                  model.linear(mlp + ".down_proj", h, hidden, variant.mlpBias));
  }
  model.finish(model.rmsNorm("model.norm", x, epsilon), context);
}

} // namespace

void describeLlama(const Config &config, ModelBuilder &model) {
  bool bias = config.flag("attention_bias", false);
  describe(config, model,
           {.qkvBias = bias, .outputBias = bias, .mlpBias = config.flag("mlp_bias", false)});
}

void describeMistral(const Config &config, ModelBuilder &model) {
  describe(config, model,
           {.intermediateSize = 14336,
            .contextLength = 131072,
            .kvHeads = 8,
            .windows = windowsByLayer(config, readWindow(config), 0)});
}

void describeQwen2(const Config &config, ModelBuilder &model) {
  auto window = config.flag("use_sliding_window", false) ? readWindow(config) : std::nullopt;
  int64_t firstSliding = config.integer("max_window_layers", 28, 0, INT32_MAX);
  describe(config, model,
           {.vocabSize = 151936,
            .intermediateSize = 22016,
            .contextLength = 32768,
            .kvHeads = 32,
            .qkvBias = true,
            .windows = windowsByLayer(config, window, firstSliding)});
}

} // namespace kerf
