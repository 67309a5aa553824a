// What a device computes. All pointers are into its memory, and no result overlaps an operand.
#pragma once

#include "core/Step.h"
#include "format/DType.h"

#include <cstddef>
#include <variant>

namespace kerf::runtime {

/// Columns of a matrix that has a row for each token of the step, or for each of its outputs.
struct View {
  std::byte *data = nullptr;
  /// In elements.
  int64_t stride = 0;
  int64_t width = 0;
  DType type = DType::F32;
  bool outputs = false;

  int64_t rows(const StepCounts &step) const { return outputs ? step.outputs : step.rows; }
  explicit operator bool() const { return data != nullptr; }
};

/// A weight, in a layout that only its device knows.
struct Matrix {
  std::byte *data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  DType type = DType::F32;
};

// A `const std::byte *` below is a vector with the element type of `out`. It may be null.

/// Row `id - firstRow` of the table, or zeros if it has none.
struct Embed {
  Matrix table;
  bool byPosition = false;
  int64_t firstRow = 0;
  View out;
};

/// `in * transpose(weight) + bias`. It may overwrite `out` up to the next multiple of 8 columns.
struct Linear {
  View in;
  Matrix weight;
  const std::byte *bias = nullptr;
  View out;
};

/// Normalises each `size` columns of `in`, or of `sum = in + residual`.
struct Norm {
  View in, residual, sum;
  const std::byte *weight = nullptr;
  const std::byte *bias = nullptr;
  int64_t size = 0;
  float epsilon = 0;
  bool centered = false;
  View out;
};

enum class Function : uint8_t { Identity, Silu, Gelu, GeluTanh, Relu, Tanh, Sigmoid };
enum class Combine : uint8_t { None, Add, Mul };

/// `function(in * scale)` combined with `other`, whose columns repeat if it is narrower, and whose
/// stride is 0 if it is a vector.
struct Elementwise {
  View in;
  float scale = 1;
  Function function = Function::Identity;
  Combine combine = Combine::None;
  View other;
  View out;
};

struct Rotation {
  const float *frequencies = nullptr;
  /// 0 for no rotation.
  int32_t pairs = 0;
  float scale = 1;
};

struct Rotary {
  View in;
  int64_t headSize = 0;
  Rotation rotation;
  View out;
};

/// Rotates queries and keys, appends keys and values to the cache, and attends to it.
struct Attention {
  View query, key, value;
  int64_t headSize = 0;
  int64_t groupSize = 1;
  int64_t headOffset = 0;
  /// 0 for no limit.
  int64_t window = 0;
  float scale = 1;
  Rotation rotation;
  /// Pages of `pageBytes()`, each laid out as the device likes. A slot that its request has not
  /// written may hold anything.
  std::byte *cache = nullptr;
  DType cacheType = DType::F32;
  View out;

  int64_t pageBytes() const { return key.width * sizeOf(cacheType) * 2 * kPageTokens; }
};

/// From a view of tokens to a view of outputs, it picks the step's output rows.
struct Copy {
  View in, out;
};

/// For each output, picks a token as the step's `sampling` says, or gives kNotFinite. Ties at the
/// edge of the top k or top p are kept, the draw goes by token id, and greedy takes the lowest.
struct Sample {
  View logits;
  int32_t *tokens = nullptr;
};

using Kernel = std::variant<Embed, Linear, Norm, Elementwise, Rotary, Attention, Copy, Sample>;

} // namespace kerf::runtime
