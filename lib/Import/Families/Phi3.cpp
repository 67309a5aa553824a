// Phi-3: Llama with q, k and v stacked in one weight, and gate and up in another.
#include "Families.h"

using mlir::Value;

namespace kerf {

void describePhi3(const Config &config, ModelBuilder &model) {
  RopeStyle rope{
      .shareKey = "partial_rotary_factor", .trainedLength = 4096, .renamesLongRope = true};
  Decoder decoder(config, model,
                  {.vocabSize = 32064,
                   .hidden = 3072,
                   .intermediate = 8192,
                   .context = 4096,
                   .epsilon = 1e-5,
                   .rope = rope});
  llvm::fill(decoder.windows, readWindow(config, std::nullopt));

  auto attention = [&](int64_t layer, const std::string &layerPath, Value x) {
    std::string path = layerPath + ".self_attn";
    int64_t queries = decoder.heads * decoder.spec.headSize,
            keys = decoder.kvHeads * decoder.spec.headSize;
    x = model.linear(path + ".qkv_proj", x, queries + 2 * keys, /*hasBias=*/false);
    mlir::ValueRange qkv = model.split(path + ".qkv", x, {queries, keys, keys});
    return decoder.attend(layer, path, {qkv[0], qkv[1], qkv[2]});
  };
  auto mlp = [&](int64_t, const std::string &layerPath, Value x) {
    std::string path = layerPath + ".mlp";
    int64_t width = decoder.intermediate;
    x = model.linear(path + ".gate_up_proj", x, 2 * width, /*hasBias=*/false);
    mlir::ValueRange both = model.split(path + ".gate_up", x, {width, width});
    x = model.mul(path + ".gated",
                  model.activation(path + ".activation_fn", decoder.activation, both[0]), both[1]);
    return model.linear(path + ".down_proj", x, decoder.hidden, /*hasBias=*/false);
  };
  decoder.describePreNorm(attention, mlp);
}

} // namespace kerf
