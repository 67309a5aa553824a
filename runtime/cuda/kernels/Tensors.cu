// The tensor kernels: a thread for each place, or a warp where the work on one is long.
#include "cuda/kernels/Common.cuh"
#include "hal/Matmul.h"
#include "hal/Portable.h"

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMaxBlocks = 1 << 20;
/// Keeps a warp's totals under the 48 KiB of shared memory that need no permission.
constexpr int64_t kMaxWidth = 8192;

template <typename AnyKernel>
__global__ void __launch_bounds__(kThreads, 1) atEachPlace(AnyKernel op, int64_t count) {
  ptx::awaitPredecessor();
  for (int64_t number = int64_t{blockIdx.x} * threadCount() + threadIndex(); number < count;
       number += int64_t{gridDim.x} * threadCount())
    portable::run<Memory>(op, portable::Place(op.extents, number), 1);
}

/// A thread's values are in shared memory, since registers cannot be indexed by a variable.
__global__ void __launch_bounds__(kThreads, 1) evaluate(Formula op, int64_t count) {
  ptx::awaitPredecessor();
  __shared__ float values[kMaxFormulaInputs + kMaxFormulaSteps][kThreads];
  int thread = threadIndex();
  for (int64_t number = int64_t{blockIdx.x} * threadCount() + thread; number < count;
       number += int64_t{gridDim.x} * threadCount()) {
    portable::Place place(op.extents, number);
    for (int index = 0; index < op.inputs; ++index)
      values[index][thread] =
          portable::read<float, Memory>(op.in[index], place.offsetIn(op.in[index]));
    for (int index = 0; index < op.count; ++index) {
      const uint8_t *operands = op.steps[index].operands;
      float x[] = {values[operands[0]][thread], values[operands[1]][thread],
                   values[operands[2]][thread]};
      values[op.inputs + index][thread] = portable::apply(op.steps[index].function, x, {});
    }
    portable::write<Memory>(op.out, place.offsetIn(op.out),
                            values[op.inputs + op.count - 1][thread]);
  }
}

/// For a sum, a mean or a softmax of floats.
__global__ void __launch_bounds__(kWarp, 1) scanByWarp(Scan op, int64_t count) {
  ptx::awaitPredecessor();
  bool isSoftmax = op.kind == Scan::Kind::Softmax;
  for (int64_t number = blockIdx.x; number < count; number += gridDim.x) {
    portable::Place place(op.extents, number);
    int64_t from = place.offsetIn(op.in), to = place.offsetIn(op.out);
    auto at = [&](int64_t step) {
      return portable::read<float, Memory>(op.in, from + step * op.inStep);
    };
    float peak = -INFINITY, sum = 0;
    for (int64_t step = threadIndex(); step < op.length && isSoftmax; step += kWarp)
      peak = fmaxf(peak, at(step));
    peak = reduceWarp(peak, Max());
    for (int64_t step = threadIndex(); step < op.length; step += kWarp)
      sum += isSoftmax ? expf(at(step) - peak) : at(step);
    sum = reduceWarp(sum, Sum());
    for (int64_t step = threadIndex(); step < op.length && isSoftmax; step += kWarp)
      portable::write<Memory>(op.out, to + step * op.outStep, expf(at(step) - peak) / sum);
    if (!isSoftmax && threadIndex() == 0)
      portable::write<Memory>(
          op.out, to, op.kind == Scan::Kind::Mean ? sum / static_cast<float>(op.length) : sum);
  }
}

__global__ void __launch_bounds__(kWarp, 1) findLargest(TopK op, int64_t count) {
  ptx::awaitPredecessor();
  for (int64_t number = blockIdx.x; number < count; number += gridDim.x) {
    portable::Place place(op.extents, number);
    portable::Candidate best;
    for (int64_t taken = 0; taken < op.count; ++taken) {
      best = portable::nextBest<Memory>(op, place.offsetIn(op.in), best, threadIndex(), kWarp);
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        portable::Candidate other{__shfl_xor_sync(kAllLanes, best.value, distance),
                                  __shfl_xor_sync(kAllLanes, best.index, distance)};
        best = other.precedes(best) ? other : best;
      }
      if (threadIndex() == 0)
        portable::write<Memory>(op.out, place.offsetIn(op.out) + taken * op.outStep,
                                int64_t{best.index});
    }
  }
}

