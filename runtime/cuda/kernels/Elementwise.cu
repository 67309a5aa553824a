// Kernels in which a thread reads a few elements of one row and writes as many.
#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 256;

/// Calls `body(row, column)` for every `V`-th column.
template <int V, typename Body>
__device__ inline void forEachVector(int64_t width, const Body &body) {
  ptx::awaitPredecessor();
  for (int64_t column = (int64_t{blockIdx.y} * threadCount() + threadIndex()) * V; column < width;
       column += int64_t{gridDim.y} * threadCount() * V)
    body(int64_t{blockIdx.x}, column);
}

template <typename Entry, typename... Arguments>
void startOver(Entry kernel, int64_t rows, int64_t vectors, const Context &context,
               const Arguments &...arguments) {
  start(kernel, gridOf(rows, std::min<int64_t>(ceilDiv(vectors, kThreads), UINT16_MAX)),
        threadsFor(vectors, kThreads), 0, context, arguments...);
}

/// The 16-bit types hide the error of the fast exponential and division; f32 would show it.
template <typename T>
__device__ inline float sigmoid(float x) {
  return sizeof(T) == 2 ? __fdividef(1, 1 + __expf(-x)) : 1 / (1 + expf(-x));
}

template <typename T, Function Kind>
__device__ inline float apply(float x) {
  switch (Kind) {
  case Function::Identity:
    break;
  case Function::Silu:
    return x * sigmoid<T>(x);
  case Function::Gelu:
    return 0.5F * x * erfcf(-0.70710678F * x);
  case Function::GeluTanh: // (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * sigmoid<T>(x * (1.5957691216F + 0.0713548163F * x * x));
  case Function::Relu:
    return x < 0 ? 0 : x;
  case Function::Tanh:
    return tanhf(x);
  case Function::Sigmoid:
    return sigmoid<T>(x);
  }
  return x;
}

/// Branches on the function once for a vector, not once for each element.
template <typename T, int V, int Kind = static_cast<int>(Function::Sigmoid)>
__device__ inline void applyAll(const Elementwise &op, Floats<V> &values) {
  if constexpr (Kind > 0) {
    if (static_cast<int>(op.function) != Kind) {
      applyAll<T, V, Kind - 1>(op, values);
      return;
    }
  }
#pragma unroll
  for (float &value : values.at)
    value = apply<T, static_cast<Function>(Kind)>(value * op.scale);
}

template <typename T, int V>
__global__ void elementwise(Elementwise op) {
  forEachVector<V>(op.out.width, [&](int64_t row, int64_t column) {
    Floats<V> values = load<V>(rowOf<T>(op.in, row) + column), other{};
    if (op.combine != Combine::None)
      other = load<V>(rowOf<T>(op.other, row) +
                      (column < op.other.width ? column : column % op.other.width));
    applyAll<T>(op, values);
#pragma unroll
    for (int i = 0; i < V; ++i)
      values.at[i] =
          op.combine == Combine::Mul ? values.at[i] * other.at[i] : values.at[i] + other.at[i];
    store(values, rowOf<T>(op.out, row) + column);
  });
}

template <typename T, int V>
__global__ void mergeAttention(AttentionMerge op) {
  forEachVector<V>(op.out.width, [&](int64_t row, int64_t column) {
    int size = static_cast<int>(op.headSize), heads = static_cast<int>(op.out.width) / size;
    const float *logSumExps = rowOf<float>(op.logSumExps, row) + static_cast<int>(column) / size;
    float own = logSumExps[int64_t{op.contextShard.index} * heads];
    float all = op.sinks.data
                    ? expf(rowOf<float>(op.sinks, row)[static_cast<int>(column) / size] - own)
                    : 0;
    for (int64_t contextShard = 0; contextShard < op.contextShard.count; ++contextShard)
      all += expf(logSumExps[contextShard * heads] - own);
    Floats<V> values = load<V>(rowOf<T>(op.in, row) + column);
#pragma unroll
    for (float &value : values.at)
      value = own == -INFINITY ? 0 : value / all;
    store(values, rowOf<T>(op.out, row) + column);
  });
}

