#include "serve/Adjustments.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kerf::runtime {

namespace {

bool penalizesRepeats(const RequestOptions &options) {
  return options.repetitionPenalty != 0 && options.repetitionPenalty != 1;
}

bool penalizesCounts(const RequestOptions &options) {
  return options.presencePenalty != 0 || options.frequencyPenalty != 0;
}

} // namespace

bool Adjustments::areNeeded(const RequestOptions &options) {
  return penalizesRepeats(options) || penalizesCounts(options) || !options.logitBias.empty() ||
         !options.logitRules.empty() || options.noRepeatNgramSize > 0;
}

size_t Adjustments::placeOf(int32_t token) {
  auto [entry, isNew] = places.try_emplace(token, list.size());
  if (isNew)
    list.push_back({token});
  return entry->second;
}

float &Adjustments::biasOnce(int32_t token) {
  size_t place = placeOf(token);
  lastingBiases.try_emplace(place, list[place].bias);
  return list[place].bias;
}

/// Bans each token that would complete an n-gram of `length` which `tokens` has already.
void Adjustments::banRepeats(std::span<const int32_t> tokens, size_t length) {
  for (size_t end = length - 1; end < tokens.size(); ++end) {
    if (!std::ranges::equal(tokens.first(end).last(length - 1), tokens.last(length - 1)))
      continue;
    biasOnce(tokens[end]) = -INFINITY;
  }
}

void Adjustments::applyRules(const RequestOptions &options, std::span<const int32_t> tokens) {
  // Above any logit, and still finite after a low temperature.
  constexpr float kForced = 1e25F;
  int64_t number = std::ssize(tokens) - std::ssize(options.prompt);
  for (const auto &[token, bias, first, last, after] : options.logitRules) {
    if (number < first || number > last || after.size() > tokens.size() ||
        !std::ranges::equal(tokens.last(after.size()), after))
      continue;
    float &own = biasOnce(token);
    own = bias == INFINITY || own == kForced ? kForced : own + bias;
  }
}

std::span<const Adjustment> Adjustments::update(const RequestOptions &options,
                                                std::span<const int32_t> tokens) {
  if (seen == 0)
    for (auto [token, bias] : options.logitBias)
      list[placeOf(token)].bias += bias;
  for (auto [place, bias] : lastingBiases)
    list[place].bias = bias;
  lastingBiases.clear();
  bool repeats = penalizesRepeats(options), counts = penalizesCounts(options);
  for (; seen < tokens.size(); ++seen) {
    bool isGenerated = seen >= options.prompt.size();
    if (repeats || (counts && isGenerated)) {
      int32_t &generated = list[placeOf(tokens[seen])].generated;
      generated = std::max(generated, 0) + isGenerated;
    }
  }
  if (options.noRepeatNgramSize > 0)
    banRepeats(tokens, options.noRepeatNgramSize);
  applyRules(options, tokens);
  return list;
}

} // namespace kerf::runtime
