// The inputs and outputs of a graph, in host memory.
#pragma once

#include "format/DType.h"

#include <span>
#include <string>
#include <vector>

namespace kerf {

using Shape = std::vector<int64_t>;

/// "[192, 576]", with "?" for a size of -1.
std::string formatShape(const Shape &shape);

/// Throws if a size is negative or the product overflows.
int64_t countElements(const Shape &shape);

/// The most dimensions of a graph's tensor.
constexpr int kMaxDims = 8;

/// The values are those of kerf_dtype, and the first three those of DType.
enum class ScalarType : uint8_t { F32, BF16, F16, I64, I32, Bool };

constexpr bool isFloat(ScalarType type) { return type <= ScalarType::F16; }
int64_t sizeOf(ScalarType type);
/// As MLIR spells it, such as "i1".
std::string_view nameOf(ScalarType type);
std::optional<ScalarType> parseScalarType(std::string_view name);
/// As safetensors spells it, such as "BOOL".
std::string_view storedNameOf(ScalarType type);
std::optional<ScalarType> parseStoredType(std::string_view name);

/// Dense and row-major.
struct HostTensor {
  ScalarType type = ScalarType::F32;
  Shape shape;
  std::vector<std::byte> bytes;

  /// From floats to floats, or else from integers to integers.
  HostTensor convertedTo(ScalarType other) const;
};

/// What a graph takes or gives.
struct TensorSpec {
  std::string name;
  ScalarType type = ScalarType::F32;
  /// -1 for a dynamic size.
  Shape shape;
  /// The dimension along which replicas share it out, or -1 if each has all of it.
  int batchDim = -1;
};

} // namespace kerf
