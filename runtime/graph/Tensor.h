// A graph's values on a device, and the ways to look at one without copying it.
#pragma once

#include "hal/TensorKernels.h"
#include "support/Error.h"

#include <memory>

namespace kerf::runtime {

struct Tensor {
  /// A float, or I64 for all integers.
  ScalarType type = ScalarType::F32;
  Shape shape;
  /// In elements.
  Shape strides;
  /// Null for one number that the host knows, `integer` or `real`, in all places.
  std::byte *data = nullptr;
  float real = 0;
  int64_t integer = 0;
  /// Keeps the memory from being used again. Weights have none.
  std::shared_ptr<void> owner;

  static Tensor ofInteger(int64_t value) { return {.type = ScalarType::I64, .integer = value}; }
  static Tensor ofReal(float value) { return {.real = value}; }

  int64_t dims() const { return std::ssize(shape); }
  int64_t count() const { return countElements(shape); }
  int64_t width() const { return shape.empty() ? 1 : shape.back(); }
  /// `dim` as an index. A negative one counts from the end.
  size_t index(int64_t dim) const;
  int64_t size(int64_t dim) const { return shape[index(dim)]; }
  /// Whether each element lies where it would with these strides.
  bool hasStrides(const Shape &others) const;

  Tensor narrowed(int64_t dim, int64_t begin, int64_t end) const;
  /// The first index of `dim`, without that dimension.
  Tensor without(int64_t dim) const;
  /// With a dimension of size 1 before `dim`.
  Tensor withUnit(int64_t dim) const;
  Tensor transposed(const Shape &permutation) const;
  Tensor repeatedTo(const Shape &sizes) const;
  /// Nothing if that needs a copy.
  std::optional<Tensor> reshaped(const Shape &sizes) const;

  Strided strided() const;
};

/// Row-major, with `rowStride` elements from one row to the next.
Shape stridesOf(const Shape &shape, int64_t rowStride);
Extents extentsOf(const Shape &shape);
/// The shape to which both can be repeated.
Shape commonShape(const Shape &first, const Shape &second);

/// For what the types of a valid program rule out.
inline void expectIntact(bool holds) {
  if (!holds)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: an op does not fit its operands");
}

} // namespace kerf::runtime
