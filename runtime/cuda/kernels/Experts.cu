// Mixtures of experts. The device groups the rows itself, so a step needs no answer from it and can
// be captured in a CUDA graph.
#include "cuda/kernels/Products.cuh"

#include <array>

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 256;

/// Whether the logit `first`, of an expert before that of `second` if `isEarlier`, is taken first.
__device__ inline bool precedes(float first, float second, bool isEarlier) {
  bool isNan = first != first, isOtherNan = second != second; // NOLINT(misc-redundant-expression)
  if (isNan != isOtherNan)
    return isNan;
  return isNan || first == second ? isEarlier : first > second;
}

/// One block for each row. An expert is chosen if few enough others precede it.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1) route(Route op) {
  ptx::awaitPredecessor();
  const T *logits = rowOf<T>(op.in, blockIdx.x);
  T *gates = rowOf<T>(op.out, blockIdx.x);
  int count = static_cast<int>(op.out.width);
  float peak = -INFINITY, expSum = 0;
  for (int expert = threadIndex(); expert < count; expert += threadCount()) {
    float own = widen(logits[expert]);
    int place = 0;
    for (int other = 0; other < count; ++other) {
      place += precedes(widen(logits[other]), own, other < expert);
      peak = fmaxf(peak, widen(logits[other]));
    }
    gates[expert] = narrow<T>(place < op.topK);
    expSum += place < op.topK || !op.normalize ? expf(own - peak) : 0;
  }
  expSum = reduceBlock(expSum, Sum());
  for (int expert = threadIndex(); expert < count; expert += threadCount())
    if (widen(gates[expert]) != 0)
      gates[expert] = narrow<T>(expf(widen(logits[expert]) - peak) / expSum);
}

/// The scratch memory of one kernel.
struct Scratch {
  /// For each row and slot, its expert or -1.
  int32_t *owners;
  int32_t *counts, *assignments;
  /// For a kernel that combines, each row's and slot's matmul.
  float *products;
};

/// In words: where each part of the Scratch starts, and its end.
std::array<int64_t, 5> layOut(const Experts &kernel, int64_t rows) {
  int64_t experts = kernel.weight.count, pairs = rows * kernel.slots;
  int64_t products = pairs + experts + experts * rows;
  return {0, pairs, pairs + experts, products,
          products + (kernel.combines ? pairs * kernel.weight.rows : 0)};
}

/// One warp for each row.
template <typename T>
__global__ void fillSlots(Experts op, Scratch scratch) {
  ptx::awaitPredecessor();
  int32_t *owners = scratch.owners + blockIdx.x * op.slots;
  int experts = static_cast<int>(op.weight.count), lane = threadIndex(), taken = 0;
  for (int expert = lane; expert - lane < experts; expert += kWarp) {
    bool isChosen = expert < experts && widen(rowOf<T>(op.gates, blockIdx.x)[expert]) != 0;
    unsigned chosen = __ballot_sync(kAllLanes, isChosen);
    int slot = op.slots == experts ? expert : taken + __popc(chosen & ((1U << lane) - 1));
    if (slot < op.slots && (isChosen || op.slots == experts))
      owners[slot] = isChosen ? expert : -1;
    taken += __popc(chosen);
  }
  for (int slot = taken + lane; slot < op.slots && op.slots != experts; slot += kWarp)
    owners[slot] = -1;
}

/// One block for each expert. Its assignments come in any order, on which no matmul depends.
__global__ void __launch_bounds__(kThreads) group(Scratch scratch, int rows, int slots) {
  ptx::awaitPredecessor();
  __shared__ int count;
  if (threadIndex() == 0)
    count = 0;
  __syncthreads();
  for (int at = threadIndex(); at < rows * slots; at += threadCount())
    if (scratch.owners[at] == static_cast<int>(blockIdx.x))
      scratch.assignments[int64_t{blockIdx.x} * rows + atomicAdd(&count, 1)] = at;
  __syncthreads();
  if (threadIndex() == 0)
    scratch.counts[blockIdx.x] = count;
}

/// Sums each row's matmuls in the order of their experts, or zeroes the slots that none took.
template <typename T>
__global__ void __launch_bounds__(kThreads) finish(Experts op, Scratch scratch) {
  ptx::awaitPredecessor();
  int64_t row = blockIdx.x, width = op.weight.rows;
  for (int64_t column = int64_t{blockIdx.y} * threadCount() + threadIndex(); column < width;
       column += int64_t{gridDim.y} * threadCount()) {
    float sum = 0;
    for (int64_t slot = 0; slot < op.slots; ++slot) {
      int expert = scratch.owners[row * op.slots + slot];
      if (op.combines && expert >= 0)
        sum += widen(rowOf<T>(op.gates, row)[expert]) *
               scratch.products[(row * op.slots + slot) * width + column];
      if (!op.combines && expert < 0)
        rowOf<T>(op.out, row)[slot * width + column] = narrow<T>(0);
    }
    if (op.combines)
      rowOf<T>(op.out, row)[column] = narrow<T>(sum);
  }
}

} // namespace

void launch(const Route &kernel, const StepView &step, const Context &context) {
  dispatch(kernel.out.type, false, [&](auto element, auto) {
    start(route<decltype(element)>, gridOf(kernel.out.rows(step)),
          threadsFor(kernel.out.width, kThreads), 0, context, kernel);
  });
}

int64_t scratchFor(const Experts &kernel, int64_t rows) {
  if (kernel.weight.count > UINT16_MAX || rows * kernel.slots > INT32_MAX)
    fail(ErrorCode::InvalidArgument, "the CUDA back end takes up to ", UINT16_MAX, " experts and ",
         INT32_MAX, " choices in a step, not ", kernel.weight.count, " and ", rows * kernel.slots);
  return layOut(kernel, rows).back() * sizeOf(DType::F32);
}

void launch(const Experts &kernel, const StepView &step, const Context &context) {
  const Matrix &weight = kernel.weight;
  auto rows = static_cast<int>(kernel.out.rows(step)), slots = static_cast<int>(kernel.slots);
  if (!kernel.gates) {
    launchGrouped({kernel.in, weight.columns}, weight, {.capacity = rows, .slots = slots},
                  {kernel.out, weight.rows}, context);
    return;
  }
  std::array starts = layOut(kernel, rows);
  auto *words = reinterpret_cast<int32_t *>(context.scratch);
  Scratch scratch{words, words + starts[1], words + starts[2], context.scratch + starts[3]};
  View products{reinterpret_cast<std::byte *>(scratch.products), slots * weight.rows};
  dispatch(kernel.out.type, false, [&](auto element, auto) {
    using T = decltype(element);
    if (slots > 0) {
      start(fillSlots<T>, gridOf(rows), kWarp, 0, context, kernel, scratch);
      start(group, gridOf(weight.count), threadsFor(int64_t{rows} * slots, kThreads), 0, context,
            scratch, rows, slots);
      launchGrouped({kernel.in, kernel.combines ? weight.columns : 0}, weight,
                    {scratch.counts, scratch.assignments, rows, slots},
                    {kernel.combines ? products : kernel.out, weight.rows}, context);
    }
    if (kernel.combines || slots == weight.count)
      start(finish<T>, gridOf(rows, std::min<int64_t>(ceilDiv(weight.rows, kThreads), UINT16_MAX)),
            threadsFor(weight.rows, kThreads), 0, context, kernel, scratch);
  });
}

} // namespace kerf::runtime::cuda
