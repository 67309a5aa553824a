// Attention's launch sequence, the merge of split keys, and the kernel for what tensor cores
// cannot take: f32, which would lose bits there, odd head sizes, and selected keys that are no
// latent.
#include "cuda/kernels/Attention.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxSplits = kWarp;
constexpr int kMaxHeadSize = 2048;

/// Keeps a block's shared memory under the 48 KiB that needs no permission.
int queriesInBlock(int64_t headSize) { return headSize <= 256 ? kDecodeQueries : 2; }

/// One token's queries of one key/value head, against kThreads keys at a time. Rows below
/// `step.singles` leave partial results; the others have one split, and write to `out`.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads, 1)
    attendPlainly(Attention op, Geometry geometry, StepView step, float *scratch, int firstRow,
                  int capacity) {
  ptx::awaitPredecessor();
  int row = firstRow + static_cast<int>(blockIdx.x), split = static_cast<int>(blockIdx.z);
  int kvHead = static_cast<int>(blockIdx.y) % geometry.kvHeads, thread = threadIndex();
  Run heads = geometry.readersOf(kvHead), keys = geometry.keysOf(step.positions[row], split);
  heads.begin += static_cast<int>(blockIdx.y) / geometry.kvHeads * capacity;
  Cache<T> cache(op, step, row);
  int count = min(heads.size(), capacity), keySize = cache.size, size = cache.valueSize,
      items = count * size;
  if (keys.size() <= 0 && row >= step.singles && thread < count)
    writeLogSumExp(op, row, heads.begin + thread, 0, 0);
  if (count <= 0 || keys.size() <= 0)
    return;

  __shared__ float weights[kDecodeQueries][kThreads];
  __shared__ float peaks[kDecodeQueries], expSums[kDecodeQueries], decays[kDecodeQueries];
  __shared__ const T *values[kThreads];
  auto *queries = static_cast<float *>(ptx::dynamicShared());
  float *totals = queries + count * keySize;
  T *out = rowOf<T>(op.out, row) + heads.begin * op.valueSize;
  for (int item = thread; item < count * keySize; item += kThreads)
    queries[item] = widen(queryOf<T>(op, row, heads.begin)[item]);
  for (int item = thread; item < items; item += kThreads)
    totals[item] = 0;
  if (thread < count) {
    peaks[thread] = -INFINITY;
    expSums[thread] = 0;
  }

  for (; keys.begin < keys.end; keys.begin += kThreads) {
    int present = min(keys.size(), kThreads);
    __syncthreads();
    if (thread < present) {
      int slot = slotOf(op, row, step.positions[row], keys.begin + thread);
      const T *key = cache.key(kvHead, max(slot, 0));
      values[thread] = cache.value(kvHead, max(slot, 0));
      float scores[kDecodeQueries] = {};
      for (int feature = 0; feature < keySize; feature += V) {
        Floats<V> part = load<V>(key + feature);
#pragma unroll
        for (int query = 0; query < kDecodeQueries; ++query)
          for (int i = 0; i < V && query < count; ++i)
            scores[query] += part.at[i] * queries[query * keySize + feature + i];
      }
#pragma unroll
      for (int query = 0; query < kDecodeQueries; ++query)
        weights[query][thread] = op.softCap == 0 ? scores[query] * (op.scale * kLog2E)
                                                 : tanhf(scores[query] * (op.scale / op.softCap)) *
                                                       (op.softCap * kLog2E);
      for (int query = 0; query < count && (op.slopes || geometry.reach); ++query)
        weights[query][thread] +=
            geometry.biasOf(op, row, heads.begin + query, step.positions[row], slot) * kLog2E;
      for (int query = 0; query < count && slot < 0; ++query)
        weights[query][thread] = -INFINITY;
    }
    __syncthreads();
    for (int query = thread / kWarp; query < count; query += kThreads / kWarp) {
      float before = peaks[query], peak = before, expSum = 0;
      for (int key = thread % kWarp; key < present; key += kWarp)
        peak = fmaxf(peak, weights[query][key]);
      peak = reduceWarp(peak, Max());
      float shift = peak == -INFINITY ? 0 : peak; // A selection may have ended.
      for (int key = thread % kWarp; key < present; key += kWarp)
        expSum += weights[query][key] = exp2f(weights[query][key] - shift);
      expSum = reduceWarp(expSum, Sum());
      __syncwarp();
      if (thread % kWarp == 0) {
        decays[query] = exp2f(before - shift);
        expSums[query] = expSums[query] * decays[query] + expSum;
        peaks[query] = peak;
      }
    }
    __syncthreads();
    for (int item = thread * V; item < items; item += kThreads * V) {
      int query = item / size;
      Floats<V> total{};
      for (int key = 0; key < present; ++key) {
        Floats<V> value = load<V>(values[key] + item % size);
#pragma unroll
        for (int i = 0; i < V; ++i)
          total.at[i] += weights[query][key] * value.at[i];
      }
#pragma unroll
      for (int i = 0; i < V; ++i)
        totals[item + i] = totals[item + i] * decays[query] + total.at[i];
    }
  }

  __syncthreads();
  for (int item = thread; item < items; item += kThreads) {
    int query = item / size, feature = item % size;
    if (row >= step.singles) {
      out[item] = narrow<T>(totals[item] / expSums[query]);
      if (feature == 0)
        writeLogSumExp(op, row, heads.begin + query, peaks[query], expSums[query]);
      continue;
    }
    float *partial = geometry.partial(scratch, size, row, heads.begin + query, split);
    partial[feature] = totals[item];
    if (feature == 0) {
      partial[size] = peaks[query];
      partial[size + 1] = expSums[query];
    }
  }
}

