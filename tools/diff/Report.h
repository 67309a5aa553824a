// A comparison, for people.
#pragma once

#include "Comparison.h"

#include <span>

namespace kerf::diff {

/// Consecutive ops whose names agree up to their first number, as in "model.layers.3". An op
/// without one is a layer of its own.
struct Layer {
  std::string name;
  std::span<const Measurement> ops;
  /// The op at fault if it is here, else the one with the largest error.
  const Measurement *notable;
  bool isAtFault;
};

std::vector<Layer> groupByLayer(const Comparison &comparison);

std::string toTable(const Comparison &comparison);

/// A page that needs no other file, with a plot of each op's error.
std::string toPage(const Comparison &comparison);

} // namespace kerf::diff
