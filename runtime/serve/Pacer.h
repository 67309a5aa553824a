// Sizes a step's prefill by time, so that the requests that decode beside it keep their pace.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kerf::runtime {

class Pacer {
public:
  /// The most rows of prompts for a step that has so many decodes.
  int64_t promptRows(int64_t decodes) const {
    // A row of a prompt costs no more than a decode does.
    return decodes > 0 && usual > 0 ? std::max(rows, decodes * (kSlowdown - 1)) : INT32_MAX;
  }

  void observe(int64_t decodes, int64_t promptRows, double seconds) {
    if (decodes == 0 || (promptRows > 0 && usual == 0))
      return;
    if (promptRows == 0) {
      // One slow step says more about the host than about the model.
      usual = usual > 0 ? usual + (std::min(seconds, 2 * usual) - usual) / 8 : seconds;
      return;
    }
    double spare = std::max(kSlowdown * usual, kUnnoticedSeconds) - usual;
    double fitting = static_cast<double>(promptRows) * spare / std::max(seconds - usual, spare / 2);
    // A short prompt that was quick does not show that a longer one would have been slow.
    if (promptRows >= rows || seconds - usual > spare)
      rows = std::max(static_cast<int64_t>(fitting), kLeastRows);
  }

private:
  static constexpr int64_t kSlowdown = 5, kLeastRows = 16;
  static constexpr double kUnnoticedSeconds = 0.02;

  /// The time of a step without prompts, or 0 before the first.
  double usual = 0;
  int64_t rows = kLeastRows;
};

} // namespace kerf::runtime
