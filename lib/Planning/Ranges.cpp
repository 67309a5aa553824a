#include "kerf/Planning/Ranges.h"

#include <algorithm>
#include <iterator>

namespace kerf {

int64_t totalSize(std::span<const Range> ranges) {
  int64_t total = 0;
  for (Range range : ranges)
    total += range.size();
  return total;
}

void appendRange(Ranges &ranges, Range range) {
  if (range.empty())
    return;
  if (!ranges.empty() && range.begin <= ranges.back().end)
    ranges.back().end = std::max(ranges.back().end, range.end);
  else
    ranges.push_back(range);
}

Ranges unite(std::span<const Range> first, std::span<const Range> second) {
  Ranges sorted, united;
  std::ranges::merge(first, second, std::back_inserter(sorted));
  for (Range range : sorted)
    appendRange(united, range);
  return united;
}

Ranges compose(std::span<const Range> outer, std::span<const Range> inner) {
  Ranges result;
  int64_t position = 0;
  for (Range run : outer) {
    for (Range wanted : inner) {
      int64_t begin = std::max<int64_t>(wanted.begin - position, 0);
      int64_t end = std::min(wanted.end - position, run.size());
      if (begin < end)
        appendRange(result, {run.begin + begin, run.begin + end});
    }
    position += run.size();
  }
  return result;
}

Ranges positionsOutside(std::span<const Range> ranges, std::span<const Range> others) {
  Ranges positions;
  int64_t position = 0;
  for (Range run : ranges) {
    int64_t shift = position - run.begin, next = run.begin;
    for (Range hole : others) {
      appendRange(positions, {next + shift, std::clamp(hole.begin, next, run.end) + shift});
      next = std::clamp(hole.end, next, run.end);
    }
    appendRange(positions, {next + shift, run.end + shift});
    position += run.size();
  }
  return positions;
}

} // namespace kerf
