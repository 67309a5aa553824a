// GPT-NeoX and Pythia: q, k and v interleaved by head, and attention beside the MLP.
#include "Families.h"

#include <cmath>

using mlir::Value;

namespace kerf {

void describeGptNeox(const Config &config, ModelBuilder &model) {
  int64_t layers = config.size("num_hidden_layers", 44, Config::kMaxLayers);
  int64_t hidden = config.size("hidden_size", 6144);
  int64_t heads = config.size("num_attention_heads", 64, kMaxInterleavedHeads);
  int64_t headSize = divideByHeads(config, "num_attention_heads", hidden, heads);
  if (config.size("head_dim", headSize) != headSize)
    config.refuse("head_dim", ", but in this family must be hidden_size / num_attention_heads");
  int64_t intermediate = config.size("intermediate_size", 24576);
  int64_t context = config.size("max_position_embeddings", 2048, INT32_MAX);
  double epsilon = config.number("layer_norm_eps", 1e-5, /*mayBeZero=*/true);
  bool isParallel = config.flag("use_parallel_residual", true),
       bias = config.flag("attention_bias", true);
  Activation activation = readActivation(config, "hidden_act", "gelu");
  RopeStyle rope{.thetaKey = "rotary_emb_base", .shareKey = "rotary_pct", .share = 0.25};
  ModelBuilder::AttentionSpec spec{.headSize = headSize,
                                   .scale = 1 / std::sqrt(static_cast<double>(headSize)),
                                   .rotation = readRotation(config, rope, headSize, context)};

  Value x = model.embedTokens("gpt_neox.embed_in", config.size("vocab_size", 50432), hidden,
                              config.flag("tie_word_embeddings", false));
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::string path = cat("gpt_neox.layers.", layer), attn = path + ".attention",
                mlp = path + ".mlp";

    Value h = model.layerNorm(path + ".input_layernorm", x, epsilon);
    auto [q, k, v] =
        projectByGroup(model, attn + ".query_key_value", h, heads, heads, headSize, bias);
    h = model.linear(attn + ".dense", model.attention(attn, q, k, v, spec), hidden, bias);
    Value attended = h;
    x = isParallel ? x : model.add(attn + ".residual", x, attended);

    h = model.layerNorm(path + ".post_attention_layernorm", x, epsilon);
    h = model.linear(mlp + ".dense_h_to_4h", h, intermediate, /*hasBias=*/true);
    h = model.linear(mlp + ".dense_4h_to_h", model.activation(mlp + ".act", activation, h), hidden,
                     /*hasBias=*/true);
    x = model.add(mlp + ".residual", x,
                  isParallel ? model.add(path + ".branches", attended, h) : h);
  }
  model.finish(model.layerNorm("gpt_neox.final_layer_norm", x, epsilon), context);
}

} // namespace kerf
