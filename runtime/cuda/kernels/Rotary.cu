// Rotary encoding, alone and on the way into the cache. One block takes one token.
#include "cuda/kernels/Attention.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 512;

/// Moves heads `V` features at a time. A rotating item takes `V` pairs.
template <typename T, int V>
class HeadMover {
public:
  /// The whole block constructs it.
  __device__ HeadMover(const Rotation &rotation, const StepView &step, int64_t headSize)
      : pairs(rotation.pairs), size(static_cast<int>(headSize)),
        isInterleaved(rotation.isInterleaved), cosines(static_cast<float *>(ptx::dynamicShared())),
        sines(cosines + pairs) {
    auto position = static_cast<float>(step.positions[blockIdx.x]);
    int first = step.lengths[blockIdx.x] > rotation.longAfter ? pairs : 0;
    for (int i = threadIndex(); i < pairs; i += threadCount()) {
      // sincosf would reduce a large angle slowly, through local memory.
      double halfTurns = (position * rotation.frequencies[first + i]) * M_1_PI;
      float sine = 0, cosine = 0;
      sincospif(static_cast<float>(halfTurns - 2 * rint(halfTurns / 2)), &sine, &cosine);
      cosines[i] = cosine * rotation.scale;
      sines[i] = sine * rotation.scale;
    }
    __syncthreads();
  }

  __device__ int itemsInHead() const { return (size - pairs) / V; }

  __device__ void move(const T *in, T *out, int item) const {
    int feature = item * V;
    if (feature >= pairs) {
      store(load<V>(in + pairs + feature), out + pairs + feature);
      return;
    }
    if (isInterleaved) {
      moveNeighbours(in + 2 * feature, out + 2 * feature, feature);
      return;
    }
    Floats<V> x = load<V>(in + feature), y = load<V>(in + pairs + feature);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float cosine = cosines[feature + i], sine = sines[feature + i], old = x.at[i];
      x.at[i] = old * cosine - y.at[i] * sine;
      y.at[i] = y.at[i] * cosine + old * sine;
    }
    store(x, out + feature);
    store(y, out + pairs + feature);
  }

private:
  __device__ void moveNeighbours(const T *in, T *out, int firstPair) const {
    Floats<V> parts[] = {load<V>(in), load<V>(in + V)};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float &x = parts[2 * i / V].at[2 * i % V], &y = parts[(2 * i + 1) / V].at[(2 * i + 1) % V];
      float cosine = cosines[firstPair + i], sine = sines[firstPair + i], old = x;
      x = old * cosine - y * sine;
      y = y * cosine + old * sine;
    }
    store(parts[0], out);
    store(parts[1], out + V);
  }

  int pairs, size;
  bool isInterleaved;
  float *cosines, *sines;
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads) rotary(Rotary op, StepView step, int heads) {
  ptx::awaitPredecessor();
  HeadMover<T, V> mover(op.rotation, step, op.headSize);
  for (int item = threadIndex(); item < heads * mover.itemsInHead(); item += threadCount()) {
    int64_t column = item / mover.itemsInHead() * op.headSize;
    mover.move(rowOf<T>(op.in, blockIdx.x) + column, rowOf<T>(op.out, blockIdx.x) + column,
               item % mover.itemsInHead());
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    append(Attention op, StepView step, int heads, int kvHeads) {
  // A step's arrays are uploaded before its first kernel, so the angles need not wait.
  int row = static_cast<int>(blockIdx.x), position = step.positions[row] / op.contextShard.count;
  Cache<T> cache(op, step, row);
  T *keys = cache.key(0, position), *values = cache.value(0, position);
  HeadMover<T, V> mover(op.rotation, step, op.headSize);
  ptx::awaitPredecessor();
  int rotated = (heads + kvHeads) * mover.itemsInHead();
  for (int item = threadIndex(); item < rotated + cache.valueElements / kPageTokens / V;
       item += threadCount()) {
    if (int column = (item - rotated) * V; column >= 0) {
      store(load<V>(rowOf<T>(op.value, row) + column),
            values + column / cache.valueSize * op.valueSize * kPageTokens +
                column % cache.valueSize);
      continue;
    }
    int head = item / mover.itemsInHead(), kvHead = head - heads;
    const T *in = kvHead < 0 ? rowOf<T>(op.query, row) + head * op.headSize
                             : rowOf<T>(op.key, row) + kvHead * op.headSize;
    T *out = kvHead < 0 ? rowOf<T>(op.out, row) + head * op.headSize
                        : keys + kvHead * op.headSize * kPageTokens;
    mover.move(in, out, item % mover.itemsInHead());
  }
}

size_t tableBytes(const Rotation &rotation) { return 2 * sizeof(float) * rotation.pairs; }

} // namespace

void launch(const Rotary &kernel, const StepView &step, const Context &context) {
  const View &out = kernel.out;
  bool aligned = isAligned(out.type, {kernel.in, out}, {kernel.headSize, kernel.rotation.pairs});
  dispatch(out.type, aligned && !context.isReproducible, [&](auto element, auto v) {
    start(rotary<decltype(element), v>, gridOf(step.rows), threadsFor(out.width / v, kThreads),
          tableBytes(kernel.rotation), context, kernel, step,
          static_cast<int>(out.width / kernel.headSize));
  });
}

void appendToCache(const Attention &kernel, const StepView &step, const Context &context) {
  const View &out = kernel.out;
  auto heads = static_cast<int>(kernel.rotation.pairs ? kernel.heads() : 0),
       kvHeads = static_cast<int>(kernel.kvHeads());
  int64_t elements =
      (heads + kvHeads) * (kernel.headSize - kernel.rotation.pairs) + kernel.value.width;
  bool aligned = isAligned(out.type, {kernel.query, kernel.key, kernel.value, out},
                           {kernel.headSize, kernel.valueSize, kernel.rotation.pairs});
  dispatch(out.type, aligned, [&](auto element, auto v) {
    start(append<decltype(element), v>, gridOf(step.rows), threadsFor(elements / v, kThreads),
          tableBytes(kernel.rotation), context, kernel, step, heads, kvHeads);
  });
}

} // namespace kerf::runtime::cuda
