#include "kerf/Planning/Assignment.h"

#include "support/Numbers.h"
#include "support/Sort.h"

#include <algorithm>
#include <numeric>

namespace kerf {
namespace {

/// The multiple of features to cut at. 8 keeps 16-bit rows at the 16 bytes that tensor cores load,
/// and 64 fills their tiles; a large one is taken only if it moves a share by under 1/16.
int64_t cutMultiple(int64_t share) {
  for (int64_t multiple : {64, 32, 16})
    if (share >= 16 * multiple)
      return multiple;
  return share >= 64 ? 8 : 1;
}

/// The assignments that give a rank at most `mostQueries` heads, which read at most `mostKeys`.
struct HeadLimits {
  int64_t heads, groupSize, mostQueries, mostKeys;

  /// The furthest that a run from `start` may go.
  int64_t reach(int64_t start) const {
    return std::min({heads, start + mostQueries, (start / groupSize + mostKeys) * groupSize});
  }

  /// Whether `ranks` ranks can take the heads from `start` on. Going furthest is never worse.
  bool canFinish(int64_t start, int ranks) const {
    for (; ranks > 0 && start < heads; --ranks)
      start = reach(start);
    return start == heads;
  }
};

} // namespace

Assignment assignEvenly(int64_t units, int ranks, int64_t least) {
  int64_t busy = std::clamp<int64_t>(units / least, 1, ranks);
  Assignment assignment;
  for (int64_t rank = 0, start = 0; rank < ranks; ++rank) {
    int64_t size = rank < busy ? units / busy + (rank < units % busy) : 0;
    assignment.push_back({start, start + size});
    start += size;
  }
  return assignment;
}

bool everyShareIsEnough(const Assignment &assignment, int64_t least) {
  return std::ranges::all_of(assignment,
                             [&](Range run) { return run.empty() || run.size() >= least; });
}

Assignment scaled(Assignment assignment, int64_t factor, int64_t limit) {
  for (Range &run : assignment)
    run = {std::min(run.begin * factor, limit), std::min(run.end * factor, limit)};
  return assignment;
}

int64_t alignmentFor(int64_t share, int64_t unitSize) {
  int64_t multiple = cutMultiple(share * unitSize);
  return multiple / std::gcd(multiple, unitSize);
}

Assignment assignAligned(int64_t units, int64_t unitSize, int ranks, int64_t least) {
  int64_t granule = alignmentFor(units / ranks, unitSize);
  Assignment assignment = scaled(assignEvenly(ceilDiv(units, granule), ranks), granule, units);
  return everyShareIsEnough(assignment, least) ? assignment : assignEvenly(units, ranks, least);
}

Assignment assignInProportion(int64_t units, std::span<const int64_t> shares, int64_t least,
                              std::vector<double> &owed) {
  std::vector<size_t> busy(shares.size());
  std::iota(busy.begin(), busy.end(), 0);
  sortStably(busy, std::greater(), [&](size_t rank) { return shares[rank]; });
  int64_t total = std::reduce(shares.begin(), shares.end());
  while (least > 1 && busy.size() > 1 && units * shares[busy.back()] / total < least) {
    total -= shares[busy.back()];
    busy.pop_back();
  }
  std::vector<int64_t> counts(shares.size());
  owed.resize(shares.size());
  int64_t left = units;
  for (size_t rank : busy) {
    left -= counts[rank] = units * shares[rank] / total;
    owed[rank] += static_cast<double>(units * shares[rank] % total) / static_cast<double>(total);
  }
  std::erase_if(busy, [&](size_t rank) { return units * shares[rank] % total == 0; });
  sortStably(busy, std::greater(), [&](size_t rank) { return owed[rank]; });
  for (size_t rank : std::span(busy).first(left)) {
    ++counts[rank];
    --owed[rank];
  }
  Assignment assignment;
  for (int64_t start = 0; int64_t count : counts) {
    assignment.push_back({start, start + count});
    start += count;
  }
  return assignment;
}

Assignment assignWholeGroups(int64_t heads, int64_t groupSize, std::span<const int64_t> shares,
                             int64_t least) {
  int64_t groups = heads / groupSize;
  std::vector<double> owed;
  if (std::ssize(shares) <= groups || least > groupSize)
    return scaled(assignInProportion(groups, shares, ceilDiv(least, groupSize), owed), groupSize,
                  heads);
  Assignment assignment;
  for (int64_t first = 0;
       Range ranks : assignEvenly(std::ssize(shares), static_cast<int>(groups))) {
    owed.clear();
    for (Range run :
         assignInProportion(groupSize, shares.subspan(ranks.begin, ranks.size()), least, owed))
      assignment.push_back({first + run.begin, first + run.end});
    first += groupSize;
  }
  return assignment;
}

Assignment assignQueryHeads(int64_t heads, int64_t groupSize, int ranks, int64_t least) {
  if (groupSize == 1)
    return assignEvenly(heads, ranks, least);
  HeadLimits limits{heads, groupSize, ceilDiv(heads, ranks), 0};
  limits.mostKeys = ceilDiv(limits.mostQueries, groupSize);
  while (!limits.canFinish(0, ranks))
    ++limits.mostKeys;

  // Each rank takes its fair share of what is left, and more only if the others could not cope.
  Assignment assignment;
  int64_t start = 0;
  for (int left = ranks; left > 0; --left) {
    int64_t end = std::min(start + ceilDiv(heads - start, left), limits.reach(start));
    while (!limits.canFinish(end, left - 1))
      ++end;
    assignment.push_back({start, end});
    start = end;
  }
  return everyShareIsEnough(assignment, least) ? assignment : assignEvenly(heads, ranks, least);
}

Assignment followQueryHeads(const Assignment &queries, int64_t groupSize, int64_t kvHeads,
                            int64_t least) {
  least = std::min(least, kvHeads);
  Assignment assignment;
  for (Range run : queries) {
    Range read{run.begin / groupSize, ceilDiv(run.end, groupSize)};
    if (run.empty()) {
      read.begin = read.end;
    } else if (read.size() < least) {
      // Prefer the aligned group of `least` heads, which neighbours then replicate.
      int64_t begin = std::max(read.begin / least * least, read.end - least);
      begin = std::min(begin, kvHeads - least);
      read = {begin, begin + least};
    }
    assignment.push_back(read);
  }
  return assignment;
}

} // namespace kerf
