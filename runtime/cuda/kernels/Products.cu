// Matmuls with expert weights or a quantised matrix. Few rows are bound by reading the weights,
// and get a warp for each output feature. Many get tiles in shared memory, and tensor cores.
#include "cuda/kernels/Products.cuh"

#include "support/Half.h"

namespace kerf::runtime::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
/// Columns that a thread takes at once.
constexpr int kRun = 8;
constexpr int kWarpRows = 4;
constexpr int kTile = 64, kTileDepth = 32;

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

/// A Matrix, with the sizes that its accessors would work out on the host.
struct Stack {
  explicit Stack(const Matrix &matrix)
      : data(matrix.data), scales(matrix.scales.data), stride(strideOf(matrix)),
        rowsEach(paddedRows(matrix)), scalesInRow(matrix.scalesInRow()),
        rows(static_cast<int>(matrix.rows)), columns(static_cast<int>(matrix.columns)),
        span(static_cast<unsigned>(matrix.scales.span)),
        offset(static_cast<unsigned>(matrix.scales.offset)) {}

  /// kRun values from a multiple of kRun on, and zeros outside the matrix.
  template <typename T>
  __device__ Floats<kRun> read(int index, int row, int column) const {
    int64_t at = index * rowsEach + row;
    int count = columns - column;
    if (row >= rows || count <= 0)
      return {};
    if (span == 0)
      return loadRun(reinterpret_cast<const T *>(data) + at * stride + column, count);
    uint64_t codes = *reinterpret_cast<const uint64_t *>(data + at * stride + column);
    unsigned place = column + offset, within = place % span;
    const float *scale = scales + at * scalesInRow + place / span;
    float factor = *scale * kE4m3OverF16;
    Floats<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i, ++within) {
      if (within == span && i < count) {
        factor = *++scale * kE4m3OverF16;
        within = 0;
      }
      auto code = static_cast<unsigned>(codes >> (8 * i));
      auto half = static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7);
      values.at[i] = i < count ? ptx::f16ToFloat(half) * factor : 0;
    }
    return values;
  }

  const std::byte *data;
  const float *scales;
  int64_t stride, rowsEach, scalesInRow;
  int rows, columns;
  unsigned span, offset;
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

template <typename T>
__global__ void __launch_bounds__(kThreads) multiplyByWarps(Product op) {
  ptx::awaitPredecessor();
  int lane = threadIndex() % kWarp;
  int feature = static_cast<int>(blockIdx.x) * kWarps + threadIndex() / kWarp;
  for (int first = 0, count = op.count(); first < count; first += kWarpRows) {
    const T *inputs[kWarpRows];
    float sums[kWarpRows] = {};
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row)
      inputs[row] = op.startOf<T>(op.in, min(first + row, count - 1));
#pragma unroll 2
    for (int column = lane * kRun; column < op.weight.columns; column += kWarp * kRun) {
      Floats<kRun> weights = op.weight.read<T>(op.matrix(), feature, column);
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        if (first + row >= count)
          continue;
        Floats<kRun> values = loadRun(inputs[row] + column, op.weight.columns - column);
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums[row] += weights.at[i] * values.at[i];
      }
    }
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row)
      if (first + row < count)
        if (float sum = reduceWarp(sums[row], Sum()); lane == 0)
          op.write<T>(first + row, feature, sum);
  }
}

/// kTile assignments by kTile features. Each warp has 16 assignments, and holds their sums as a
/// tensor core does: for each 8 features, a thread has two, in two rows that are 8 apart.
template <typename T>
class Tile {
public:
  /// 16 more bytes a row put the eight rows that ldmatrix reads in different banks.
  static constexpr int kPitch = kTileDepth + 16 / sizeof(T);
  static constexpr size_t kSharedBytes = 2 * sizeof(T) * kTile * kPitch;

  __device__ Tile(const Product &op, int first)
      : op(op), first(first), count(op.count() - first),
        inputs(static_cast<T *>(ptx::dynamicShared())), weights(inputs + kTile * kPitch) {}

