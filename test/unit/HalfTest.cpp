#include "support/Half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace kerf {
namespace {

/// Each finite value survives, and the point midway to the next one goes to the even neighbour.
void checkRounding(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    float low = widen(bits), middle = low + (widen(bits + 1) - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(infinity), INFINITY);
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7f800001)))));
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0xffffffff)))));
}

TEST(Half, Bf16RoundsToNearestEven) {
  checkRounding(bf16ToFloat, floatToBf16, 0x7f80);
  EXPECT_EQ(bf16ToFloat(0x3fc0), 1.5F);
}

TEST(Half, F16RoundsToNearestEven) {
  checkRounding(f16ToFloat, floatToF16, 0x7c00);
  EXPECT_EQ(f16ToFloat(1), 0x1p-24F);
  EXPECT_EQ(f16ToFloat(0x7bff), 65504);
  EXPECT_EQ(floatToF16(65520), 0x7c00);
}

TEST(E4m3, HasTheValuesOfItsDefinition) {
  for (uint8_t code = 0; code < 0x7f; ++code) {
    double value = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    EXPECT_EQ(e4m3ToFloat(code), value);
    EXPECT_EQ(e4m3ToFloat(code | 0x80), -value);
  }
  EXPECT_EQ(e4m3ToFloat(0x7e), 448);
  EXPECT_TRUE(std::isnan(e4m3ToFloat(0x7f)) && std::isnan(e4m3ToFloat(0xff)));
}

} // namespace
} // namespace kerf
