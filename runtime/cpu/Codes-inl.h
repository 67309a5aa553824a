// From the codes and scales in a panel to vectors. Like Simd-inl.h, it is included once for every
// instruction set.
#if defined(KERF_CPU_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KERF_CPU_CODES_INL_H
#undef KERF_CPU_CODES_INL_H
#else
#define KERF_CPU_CODES_INL_H
#endif

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {

using Words = hn::RebindToSigned<Floats>;
using Shorts = hn::Rebind<int16_t, Floats>;
using Strip = std::array<Vec, 2>;

template <typename T>
HWY_INLINE auto loadLanes(const std::byte *from) {
  return hn::LoadU(hn::Rebind<T, Floats>(), reinterpret_cast<const T *>(from));
}

/// Of the e4m3 codes in the high bytes, the values over kE4m3OverF16.
HWY_INLINE Vec widenE4m3(hn::Vec<Shorts> codes) {
  auto halves = hn::AndNot(hn::Set(Shorts(), 0x407f), hn::ShiftRight<1>(codes));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves));
}

HWY_INLINE Vec loadScales(ScaleType type, const std::byte *scales, int64_t row) {
  if (type == ScaleType::BF16)
    return hn::PromoteTo(Floats(), loadLanes<hwy::bfloat16_t>(scales + 2 * row));
  if (type == ScaleType::F16)
    return hn::PromoteTo(Floats(), loadLanes<hwy::float16_t>(scales + 2 * row));
  if (type == ScaleType::F32)
    return loadLanes<float>(scales + 4 * row);
  auto bytes = loadLanes<uint8_t>(scales + row);
  if (type == ScaleType::E4M3)
    return widenE4m3(hn::ShiftLeft<8>(hn::PromoteTo(Shorts(), bytes))) * splat(kE4m3OverF16);
  return hn::BitCast(Floats(), hn::Max(hn::ShiftLeft<23>(hn::PromoteTo(Words(), bytes)),
                                       hn::Set(Words(), kLeastPowerBits)));
}

/// Without a lookup of 16 floats, a nibble is masked where it is, and its input scaled to match.
constexpr bool kMasksInPlace = HWY_TARGET != HWY_AVX3;
/// By the column of a run. The last would be the sign, so it is shifted.
constexpr std::array<float, kRunCodes> kInPlaceScales{1,       0x1p-16F, 0x1p-4F,  0x1p-20F,
                                                      0x1p-8F, 0x1p-24F, 0x1p-12F, 1};

template <bool IsDot>
constexpr int kStepsInRun = IsDot ? kRunCodes / 2 : kRunCodes;

/// Gives what a run's codes mean, exactly: a column a step as f32, or with `IsDot` two as bf16.
template <CodeType Type, bool IsDot>
class Decoder {
public:
  static constexpr bool kIsDot = IsDot;
  static constexpr int kSteps = kStepsInRun<IsDot>;
  static constexpr int64_t kRunBytes = kPanelRows * bitsOf(Type);
  /// What a 1 in the result stands for, but for `unitOf` its step.
  static constexpr float kUnit = Type == CodeType::E4M3 && !IsDot ? kE4m3OverF16 : 1;
  static constexpr float unitOf(int step) {
    return kMasksInPlace && Type == CodeType::Int4 ? kInPlaceScales[step] : 1;
  }

  /// For the rows from `row` on.
  HWY_INLINE Strip operator()(const std::byte *run, int64_t row, int step) const {
#if HWY_TARGET == HWY_AVX3
    if constexpr (IsDot && Type == CodeType::E4M3)
      return lookUpBytes(run + step * 2 * kPanelRows);
#endif
    return {vectorAt(run, row, step), vectorAt(run, row + kLanes, step)};
  }

private:
  HWY_INLINE Vec vectorAt(const std::byte *run, int64_t row, int step) const {
    if constexpr (bitsOf(Type) == 4) {
      return nibblesAt(loadLanes<int32_t>(run + 4 * row),
                       4 * (IsDot ? step : step / 2 + step % 2 * 4));
    } else if constexpr (IsDot) {
      const std::byte *pairs = run + (step * kPanelRows + row) * 2;
      auto first = hn::ShiftRight<16>(hn::BitCast(Words(), bytesAt(pairs, 0)));
      return hn::Or(hn::BitCast(Floats(), first), bytesAt(pairs, 1));
    } else {
      return bytesAt(run + (step / 2 * kPanelRows + row) * 2, step % 2);
    }
  }

