// Puts the columns of a quantised matrix in an order in which equal spans share a scale.
#pragma once

#include "hal/Matrix.h"

#include <vector>

namespace kerf::runtime {

/// Tells apart columns that do not share their scales, over all the pieces of a matrix.
class ColumnGroups {
public:
  explicit ColumnGroups(int64_t columns) : groups(columns) {}

  /// Given the group of each column in one more piece.
  void refine(std::span<const int32_t> others);
  /// The columns, group by group.
  std::vector<std::vector<int32_t>> members() const;

private:
  std::vector<int32_t> groups;
};

/// Sets the span, offset and depth of `coding` that take the least memory, and returns the order
/// of each of `matrices` in turn. A group that is no multiple of the span is padded.
std::vector<int32_t> arrange(std::span<const ColumnGroups> matrices, Coding &coding);

} // namespace kerf::runtime
