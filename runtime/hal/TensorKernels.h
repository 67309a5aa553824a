// What a device computes beyond Kernels.h: kernels on tensors of any shape and strides.
#pragma once

#include "format/HostTensor.h"
#include "format/MapFunction.h"

#include <cstddef>
#include <variant>

namespace kerf::runtime {

// These have plain arrays, since device code reads them.

/// The places at which a kernel works.
struct Extents {
  int32_t dims = 1;
  int64_t sizes[kMaxDims] = {1};

  int64_t width() const { return sizes[dims - 1]; }
  int64_t count() const { return countElements({sizes, sizes + dims}); }
};

/// A tensor, as seen from each place of some Extents.
struct Strided {
  /// If null, every element is `integer` or `real`.
  std::byte *data = nullptr;
  /// A float or I64; for reading also I32.
  ScalarType type = ScalarType::F32;
  float real = 0;
  int64_t integer = 0;
  /// In elements.
  int64_t strides[kMaxDims] = {};
};

/// Where a kernel writes `code` if it meets a bad index or divisor.
struct FaultFlag {
  int64_t *word = nullptr;
  int64_t code = 0;
};

struct Map {
  Extents extents;
  MapFunction function = MapFunction::Convert;
  /// Whether to compute in integers, and whether to store only 0 or 1.
  bool isIntegral = false, givesTruth = false;
  int32_t count = 0;
  Strided in[4], out;
  FaultFlag fault;
};

/// A chain of functions in f32, fused into one pass over the places. The last step is the result.
struct Formula {
  struct Step {
    MapFunction function = MapFunction::Convert;
    /// Numbered through the inputs, then the earlier steps. Unused ones are valid too.
    uint8_t operands[3] = {};
  };

  Extents extents;
  int32_t inputs = 0, count = 0;
  Strided in[kMaxFormulaInputs], out;
  Step steps[kMaxFormulaSteps];
};

/// From each place, writes the indices of the `count` largest of `length` elements, in that order.
/// NaN is the largest, and of equal ones the first goes first.
struct TopK {
  Extents extents;
  int64_t length = 0, count = 0, inStep = 0, outStep = 0;
  Strided in, out;
};

/// From each place, writes `length` sums, each of those of `count` values that have its index.
struct Scatter {
  Extents extents;
  int64_t count = 0, length = 0, inStep = 0, indexStep = 0, outStep = 0;
  Strided in, indices, out;
  FaultFlag fault;
};

/// Reads `in` at its own place plus, for each index, that index times its stride.
struct Gather {
  struct Index {
    Strided values;
    int64_t size = 0, stride = 0;
  };

  Extents extents;
  int32_t count = 0;
  Index indices[kMaxDims];
  /// For a lookup: it is subtracted from the index, and one outside `in` gives 0. Otherwise a
  /// negative index counts from the end.
  bool isLookup = false;
  int64_t firstRow = 0;
  Strided in, out;
  FaultFlag fault;
};

/// From each place, goes along `length` elements.
struct Scan {
  enum class Kind : uint8_t { Sum, Mean, Max, Min, Cumsum, Softmax };

  Extents extents;
  Kind kind = Kind::Sum;
  int64_t length = 0, inStep = 0, outStep = 0;
  Strided in, out;
};

/// At each place, the sum of `depth` products.
struct Dot {
  Extents extents;
  int64_t depth = 0, leftStep = 0, rightStep = 0;
  Strided left, right, out;
};

/// kerf.sdpa. The places are [..., heads, queries], and features are adjacent. The strides of `key`
/// and `value` have none for the heads. All floats but the mask have one type.
struct DenseAttention {
  Extents extents;
  int64_t keys = 0, size = 0, width = 0, groupSize = 1, headOffset = 0;
  int64_t keyHeadStep = 0, valueHeadStep = 0, keyStep = 0, valueStep = 0, maskStep = 0;
  float scale = 1, maskedScore = 0;
  bool isCausal = false;
  Strided query, key, value, mask, out;
  /// As in an Attention.
  float softCap = 0;
};

using TensorKernel = std::variant<Map, Gather, Scan, Dot, DenseAttention, Formula, TopK, Scatter>;

} // namespace kerf::runtime