  HWY_INLINE static Vec bytesAt(const std::byte *pairs, int half) {
    if constexpr (Type == CodeType::E4M3) {
      auto both = loadLanes<int16_t>(pairs);
      return widenE4m3(half == 0 ? hn::ShiftLeft<8>(both) : both);
    } else {
      auto both = hn::PromoteTo(Words(), loadLanes<uint16_t>(pairs));
      return hn::ConvertTo(Floats(), half == 0 ? hn::And(both, hn::Set(Words(), 255))
                                               : hn::ShiftRight<8>(both));
    }
  }

#if HWY_TARGET == HWY_AVX3
  static constexpr float meaning(int code) {
    if (Type != CodeType::E4M3)
      return Type == CodeType::E2M1 ? e2m1ToFloat(code) : static_cast<float>(code);
    return static_cast<float>((code < 8 ? 2 * code : (8 + code % 8) << code / 8)) / 1024;
  }

  /// Of f32; of bf16, twice, since an index has five bits; or the low bytes of bf16 and the high.
  static constexpr auto kTable = [] {
    std::array<uint8_t, 256> bytes{};
    for (int at = 0; at < 256; ++at) {
      auto [code, byte] = Type == CodeType::E4M3 ? std::pair(at % 128, 2 + at / 128)
                          : IsDot                ? std::pair(at / 2 % 16, 2 + at % 2)
                                                 : std::pair(at / 4 % 16, at % 4);
      bytes[at] = std::bit_cast<uint32_t>(meaning(code)) >> 8 * byte;
    }
    return bytes;
  }();

  HWY_INLINE static __m512i tablePart(size_t index) {
    return _mm512_loadu_si512(kTable.data() + 64 * index);
  }

  HWY_INLINE Vec nibblesAt(hn::Vec<Words> words, int shift) const {
    __m512i indices = shift == 0 ? words.raw : _mm512_srli_epi32(words.raw, shift);
    return Vec{_mm512_castsi512_ps(IsDot ? _mm512_permutexvar_epi16(indices, tablePart(0))
                                         : _mm512_permutexvar_epi32(indices, tablePart(0)))};
  }

  /// Arithmetic on the bits would make subnormals of bf16, which the dot products take for 0.
  HWY_INLINE static Strip lookUpBytes(const std::byte *pairs) {
    __m512i codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7),
                                             _mm512_loadu_si512(pairs));
    __m512i low = codes, high = codes;
    asm("vpermi2b %2, %1, %0" : "+v"(low) : "v"(tablePart(0)), "v"(tablePart(1)));
    asm("vpermi2b %2, %1, %0" : "+v"(high) : "v"(tablePart(2)), "v"(tablePart(3)));
    high = _mm512_ternarylogic_epi32(high, codes, _mm512_set1_epi8(-128), 0xf8); // a | b & c
    return {Vec{_mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high))},
            Vec{_mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high))}};
  }
#else
  HWY_INLINE Vec nibblesAt(hn::Vec<Words> words, int shift) const {
    if constexpr (Type == CodeType::Int4) {
      auto last = hn::ShiftRight<28>(hn::BitCast(hn::RebindToUnsigned<Floats>(), words));
      return hn::ConvertTo(Floats(), shift == 28 ? hn::BitCast(Words(), last)
                                                 : hn::And(words, hn::Set(Words(), 15 << shift)));
    } else {
      auto indices = hn::ShiftRightSame(words, shift);
#if HWY_TARGET == HWY_AVX2
      Vec size{_mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5, 1, 1.5, 2, 3, 4, 6), indices.raw)};
#else
      Vec steps = hn::ConvertTo(Floats(), hn::And(indices, hn::Set(Words(), 7)));
      Vec size = hn::Max(hn::Max(steps * splat(0.5), steps - splat(2)), steps + steps - splat(8));
#endif
      return hn::CopySignToAbs(size, hn::BitCast(Floats(), hn::ShiftLeft<28>(indices)));
    }
  }
#endif
};

/// Calls `body` with the Decoder for `type`.
template <bool IsDot, typename Body>
void withDecoder(CodeType type, const Body &body) {
  withCount<4>(static_cast<int>(type) + 1,
               [&](auto number) { body(Decoder<static_cast<CodeType>(number - 1), IsDot>()); });
}

template <int64_t Bytes>
HWY_INLINE void prefetchCodes(const std::byte *run) {
  for (int64_t byte = 0; byte < Bytes; byte += 64)
    __builtin_prefetch(run + byte + 1024, 0, 3);
}

/// What all the scales of a panel's rows from `row` on are multiplied by.
template <typename Source>
HWY_INLINE Vec loadFactors(const Coding &coding, const std::byte *panel, int64_t row) {
  return coding.hasFactor ? loadLanes<float>(panel + 4 * row) * splat(Source::kUnit)
                          : splat(Source::kUnit);
}

HWY_INLINE Vec loadZeros(const Coding &coding, const std::byte *header, int64_t row) {
  if (!coding.hasZeros)
    return splat(static_cast<float>(middleOf(coding.codes)));
  const std::byte *zeros = header + kPanelRows * sizeOf(coding.scales);
  return hn::ConvertTo(Floats(), hn::PromoteTo(Words(), loadLanes<uint8_t>(zeros + row)));
}

} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
