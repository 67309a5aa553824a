#include "format/Box.h"

#include <algorithm>
#include <set>

namespace kerf {
namespace {

/// The place of `index` among the indices of one dimension of a box, or -1.
int64_t placeOf(const Box::value_type &ranges, int64_t index) {
  int64_t before = 0;
  for (auto [begin, end] : ranges) {
    if (begin <= index && index < end)
      return before + index - begin;
    before += end - begin;
  }
  return -1;
}

bool coverFrom(size_t dim, const std::vector<const Box *> &boxes, const Shape &shape) {
  if (boxes.empty() || dim == shape.size())
    return !boxes.empty();
  // Between two bounds, all indices are in the same boxes.
  std::set<int64_t> bounds{0};
  for (const Box *box : boxes)
    for (auto [begin, end] : (*box)[dim])
      bounds.insert({begin, end});
  return std::ranges::all_of(bounds, [&](int64_t index) {
    std::vector<const Box *> holders = boxes;
    std::erase_if(holders, [&](const Box *box) { return placeOf((*box)[dim], index) < 0; });
    return index == shape[dim] || coverFrom(dim + 1, holders, shape);
  });
}

} // namespace

Shape shapeOf(const Box &box) {
  Shape shape(box.size());
  for (size_t dim = 0; dim < box.size(); ++dim)
    for (auto [begin, end] : box[dim])
      shape[dim] += end - begin;
  return shape;
}

bool liesIn(const Box &box, const Shape &shape) {
  return std::ranges::equal(box, shape, [](const auto &ranges, int64_t size) {
    int64_t reached = 0;
    for (auto [begin, end] : ranges) {
      if (begin < reached || end <= begin || end > size)
        return false;
      reached = end;
    }
    return true;
  });
}

bool coverAll(const std::vector<const Box *> &boxes, const Shape &shape) {
  return coverFrom(0, boxes, shape);
}

void forEachRun(const Box &box, const Shape &shape, int64_t elementBytes, int64_t begin,
                int64_t end, const std::function<void(ByteRun)> &visit) {
  // A row is all that has one index in each dimension before the last that is cut.
  Shape own = shapeOf(box);
  int64_t cut = std::ssize(shape) - 1, unit = elementBytes;
  for (; cut >= 0 && own[cut] == shape[cut]; --cut)
    unit *= shape[cut];
  if (cut < 0 && begin < end)
    visit({begin, begin, end - begin});
  if (cut < 0 || begin >= end)
    return;
  for (int64_t rowBytes = shape[cut] * unit, row = begin / rowBytes; row * rowBytes < end; ++row) {
    int64_t local = 0, stride = own[cut] * unit;
    for (int64_t dim = cut - 1, rest = row; dim >= 0 && local >= 0; rest /= shape[dim--]) {
      int64_t place = placeOf(box[dim], rest % shape[dim]);
      local = place < 0 ? -1 : local + place * stride;
      stride *= own[dim];
    }
    for (size_t index = 0; index < box[cut].size() && local >= 0; ++index) {
      auto [first, last] = box[cut][index];
      int64_t start = row * rowBytes + first * unit, from = std::max(start, begin);
      if (int64_t to = std::min(row * rowBytes + last * unit, end); from < to)
        visit({from, local + from - start, to - from});
      local += (last - first) * unit;
    }
  }
}

} // namespace kerf
