#include "cpu/Kernels.h"
#include "hal/Portable.h"

#include <cfloat>
#include <utility>

namespace kerf::runtime::cpu {
namespace {

using Logits = std::span<const float>;

/// Sums of so many weights are taken in f32, and theirs in f64.
constexpr size_t kRun = 512;

Logits runAt(Logits logits, size_t first) {
  return logits.subspan(first, std::min(kRun, logits.size() - first));
}

double massOf(Logits logits, Weighing how) {
  double mass = 0;
  for (size_t first = 0; first < logits.size(); first += kRun)
    mass += weigh(runAt(logits, first), how);
  return mass;
}

/// The lowest logit that top-k and top-p keep.
float findFloor(Logits logits, const Sampling &how, float peak, float *scratch) {
  float floor = -FLT_MAX;
  if (how.topK > 0 && how.topK < std::ssize(logits)) {
    // A heap is quick for a few, since most logits are under all of it.
    floor = std::partial_sort_copy(logits.begin(), logits.end(), scratch, scratch + how.topK,
                                   std::greater())[-1];
  }
  if (how.topP >= 1)
    return floor;
  // Tokens below this cannot add up to what top-p drops, so they need not be sorted.
  double mass = massOf(logits, {peak, how.temperature, floor});
  double negligible =
      peak + how.temperature * std::log((1 - how.topP) * mass / static_cast<double>(logits.size()));
  float *end = std::ranges::copy_if(logits, scratch, [&](float logit) {
                 return logit >= floor && logit >= std::min<double>(negligible, peak);
               }).out;
  std::sort(scratch, end, std::greater());
  double missing = how.topP * mass;
  for (const float *logit = scratch; logit != end && missing > 0; ++logit) {
    floor = *logit;
    missing -= std::exp((floor - peak) / how.temperature);
  }
  return floor;
}

/// Rounding can leave a little over at the end, which goes to the last token with any weight.
int32_t draw(Logits logits, Weighing how, float uniform) {
  double left = uniform * massOf(logits, how), before = left;
  size_t start = 0, chosen = 0;
  for (size_t first = 0; first < logits.size() && left >= 0; first += kRun) {
    if (float mass = weigh(runAt(logits, first), how); mass > 0) {
      start = first;
      before = std::exchange(left, left - mass);
    }
  }
  std::array<float, kRun> weights{};
  weigh(runAt(logits, start), how, weights.data());
  for (size_t token = 0; token < kRun && before >= 0; ++token) {
    before -= weights[token];
    chosen = weights[token] > 0 ? token : chosen;
  }
  return static_cast<int32_t>(start + chosen);
}

/// `scratch` has room for two rows.
int32_t pick(Logits logits, const Sampling &how, const StepView &step, float *scratch) {
  int32_t chosen = findBest(logits);
  if (portable::isAdjusted(how) && chosen != kNotFinite) {
    float *adjusted = scratch + logits.size();
    std::ranges::copy(logits, adjusted);
    for (const Adjustment &change : std::span(portable::adjustmentsOf(how, step), how.adjustments))
      adjusted[change.token] = portable::adjust(logits[change.token], change, how);
    for (int token = 0; how.firstMaskWord >= 0 && token < std::ssize(logits); ++token)
      adjusted[token] = portable::allows(how, step, token) ? adjusted[token] : -FLT_MAX;
    logits = {adjusted, logits.size()};
    chosen = findBest(logits);
  }
  if (how.temperature == 0 || chosen == kNotFinite)
    return chosen;
  float peak = logits[chosen];
  return draw(logits, {peak, how.temperature, findFloor(logits, how, peak, scratch), how.minP},
              how.uniform);
}

/// Writes pairs of a logit and its token, the highest first.
void findLikeliest(Logits logits, int64_t firstToken, int64_t count, float *pairs) {
  for (int64_t token = 0; count > 0 && token < std::ssize(logits); ++token) {
    int64_t place = count;
    for (; place > 0 && logits[token] > pairs[2 * place - 2]; --place)
      if (place < count)
        std::copy_n(pairs + 2 * place - 2, 2, pairs + 2 * place);
    if (place < count) {
      pairs[2 * place] = logits[token];
      pairs[2 * place + 1] = static_cast<float>(firstToken + token);
    }
  }
}

} // namespace

void run(const Score &kernel, const StepView &step, Context &context) {
  context.pool.forEach(step.outputs, [&](int64_t row, int) {
    const Sampling &how = step.sampling[row];
    if (how.likeliest < 0)
      return;
    Logits logits(rowOf(kernel.logits, row), kernel.logits.width);
    float *out = rowOf(kernel.out, row);
    std::fill_n(out, Score::kColumns, -INFINITY);
    if (int32_t best = findBest(logits); !logits.empty() && best != kNotFinite)
      out[Score::kPeak] = logits[best];
    out[Score::kSum] = static_cast<float>(massOf(logits, {out[Score::kPeak]}));
    int64_t target =
        (how.target < 0 && kernel.picked ? kernel.picked[row] : how.target) - kernel.firstToken;
    if (target >= 0 && target < std::ssize(logits))
      out[Score::kTarget] = logits[target];
    findLikeliest(logits, kernel.firstToken, how.likeliest, out + Score::kLikeliest);
  });
}

void run(const Sample &kernel, const StepView &step, Context &context) {
  context.pool.forEach(step.outputs, [&](int64_t row, int thread) {
    kernel.tokens[row] = pick(Logits(rowOf(kernel.logits, row), kernel.logits.width),
                              step.sampling[row], step, context.scratchOf(thread));
  });
}

void run(const LocalArgmax &kernel, const StepView &step, Context &context) {
  context.pool.forEach(step.outputs, [&](int64_t row, int) {
    Logits logits(rowOf(kernel.logits, row), kernel.logits.width);
    int32_t token = findBest(logits);
    float *candidates = rowOf(kernel.out, row), *own = candidates + 2 * kernel.rank;
    std::fill_n(candidates, kernel.out.width, 0);
    own[0] = logits.empty() ? -INFINITY : token == kNotFinite ? NAN : logits[token];
    own[1] = static_cast<float>(kernel.firstToken + token);
  });
}

} // namespace kerf::runtime::cpu
