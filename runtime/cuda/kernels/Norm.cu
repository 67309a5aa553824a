#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {
namespace {

/// One block for each `size` columns of a row.
template <typename T, int V>
__global__ void __launch_bounds__(1024) norm(Norm op, int groups) {
  int64_t row = blockIdx.x / groups, start = blockIdx.x % groups * op.size;
  int size = static_cast<int>(op.size), own = threadIndex() * V, stride = threadCount() * V;
  auto parameter = [&](const std::byte *vector, int column) {
    return vector && column < size ? load<V>(reinterpret_cast<const T *>(vector) + column)
                                   : Floats<V>{};
  };
  // A stored weight never changes, so it can be on its way while the kernel before still runs.
  Floats<V> firstWeight = parameter(op.isWeightStored ? op.weight : nullptr, own);
  ptx::awaitPredecessor();
  if (!op.isWeightStored)
    firstWeight = parameter(op.weight, own);

  auto read = [&](int column) {
    Floats<V> values = load<V>(rowOf<T>(op.in, row) + start + column);
    if (op.residual.data) {
      Floats<V> residual = load<V>(rowOf<T>(op.residual, row) + start + column);
#pragma unroll
      for (int i = 0; i < V; ++i)
        values.at[i] = widen(narrow<T>(values.at[i] + residual.at[i]));
    }
    return values;
  };
  // Most rows have one vector for each thread, which then stays in registers.
  Floats<V> first = own < size ? read(own) : Floats<V>{};
  auto meanOf = [&](auto term) {
    float total = 0;
    for (int column = own; column < size; column += stride) {
      Floats<V> values = column == own ? first : read(column);
#pragma unroll
      for (float value : values.at)
        total += term(value);
    }
    return reduceBlock(total, Sum()) / static_cast<float>(size);
  };
  float mean = op.centered ? meanOf([](float x) { return x; }) : 0;
  float variance = op.squares.data
                       ? *rowOf<float>(op.squares, row) / static_cast<float>(op.squaresSize)
                       : meanOf([&](float x) { return (x - mean) * (x - mean); });
  float scale = rsqrtf(variance + op.epsilon), offset = !op.weight || op.plusOne;

  for (int column = own; column < size; column += stride) {
    Floats<V> values = column == own ? first : read(column);
    Floats<V> weight = column == own ? firstWeight : parameter(op.weight, column);
    Floats<V> bias = parameter(op.bias, column);
    if (op.residual.data)
      store(values, rowOf<T>(op.sum, row) + start + column);
#pragma unroll
    for (int i = 0; i < V; ++i)
      values.at[i] = (values.at[i] - mean) * scale * (weight.at[i] + offset) + bias.at[i];
    store(values, rowOf<T>(op.out, row) + start + column);
  }
}

/// One block for each row.
template <typename T, int V>
__global__ void __launch_bounds__(1024) sumSquares(SumSquares op) {
  ptx::awaitPredecessor();
  float total = 0;
  for (int column = threadIndex() * V; column < op.in.width; column += threadCount() * V) {
    Floats<V> values = load<V>(rowOf<T>(op.in, blockIdx.x) + column);
#pragma unroll
    for (float value : values.at)
      total += value * value;
  }
  total = reduceBlock(total, Sum());
  if (threadIndex() == 0)
    *rowOf<float>(op.out, blockIdx.x) = total;
}

} // namespace

bool kernelsAwaitPredecessors() {
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, sumSquares<float, 1>), "cudaFuncGetAttributes");
  return built.ptxVersion >= 90;
}

void launch(const SumSquares &kernel, const StepView &step, const Context &context) {
  const View &in = kernel.in;
  dispatch(in.type, isAligned(in.type, {in}), [&](auto element, auto v) {
    start(sumSquares<decltype(element), v>, gridOf(in.rows(step)), threadsFor(in.width / v, 1024),
          0, context, kernel);
  });
}

void launch(const Norm &kernel, const StepView &step, const Context &context) {
  const View &out = kernel.out;
  auto groups = static_cast<int>(out.width / kernel.size);
  bool aligned = isAligned(out.type, {kernel.in, kernel.residual, kernel.sum, out}, {kernel.size});
  dispatch(out.type, aligned && !context.isReproducible, [&](auto element, auto v) {
    start(norm<decltype(element), v>, gridOf(out.rows(step) * groups),
          threadsFor(kernel.size / v, 1024), 0, context, kernel, groups);
  });
}

} // namespace kerf::runtime::cuda