  __device__ void run() {
    for (int column = 0; column < op.weight.columns; column += kTileDepth) {
      __syncthreads();
      fetch(column);
      __syncthreads();
      if (firstRow() < count)
        multiply();
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i)
      op.write<T>(first + rowOfSum(i), firstFeature() + featureOfSum(i), sums[i / 4][i % 4]);
  }

private:
  __device__ static int lane() { return threadIndex() % kWarp; }
  __device__ static int firstRow() { return threadIndex() / kWarp * 16; }
  __device__ static int firstFeature() { return static_cast<int>(blockIdx.x) * kTile; }
  __device__ static int rowOfSum(int i) { return firstRow() + lane() / 4 + i % 4 / 2 * 8; }
  __device__ static int featureOfSum(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

  __device__ void fetch(int firstColumn) {
    constexpr int kRuns = kTileDepth / kRun;
    int place = threadIndex() % kRuns * kRun, column = firstColumn + place;
#pragma unroll
    for (int row = threadIndex() / kRuns; row < kTile; row += kThreads / kRuns) {
      storeRun(row < count
                   ? loadRun(op.startOf<T>(op.in, first + row) + column, op.weight.columns - column)
                   : Floats<kRun>{},
               inputs + row * kPitch + place);
      storeRun(op.weight.read<T>(op.matrix(), firstFeature() + row, column),
               weights + row * kPitch + place);
    }
  }

  __device__ void multiply() {
    if constexpr (std::is_same_v<T, float>) { // Tensor cores would drop bits of f32.
      for (int column = 0; column < kTileDepth; column += 4) {
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i) {
          if (rowOfSum(i) >= count)
            continue;
          Floats<4> left = load<4>(inputs + rowOfSum(i) * kPitch + column);
          Floats<4> right = load<4>(weights + featureOfSum(i) * kPitch + column);
#pragma unroll
          for (int step = 0; step < 4; ++step)
            sums[i / 4][i % 4] += left.at[step] * right.at[step];
        }
      }
    } else {
#pragma unroll
      for (int column = 0; column < kTileDepth; column += 16) {
        uint32_t left[4], right[4];
        ptx::loadMatrices<false>(left, inputs + (firstRow() + lane() % 16) * kPitch + column +
                                           lane() / 16 * 8);
#pragma unroll
        for (int feature = 0; feature < kTile; feature += 16) {
          ptx::loadMatrices<false>(right, weights +
                                              (feature + lane() % 8 + lane() / 16 * 8) * kPitch +
                                              column + lane() / 8 % 2 * 8);
          ptx::multiplyAdd<std::is_same_v<T, Bf16>>(sums[feature / 8], left, right[0], right[1]);
          ptx::multiplyAdd<std::is_same_v<T, Bf16>>(sums[feature / 8 + 1], left, right[2],
                                                    right[3]);
        }
      }
    }
  }

  const Product &op;
  int first, count;
  T *inputs, *weights;
  float sums[kTile / 8][4] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) multiplyByTiles(Product op) {
  ptx::awaitPredecessor();
  for (int first = 0; first < op.count(); first += kTile)
    Tile<T>(op, first).run();
}

/// One block for each row.
template <typename T>
__global__ void decodeRows(Stack from, int firstRow, View to) {
  ptx::awaitPredecessor();
  for (int column = threadIndex() * kRun; column < to.width; column += threadCount() * kRun)
    storeRun(from.read<T>(0, firstRow + static_cast<int>(blockIdx.x), column),
             rowOf<T>(to, blockIdx.x) + column);
}

void startProduct(const Product &op, int64_t matrices, bool hasFewRows, const Context &context) {
  dispatch(op.in.view.type, false, [&](auto element, auto) {
    using T = decltype(element);
    if (hasFewRows)
      start(multiplyByWarps<T>, gridOf(ceilDiv(op.weight.rows, kWarps), matrices), kThreads, 0,
            context, op);
    else
      start(multiplyByTiles<T>, gridOf(ceilDiv(op.weight.rows, kTile), matrices), kThreads,
            Tile<T>::kSharedBytes, context, op);
  });
}

} // namespace

void launchGrouped(const Slotted &in, const Matrix &stack, const Groups &groups, const Slotted &out,
                   const Context &context) {
  // What counts is the rows that an expert gets, on average.
  bool hasFewRows = groups.capacity <= kFewRows ||
                    int64_t{groups.capacity} * groups.slots <= stack.count * kWarpRows / 2;
  startProduct({in, Stack(stack), groups, nullptr, out}, stack.count, hasFewRows, context);
}

void launchFewRows(const Linear &kernel, int64_t rows, const Context &context) {
  startProduct({{kernel.in},
                Stack(kernel.weight),
                {.capacity = static_cast<int>(rows)},
                kernel.bias,
                {kernel.out}},
               1, true, context);
}

void launchDecode(const Matrix &from, int64_t firstRow, const Matrix &to, const Context &context) {
  dispatch(to.type, false, [&](auto element, auto) {
    start(decodeRows<decltype(element)>, gridOf(paddedRows(to)),
          threadsFor(ceilDiv(to.columns, kRun), 256), 0, context, Stack(from),
          static_cast<int>(firstRow), View{to.data, strideOf(to), to.columns});
  });
}

} // namespace kerf::runtime::cuda
