#include "graph/Tensor.h"

#include <algorithm>
#include <numeric>

namespace kerf::runtime {

size_t Tensor::index(int64_t dim) const {
  expectIntact(dim >= -dims() && dim < dims());
  return dim < 0 ? dim + dims() : dim;
}

bool Tensor::hasStrides(const Shape &others) const {
  for (size_t dim = 0; dim < shape.size(); ++dim)
    if (shape[dim] > 1 && strides[dim] != others[dim])
      return false;
  return data != nullptr;
}

Tensor Tensor::narrowed(int64_t dim, int64_t begin, int64_t end) const {
  expectIntact(begin >= 0 && begin <= end && end <= size(dim));
  Tensor part = *this;
  part.shape[index(dim)] = end - begin;
  if (data && part.count() > 0)
    part.data += begin * strides[index(dim)] * sizeOf(type);
  return part;
}

Tensor Tensor::without(int64_t dim) const {
  Tensor rest = *this;
  rest.shape.erase(rest.shape.begin() + index(dim));
  rest.strides.erase(rest.strides.begin() + index(dim));
  return rest;
}

Tensor Tensor::withUnit(int64_t dim) const {
  expectIntact(dim >= 0 && dim <= dims());
  Tensor more = *this;
  more.shape.insert(more.shape.begin() + dim, 1);
  more.strides.insert(more.strides.begin() + dim, 0);
  return more;
}

Tensor Tensor::transposed(const Shape &permutation) const {
  Shape order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  expectIntact(std::ranges::is_permutation(order, permutation));
  Tensor moved = *this;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    moved.shape[dim] = shape[permutation[dim]];
    moved.strides[dim] = strides[permutation[dim]];
  }
  return moved;
}

Tensor Tensor::repeatedTo(const Shape &sizes) const {
  if (commonShape(shape, sizes) != sizes)
    fail(ErrorCode::InvalidArgument, "the shape ", formatShape(shape), " does not fit ",
         formatShape(sizes));
  Tensor repeated = *this;
  repeated.shape = sizes;
  repeated.strides.assign(sizes.size(), 0);
  for (size_t dim = 0; dim < shape.size(); ++dim)
    repeated.strides[sizes.size() - shape.size() + dim] = shape[dim] == 1 ? 0 : strides[dim];
  return repeated;
}

std::optional<Tensor> Tensor::reshaped(const Shape &sizes) const {
  if (countElements(sizes) != count())
    fail(ErrorCode::InvalidArgument, "the shape ", formatShape(shape), " cannot become ",
         formatShape(sizes));
  Tensor view = *this;
  view.shape = sizes;
  view.strides.assign(sizes.size(), 0);
  // From the minor end, new dimensions are cut from runs of old ones that are evenly spaced.
  int64_t next = dims(), left = 1, stride = 0;
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0 && count() > 0; --dim) {
    while (left % sizes[dim] != 0) {
      if (shape[--next] == 1)
        continue;
      if (left > 1 && strides[next] != stride * left)
        return std::nullopt;
      stride = left > 1 ? stride : strides[next];
      left *= shape[next];
    }
    view.strides[dim] = stride;
    stride *= sizes[dim];
    left /= sizes[dim];
  }
  return view;
}

Strided Tensor::strided() const {
  Strided view{data, type, real, integer};
  std::copy_n(strides.begin(), std::min<int64_t>(dims(), kMaxDims), view.strides);
  return view;
}

Shape stridesOf(const Shape &shape, int64_t rowStride) {
  Shape strides(shape.size(), 1);
  for (int64_t dim = std::ssize(shape) - 2; dim >= 0; rowStride *= shape[dim--])
    strides[dim] = rowStride;
  return strides;
}

Extents extentsOf(const Shape &shape) {
  expectIntact(shape.size() <= kMaxDims);
  Extents extents{.dims = std::max(static_cast<int32_t>(shape.size()), 1)};
  std::ranges::copy(shape, extents.sizes);
  return extents;
}

Shape commonShape(const Shape &first, const Shape &second) {
  const auto [shorter, longer] =
      first.size() < second.size() ? std::tie(first, second) : std::tie(second, first);
  Shape common = longer;
  for (size_t dim = 0; dim < shorter.size(); ++dim) {
    int64_t &size = common[longer.size() - shorter.size() + dim];
    if (size != shorter[dim] && size != 1 && shorter[dim] != 1)
      fail(ErrorCode::InvalidArgument, "the shapes ", formatShape(first), " and ",
           formatShape(second), " do not fit each other");
    size = size == 1 ? shorter[dim] : size;
  }
  return common;
}

} // namespace kerf::runtime