/// Row r of `out` is row `rows[r] - firstRow` of `in`, or zeros if `in` has no such row. Without
/// `rows` it is row r.
template <typename T, int V, typename Index>
__global__ void gatherRows(View in, int64_t inRows, const Index *rows, int64_t firstRow, View out) {
  forEachVector<V>(out.width, [&](int64_t row, int64_t column) {
    int64_t source = !rows ? row : rows[row] < firstRow ? -1 : rows[row] - firstRow;
    bool exists = source >= 0 && source < inRows;
    store(exists ? load<V>(rowOf<T>(in, source) + column) : Floats<V>{},
          rowOf<T>(out, row) + column);
  });
}

template <typename Index = int32_t>
void startGather(const View &in, int64_t inRows, const std::type_identity_t<Index> *rows,
                 int64_t firstRow, const View &out, const StepView &step, const Context &context) {
  dispatch(out.type, isAligned(out.type, {in, out}), [&](auto element, auto v) {
    startOver(gatherRows<decltype(element), v, Index>, out.rows(step), out.width / v, context, in,
              inRows, rows, firstRow, out);
  });
}

template <typename T, int V>
__global__ void sum(View terms, int count, View out) {
  forEachVector<V>(out.width, [&](int64_t, int64_t column) {
    Floats<V> total{};
    for (int term = 0; term < count; ++term) {
      Floats<V> values = load<V>(rowOf<T>(terms, term) + column);
#pragma unroll
      for (int i = 0; i < V; ++i)
        total.at[i] += values.at[i];
    }
    store(total, rowOf<T>(out, 0) + column);
  });
}

__global__ void prefetchLines(const std::byte *first, int64_t lines) {
  if (int64_t line = int64_t{blockIdx.x} * threadCount() + threadIndex(); line < lines)
    ptx::prefetch(first + line * kLineBytes);
  ptx::awaitPredecessor(); // The next kernel waits only for this one.
}

} // namespace

void launch(const Elementwise &kernel, const StepView &step, const Context &context) {
  const View &out = kernel.out;
  dispatch(out.type, isAligned(out.type, {kernel.in, kernel.other, out}) && !context.isReproducible,
           [&](auto element, auto v) {
             startOver(elementwise<decltype(element), v>, out.rows(step), out.width / v, context,
                       kernel);
           });
}

void launch(const Embed &kernel, const StepView &step, const Context &context) {
  const Matrix &table = kernel.table;
  View rows{table.data, strideOf(table), table.columns};
  if (kernel.ids)
    startGather<int64_t>(rows, table.rows, kernel.ids, kernel.firstRow, kernel.out, step, context);
  else
    startGather(rows, table.rows, kernel.byPosition ? step.positions : step.tokens, kernel.firstRow,
                kernel.out, step, context);
}

void launch(const Copy &kernel, const StepView &step, const Context &context) {
  const int32_t *rows = kernel.out.outputs && !kernel.in.outputs ? step.outputRows : kernel.rows;
  startGather(kernel.in, INT32_MAX, rows, 0, kernel.out, step, context);
}

void launch(const AttentionMerge &kernel, const StepView &step, const Context &context) {
  const View &out = kernel.out;
  dispatch(out.type, isAligned(out.type, {kernel.in, out}, {kernel.headSize}),
           [&](auto element, auto v) {
             startOver(mergeAttention<decltype(element), v>, out.rows(step), out.width / v, context,
                       kernel);
           });
}

void launchEmptyLinear(const Linear &kernel, const StepView &step, const Context &context) {
  startGather({const_cast<std::byte *>(kernel.bias), 0, kernel.out.width},
              kernel.bias ? kernel.out.rows(step) : 0, nullptr, 0, kernel.out, step, context);
}

void launchPrefetch(const std::byte *first, int64_t bytes, const Context &context) {
  constexpr int kThreads = 256;
  if (int64_t lines = bytes / kLineBytes; lines > 0)
    start(prefetchLines, gridOf(ceilDiv(lines, kThreads)), kThreads, 0, context, first, lines);
}

void launchSum(const std::byte *in, int terms, int64_t pitch, int64_t count, DType type,
               std::byte *out, const Context &context) {
  View from{const_cast<std::byte *>(in), pitch, count}, to{out, 0, count};
  dispatch(type, isAligned(type, {from, to}), [&](auto element, auto v) {
    startOver(sum<decltype(element), v>, 1, count / v, context, from, terms, to);
  });
}

} // namespace kerf::runtime::cuda
