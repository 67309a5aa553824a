// Gemma 2 and 3: a norm on both sides of each branch, and windows in most layers. Gemma 2 caps its
// scores; Gemma 3 has norms on its heads instead, and other frequencies in the layers with windows.
#include "Families.h"

#include <cmath>

using mlir::Value;

namespace kerf {
namespace {

constexpr Defaults kGemma2{.vocabSize = 256000,
                           .hidden = 2304,
                           .intermediate = 9216,
                           .layers = 26,
                           .heads = 8,
                           .kvHeads = 4,
                           .headSize = 256,
                           .context = 8192,
                           .tied = true,
                           .activationKey = "hidden_activation",
                           .activation = "gelu_pytorch_tanh"};

std::optional<double> readCap(const Config &config, const char *key,
                              std::optional<double> fallback) {
  if (!config.isSet(key))
    return config.isNull(key) ? std::nullopt : fallback;
  double cap = config.number(key, std::nullopt);
  if (!std::isnormal(static_cast<float>(cap)))
    config.refuse(key, ", which is too small");
  return cap;
}

/// Of each `period` layers, the last has no window.
void describe(Decoder &decoder, int64_t period, const Rotation &local,
              std::optional<double> logitCap) {
  const Config &config = decoder.config;
  ModelBuilder &model = decoder.model;
  if (config.flag("use_bidirectional_attention", false))
    config.refuse("use_bidirectional_attention", ", and Kerf imports only causal models");
  // A window that no context reaches keeps the layers' types apart where the config has none.
  decoder.readWindows(readWindow(config, 4096).value_or(INT32_MAX),
                      [&](int64_t layer) { return (layer + 1) % period != 0; });
  decoder.normsAddOne = true;
  decoder.qkvBias = decoder.outputBias = config.flag("attention_bias", false);
  decoder.spec.scale = 1 / std::sqrt(config.number("query_pre_attn_scalar", 256));
  Rotation global = decoder.spec.rotation;

  Value x = model.scale("model.embed_tokens.scaled", decoder.embed(),
                        std::sqrt(static_cast<double>(decoder.hidden)));
  for (int64_t layer = 0; layer < decoder.layers; ++layer) {
    std::string path = cat("model.layers.", layer), attn = path + ".self_attn", mlp = path + ".mlp";
    decoder.spec.rotation = decoder.windows[layer] ? local : global;
    Value h = decoder.attend(layer, attn,
                             decoder.project(attn, decoder.norm(path + ".input_layernorm", x)));
    x = model.add(attn + ".residual", x, decoder.norm(path + ".post_attention_layernorm", h));
    h = decoder.gatedMlp(mlp, decoder.norm(path + ".pre_feedforward_layernorm", x));
    x = model.add(mlp + ".residual", x, decoder.norm(path + ".post_feedforward_layernorm", h));
  }
  decoder.finish(x, logitCap);
}

void describe3(const Config &text, ModelBuilder &model, bool tied, std::optional<double> logitCap) {
  Defaults defaults = kGemma2;
  defaults.vocabSize = 262208;
  defaults.context = 131072;
  defaults.rope = {.theta = 1e6, .layerType = "full_attention"};
  Decoder decoder(text, model, defaults);
  decoder.tied = tied;
  decoder.normHeads();
  RopeStyle local{.thetaKey = "rope_local_base_freq", .layerType = "sliding_attention"};
  describe(decoder, text.size("sliding_window_pattern", 6),
           readRotation(text, local, decoder.spec.headSize, decoder.context), logitCap);
}

} // namespace

void describeGemma2(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model, kGemma2);
  decoder.spec.softCap = readCap(config, "attn_logit_softcapping", 50);
  describe(decoder, 2, Rotation(decoder.spec.rotation),
           readCap(config, "final_logit_softcapping", 30));
}

void describeGemma3Text(const Config &config, ModelBuilder &model) {
  describe3(config, model, config.flag("tie_word_embeddings", true),
            readCap(config, "final_logit_softcapping", std::nullopt));
}

/// The text model of one that also takes images. Its head belongs to the whole, and has no cap.
void describeGemma3(const Config &config, ModelBuilder &model) {
  describe3(config.section("text_config"), model, config.flag("tie_word_embeddings", true),
            std::nullopt);
}

} // namespace kerf
