// Qwen2 has biases on q, k and v. Qwen3 has a norm on each query and key head instead.
#include "Families.h"

using mlir::Value;

namespace kerf {
namespace {

constexpr Defaults kDense{
    .vocabSize = 151936, .intermediate = 22016, .kvHeads = 32, .context = 32768};

std::optional<int64_t> readUsedWindow(const Config &config) {
  return config.flag("use_sliding_window", false) ? readWindow(config, 4096) : std::nullopt;
}

void readLateWindows(Decoder &decoder) {
  int64_t first = decoder.config.integer("max_window_layers", 28, 0, INT32_MAX);
  decoder.readWindows(readUsedWindow(decoder.config),
                      [&](int64_t layer) { return layer >= first; });
}

} // namespace

void describeQwen2(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model, kDense);
  decoder.qkvBias = true;
  readLateWindows(decoder);
  decoder.describePreNorm();
}

void describeQwen3(const Config &config, ModelBuilder &model) {
  Defaults defaults = kDense;
  defaults.headSize = 128;
  Decoder decoder(config, model, defaults);
  decoder.qkvBias = decoder.outputBias = config.flag("attention_bias", false);
  decoder.normHeads();
  readLateWindows(decoder);
  decoder.describePreNorm();
}

void describeQwen3Moe(const Config &config, ModelBuilder &model) {
  Decoder decoder(config, model,
                  {.vocabSize = 151936,
                   .hidden = 2048,
                   .intermediate = 6144,
                   .layers = 24,
                   .kvHeads = 4,
                   .context = 32768});
  decoder.qkvBias = decoder.outputBias = config.flag("attention_bias", false);
  decoder.normHeads();
  llvm::fill(decoder.windows, readUsedWindow(config));

  const char *countKey = config.either("num_local_experts", "num_experts");
  if (config.integer(countKey, 128, 0, kMaxExperts) == 0) {
    decoder.describePreNorm();
    return;
  }
  Experts experts = decoder.readExperts(countKey, 128, 8);
  experts.width = config.size("moe_intermediate_size", 768);
  experts.normalize = config.flag("norm_topk_prob", false);
  int64_t step = config.size("decoder_sparse_step", 1);
  std::vector<int64_t> dense = config.integers("mlp_only_layers", INT32_MIN, INT32_MAX);
  decoder.describePreNorm(nullptr, [&](int64_t layer, const std::string &path, Value x) {
    bool isSparse = (layer + 1) % step == 0 && !llvm::is_contained(dense, layer);
    return isSparse ? decoder.mixture(path + ".mlp", x, experts)
                    : decoder.gatedMlp(path + ".mlp", x);
  });
}

} // namespace kerf