/// Each lane scores one of 32 keys, then sums some of the features, with a running softmax.
template <typename T>
__global__ void __launch_bounds__(kWarp, 1) attendDensely(DenseAttention op, int64_t count) {
  ptx::awaitPredecessor();
  __shared__ float weights[kWarp];
  auto *totals = static_cast<float *>(ptx::dynamicShared());
  int lane = threadIndex();
  for (int64_t number = blockIdx.x; number < count; number += gridDim.x) {
    portable::Query own(op, portable::Place(op.extents, number));
    const T *query = reinterpret_cast<const T *>(op.query.data) + own.query;
    const T *keys = reinterpret_cast<const T *>(op.key.data) + own.key;
    const T *values = reinterpret_cast<const T *>(op.value.data) + own.value;
    float peak = -INFINITY, expSum = 0;
    for (int64_t feature = lane; feature < op.width; feature += kWarp)
      totals[feature] = 0;
    for (int64_t first = 0; first < own.keys; first += kWarp) {
      float score = -INFINITY;
      if (first + lane < own.keys) {
        float product = 0;
        for (int64_t feature = 0; feature < op.size; ++feature)
          product += widen(query[feature]) * widen(keys[(first + lane) * op.keyStep + feature]);
        product *= op.scale;
        if (op.softCap != 0)
          product = op.softCap * tanhf(product / op.softCap);
        score = (own.keeps<Memory>(op, first + lane) ? product : op.maskedScore) +
                own.biasAt<Memory>(op, first + lane);
      }
      float before = peak;
      peak = reduceWarp(fmaxf(peak, score), Max());
      float shift = peak == -INFINITY ? 0 : peak, decay = expf(before - shift);
      __syncwarp(); // The last weights may still be in use.
      weights[lane] = expf(score - shift);
      expSum = expSum * decay + reduceWarp(weights[lane], Sum());
      __syncwarp();
      for (int64_t feature = lane; feature < op.width; feature += kWarp) {
        float total = totals[feature] * decay;
        for (int key = 0; key < kWarp && first + key < own.keys; ++key)
          total += weights[key] * widen(values[(first + key) * op.valueStep + feature]);
        totals[feature] = total;
      }
    }
    for (int64_t feature = lane; feature < op.width; feature += kWarp)
      reinterpret_cast<T *>(op.out.data)[own.out + feature] =
          narrow<T>(expSum == 0 ? 0 : totals[feature] / expSum);
  }
}

constexpr int kSide = kWarp, kTileDepth = 32, kThreadRows = kSide * kSide / kThreads;
using Square = float[kTileDepth][kSide + 1];

/// Neighbouring threads read along whichever side is contiguous. Zeros lie outside the matrix.
__device__ void fetchSquare(Square &to, const Strided &from, int64_t start, int64_t stride,
                            int64_t count, int64_t step, int64_t depth) {
  for (int item = threadIndex(); item < kSide * kTileDepth; item += kThreads) {
    int at = step == 1 ? item % kTileDepth : item / kSide,
        index = step == 1 ? item / kTileDepth : item % kSide;
    to[at][index] = index < count && at < depth
                        ? portable::read<float, Memory>(from, start + index * stride + at * step)
                        : 0;
  }
}

