// OLMo 2: norms after the branches instead of before, and on q and k across all their heads.
#include "Families.h"

using mlir::Value;

namespace kerf {

void describeOlmo2(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model, {.vocabSize = 50304, .epsilon = 1e-5});
  decoder.qkvBias = decoder.outputBias = config.flag("attention_bias", false);

  Value x = decoder.embed();
  for (int64_t layer = 0; layer < decoder.layers; ++layer) {
    std::string path = cat("model.layers.", layer), attn = path + ".self_attn", mlp = path + ".mlp";
    Decoder::Qkv qkv = decoder.project(attn, x);
    qkv[0] = decoder.norm(attn + ".q_norm", qkv[0]);
    qkv[1] = decoder.norm(attn + ".k_norm", qkv[1]);
    Value h = decoder.norm(path + ".post_attention_layernorm", decoder.attend(layer, attn, qkv));
    x = model.add(attn + ".residual", x, h);
    h = decoder.norm(path + ".post_feedforward_layernorm", decoder.gatedMlp(mlp, x));
    x = model.add(mlp + ".residual", x, h);
  }
  decoder.finish(x);
}

} // namespace kerf
