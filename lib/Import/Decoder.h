// What decoders with rotary positions have in common: their config's keys, and their usual layers.
#pragma once

#include "ModelBuilder.h"

namespace kerf {

/// transformers' defaults for a family, which hold where its config has no such key.
struct Defaults {
  int64_t vocabSize = 32000;
  int64_t hidden = 4096;
  int64_t intermediate = 11008;
  int64_t layers = 32;
  int64_t heads = 32;
  /// By default as many as there are heads, and of the hidden size over the heads.
  std::optional<int64_t> kvHeads, headSize;
  int64_t context = 2048;
  double epsilon = 1e-6;
  bool tied = false;
  const char *activationKey = "hidden_act", *activation = "silu";
  RopeStyle rope;
};

struct Experts {
  int64_t count = 0, topK = 0, width = 0;
  bool normalize = true;
  /// Of each expert's gate, up and down projection.
  std::array<const char *, 3> names{"gate_proj", "up_proj", "down_proj"};
};

class Decoder {
public:
  using Value = mlir::Value;
  using Qkv = std::array<Value, 3>;
  /// From a layer's number, its path and its input.
  using Layer = std::function<Value(int64_t layer, const std::string &path, Value input)>;

  Decoder(const Config &config, ModelBuilder &model, const Defaults &defaults);

  /// `layer_types` says which layers have `window`, or else `slides` does.
  void readWindows(std::optional<int64_t> window, llvm::function_ref<bool(int64_t)> slides);
  /// Reads the number of experts under `countKey`, and how many of them a token takes.
  Experts readExperts(const char *countKey, int64_t count, int64_t topK) const;

  Value embed() { return model.embedTokens("model.embed_tokens", vocabSize, hidden, tied); }
  Value norm(const std::string &path, Value input) {
    return model.rmsNorm(path, input, epsilon, normsAddOne);
  }
  /// Gives each query and key head a norm.
  void normHeads();
  /// `q_proj`, `k_proj` and `v_proj`.
  Qkv project(const std::string &path, Value input);
  /// Attention with the layer's window, and `o_proj`.
  Value attend(int64_t layer, const std::string &path, const Qkv &qkv);
  Value gatedMlp(const std::string &path, Value input);
  Value mixture(const std::string &path, Value input, const Experts &experts);
  void finish(Value last, std::optional<double> softCap = {}) {
    model.finish(norm("model.norm", last), context, softCap);
  }

  /// The whole model, with a norm before each attention and each MLP. A null `Layer` is the usual
  /// one.
  void describePreNorm(const Layer &attention = nullptr, const Layer &mlp = nullptr);

  const Config &config;
  ModelBuilder &model;
  int64_t vocabSize, hidden, intermediate, layers, heads, kvHeads, context;
  double epsilon;
  bool tied;
  Activation activation;
  ModelBuilder::AttentionSpec spec;
  /// For each layer.
  std::vector<std::optional<int64_t>> windows;
  bool qkvBias = false, outputBias = false, mlpBias = false, normsAddOne = false;
};

/// `sliding_window`, where null means none.
std::optional<int64_t> readWindow(const Config &config, std::optional<int64_t> fallback);

/// Refuses key/value heads that do not divide the heads.
int64_t readKvHeads(const Config &config, const char *key, int64_t heads,
                    std::optional<int64_t> fallback);

/// The parts of one linear that has, for each key/value head in turn, its queries, its key and its
/// value.
Decoder::Qkv projectByGroup(ModelBuilder &model, const std::string &path, mlir::Value input,
                            int64_t heads, int64_t kvHeads, int64_t headSize, bool hasBias);
/// For that, since each adds a range to the weights' slices.
constexpr int64_t kMaxInterleavedHeads = 1024;

} // namespace kerf
