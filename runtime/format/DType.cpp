#include "format/DType.h"

#include "support/Half.h"
#include "support/Units.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kerf {
namespace {

template <typename From, typename To, auto Convert>
void mapElements(const void *from, void *to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const char *>(from) + i * sizeof(From), sizeof(From));
    To result = Convert(value);
    std::memcpy(static_cast<char *>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

uint16_t bf16ToF16(uint16_t bits) { return floatToF16(bf16ToFloat(bits)); }
uint16_t f16ToBf16(uint16_t bits) { return floatToBf16(f16ToFloat(bits)); }

constexpr std::array<std::string_view, 3> kNames{"f32", "bf16", "f16"};

} // namespace

std::string_view nameOf(DType type) { return kNames.at(static_cast<size_t>(type)); }

std::optional<DType> parseDType(std::string_view name) {
  using Spellings = std::array<std::string_view, 4>;
  constexpr std::array kSpellings{Spellings{"f32", "fp32", "float32", "float"},
                                  Spellings{"bf16", "bfloat16"},
                                  Spellings{"f16", "fp16", "float16", "half"}};
  std::string lower = lowercase(name.substr(name.starts_with("torch.") ? 6 : 0));
  for (size_t type = 0; type < kSpellings.size() && !lower.empty(); ++type)
    if (std::ranges::count(kSpellings[type], lower) > 0)
      return static_cast<DType>(type);
  return std::nullopt;
}

void convert(DType fromType, const void *from, DType toType, void *to, int64_t count) {
  if (count == 0)
    return;
  if (fromType == toType)
    std::memcpy(to, from, count * sizeOf(toType));
  else if (fromType == DType::F32 && toType == DType::BF16)
    mapElements<float, uint16_t, floatToBf16>(from, to, count);
  else if (fromType == DType::F32)
    mapElements<float, uint16_t, floatToF16>(from, to, count);
  else if (fromType == DType::BF16 && toType == DType::F32)
    mapElements<uint16_t, float, bf16ToFloat>(from, to, count);
  else if (fromType == DType::BF16)
    mapElements<uint16_t, uint16_t, bf16ToF16>(from, to, count);
  else if (toType == DType::F32)
    mapElements<uint16_t, float, f16ToFloat>(from, to, count);
  else
    mapElements<uint16_t, uint16_t, f16ToBf16>(from, to, count);
}

} // namespace kerf
