#include "serve/Adjustments.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kerf::runtime {

size_t Adjustments::placeOf(int32_t token) {
  auto [entry, isNew] = places.try_emplace(token, list.size());
  if (isNew)
    list.push_back({token});
  return entry->second;
}

/// Bans each token that would complete an n-gram of `length` which `tokens` has already.
void Adjustments::banRepeats(std::span<const int32_t> tokens, size_t length) {
  for (size_t end = length - 1; end < tokens.size(); ++end) {
    if (!std::ranges::equal(tokens.first(end).last(length - 1), tokens.last(length - 1)))
      continue;
    if (size_t place = placeOf(tokens[end]); !std::isinf(list[place].bias))
      banned.emplace_back(place, std::exchange(list[place].bias, -INFINITY));
  }
}

std::span<const Adjustment> Adjustments::update(const RequestOptions &options,
                                                std::span<const int32_t> tokens) {
  if (seen == 0)
    for (auto [token, bias] : options.logitBias)
      list[placeOf(token)].bias += bias;
  for (auto [place, bias] : banned)
    list[place].bias = bias;
  banned.clear();
  bool repeats = options.repetitionPenalty != 0 && options.repetitionPenalty != 1;
  bool counts = options.presencePenalty != 0 || options.frequencyPenalty != 0;
  for (; seen < tokens.size(); ++seen) {
    bool isGenerated = seen >= options.prompt.size();
    if (repeats || (counts && isGenerated)) {
      int32_t &generated = list[placeOf(tokens[seen])].generated;
      generated = std::max(generated, 0) + isGenerated;
    }
  }
  if (options.noRepeatNgramSize > 0)
    banRepeats(tokens, options.noRepeatNgramSize);
  return list;
}

} // namespace kerf::runtime
