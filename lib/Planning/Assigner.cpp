#include "kerf/Planning/Assigner.h"

#include "support/Error.h"
#include "support/Numbers.h"
#include "support/Sort.h"

#include <algorithm>
#include <numeric>

namespace kerf {
namespace {

/// The groups that a run reads, and its units.
std::pair<int64_t, int64_t> loadOf(Range run, int64_t groupSize) {
  return {run.empty() ? 0 : ceilDiv(run.end, groupSize) - run.begin / groupSize, run.size()};
}

} // namespace

std::optional<std::string> checkSplit(std::span<const int64_t> split, int64_t ranks) {
  if (!split.empty() && std::ssize(split) != ranks)
    return cat("split has ", split.size(), " numbers, and needs one for each rank of tp=", ranks);
  for (int64_t share : split)
    if (share < 1 || share > kMaxShare)
      return cat("the numbers of split must be from 1 to ", kMaxShare, ", not ", share);
  return std::nullopt;
}

/// An axis that follows no other.
struct Assigner::Leader : BlockShape::Axis {
  Leader(const BlockShape &block, int index, int64_t minLocalSize)
      : Axis(block.axes[index]), isExperts(block.assignsExperts && !hasQueryHeads),
        least(isExperts ? 1 : ceilDiv(minLocalSize, unitSize)),
        unitsToScale(block.scaleGroup / std::gcd(block.scaleGroup, unitSize)) {
    // Of several followers, the one with the most heads costs the most to replicate.
    int64_t groups = 0;
    for (const Axis &follower : block.axes)
      groups = std::max(groups, follower.leader == index ? follower.units : 0);
    groupSize = groups ? units / groups : 1;
  }

  bool isExperts;
  int64_t least, unitsToScale, groupSize;
};

Assigner::Assigner(AssignmentOptions given) : options(std::move(given)) {
  if (std::ranges::adjacent_find(options.split, std::not_equal_to()) == options.split.end())
    options.split.clear();
}

Assignment Assigner::assignEqually(const Leader &axis) const {
  if (axis.isExperts)
    return assignEvenly(axis.units, options.ranks);
  if (!axis.hasQueryHeads) {
    Assignment aligned = assignAligned(axis.units, axis.unitSize, options.ranks, axis.least);
    // A cut at the edge of a group of quantised weights spares both ranks its scales.
    Assignment atEdges = scaled(assignEvenly(ceilDiv(axis.units, axis.unitsToScale), options.ranks),
                                axis.unitsToScale, axis.units);
    auto largest = [](const Assignment &runs) {
      return std::ranges::max(runs, {}, &Range::size).size();
    };
    bool isAligned =
        axis.unitsToScale % alignmentFor(axis.units / options.ranks, axis.unitSize) == 0;
    return axis.unitsToScale > 1 && isAligned && largest(atEdges) <= largest(aligned) &&
                   everyShareIsEnough(atEdges, axis.least)
               ? atEdges
               : aligned;
  }
  if (options.wholeGroups && axis.groupSize > 1)
    return assignWholeGroups(axis.units, axis.groupSize, std::vector<int64_t>(options.ranks, 1),
                             axis.least);
  return assignQueryHeads(axis.units, axis.groupSize, options.ranks, axis.least);
}

Assignment Assigner::assignUnequally(const Leader &axis, std::vector<double> &owed) const {
  const std::vector<int64_t> &split = options.split;
  int64_t granule = options.wholeGroups ? axis.groupSize : 1;
  if (granule > 1 && options.ranks > axis.units / granule)
    return assignWholeGroups(axis.units, granule, split, axis.least);
  if (!axis.hasQueryHeads && !axis.isExperts) {
    int64_t smallest =
        axis.units * std::ranges::min(split) / std::reduce(split.begin(), split.end());
    granule = alignmentFor(smallest, axis.unitSize);
  }
  Assignment assignment = scaled(
      assignInProportion(ceilDiv(axis.units, granule), split, ceilDiv(axis.least, granule), owed),
      granule, axis.units);
  return everyShareIsEnough(assignment, axis.least)
             ? assignment
             : assignInProportion(axis.units, split, axis.least, owed);
}

/// Gives the heaviest runs of the first assignment to the ranks that hold the least so far.
Assignment Assigner::rotate(History &history, int64_t groupSize) {
  Assignment assignment = history.first;
  if (!history.loads.empty()) {
    Assignment runs = assignment;
    sortStably(runs, std::greater(), [&](Range run) { return loadOf(run, groupSize); });
    std::vector<size_t> ranks(assignment.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    sortStably(ranks, std::less(), [&](size_t rank) { return history.loads[rank]; });
    for (size_t place = 0; place < ranks.size(); ++place)
      assignment[ranks[place]] = runs[place];

    // Only runs in the ranks' order can be gathered, so they keep it if the loads allow.
    Assignment inOrder;
    bool isAsGood = true;
    for (int64_t start = 0; Range run : assignment) {
      inOrder.push_back({start, start + run.size()});
      isAsGood &= loadOf(inOrder.back(), groupSize) == loadOf(run, groupSize);
      start += run.size();
    }
    if (isAsGood)
      assignment = inOrder;
  }
  history.loads.resize(assignment.size());
  for (size_t rank = 0; rank < assignment.size(); ++rank) {
    auto [groups, units] = loadOf(assignment[rank], groupSize);
    history.loads[rank].first += groups;
    history.loads[rank].second += units;
  }
  return assignment;
}

std::vector<Assignment> Assigner::assign(const BlockShape &block) {
  std::vector<History> fresh;
  std::vector<History> &past = block.rotates ? histories[block] : fresh;
  past.resize(block.axes.size());
  std::vector<Assignment> assignments(block.axes.size());
  for (int index = 0; index < std::ssize(assignments); ++index) {
    if (block.axes[index].leader >= 0)
      continue;
    Leader axis(block, index, options.minLocalSize);
    // Attentions side by side that each leave ranks idle take turns.
    bool takesTurns = options.split.empty() && axis.hasQueryHeads && axis.units < options.ranks;
    int first = takesTurns ? 0 : index;
    while (first < index &&
           (block.axes[first] != block.axes[index] ||
            Leader(block, first, options.minLocalSize).groupSize != axis.groupSize))
      ++first;
    History &history = past[first];
    if (options.split.empty() && history.first.empty())
      history.first = assignEqually(axis);
    assignments[index] = options.split.empty() ? rotate(history, axis.groupSize)
                                               : assignUnequally(axis, history.owed);
  }
  for (size_t index = 0; index < assignments.size(); ++index)
    if (const BlockShape::Axis &axis = block.axes[index]; axis.leader >= 0)
      assignments[index] =
          followQueryHeads(assignments[axis.leader], block.axes[axis.leader].units / axis.units,
                           axis.units, ceilDiv(options.minLocalSize, axis.unitSize));
  return assignments;
}

} // namespace kerf
