// Falcon: q, k and v interleaved by key/value head, and in most sizes attention beside the MLP.
#include "Families.h"

#include <cmath>

using mlir::Value;

namespace kerf {

void describeFalcon(const Config &config, ModelBuilder &model) {
  auto isOn = [&](const char *key) { return config.flag(key, !config.isNull(key)); };
  bool isNew = config.flag("new_decoder_architecture", false), isParallel = isOn("parallel_attn");
  bool bias = config.flag("bias", false);
  if (config.flag("alibi", false))
    config.leaveToExport("alibi", ", and Kerf implements only rotary positions for this family");
  if (isNew && !isParallel)
    config.refuse("parallel_attn", ", but new_decoder_architecture needs it");
  bool hasTwoNorms = isNew && config.size("num_ln_in_parallel_attn", 2, 2) == 2;
  int64_t layers = config.size("num_hidden_layers", 32, Config::kMaxLayers);
  int64_t hidden = config.size(config.either("n_embed", "hidden_size"), 4544);
  int64_t heads = config.size("num_attention_heads", 71, kMaxInterleavedHeads);
  int64_t kvHeads = isNew                 ? readKvHeads(config, "num_kv_heads", heads, heads)
                    : isOn("multi_query") ? 1
                                          : heads;
  int64_t headSize = divideByHeads(config, "num_attention_heads", hidden, heads);
  int64_t intermediate = config.size("ffn_hidden_size", 4 * hidden);
  int64_t context = config.size("max_position_embeddings", 2048, INT32_MAX);
  double epsilon = config.number("layer_norm_epsilon", 1e-5, /*mayBeZero=*/true);
  Activation activation = readActivation(config, "activation", "gelu");
  ModelBuilder::AttentionSpec spec{.headSize = headSize,
                                   .scale = 1 / std::sqrt(static_cast<double>(headSize)),
                                   .rotation = readRotation(config, {}, headSize, context)};

  Value x = model.embedTokens("transformer.word_embeddings", config.size("vocab_size", 65024),
                              hidden, config.flag("tie_word_embeddings", true));
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::string path = cat("transformer.h.", layer), attn = path + ".self_attention",
                mlp = path + ".mlp";

    Value h = model.layerNorm(path + (hasTwoNorms ? ".ln_attn" : ".input_layernorm"), x, epsilon);
    auto [q, k, v] =
        projectByGroup(model, attn + ".query_key_value", h, heads, kvHeads, headSize, bias);
    Value attended =
        model.linear(attn + ".dense", model.attention(attn, q, k, v, spec), hidden, bias);
    x = isParallel ? x : model.add(attn + ".residual", x, attended);

    if (hasTwoNorms)
      h = model.layerNorm(path + ".ln_mlp", x, epsilon);
    else if (!isParallel)
      h = model.layerNorm(path + ".post_attention_layernorm", x, epsilon);
    h = model.activation(mlp + ".act", activation,
                         model.linear(mlp + ".dense_h_to_4h", h, intermediate, bias));
    h = model.linear(mlp + ".dense_4h_to_h", h, hidden, bias);
    x = model.add(mlp + ".residual", x,
                  isParallel ? model.add(path + ".branches", attended, h) : h);
  }
  model.finish(model.layerNorm("transformer.ln_f", x, epsilon), context);
}

} // namespace kerf
