#include "Rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kerf {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Config findParameters(const Config &config, const RopeStyle &style) {
  if (style.layerType) {
    Config own = config.section("rope_parameters").section(style.layerType);
    bool isFull = std::string_view(style.layerType) == "full_attention";
    return isFull ? config.section("rope_scaling").over(own) : own;
  }
  Config rope = config.section(config.either("rope_scaling", "rope_parameters"));
  for (const char *layerType : {"full_attention", "sliding_attention"})
    if (rope.isSet(layerType))
      rope.refuse(layerType, ", but this family has one set of rotary parameters for all layers");
  return rope;
}

/// It works in f32 where transformers does, as the models were trained: at a late position, one
/// last bit shows.
class RopeReader {
public:
  RopeReader(const Config &config, const RopeStyle &style, int64_t headSize, int64_t contextLength)
      : config(config), style(style), rope(findParameters(config, style)),
        contextLength(contextLength), typeKey(rope.either("rope_type", "type")),
        type(rope.text(typeKey, "default")),
        base(static_cast<float>(
            rope.number("rope_theta", config.number(style.thetaKey, style.theta)))),
        features(countTurned(headSize)) {
    for (int64_t feature = 0; feature < features; feature += 2)
      periods.push_back(std::pow(base, static_cast<float>(feature) / static_cast<float>(features)));
    if (2 * std::ssize(periods) > headSize)
      config.refuse("head_dim", ", and rotary encoding needs an even head size, not ", headSize);
  }

  Rotation read() const {
    Rotation rotation = readType();
    auto isFinite = [](float value) { return std::isfinite(value); };
    if (!isFinite(rotation.scale) || !std::ranges::all_of(rotation.frequencies, isFinite) ||
        !std::ranges::all_of(rotation.longFrequencies, isFinite))
      rope.refuse(typeKey, ", and its parameters give no finite frequencies");
    // People add these two to a config and leave its length, as model cards tell them to. Where
    // only some layers are scaled, the stated length has the factor in it.
    if ((type == "linear" || (type == "yarn" && !style.renamesLongRope)) && !style.layerType)
      rotation.stretchedLength =
          static_cast<int64_t>(std::min<double>(stretch() * trainedLength(), INT32_MAX));
    return rotation;
  }

private:
  int64_t countTurned(int64_t headSize) const {
    const char *key = "partial_rotary_factor";
    const Config &owner = rope.isSet(key) ? rope : config;
    if (!style.shareKey) {
      // With the default encoding, transformers ignores the key.
      if (type != "default" && owner.number(key, 1) != 1)
        owner.leaveToExport(key, ", but this family turns whole heads");
      return headSize;
    }
    key = rope.isSet(key) ? key : style.shareKey;
    double share = owner.number(key, style.share, /*mayBeZero=*/true);
    if (share > 1)
      owner.refuse(key, ", but must be at most 1");
    return static_cast<int64_t>(static_cast<double>(headSize) * share);
  }

  double trainedLength() const {
    const char *key = "original_max_position_embeddings";
    int64_t own = style.trainedLength.value_or(rope.size(key, contextLength, INT32_MAX));
    return static_cast<double>(style.layerType ? own : config.size(key, own, INT32_MAX));
  }

  double stretch() const {
    return rope.number("factor", static_cast<double>(contextLength) / trainedLength());
  }

  /// `frequency` takes the index and the period of a pair.
  template <typename Function>
  std::vector<float> eachPair(const Function &frequency) const {
    std::vector<float> frequencies;
    frequencies.reserve(periods.size());
    for (size_t pair = 0; pair < periods.size(); ++pair)
      frequencies.push_back(static_cast<float>(frequency(pair, periods[pair])));
    return frequencies;
  }

  Rotation readType() const {
    if (type == "default" || type == "linear") {
      auto factor = static_cast<float>(type == "linear" ? rope.number("factor", std::nullopt) : 1);
      return {eachPair([&](size_t, float period) { return 1 / period / factor; })};
    }
    if (type == "longrope" || (style.renamesLongRope && (type == "su" || type == "yarn")))
      return readLongRope();
    if (type == "llama3")
      return readLlama3();
    if (type == "yarn")
      return readYarn();
    rope.leaveToExport(typeKey, ", and Kerf implements default, linear, llama3, longrope and yarn");
  }

  /// Slows the long waves by `factor`, keeps the short ones, and blends those between.
  Rotation readLlama3() const {
    double factor = rope.number("factor", std::nullopt), trained = trainedLength();
    double low = rope.number("low_freq_factor", std::nullopt);
    double high = rope.number("high_freq_factor", std::nullopt);
    if (high < low)
      rope.refuse("high_freq_factor", ", but must not be below low_freq_factor");
    return {eachPair([&](size_t, float period) {
      double frequency = 1 / period, turns = trained * frequency / kTurn;
      double kept = turns >= high ? 1 : std::max((turns - low) / (high - low), 0.0);
      return frequency * (kept + (1 - kept) / factor);
    })};
  }

  /// As llama3, but it blends by the pair's index, and makes the scores sharper.
  Rotation readYarn() const {
    double factor = stretch();
    auto pairThatTurns = [&](const char *key, double fallback) {
      double turns = rope.number(key, 0, /*mayBeZero=*/true);
      return static_cast<double>(features) *
             std::log(trainedLength() / ((turns > 0 ? turns : fallback) * kTurn)) /
             (2 * std::log(static_cast<double>(base)));
    };
    double low = pairThatTurns("beta_fast", 32), high = pairThatTurns("beta_slow", 1);
    bool truncates = style.layerType || rope.flag("truncate", !rope.isNull("truncate"));
    low = std::max(truncates ? std::floor(low) : low, 0.0);
    high = std::min(truncates ? std::ceil(high) : high, static_cast<double>(features - 1));
    auto ramp = static_cast<float>(high == low ? 0.001 : high - low);

    auto sharpness = [&](double weight) {
      return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
    };
    double weight = rope.number("mscale", 0, true),
           divisor = rope.number("mscale_all_dim", 0, true);
    double scale =
        weight > 0 && divisor > 0 ? sharpness(weight) / sharpness(divisor) : sharpness(1);
    return {eachPair([&](size_t pair, float period) {
              float kept =
                  1 - std::clamp((static_cast<float>(pair) - static_cast<float>(low)) / ramp, 0.0F,
                                 1.0F);
              return 1 / (static_cast<float>(factor) * period) * (1 - kept) + 1 / period * kept;
            }),
            static_cast<float>(rope.number("attention_factor", scale))};
  }

  /// Each pair has a factor of its own, and another for requests beyond the trained length.
  Rotation readLongRope() const {
    auto slowedBy = [&](const char *key) {
      std::vector<double> factors = rope.numbers(key, periods.size());
      return eachPair([&](size_t pair, float period) {
        return 1 / (static_cast<float>(factors[pair]) * period);
      });
    };
    double factor = stretch(), trained = trainedLength();
    double scale = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained));
    return {slowedBy("short_factor"), static_cast<float>(rope.number("attention_factor", scale)),
            slowedBy("long_factor"), static_cast<int64_t>(trained)};
  }

  const Config &config;
  const RopeStyle &style;
  Config rope;
  int64_t contextLength;
  const char *typeKey;
  std::string type;
  float base;
  int64_t features;
  /// For each pair, the positions in which it turns by one radian before any scaling.
  std::vector<float> periods;
};

} // namespace

Rotation readRotation(const Config &config, const RopeStyle &style, int64_t headSize,
                      int64_t contextLength) {
  return RopeReader(config, style, headSize, contextLength).read();
}

} // namespace kerf
