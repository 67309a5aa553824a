// How the matmuls read their matrices and inputs, a run of columns at a time.
#pragma once

#include "cuda/kernels/Products.cuh"

namespace kerf::runtime::cuda {

constexpr int kRun = kRunCodes;
template <CodeType Type>
constexpr bool kHasNibbles = bitsOf(Type) == 4;

/// Up to kRun elements, and zeros past `count`.
template <typename T>
__device__ inline Floats<kRun> loadRun(const T *from, int count) {
  constexpr int kEach = 16 / sizeof(T);
  Floats<kRun> values{};
  if (count >= kRun && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll
    for (int first = 0; first < kRun; first += kEach) {
      Floats<kEach> part = load<kEach>(from + first);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values.at[first + i] = part.at[i];
    }
    return values;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    values.at[i] = i < count ? widen(from[i]) : 0;
  return values;
}

template <typename T>
__device__ inline void storeRun(const Floats<kRun> &values, T *to) {
  constexpr int kEach = 16 / sizeof(T);
#pragma unroll
  for (int first = 0; first < kRun; first += kEach) {
    Floats<kEach> part;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      part.at[i] = values.at[first + i];
    store(part, to + first);
  }
}

/// Of the e4m3 code in the low byte, the value over kE4m3OverF16.
__device__ inline float widenE4m3(uint32_t code) {
  return ptx::f16ToFloat(static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7));
}

/// What turns a group's codes into values.
struct Affine {
  float scale = 0;
  uint32_t zero = 0;
};

/// The values of a run, whose codes are in one word or two.
template <CodeType Type>
__device__ inline Floats<kRun> decodeRun(uint32_t first, uint32_t second, Affine group) {
  Floats<kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    uint32_t code = kHasNibbles<Type> ? first >> (4 * (i / 2 + i % 2 * 4)) & 15
                                      : (i < 4 ? first : second) >> (i % 4 * 8) & 255;
    if constexpr (Type == CodeType::E4M3) {
      values.at[i] = widenE4m3(code) * (group.scale * kE4m3OverF16);
    } else if constexpr (Type == CodeType::E2M1) {
      auto half = static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9);
      values.at[i] = ptx::f16ToFloat(half) * (group.scale * 0x1p14F);
    } else {
      constexpr uint32_t kWhole = 0x4b000000; // 2^23, whose last place is 1.
      values.at[i] =
          (__uint_as_float(kWhole | code) - __uint_as_float(kWhole | group.zero)) * group.scale;
    }
  }
  return values;
}

/// A Matrix, with the sizes that its accessors would work out on the host. A row's *positions* are
/// its columns, unless it is quantised and has an order.
struct Stack {
  explicit Stack(const Matrix &matrix)
      : data(matrix.data), order(matrix.coding.order), rowBytes(rowBytesOf(matrix)),
        rowsEach(paddedRows(matrix)), orderStride(matrix.coding.orderStride),
        rows(static_cast<int>(matrix.rows)), columns(static_cast<int>(matrix.columns)),
        depth(columns), codes(matrix.coding.codes), scaleType(matrix.coding.scales) {
    if (!matrix.isQuantized())
      return;
    const Coding &coding = matrix.coding;
    depth = static_cast<int>(coding.depth);
    scalesAt = static_cast<int>(coding.scalesAt());
    zerosAt = coding.hasZeros ? static_cast<int>(coding.zerosAt()) : 0;
    factorAt = coding.hasFactor ? static_cast<int>(coding.factorAt()) : 0;
    offsetRuns = static_cast<uint32_t>(coding.offset / kRun);
    perSpan = static_cast<uint32_t>(ceilDiv(int64_t{1} << 31, coding.span / kRun));
    middle = middleOf(codes);
    int64_t inLoad = 128 / bitsOf(codes);
    isCoarse = coding.span % inLoad == 0 && coding.offset % inLoad == 0;
  }

  __device__ const std::byte *rowAt(int index, int row) const {
    return data + (index * rowsEach + row) * rowBytes;
  }

