// What each rank along tp has of each layer, by the same assignments that `--kerf-plan` makes.
#pragma once

#include "kerf/Planning/Work.h"

#include <array>

namespace kerf {

/// A rank's part of each op of a layer, and of its cache.
struct RankLoad {
  int kind = 0;
  std::vector<double> parts, cacheParts;
};

/// In bytes. The cache is that of one token, in layers without and with a window.
struct Footprint {
  /// The caches are for each token, and the slots for each request.
  double weights = 0, cache = 0, windowCache = 0, slots = 0;
  /// The part of `weights` that is the experts'.
  double experts = 0;
};

/// The most elements that are alive at once, for each row of the kinds of OpWork::Rows.
using PeakElements = std::array<double, 3>;

class RankLoads {
public:
  RankLoads(const ModelWork &work, const AssignmentOptions &options);

  /// What would be if every axis divided, for each kind of layer.
  static std::vector<RankLoad> even(const ModelWork &work, int ranks);

  /// Of the layers [first, end).
  Footprint footprintOf(int rank, int first, int end) const;

  /// Each different one, once.
  std::vector<RankLoad> all;
  /// For each layer, indices into `all`: by rank, and each that occurs.
  std::vector<std::vector<int>> byRank, distinct;
  /// By rank.
  std::vector<PeakElements> peaks;

private:
  const ModelWork &work;
  /// For each rank, that of all before each layer, and then of everything.
  std::vector<std::vector<Footprint>> before;
};

Footprint footprintOf(const ModelWork &work, const RankLoad &rankLoad);

} // namespace kerf
