#include "cpu/Kernels.h"
#include "hal/Portable.h"

#include <cfloat>

namespace kerf::runtime::cpu {
namespace {

using Logits = std::span<const float>;

struct Weights {
  float peak, temperature;
  /// Weights below this count as 0.
  float least = 0;

  double operator()(float logit) const {
    float weight = std::exp((logit - peak) / temperature);
    return weight >= least ? weight : 0;
  }
};

double massFrom(Logits logits, float floor, Weights weight) {
  double expSum = 0;
  for (float logit : logits)
    expSum += logit >= floor ? weight(logit) : 0;
  return expSum;
}

/// The lowest logit that top-k and top-p keep.
float findFloor(Logits logits, const Sampling &how, Weights weight, float *scratch) {
  float floor = -FLT_MAX;
  if (how.topK > 0 && how.topK < std::ssize(logits)) {
    float *end = std::ranges::copy(logits, scratch).out;
    std::nth_element(scratch, scratch + how.topK - 1, end, std::greater());
    floor = scratch[how.topK - 1];
  }
  if (how.topP >= 1)
    return floor;
  // Tokens below this weight cannot add up to what top-p drops, so they need not be sorted.
  double expSum = massFrom(logits, floor, weight);
  double negligible = (1 - how.topP) * expSum / static_cast<double>(logits.size());
  float *end = std::ranges::copy_if(logits, scratch, [&](float logit) {
                 return logit >= floor && weight(logit) >= negligible;
               }).out;
  std::sort(scratch, end, std::greater());
  double missing = how.topP * expSum;
  for (const float *logit = scratch; logit != end && missing > 0; ++logit) {
    floor = *logit;
    missing -= weight(floor);
  }
  return floor;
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
  Weights weight{logits[chosen], how.temperature};
  float floor = findFloor(logits, how, weight, scratch);
  weight.least = how.minP;
  double left = how.uniform * massFrom(logits, floor, weight);
  for (int32_t token = 0; token < std::ssize(logits) && left >= 0; ++token) {
    if (double own = logits[token] >= floor ? weight(logits[token]) : 0; own > 0) {
      left -= own;
      chosen = token;
    }
  }
  return chosen;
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
    out[Score::kSum] = sumExps(logits, out[Score::kPeak]);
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
