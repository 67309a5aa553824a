// GPT-2: absolute positions, layer norms, and transposed weights with q, k and v stacked.
#include "Families.h"

#include <cmath>

using mlir::Value;

namespace kerf {

void describeGpt2(const Config &config, ModelBuilder &model) {
  // transformers also takes these sizes under the names that other families use.
  const char *headsKey = config.either("num_attention_heads", "n_head");
  int64_t layers =
      config.size(config.either("num_hidden_layers", "n_layer"), 12, Config::kMaxLayers);
  int64_t hidden = config.size(config.either("hidden_size", "n_embd"), 768);
  int64_t context = config.size(config.either("max_position_embeddings", "n_positions"), 1024);
  int64_t headSize =
      divideByHeads(config, headsKey, hidden, config.size(headsKey, 12, Config::kMaxHeads));
  int64_t intermediate = config.size("n_inner", 4 * hidden);
  double epsilon = config.number("layer_norm_epsilon", 1e-5, /*mayBeZero=*/true);
  double scale =
      config.flag("scale_attn_weights", true) ? 1 / std::sqrt(static_cast<double>(headSize)) : 1;
  bool scalesByLayer = config.flag("scale_attn_by_inverse_layer_idx", false);
  Activation activation = readActivation(config, "activation_function", "gelu_new");
  if (config.flag("add_cross_attention", false))
    config.leaveToExport("add_cross_attention", ", and Kerf imports decoder-only models");

  auto linear = [&](const std::string &path, Value input, int64_t outputs) {
    return model.linear(path, input, outputs, /*hasBias=*/true, /*transposed=*/true);
  };
  Value x = model.embedTokens("transformer.wte", config.size("vocab_size", 50257), hidden,
                              config.flag("tie_word_embeddings", true));
  Value places = model.weight("transformer.wpe.weight", {context, hidden});
  x = model.add("transformer.embedded", x,
                model.embed("transformer.wpe", places, model.positions()));
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::string path = cat("transformer.h.", layer), attn = path + ".attn", mlp = path + ".mlp";

    Value h = linear(attn + ".c_attn", model.layerNorm(path + ".ln_1", x, epsilon), 3 * hidden);
    mlir::ValueRange qkv = model.split(attn + ".qkv", h, {hidden, hidden, hidden});
    double divisor = scalesByLayer ? static_cast<double>(layer + 1) : 1;
    h = model.attention(attn, qkv[0], qkv[1], qkv[2],
                        {.headSize = headSize, .scale = scale / divisor});
    x = model.add(attn + ".residual", x, linear(attn + ".c_proj", h, hidden));

    h = linear(mlp + ".c_fc", model.layerNorm(path + ".ln_2", x, epsilon), intermediate);
    h = model.activation(mlp + ".act", activation, h);
    x = model.add(mlp + ".residual", x, linear(mlp + ".c_proj", h, hidden));
  }
  model.finish(model.layerNorm("transformer.ln_f", x, epsilon), context);
}

} // namespace kerf
