// Sets of indices along one dimension.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kerf {

/// The indices [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }
  auto operator<=>(const Range &) const = default;
};

/// Ascending ranges that are not empty and do not touch.
using Ranges = std::vector<Range>;

int64_t totalSize(std::span<const Range> ranges);

/// Appends a range that starts no earlier than the last one, and merges the two if they touch.
void appendRange(Ranges &ranges, Range range);

Ranges unite(std::span<const Range> first, std::span<const Range> second);

/// The members of `outer` at the positions `inner`: a slice of a slice.
Ranges compose(std::span<const Range> outer, std::span<const Range> inner);

/// The positions in `ranges` of its members that `others` lacks.
Ranges positionsOutside(std::span<const Range> ranges, std::span<const Range> others);

} // namespace kerf
