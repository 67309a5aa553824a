// Scalar conversion to and from the 16-bit formats, and from the 8-bit one.
#pragma once

#include <bit>
#include <cstdint>

namespace kerf {

inline float bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t floatToBf16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) // Rounding could carry a NaN into infinity.
    return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float f16ToFloat(uint16_t bits) {
  uint32_t sign = (bits & 0x8000U) << 16;
  uint32_t magnitude = (bits & 0x7fffU) << 13;
  if (magnitude >= 0x0f800000)
    return std::bit_cast<float>(sign | magnitude | 0x7f800000);
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  float value = std::bit_cast<float>(magnitude) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(value));
}

inline uint16_t floatToF16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  uint32_t sign = bits >> 16 & 0x8000;
  uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude >= 0x47800000) // 65536 or more, infinity or NaN
    return static_cast<uint16_t>(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
  if (magnitude < 0x38800000) {
    // A subnormal's last place is 2^-24, as is that of a float next to 0.5: the sum rounds it.
    float shifted = std::bit_cast<float>(magnitude) + 0.5F;
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(shifted) - 0x3f000000));
  }
  uint32_t rebiased = magnitude - (112U << 23);
  return static_cast<uint16_t>(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13);
}

constexpr bool isE4m3Nan(uint8_t code) { return (code & 0x7f) == 0x7f; }

/// A code's bits, moved into an f16, give its value over this. That holds for subnormals too, and
/// for all codes but NaN.
constexpr float kE4m3OverF16 = 256;

inline float e4m3ToFloat(uint8_t code) {
  auto half = static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7);
  return f16ToFloat(isE4m3Nan(code) ? 0x7e00 : half) * kE4m3OverF16;
}

} // namespace kerf
