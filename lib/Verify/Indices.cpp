#include "kerf/Verify/Indices.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"

using llvm::ArrayRef;

namespace kerf::verifier {
namespace {

/// The row-major positions of a box's elements.
Indices flatten(ArrayRef<Indices> box, ArrayRef<int64_t> shape) {
  Indices flat(0, 1);
  for (auto [dim, size] : llvm::zip(box, shape)) {
    Indices next;
    bool isWhole = dim == Indices(0, size);
    for (auto [begin, end] : flat.runs()) {
      if (isWhole)
        next.append(begin * size, end * size);
      for (int64_t outer = begin; outer < end && !isWhole; ++outer)
        next.append(dim, outer * size);
    }
    flat = std::move(next);
  }
  return flat;
}

/// The only box of `sizes` that could have the elements `flat`: each dimension's indices are read
/// off the elements along that edge.
Box guessBox(const Indices &flat, ArrayRef<int64_t> shape, ArrayRef<int64_t> sizes) {
  Box box(shape.size());
  int64_t stride = 1, localStride = 1;
  for (size_t dim : llvm::reverse(llvm::seq(shape.size()))) {
    int64_t position = 0;
    for (auto [begin, end] : flat.runs()) {
      int64_t skip = (localStride - position % localStride) % localStride;
      int64_t limit = std::min(end - begin, sizes[dim] * localStride - position);
      for (int64_t offset = skip; offset < limit;) {
        int64_t index = (begin + offset) / stride % shape[dim];
        // Where the inner dimensions are whole, neighbours in a run are neighbours here too.
        int64_t count = stride == localStride ? (limit - offset - 1) / stride + 1 : 1;
        count = std::min(count, shape[dim] - index);
        box[dim].append(index, index + count);
        offset += count * localStride;
      }
      position += end - begin;
    }
    stride *= shape[dim];
    localStride *= sizes[dim];
  }
  return box;
}

} // namespace

void Indices::append(int64_t begin, int64_t end) {
  if (begin >= end)
    return;
  if (!list.empty() && list.back().end == begin)
    list.back().end = end;
  else
    list.push_back({begin, end});
}

void Indices::append(const Indices &more, int64_t offset) {
  for (auto [begin, end] : more.list)
    append(begin + offset, end + offset);
}

int64_t Indices::size() const {
  int64_t total = 0;
  for (auto [begin, end] : list)
    total += end - begin;
  return total;
}

int64_t Indices::operator[](int64_t position) const {
  return at({position, position + 1}).list.front().begin;
}

Indices Indices::shifted(int64_t offset) const {
  Indices result;
  result.append(*this, offset);
  return result;
}

Indices Indices::at(const Indices &positions) const {
  Indices result;
  for (Run wanted : positions.list) {
    int64_t position = 0;
    for (auto [begin, end] : list) {
      result.append(std::max(begin, begin + wanted.begin - position),
                    std::min(end, begin + wanted.end - position));
      position += end - begin;
    }
  }
  return result;
}

std::optional<Indices> Indices::positionsIn(const Indices &outer) const {
  Indices result;
  for (Run wanted : list) {
    int64_t position = 0;
    for (auto [begin, end] : outer.list) {
      result.append(position + std::max(begin, wanted.begin) - begin,
                    position + std::min(end, wanted.end) - begin);
      position += end - begin;
    }
  }
  return result.size() == size() ? std::optional(result) : std::nullopt;
}

std::optional<Indices> Indices::asSet() const {
  auto sorted = list;
  llvm::sort(sorted, [](Run first, Run second) { return first.begin < second.begin; });
  Indices set;
  for (auto [begin, end] : sorted) {
    if (!set.empty() && begin < set.list.back().end)
      return std::nullopt;
    set.append(begin, end);
  }
  return set;
}

Indices Indices::without(const Indices &other) const {
  Indices result;
  for (auto [begin, end] : list) {
    for (Run hole : other.list) {
      result.append(begin, std::min(end, hole.begin));
      begin = std::max(begin, hole.end);
    }
    result.append(begin, end);
  }
  return result;
}

std::string Indices::str() const {
  constexpr size_t kShown = 6;
  llvm::SmallVector<std::string> parts;
  for (auto [begin, end] : runs().take_front(kShown))
    parts.push_back(std::to_string(begin) +
                    (end - begin > 1 ? ".." + std::to_string(end - 1) : ""));
  if (list.size() > kShown)
    parts.emplace_back("...");
  return parts.size() == 1 ? parts.front() : "{" + llvm::join(parts, ", ") + "}";
}

std::optional<Box> reshapeBox(const Box &box, ArrayRef<int64_t> from, ArrayRef<int64_t> to,
                              ArrayRef<int64_t> sizes) {
  if (sizes.size() != to.size())
    return std::nullopt;
  size_t kept = 0;
  while (kept < std::min(from.size(), to.size()) && from[kept] == to[kept] &&
         box[kept].size() == sizes[kept])
    ++kept;
  Box result(box.begin(), box.begin() + kept);
  // A box without elements is true of any indices.
  if (llvm::is_contained(sizes, 0)) {
    for (auto [size, limit] : llvm::drop_begin(llvm::zip(sizes, to), kept)) {
      if (size > limit)
        return std::nullopt;
      result.emplace_back(0, size);
    }
    return result;
  }
  Indices flat = flatten(ArrayRef(box).drop_front(kept), from.drop_front(kept));
  Box rest = guessBox(flat, to.drop_front(kept), sizes.drop_front(kept));
  if (flatten(rest, to.drop_front(kept)) != flat)
    return std::nullopt;
  result.append(rest);
  return result;
}

} // namespace kerf::verifier
