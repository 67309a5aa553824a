// Floating-point element types, and conversion between them on the host.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kerf {

enum class DType : uint8_t { F32, BF16, F16 };

constexpr int64_t sizeOf(DType type) { return type == DType::F32 ? 4 : 2; }

/// "f32", "bf16" or "f16".
std::string_view nameOf(DType type);
/// Also takes the usual long spellings, such as "bfloat16" and "fp16", in any letter case.
std::optional<DType> parseDType(std::string_view name);

/// Converts `count` elements, rounding to nearest even. Neither pointer need be aligned.
void convert(DType fromType, const void *from, DType toType, void *to, int64_t count);

} // namespace kerf
