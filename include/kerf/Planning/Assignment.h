// Splits one axis over the ranks. docs/planning.md states the objectives.
#pragma once

#include "kerf/Planning/Ranges.h"

namespace kerf {

/// A run of units for each rank. An idle rank's is empty.
using Assignment = std::vector<Range>;

/// Assigns `units` evenly, the remainder to the first ranks. A rank gets none or at least `least`.
Assignment assignEvenly(int64_t units, int ranks, int64_t least = 1);

/// As `assignEvenly`, but where shares are large it cuts at multiples that suit matrix kernels. A
/// unit is `unitSize` features.
Assignment assignAligned(int64_t units, int64_t unitSize, int ranks, int64_t least = 1);

/// Assigns query heads, of which each `groupSize` read one key/value head. No rank gets more than
/// ceil(heads / ranks); within that, it minimises the most key/value heads on a rank.
Assignment assignQueryHeads(int64_t heads, int64_t groupSize, int ranks, int64_t least = 1);

/// Assigns query heads so that no rank reads part of two groups. Where there are more ranks than
/// groups, the ranks are split over the groups.
Assignment assignWholeGroups(int64_t heads, int64_t groupSize, std::span<const int64_t> shares,
                             int64_t least = 1);

/// Assigns `units` in proportion to `shares`. The remainder goes to the ranks that are owed the
/// most, counting `owed` from earlier assignments, which it updates.
Assignment assignInProportion(int64_t units, std::span<const int64_t> shares, int64_t least,
                              std::vector<double> &owed);

/// The units that a cut should be a multiple of, where a rank gets about `share` of them.
int64_t alignmentFor(int64_t share, int64_t unitSize);

/// Multiplies the ends of each run by `factor`, up to `limit`.
Assignment scaled(Assignment assignment, int64_t factor, int64_t limit);

bool everyShareIsEnough(const Assignment &assignment, int64_t least);

/// The key/value heads that each rank's queries read, widened to `least` where they are fewer.
Assignment followQueryHeads(const Assignment &queries, int64_t groupSize, int64_t kvHeads,
                            int64_t least = 1);

} // namespace kerf
