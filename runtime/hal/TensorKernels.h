// What a device computes beyond Kernels.h: kernels on tensors of any shape and strides.
#pragma once

#include "format/HostTensor.h"
#include "format/MapFunction.h"

#include <cstddef>
#include <variant>

namespace kerf::runtime {

// These have plain arrays, since device code reads them.

/// A kernel has one more for the rows, and one for a sum.
constexpr int kMaxKernelDims = kMaxDims + 2;

/// The places at which a kernel works.
struct Extents {
  int32_t dims = 1;
  int64_t sizes[kMaxKernelDims] = {1};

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
  int64_t strides[kMaxKernelDims] = {};
};

/// Where a kernel writes `code` if it meets a bad index or divisor, unless one is there already.
/// A Check writes its integer to the next word.
struct FaultFlag {
  int64_t *word = nullptr;
  int64_t code = 0;
};

/// One function of integers.
struct Map {
  Extents extents;
  MapFunction function = MapFunction::Convert;
  int32_t count = 0;
  Strided in[3], out;
  FaultFlag fault;
};

/// Flags an integer that is not from `least` to `most`.
struct Check {
  Extents extents;
  int64_t least = 0, most = 0;
  Strided in;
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

/// Reads `in` at its own place plus, for each index, that index times its stride. A negative
/// one counts from the end.
struct Gather {
  struct Index {
    Strided values;
    int64_t size = 0, stride = 0;
  };

  Extents extents;
  int32_t count = 0;
  Index indices[kMaxDims];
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
/// and `value` have none for the heads. All floats but the bias have one type.
struct DenseAttention {
  Extents extents;
  int64_t keys = 0, size = 0, width = 0, groupSize = 1, headOffset = 0;
  int64_t keyHeadStep = 0, valueHeadStep = 0, keyStep = 0, valueStep = 0, maskStep = 0,
          biasStep = 0;
  float scale = 1, maskedScore = 0;
  bool isCausal = false;
  /// The mask has integers.
  Strided query, key, value, mask, bias, out;
  /// Whether the model is in bf16, so that its matmuls may round their inputs to that.
  bool mayRound = false;
  /// 0 for none.
  float softCap = 0;
};

using TensorKernel =
    std::variant<Map, Gather, Scan, Dot, DenseAttention, Formula, TopK, Scatter, Check>;

} // namespace kerf::runtime