/// A block computes squares of the result, and a thread part of one column.
__global__ void __launch_bounds__(kThreads, 1) multiplySquares(Matmul op, int64_t count) {
  ptx::awaitPredecessor();
  __shared__ Square left, right;
  const Dot &dot = op.dot;
  int64_t across = (op.columns + kSide - 1) / kSide, down = (op.rows + kSide - 1) / kSide;
  int ownColumn = threadIndex() % kSide, ownRow = threadIndex() / kSide * kThreadRows;
  for (int64_t number = blockIdx.x; number < count; number += gridDim.x) {
    portable::Place place(dot.extents, number / (down * across));
    int64_t row = number / across % down * kSide, column = number % across * kSide;
    float sums[kThreadRows] = {};
    for (int64_t first = 0; first < dot.depth; first += kTileDepth) {
      __syncthreads();
      fetchSquare(left, dot.left,
                  place.offsetIn(dot.left) + row * op.leftRow + first * dot.leftStep, op.leftRow,
                  op.rows - row, dot.leftStep, dot.depth - first);
      fetchSquare(right, dot.right,
                  place.offsetIn(dot.right) + column * op.rightColumn + first * dot.rightStep,
                  op.rightColumn, op.columns - column, dot.rightStep, dot.depth - first);
      __syncthreads();
      for (int at = 0; at < kTileDepth && at < dot.depth - first && row + ownRow < op.rows &&
                       column + ownColumn < op.columns;
           ++at)
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i)
          sums[i] += left[at][ownRow + i] * right[at][ownColumn];
    }
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      if (row + ownRow + i < op.rows && column + ownColumn < op.columns)
        portable::write<Memory>(dot.out,
                                place.offsetIn(dot.out) + (row + ownRow + i) * op.outRow +
                                    (column + ownColumn) * op.outColumn,
                                sums[i]);
  }
}

/// `lanes` threads take one place.
template <typename AnyKernel>
void startAtPlaces(void (*entry)(AnyKernel, int64_t), const AnyKernel &kernel, int lanes,
                   const Context &context) {
  int64_t count = kernel.extents.count(), inBlock = lanes == 1 ? kThreads : 1;
  start(entry, gridOf(std::min(ceilDiv(count, inBlock), kMaxBlocks)),
        threadsFor(count, inBlock * lanes), 0, context, kernel, count);
}

template <typename AnyKernel>
void startKernel(const AnyKernel &kernel, const Context &context) {
  startAtPlaces(atEachPlace<AnyKernel>, kernel, 1, context);
}

void startKernel(const Formula &kernel, const Context &context) {
  startAtPlaces(evaluate, kernel, 1, context);
}

void startKernel(const Dot &kernel, const Context &context) {
  std::optional<Matmul> matmul = Matmul::of(kernel);
  if (!matmul) {
    startAtPlaces(atEachPlace<Dot>, kernel, 1, context);
    return;
  }
  int64_t count =
      matmul->dot.extents.count() * ceilDiv(matmul->rows, kSide) * ceilDiv(matmul->columns, kSide);
  start(multiplySquares, gridOf(std::min(count, kMaxBlocks)), kThreads, 0, context, *matmul, count);
}

void startKernel(const TopK &kernel, const Context &context) {
  startAtPlaces(findLargest, kernel, kWarp, context);
}

void startKernel(const Scan &kernel, const Context &context) {
  bool suitsWarp = kernel.length >= kWarp && isFloat(kernel.out.type) &&
                   (kernel.kind <= Scan::Kind::Mean || kernel.kind == Scan::Kind::Softmax);
  startAtPlaces(suitsWarp ? scanByWarp : atEachPlace<Scan>, kernel, suitsWarp ? kWarp : 1, context);
}

void startKernel(const DenseAttention &kernel, const Context &context) {
  if (kernel.width > kMaxWidth)
    fail(ErrorCode::InvalidArgument, "the CUDA back end takes values of up to ", kMaxWidth,
         " features a head, not ", kernel.width);
  int64_t count = kernel.extents.count();
  dispatch(static_cast<DType>(kernel.out.type), false, [&](auto element, auto) {
    start(attendDensely<decltype(element)>, gridOf(std::min(count, kMaxBlocks)), kWarp,
          kernel.width * sizeof(float), context, kernel, count);
  });
}

} // namespace

void launch(const TensorKernel &kernel, const Context &context) {
  std::visit([&](const auto &any) { startKernel(any, context); }, kernel);
}

} // namespace kerf::runtime::cuda
