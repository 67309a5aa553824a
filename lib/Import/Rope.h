// Rotary frequencies from either generation of config keys.
#pragma once

#include "Config.h"

namespace kerf {

/// The attributes of a `kerf.rotary`.
struct Rotation {
  /// Empty without rotary encoding.
  std::vector<float> frequencies;
  float scale = 1;
  std::vector<float> longFrequencies;
  int64_t longAfter = 0;
  /// The positions that linear or YaRN scaling makes room for; 0 for the others.
  int64_t stretchedLength = 0;
};

/// Where a family keeps what its rotary parameters leave out, and its defaults for that.
struct RopeStyle {
  const char *thetaKey = "rope_theta";
  double theta = 10000;
  /// The share of a head that turns. Null for a family that always turns whole heads.
  const char *shareKey = nullptr;
  double share = 1;
  /// For a family with parameters for each type of layer: the type to read.
  const char *layerType = nullptr;
  /// The default of `original_max_position_embeddings`, if the family has that key.
  std::optional<int64_t> trainedLength;
  /// Whether "su" and "yarn" are old names of "longrope".
  bool renamesLongRope = false;
};

Rotation readRotation(const Config &config, const RopeStyle &style, int64_t headSize,
                      int64_t contextLength);

} // namespace kerf
