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

/// Deals query heads so that no rank reads part of two groups. Where there are more ranks than
/// groups, the ranks are dealt over the groups.
Deal dealWholeGroups(int64_t heads, int64_t groupSize, std::span<const int64_t> shares,
                     int64_t least = 1);

/// Deals `units` in proportion to `shares`. The remainder goes to the ranks that are owed the most,
/// counting `owed` from earlier deals, which it updates.
Deal dealInProportion(int64_t units, std::span<const int64_t> shares, int64_t least,
                      std::vector<double> &owed);

/// The units that a cut should be a multiple of, where a rank gets about `share` of them.
int64_t alignmentFor(int64_t share, int64_t unitSize);

/// Multiplies the ends of each run by `factor`, up to `limit`.
Deal scaled(Deal deal, int64_t factor, int64_t limit);

bool everyShareIsEnough(const Deal &deal, int64_t least);

/// The key/value heads that each rank's queries read, widened to `least` where they are fewer.
Deal followQueryHeads(const Deal &queries, int64_t groupSize, int64_t kvHeads, int64_t least = 1);

} // namespace kerf
