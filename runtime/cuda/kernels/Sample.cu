// One block picks one row's token. All sums have a fixed order, so a seed gives the same token on
// every run.
#include "cuda/kernels/Common.cuh"
#include "hal/Portable.h"

#include <climits>

namespace kerf::runtime::cuda {
namespace {

constexpr int kThreads = 1024;

/// Maps floats to integers of the same order, with both zeros alike. NaN and infinity map to the
/// two ends, outside [kLowestFinite, kHighestFinite].
__device__ inline uint32_t orderOf(float value) {
  uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
constexpr uint32_t kLowestFinite = 0x00800000, kHighestFinite = 0xff7fffff;

template <typename T, int V>
class Row {
public:
  __device__ Row(const View &view, int row)
      : logits(rowOf<T>(view, row)), size(static_cast<int>(view.width)) {}

  /// The first of the highest logits, or kNotFinite.
  __device__ int best() const {
    uint32_t highest = 0, token = 0;
    forEach([&](float logit, int index) {
      uint32_t order = orderOf(logit);
      order = order < kLowestFinite ? UINT32_MAX : order;
      token = order > highest ? index : token;
      highest = max(highest, order);
    });
    auto winner = reduceBlock(static_cast<unsigned long long>(highest) << 32 | ~token, Max());
    return winner >> 32 > kHighestFinite ? kNotFinite : static_cast<int>(~winner & UINT32_MAX);
  }

  /// Only the thread that finds the token returns it; the others return -1.
  __device__ int draw(const Sampling &how, int peakToken) const {
    float peak = widen(logits[peakToken]);
    auto weight = [&](float logit) { return expf((logit - peak) / how.temperature); };
    uint32_t floor = 0;
    if (how.topK > 0 && how.topK < size)
      floor = highestFloor(floor, static_cast<float>(how.topK), [](float) { return 1.0F; });
    if (how.topP < 1)
      floor = min(highestFloor(floor, how.topP * sumFrom(floor, weight), weight), orderOf(peak));
    return pick(how.uniform, [&](int token) {
      float logit = widen(logits[token]);
      float own = orderOf(logit) >= floor ? weight(logit) : 0;
      return own >= how.minP ? own : 0;
    });
  }

  /// Writes the token to `to`. `peak` is the result of `best`.
  __device__ void choose(const Sampling &how, int peak, int32_t *to) const {
    if (peak == kNotFinite || how.temperature == 0) {
      if (threadIndex() == 0)
        *to = peak;
    } else if (int token = draw(how, peak); token >= 0) {
      *to = token;
    }
  }

  /// In f32, so that a small penalty is not rounded away.
  __device__ void writeAdjusted(const Sampling &how, const StepView &step, float *to) const {
    forEach([&](float logit, int index) { to[index] = logit; });
    __syncthreads();
    for (int index = threadIndex(); index < how.adjustments; index += threadCount()) {
      Adjustment change = portable::adjustmentsOf(how, step)[index];
      to[change.token] = portable::adjust(widen(logits[change.token]), change, how);
    }
    __syncthreads();
#pragma unroll 1
    for (int token = threadIndex(); how.firstMaskWord >= 0 && token < size; token += threadCount())
      if (!portable::allows(how, step, token))
        to[token] = -FLT_MAX;
    __syncthreads();
  }

  /// The likeliest token after that one, or the first if it is -1. It is -1 if there is none.
  __device__ int nextAfter(int previous) const {
    auto keyOf = [](float logit, int token) {
      return static_cast<unsigned long long>(orderOf(logit)) << 32 | ~static_cast<uint32_t>(token);
    };
    unsigned long long limit = previous < 0 ? ULLONG_MAX : keyOf(at(previous), previous), best = 0;
    forEach([&](float logit, int index) {
      unsigned long long key = keyOf(logit, index);
      best = key < limit && key > best ? key : best;
    });
    return static_cast<int>(~reduceBlock(best, Max()) & UINT32_MAX);
  }

  __device__ float sumExps(float peak) const {
    return sumFrom(0, [&](float logit) { return expf(logit - peak); });
  }

  __device__ float at(int64_t token) const {
    return token >= 0 && token < size ? widen(logits[token]) : -INFINITY;
  }

private:
  template <typename Visit>
  __device__ void forEach(const Visit &visit) const {
#pragma unroll 4
    for (int first = threadIndex() * V; first < size; first += threadCount() * V) {
      Floats<V> values = load<V>(logits + first);
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (first + i < size)
          visit(values.at[i], first + i);
    }
  }

  template <typename Measure>
  __device__ float sumFrom(uint32_t floor, const Measure &measure) const {
    float total = 0;
    forEach([&](float logit, int) { total += orderOf(logit) >= floor ? measure(logit) : 0; });
    return reduceBlock(total, Sum());
  }

  /// The highest floor, from `least` up, above which the logits still measure `target`. Finding it
  /// bit by bit needs no sort.
  template <typename Measure>
  __device__ uint32_t highestFloor(uint32_t least, float target, const Measure &measure) const {
    uint32_t floor = 0;
    for (uint32_t bit = 0x80000000; bit != 0; bit >>= 1)
      if ((floor | bit) <= least || sumFrom(floor | bit, measure) >= target)
        floor |= bit;
    return floor;
  }

  /// Each thread sums a run of tokens, and the one whose run holds the draw walks through it.
  template <typename Weight>
  __device__ int pick(float uniform, const Weight &weight) const {
    __shared__ float expSums[kThreads];
    __shared__ float remainder;
    __shared__ int owner;
    int length = (size + threadCount() - 1) / threadCount();
    int begin = threadIndex() * length, end = min(begin + length, size);
    float expSum = 0;
    for (int token = begin; token < end; ++token)
      expSum += weight(token);
    expSums[threadIndex()] = expSum;
    float left = uniform * reduceBlock(expSum, Sum());
    // Rounding can leave a little over at the end, which goes to the last token with any weight.
    auto walk = [&](int first, int last, auto weightOf) {
      int chosen = first;
      float before = left;
      for (int index = first; index < last && left >= 0; ++index) {
        if (float own = weightOf(index); own > 0) {
          chosen = index;
          before = left;
          left -= own;
        }
      }
      left = before;
      return chosen;
    };
    if (threadIndex() == 0) {
      owner = walk(0, threadCount(), [&](int thread) { return expSums[thread]; });
      remainder = left;
    }
    __syncthreads();
    left = remainder;
    return threadIndex() == owner ? walk(begin, end, weight) : -1;
  }

  const T *logits;
  int size;
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, 1) sample(Sample op, StepView step, View adjusted) {
  ptx::awaitPredecessor();
  Row<T, V> row(op.logits, static_cast<int>(blockIdx.x));
  Sampling how = step.sampling[blockIdx.x];
  int peak = row.best();
  if (peak == kNotFinite || !portable::isAdjusted(how)) {
    row.choose(how, peak, op.tokens + blockIdx.x);
    return;
  }
  row.writeAdjusted(how, step, rowOf<float>(adjusted, how.slot));
  Row<float, 1> own(adjusted, how.slot);
  own.choose(how, own.best(), op.tokens + blockIdx.x);
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, 1) localArgmax(LocalArgmax op) {
  ptx::awaitPredecessor();
  int token = op.logits.width > 0 ? Row<T, V>(op.logits, static_cast<int>(blockIdx.x)).best() : 0;
  float logit = op.logits.width == 0  ? -INFINITY
                : token == kNotFinite ? NAN
                                      : widen(rowOf<T>(op.logits, blockIdx.x)[token]);
  for (int column = threadIndex(); column < op.out.width; column += threadCount())
    rowOf<float>(op.out, blockIdx.x)[column] = column / 2 != op.rank ? 0
                                               : column % 2 == 0
                                                   ? logit
                                                   : static_cast<float>(op.firstToken + token);
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, 1) score(Score op, StepView step) {
  ptx::awaitPredecessor();
  Sampling how = step.sampling[blockIdx.x];
  if (how.likeliest < 0)
    return;
  Row<T, V> row(op.logits, static_cast<int>(blockIdx.x));
  auto write = [&](int64_t column, float value) {
    if (threadIndex() == 0)
      rowOf<float>(op.out, blockIdx.x)[column] = value;
  };
  int token = row.nextAfter(-1);
  write(Score::kPeak, row.at(token));
  write(Score::kSum, row.sumExps(row.at(token)));
  write(Score::kTarget,
        row.at((how.target < 0 && op.picked ? op.picked[blockIdx.x] : how.target) - op.firstToken));
  for (int64_t place = 0; place < kMostLikeliest; ++place) {
    write(Score::kLikeliest + 2 * place, place < how.likeliest ? row.at(token) : -INFINITY);
    write(Score::kLikeliest + 2 * place + 1, static_cast<float>(op.firstToken + token));
    if (token >= 0 && place + 1 < how.likeliest)
      token = row.nextAfter(token);
  }
}

/// The last vector of a row may reach into its padding.
template <typename Body>
void dispatchOnLogits(View logits, const Body &body) {
  unsigned threads = threadsFor(logits.width / 16, kThreads);
  logits.width = 0;
  dispatch(logits.type, isAligned(logits.type, {logits}),
           [&](auto element, auto v) { body(element, v, threads); });
}

} // namespace

int64_t scratchFor(const Sample &kernel, int64_t requests) {
  return requests * kernel.logits.width * sizeOf(DType::F32);
}

void launch(const Sample &kernel, const StepView &step, const Context &context) {
  View adjusted{reinterpret_cast<std::byte *>(context.scratch), kernel.logits.width,
                kernel.logits.width};
  dispatchOnLogits(kernel.logits, [&](auto element, auto v, unsigned threads) {
    start(sample<decltype(element), v>, gridOf(step.outputs), threads, 0, context, kernel, step,
          adjusted);
  });
}

void launch(const Score &kernel, const StepView &step, const Context &context) {
  dispatchOnLogits(kernel.logits, [&](auto element, auto v, unsigned threads) {
    start(score<decltype(element), v>, gridOf(step.outputs), threads, 0, context, kernel, step);
  });
}

void launch(const LocalArgmax &kernel, const StepView &step, const Context &context) {
  dispatchOnLogits(kernel.logits, [&](auto element, auto v, unsigned threads) {
    start(localArgmax<decltype(element), v>, gridOf(step.outputs), threads, 0, context, kernel);
  });
}

} // namespace kerf::runtime::cuda
