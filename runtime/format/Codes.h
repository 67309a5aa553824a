// The numbers of a quantised weight. A value is (what its code means - a zero point) * a scale.
#pragma once

#include "support/Half.h"

#include <algorithm>
#include <cmath>

namespace kerf {

/// Floats with that many bits of exponent and mantissa, or unsigned integers.
enum class CodeType : uint8_t { E4M3, E2M1, Int4, Int8 };
/// The first three are those of DType. E8M0 is a power of two.
enum class ScaleType : uint8_t { F32, BF16, F16, E4M3, E8M0 };

constexpr int64_t bitsOf(CodeType type) {
  return type == CodeType::E2M1 || type == CodeType::Int4 ? 4 : 8;
}
constexpr bool isInteger(CodeType type) { return type >= CodeType::Int4; }
/// The zero point where none is stored.
constexpr int middleOf(CodeType type) { return isInteger(type) ? 1 << (bitsOf(type) - 1) : 0; }

constexpr int64_t sizeOf(ScaleType type) {
  return type == ScaleType::F32 ? 4 : type >= ScaleType::E4M3 ? 1 : 2;
}

constexpr float e2m1ToFloat(uint8_t code) {
  auto steps = static_cast<float>(code & 7);
  float magnitude = std::max({steps / 2, steps - 2, 2 * steps - 8});
  return code & 8 ? -magnitude : magnitude;
}

inline float meaningOf(CodeType type, uint8_t code) {
  if (isInteger(type))
    return code;
  return type == CodeType::E4M3 ? e4m3ToFloat(code) : e2m1ToFloat(code);
}

/// As f32 has it, the least E8M0: 2^-127.
constexpr uint32_t kLeastPowerBits = 0x00400000;

inline float scaleToFloat(ScaleType type, uint32_t bits) {
  switch (type) {
  case ScaleType::F32:
    break;
  case ScaleType::BF16:
    return bf16ToFloat(bits);
  case ScaleType::F16:
    return f16ToFloat(bits);
  case ScaleType::E4M3:
    return e4m3ToFloat(bits);
  case ScaleType::E8M0:
    return std::bit_cast<float>(std::max(bits << 23, kLeastPowerBits));
  }
  return std::bit_cast<float>(bits);
}

/// To the nearest code, the even one of two, and the largest beyond that.
inline uint8_t floatToE4m3(float value) {
  float magnitude = std::min(std::abs(value), 448.0F);
  auto bits = std::bit_cast<uint32_t>(magnitude);
  // A subnormal's last place is 2^-9, as is that of a float next to 2^14: the sum rounds it.
  uint32_t code = magnitude < 0x1p-6F ? std::bit_cast<uint32_t>(magnitude + 0x1p14F)
                                      : (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return static_cast<uint8_t>((code & 0x7f) | (std::signbit(value) ? 0x80 : 0));
}

/// `value` is positive.
inline uint32_t floatToScale(ScaleType type, float value) {
  switch (type) {
  case ScaleType::F32:
    break;
  case ScaleType::BF16:
    return floatToBf16(value);
  case ScaleType::F16:
    return floatToF16(value);
  case ScaleType::E4M3:
    return floatToE4m3(value);
  case ScaleType::E8M0:
    return std::bit_cast<uint32_t>(value) >> 23;
  }
  return std::bit_cast<uint32_t>(value);
}

} // namespace kerf
