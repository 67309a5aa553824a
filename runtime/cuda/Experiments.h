// Paths that have not run on a card. Each is off unless KERF_CUDA_EXPERIMENTS lists it.
#pragma once

#include "support/Error.h"

#include <cstdlib>
#include <sstream>

namespace kerf::runtime::cuda {

struct Experiments {
  bool prefetchesCache = false, prefetchesWeights = false, timesGemms = false;

  static Experiments fromEnvironment() {
    Experiments chosen;
    const char *setting = std::getenv("KERF_CUDA_EXPERIMENTS");
    std::istringstream list(setting ? setting : "");
    for (std::string name; std::getline(list >> std::ws, name, ',');) {
      if (name == "prefetch-cache")
        chosen.prefetchesCache = true;
      else if (name == "prefetch-weights")
        chosen.prefetchesWeights = true;
      else if (name == "time-gemms")
        chosen.timesGemms = true;
      else
        fail(ErrorCode::InvalidArgument, "KERF_CUDA_EXPERIMENTS lists '", name,
             "'; there are prefetch-cache, prefetch-weights and time-gemms");
    }
    return chosen;
  }
};

} // namespace kerf::runtime::cuda
