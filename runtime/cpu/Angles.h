// The cosines and sines of rotary encoding.
#pragma once

#include "hal/Kernels.h"

#include <cmath>
#include <vector>

namespace kerf::runtime::cpu {

/// Keeps those of each of a step's rows, since most layers turn by the same angles.
class AngleTable {
public:
  void reserve(const Rotation &rotation, int64_t rows) {
    frequencies.reserve(2 * int64_t{rotation.pairs});
    keys.resize(std::max(std::ssize(keys), rows), kNone);
    values.resize(std::max(std::ssize(values), 2 * rows * rotation.pairs + kSlack));
  }

  /// Forgets what it has, unless that is of an equal rotation.
  void select(const Rotation &next) {
    std::span own(next.frequencies, next.pairs * (next.longAfter == INT32_MAX ? 1 : 2));
    if (next.pairs != rotation.pairs || next.scale != rotation.scale ||
        !std::ranges::equal(own, frequencies)) {
      frequencies.assign(own.begin(), own.end());
      std::ranges::fill(keys, kNone);
    }
    rotation = next;
  }

  /// The cosines, and then the sines. Threads may ask for different rows at once.
  const float *of(const StepView &step, int64_t row) {
    int64_t pairs = rotation.pairs, position = step.positions[row];
    bool isLong = step.lengths[row] > rotation.longAfter;
    float *own = values.data() + 2 * row * pairs;
    if (int64_t key = 2 * position + isLong; pairs > 0 && keys[row] != key) {
      keys[row] = key;
      for (int64_t i = 0; i < pairs; ++i) {
        float angle = static_cast<float>(position) * frequencies[isLong * pairs + i];
        own[i] = std::cos(angle) * rotation.scale;
        own[pairs + i] = std::sin(angle) * rotation.scale;
      }
    }
    return own;
  }

private:
  static constexpr int64_t kNone = INT64_MIN;
  /// Kernels read whole vectors.
  static constexpr int64_t kSlack = 16;

  Rotation rotation;
  std::vector<float> frequencies, values;
  std::vector<int64_t> keys;
};

} // namespace kerf::runtime::cpu
