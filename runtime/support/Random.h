// Counter-based random numbers: a draw depends on its seed and index, and on no earlier draw.
#pragma once

#include <cstdint>

namespace kerf::runtime {

/// SplitMix64, started from a scrambled seed so that neighbouring seeds share no draws.
constexpr uint64_t randomAt(uint64_t seed, uint64_t index) {
  auto scramble = [](uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  };
  return scramble(scramble(seed) + (index + 1) * 0x9e3779b97f4a7c15);
}

/// In [0, 1).
constexpr float uniformAt(uint64_t seed, uint64_t index) {
  return static_cast<float>(randomAt(seed, index) >> 40) * 0x1p-24F;
}

} // namespace kerf::runtime
