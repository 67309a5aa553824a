// Matmuls with expert weights or a quantised matrix. Few rows are bound by reading the weights,
// and get a warp for each output feature. Many get tiles in shared memory, and tensor cores.
#include "cuda/kernels/Stack.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpRows = 4;
constexpr int kTile = 64, kTileDepth = 32;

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
    for (int column = lane * kRun; column < op.weight.depth; column += kWarp * kRun) {
      Floats<kRun> weights = op.weight.read<T>(op.matrix(), feature, column);
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        if (first + row >= count)
          continue;
        Floats<kRun> values = op.weight.readInputs(op.matrix(), inputs[row], column);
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
    for (int column = 0; column < op.weight.depth; column += kTileDepth) {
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
                   ? op.weight.readInputs(op.matrix(), op.startOf<T>(op.in, first + row), column)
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
  for (int first = static_cast<int>(blockIdx.z) * kTile; first < op.count();
       first += static_cast<int>(gridDim.z) * kTile)
    Tile<T>(op, first).run();
}

/// One block for each row.
template <typename T>
__global__ void decodeRows(Stack from, int firstRow, View to) {
  ptx::awaitPredecessor();
  T *row = rowOf<T>(to, blockIdx.x);
  for (int position = threadIndex() * kRun; position < from.depth;
       position += threadCount() * kRun) {
    Floats<kRun> values = from.read<T>(0, firstRow + static_cast<int>(blockIdx.x), position);
    if (!from.order) {
      storeRun(values, row + position);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if (int column = from.order[position + i]; column >= 0)
        row[column] = narrow<T>(values.at[i]);
  }
}

void startProduct(const Product &op, int64_t matrices, bool hasFewRows, const Context &context) {
  hasFewRows &= !context.isReproducible;
  if (hasFewRows && op.weight.perSpan > 0 && op.in.view.type != DType::F32) {
    launchCodes(op, matrices, context);
    return;
  }
  // With experts, there are blocks enough without spreading a matrix's rows over several.
  int64_t tiles =
      op.groups.counts ? 1 : std::min<int64_t>(ceilDiv(op.groups.capacity, kTile), UINT16_MAX);
  dispatch(op.in.view.type, false, [&](auto element, auto) {
    using T = decltype(element);
    if (hasFewRows)
      start(multiplyByWarps<T>, gridOf(ceilDiv(op.weight.rows, kWarps), matrices), kThreads, 0,
            context, op);
    else
      start(multiplyByTiles<T>, gridOf(ceilDiv(op.weight.rows, kTile), matrices, tiles), kThreads,
            Tile<T>::kSharedBytes, context, op);
  });
}

} // namespace

void launchGrouped(const Slotted &in, const Matrix &stack, const Groups &groups, const Slotted &out,
                   const Context &context) {
  // What counts is the rows that an expert gets, on average.
  bool hasFewRows = groups.capacity <= fewRowsFor(stack) ||
                    int64_t{groups.capacity} * groups.slots * 4 <= stack.count * fewRowsFor(stack);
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
