#include "Rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kerf {
namespace {

/// Slows the long waves by `factor`, keeps the short ones, and blends those between.
void scaleAsLlama3(std::vector<float> &frequencies, const Config &config, const Config &rope,
                   int64_t contextLength) {
  double factor = rope.number("factor", std::nullopt);
  double low = rope.number("low_freq_factor", std::nullopt);
  double high = rope.number("high_freq_factor", std::nullopt);
  if (high < low)
    rope.refuse("high_freq_factor", ", but must not be below low_freq_factor");
  const char *key = "original_max_position_embeddings";
  auto trained =
      static_cast<double>(config.size(key, rope.size(key, contextLength, INT32_MAX), INT32_MAX));
  for (float &frequency : frequencies) {
    double turns = trained * frequency / (2 * std::numbers::pi);
    double kept = turns >= high ? 1 : std::max((turns - low) / (high - low), 0.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

} // namespace

std::vector<float> readRotaryFrequencies(const Config &config, int64_t headSize,
                                         int64_t contextLength) {
  Config rope = config.section(config.isSet("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const char *layerType : {"full_attention", "sliding_attention"})
    if (rope.isSet(layerType))
      rope.refuse(layerType, ", but this family has one set of rotary parameters for all layers");
  if (headSize % 2 != 0)
    config.refuse("head_dim", ", and rotary encoding needs an even head size, not ", headSize);

  // In f32 throughout, as the models were trained: at a late position, one last bit shows.
  auto base = static_cast<float>(rope.number("rope_theta", config.number("rope_theta", 10000)));
  std::vector<float> frequencies;
  for (int64_t feature = 0; feature < headSize; feature += 2)
    frequencies.push_back(
        1 / std::pow(base, static_cast<float>(feature) / static_cast<float>(headSize)));

  const char *typeKey = rope.isSet("rope_type") ? "rope_type" : "type";
  std::string type = rope.text(typeKey, "default");
  if (type == "default") // Here transformers ignores partial_rotary_factor.
    return frequencies;
  const char *partialKey = "partial_rotary_factor";
  if (const Config &owner = rope.isSet(partialKey) ? rope : config;
      owner.number(partialKey, 1) != 1)
    owner.refuse(partialKey, ", but this family turns whole heads");
  if (type == "linear") {
    auto factor = static_cast<float>(rope.number("factor", std::nullopt));
    for (float &frequency : frequencies)
      frequency /= factor;
  } else if (type == "llama3") {
    scaleAsLlama3(frequencies, config, rope, contextLength);
  } else {
    rope.refuse(typeKey, ", and Kerf implements default, linear and llama3");
  }
  return frequencies;
}

} // namespace kerf
