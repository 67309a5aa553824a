// A rank's part of a tensor, and where that lies in the whole.
#pragma once

#include "format/HostTensor.h"

#include <array>
#include <functional>

namespace kerf {

/// For each dimension, the ascending ranges [begin, end) of its indices.
using Box = std::vector<std::vector<std::array<int64_t, 2>>>;

Shape shapeOf(const Box &box);
bool liesIn(const Box &box, const Shape &shape);

/// Whether each element of `shape` is in one of `boxes`.
bool coverAll(const std::vector<const Box *> &boxes, const Shape &shape);

/// Consecutive bytes, by their offsets in the whole tensor and in the part. Both are row-major.
struct ByteRun {
  int64_t whole, local, length;
};

/// Visits in order the runs of `box` within the bytes [begin, end) of the whole.
void forEachRun(const Box &box, const Shape &shape, int64_t elementBytes, int64_t begin,
                int64_t end, const std::function<void(ByteRun)> &visit);

} // namespace kerf
