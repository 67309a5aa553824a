// The indexer of sparse attention. A page of its cache holds keys as [slot][feature].
#include "cpu/Kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/SelectKeys.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockKeys = 32;

std::byte *cachedKey(const SelectKeys &kernel, const StepView &step, int64_t row,
                     int64_t position) {
  int64_t page = step.pages[step.firstPages[row] + position / kPageTokens];
  return kernel.cache + (page * kPageTokens + position % kPageTokens) * kernel.key.width *
                            sizeOf(kernel.cacheType);
}

/// Of the groups [first, end). It writes whole vectors.
template <typename T>
void scoreGroups(const SelectKeys &kernel, const StepView &step, int64_t row, int64_t first,
                 int64_t end, float *scores, float *scratch) {
  int64_t size = kernel.key.width, heads = kernel.weights.width;
  float *products = scratch, *queries = scratch + heads * kBlockKeys;
  for (int64_t head = 0; head < heads; ++head)
    arrangeQuery<T>(rowOf(kernel.query, row) + head * size, size, 1,
                    queries + head * paddedRow(size));
  std::array<const T *, kBlockKeys + kRowsAhead> keys;
  for (; first < end; first += kBlockKeys) {
    for (int64_t index = 0; index < std::ssize(keys); ++index)
      keys[index] = reinterpret_cast<const T *>(
          cachedKey(kernel, step, row, std::min(first + index + 1, end) * kernel.groupSize - 1));
    scoreRows(queries, heads, size, keys.data(), kBlockKeys, products, kBlockKeys);
    for (int64_t key = 0; key < kBlockKeys; key += kLanes) {
      Vec sum = splat(0);
      for (int64_t head = 0; head < heads; ++head)
        sum = hn::MulAdd(apply(Function::Relu, load(products + head * kBlockKeys + key)),
                         splat(rowOf(kernel.weights, row)[head]), sum);
      store(hn::IfThenElse(hn::IsNaN(sum), splat(INFINITY), sum), scores + first + key);
    }
  }
}

/// Where all groups are wanted, it reads no scores.
void pick(const SelectKeys &kernel, int64_t row, int64_t position, const float *scores,
          float *spare) {
  int64_t size = kernel.groupSize, groups = (position + 1) / size, wanted = kernel.groupsWanted();
  auto *start = reinterpret_cast<int64_t *>(rowOf(kernel.out, row)), *out = start;
  int64_t next = 0;
  if (groups > wanted) {
    std::copy_n(scores, groups, spare);
    std::nth_element(spare, spare + wanted - 1, spare + groups, std::greater());
    float least = spare[wanted - 1];
    int64_t ties = std::count(spare, spare + wanted, least);
    for (int64_t group = 0; group < groups; ++group)
      if (scores[group] > least || (scores[group] == least && ties-- > 0))
        for (int64_t member = 0; member < size; ++member)
          *out++ = group * size + member;
    next = groups * size;
  }
  for (; out != start + kernel.places(); ++next)
    *out++ = next <= position ? next : -1;
}

void runSelectKeys(const SelectKeys &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(step.rows, kernel.key.width, [&](int64_t row) {
    convert(DType::F32, rowOf(kernel.key, row), kernel.cacheType,
            cachedKey(kernel, step, row, step.positions[row]), kernel.key.width);
  });
  // Part `part` of the row's groups.
  auto score = [&](int64_t row, int64_t part, int64_t parts, float *scores, int thread) {
    int64_t groups = (step.positions[row] + 1) / kernel.groupSize,
            each = roundUp(ceilDiv(groups, parts), kBlockKeys);
    if (groups > kernel.groupsWanted())
      withElement(kernel.cacheType, [&]<typename T>(T *) {
        scoreGroups<T>(kernel, step, row, part * each, std::min(groups, (part + 1) * each), scores,
                       context.scratchOf(thread));
      });
  };
  int threads = context.pool.size(), shared = step.rows < threads ? step.rows : 0;
  for (int64_t row = 0; row < shared; ++row) {
    context.pool.forEach(threads, [&](int64_t part, int thread) {
      score(row, part, threads, context.scores, thread);
    });
    pick(kernel, row, step.positions[row], context.scores, context.scores + context.mostScores);
  }
  context.pool.forEach(step.rows - shared, [&](int64_t row, int thread) {
    float *scores = context.scores + 2 * context.mostScores * thread;
    score(row, 0, 1, scores, thread);
    pick(kernel, row, step.positions[row], scores, scores + context.mostScores);
  });
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(runSelectKeys);

void run(const SelectKeys &kernel, const StepView &step, Context &context) {
  HWY_DYNAMIC_DISPATCH(runSelectKeys)(kernel, step, context);
}

} // namespace kerf::runtime::cpu
#endif
