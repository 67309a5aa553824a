// Deals one axis over the ranks. docs/planning.md states the objectives.
#pragma once

#include "kerf/Planning/Ranges.h"

namespace kerf {

/// A run of units for each rank. An idle rank's is empty.
using Deal = std::vector<Range>;

/// Deals `units` evenly, the remainder to the first ranks. A rank gets none or at least `least`.
Deal dealEvenly(int64_t units, int ranks, int64_t least = 1);

/// As `dealEvenly`, but where shares are large it cuts at multiples that suit matrix kernels. A
/// unit is `unitSize` features.
Deal dealAligned(int64_t units, int64_t unitSize, int ranks, int64_t least = 1);

/// Deals query heads, of which each `groupSize` read one key/value head. No rank gets more than
/// ceil(heads / ranks); within that, the fullest rank reads the fewest key/value heads.
Deal dealQueryHeads(int64_t heads, int64_t groupSize, int ranks, int64_t least = 1);

/// The key/value heads that each rank's queries read, widened to `least` where they are fewer.
Deal followQueryHeads(const Deal &queries, int64_t groupSize, int64_t kvHeads, int64_t least = 1);

} // namespace kerf