  __device__ Affine groupOf(const std::byte *row, int run) const {
    auto group = static_cast<uint32_t>(uint64_t{run + offsetRuns} * perSpan >> 31);
    const auto *bytes = reinterpret_cast<const uint8_t *>(row);
    float scale = 0;
    if (scaleType <= ScaleType::F16)
      scale = Memory::load(row + scalesAt, static_cast<ScalarType>(scaleType), group);
    else if (uint32_t bits = bytes[scalesAt + group]; scaleType == ScaleType::E4M3)
      scale = widenE4m3(bits) * kE4m3OverF16;
    else
      scale = __uint_as_float(bits == 0 ? kLeastPowerBits : bits << 23);
    if (factorAt)
      scale *= *reinterpret_cast<const float *>(row + factorAt);
    return {scale, zerosAt ? bytes[zerosAt + group] : middle};
  }

  /// The run from `position` on. It is finite in padding, and zeros outside the matrix.
  template <typename T>
  __device__ Floats<kRun> read(int index, int row, int position) const {
    if (row >= rows || position >= depth)
      return {};
    const std::byte *own = rowAt(index, row);
    if (perSpan == 0)
      return loadRun(reinterpret_cast<const T *>(own) + position, columns - position);
    Affine group = groupOf(own, position / kRun);
    const auto *words = reinterpret_cast<const uint32_t *>(own);
    if (codes == CodeType::Int4)
      return decodeRun<CodeType::Int4>(words[position / 8], 0, group);
    if (codes == CodeType::E2M1)
      return decodeRun<CodeType::E2M1>(words[position / 8], 0, group);
    uint32_t first = words[position / 4], second = words[position / 4 + 1];
    return codes == CodeType::E4M3 ? decodeRun<CodeType::E4M3>(first, second, group)
                                   : decodeRun<CodeType::Int8>(first, second, group);
  }

  /// The inputs that the same run meets, with zeros for padding.
  template <typename T>
  __device__ Floats<kRun> readInputs(int index, const T *row, int position) const {
    if (!order || position >= depth)
      return loadRun(row + position, columns - position);
    Floats<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      int column = order[index * orderStride + position + i];
      values.at[i] = column < 0 ? 0 : widen(row[column]);
    }
    return values;
  }

  const std::byte *data;
  const int32_t *order;
  int64_t rowBytes, rowsEach, orderStride;
  int rows, columns, depth;
  CodeType codes;
  ScaleType scaleType;
  /// In a record. 0 for what it lacks.
  int scalesAt = 0, zerosAt = 0, factorAt = 0;
  /// The second is 2^31 over the runs of a span, which divides exactly for any row that fits the
  /// staging memory. It is 0 if the matrix is not quantised.
  uint32_t offsetRuns = 0, perSpan = 0;
  uint32_t middle = 0;
  /// Whether the codes in 16 aligned bytes share their scale.
  bool isCoarse = false;
};

/// blockIdx.y is the matrix.
struct Product {
  Slotted in;
  Stack weight;
  Groups groups;
  const std::byte *bias;
  Slotted out;

  __device__ static int matrix() { return static_cast<int>(blockIdx.y); }
  __device__ int count() const { return groups.counts ? groups.counts[matrix()] : groups.capacity; }

  /// Where the columns of the matrix's assignment number `index` start.
  template <typename T>
  __device__ T *startOf(const Slotted &side, int index) const {
    int at = groups.counts ? groups.assignments[int64_t{matrix()} * groups.capacity + index]
                           : index * groups.slots + matrix();
    return rowOf<T>(side.view, at / groups.slots) + at % groups.slots * side.slotStride;
  }

  template <typename T>
  __device__ void write(int index, int feature, float value) const {
    if (index >= count() || feature >= weight.rows)
      return;
    if (out.view.type == DType::F32)
      writeAs<float>(index, feature, value);
    else
      writeAs<T>(index, feature, value);
  }

  template <typename T>
  __device__ void writeAs(int index, int feature, float value) const {
    value += bias ? widen(reinterpret_cast<const T *>(bias)[feature]) : 0;
    startOf<T>(out, index)[feature] = narrow<T>(value);
  }
};

/// For 16-bit inputs and a quantised matrix, which it decodes in registers for tensor cores.
void launchCodes(const Product &op, int64_t matrices, const Context &context);

} // namespace kerf::runtime::cuda
