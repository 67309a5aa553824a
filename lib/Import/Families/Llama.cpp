// Llama; Mistral, which adds a window; and Mixtral, which adds experts to that.
#include "Families.h"

using mlir::Value;

namespace kerf {

void describeLlama(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model, {});
  decoder.qkvBias = decoder.outputBias = config.flag("attention_bias", false);
  decoder.mlpBias = config.flag("mlp_bias", false);
  decoder.describePreNorm();
}

void describeMistral(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model, {.intermediate = 14336, .kvHeads = 8, .context = 131072});
  decoder.readWindows(readWindow(config, 4096), [](int64_t) { return true; });
  decoder.describePreNorm();
}

void describeMixtral(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model,
                  {.intermediate = 14336,
                   .kvHeads = 8,
                   .context = 131072,
                   .epsilon = 1e-5,
                   .rope = {.theta = 1e6}});
  llvm::fill(decoder.windows, readWindow(config, std::nullopt));
  Experts experts = decoder.readExperts(config.either("num_local_experts", "num_experts"), 8, 2);
  experts.names = {"w1", "w3", "w2"};
  decoder.describePreNorm(nullptr, [&](int64_t, const std::string &path, Value x) {
    bool isRenamed = model.isStored(path + ".mlp.gate.weight");
    return decoder.mixture(path + (isRenamed ? ".mlp" : ".block_sparse_moe"), x, experts);
  });
}

} // namespace kerf
