// A request's logit biases and penalties, as a sparse list that grows with its tokens.
#pragma once

#include "exec/Options.h"
#include "hal/Step.h"

#include <unordered_map>

namespace kerf::runtime {

class Adjustments {
public:
  static bool areNeeded(const RequestOptions &options);

  /// For the token that follows `tokens`, which are the prompt and those generated so far. Each
  /// call has the tokens of the last one, and perhaps more. Empty if the request has none.
  std::span<const Adjustment> update(const RequestOptions &options,
                                     std::span<const int32_t> tokens);

private:
  size_t placeOf(int32_t token);
  /// A change to the result lasts until the next update.
  float &biasOnce(int32_t token);
  void applyRules(const RequestOptions &options, std::span<const int32_t> tokens);
  void banRepeats(std::span<const int32_t> tokens, size_t length);

  std::vector<Adjustment> list;
  std::unordered_map<int32_t, size_t> places;
  /// By place, the biases that `biasOnce` has covered.
  std::unordered_map<size_t, float> lastingBiases;
  size_t seen = 0;
};

} // namespace kerf::runtime
