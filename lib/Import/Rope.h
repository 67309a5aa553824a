// Rotary frequencies from either generation of config keys.
#pragma once

#include "Config.h"

namespace kerf {

/// The `headSize / 2` angles by which a head's feature pairs turn for each position.
std::vector<float> readRotaryFrequencies(const Config &config, int64_t headSize,
                                         int64_t contextLength);

} // namespace kerf