/// One block for each query. Each warp works out the splits' weights for itself, a lane for each.
template <typename T>
__global__ void mergeSplits(Attention op, Geometry geometry, StepView step, float *scratch) {
  int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y);
  int position = step.positions[row], size = static_cast<int>(op.valueSize);
  int keys = geometry.keysOf(position).size();
  int used = keys > 0 ? (keys - 1) / geometry.splitLength(position) + 1 : 0;
  int lane = threadIndex() % kWarp;
  auto partial = [&](int split) { return geometry.partial(scratch, size, row, head, split); };
  ptx::awaitPredecessor();

  float peak = lane < used ? partial(lane)[size] : -INFINITY;
  float expSum = lane < used ? partial(lane)[size + 1] : 0;
  float highest = reduceWarp(peak, Max()), weight = lane < used ? exp2f(peak - highest) : 0;
  expSum = reduceWarp(weight * expSum, Sum());
  weight /= expSum;
  if (threadIndex() == 0)
    writeLogSumExp(op, row, head, highest, expSum);
  for (int feature = threadIndex(); feature - lane < size; feature += threadCount()) {
    float total = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split)
      total +=
          __shfl_sync(kAllLanes, weight, split) * (feature < size ? partial(split)[feature] : 0);
    if (feature < size)
      rowOf<T>(op.out, row)[head * op.valueSize + feature] = narrow<T>(total);
  }
}

/// Enough splits to give each multiprocessor two blocks.
Geometry geometryOf(const Attention &kernel, int64_t singles, const Context &context) {
  auto heads = static_cast<int>(kernel.heads()), kvHeads = static_cast<int>(kernel.kvHeads());
  int64_t blocks = singles * (kernel.isLatent ? ceilDiv(heads, kDecodeQueries) : kvHeads);
  int64_t splits = singles ? ceilDiv(2 * int64_t{context.multiprocessors}, blocks) : 1;
  return {heads,
          kvHeads,
          static_cast<int>(kernel.groupSize),
          static_cast<int>(kernel.headOffset),
          static_cast<int>(kernel.window),
          static_cast<int>(std::min<int64_t>(splits, kMaxSplits)),
          kernel.contextShard,
          kernel.isChunked,
          static_cast<int>(kernel.selection.width / 2),
          static_cast<int>(kernel.relativeBias.width / heads)};
}

void startPlainly(const Attention &kernel, const Geometry &geometry, const StepView &step,
                  int firstRow, int rows, const Context &context) {
  DType type = kernel.out.type;
  int capacity = std::min({queriesInBlock(std::max(kernel.headSize, kernel.valueSize)),
                           geometry.groupSize, geometry.heads});
  int64_t tiles = ceilDiv(std::min(geometry.groupSize, geometry.heads), capacity);
  if (rows > 0)
    dispatch(type, isAligned(type, {}, {kernel.headSize, kernel.valueSize}),
             [&](auto element, auto v) {
               start(attendPlainly<decltype(element), v>,
                     gridOf(rows, geometry.kvHeads * tiles, geometry.splits), kThreads,
                     sizeof(float) * capacity * (kernel.headSize + kernel.valueSize), context,
                     kernel, geometry, step, context.scratch, firstRow, capacity);
             });
}

} // namespace

int64_t prepareAttention(const Attention &kernel, const StepLimits &limits,
                         const Context &context) {
  if (int64_t size = std::max(kernel.headSize, kernel.valueSize); size > kMaxHeadSize)
    fail(ErrorCode::InvalidArgument, "the CUDA back end takes heads of up to ", kMaxHeadSize,
         " features, not ", size);
  if (kernel.phase == Attention::Phase::Append)
    return 0;
  if (fitsTensorCores(kernel))
    prepareTensorCores(kernel);
  else if (fitsLatentKernel(kernel))
    prepareLatentKernel(kernel);
  int64_t partials = 0;
  for (int64_t singles = 1; singles <= limits.requests; ++singles) {
    Geometry geometry = geometryOf(kernel, singles, context);
    partials = std::max(partials, singles * geometry.heads * geometry.splits);
  }
  return partials * (kernel.valueSize + 2) * sizeOf(DType::F32);
}

void launch(const Attention &kernel, const StepView &step, const Context &context) {
  if (kernel.phase != Attention::Phase::Attend)
    appendToCache(kernel, step, context);
  if (kernel.phase == Attention::Phase::Append)
    return;
  if (context.isReproducible) {
    StepView unsplit = step;
    unsplit.singles = 0;
    startPlainly(kernel, geometryOf(kernel, 0, context), unsplit, 0, step.rows, context);
    return;
  }
  Geometry geometry = geometryOf(kernel, step.singles, context);
  if (fitsTensorCores(kernel)) {
    attendOnTensorCores(kernel, geometry, step, context);
  } else {
    auto *attend = fitsLatentKernel(kernel) ? attendToLatent : startPlainly;
    attend(kernel, geometryOf(kernel, 0, context), step, step.singles, step.rows - step.singles,
           context);
    attend(kernel, geometry, step, 0, step.singles, context);
  }
  if (step.singles > 0)
    dispatch(kernel.out.type, false, [&](auto element, auto) {
      start(mergeSplits<decltype(element)>, gridOf(step.singles, geometry.heads),
            threadsFor(kernel.valueSize, 256), 0, context, kernel, geometry, step, context.scratch);
    });
}

} // namespace kerf::runtime::cuda
