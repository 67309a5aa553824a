// A weight on a device.
#pragma once

#include "format/Codes.h"
#include "format/DType.h"
#include "support/Numbers.h"

#include <cstddef>
#include <span>

namespace kerf::runtime {

/// Codes come in runs of this many, which always share their scale.
constexpr int64_t kRunCodes = 8;
constexpr int64_t kMostSpan = 512;

/// The one form of a quantised matrix, whatever the checkpoint's layout. Each row has its own
/// scales, so that any rows of any weights can be stacked. No code is NaN.
///
/// A row has `depth` codes. That at position p stands for column `order[p]`, and has the scale
/// number (p + offset) / span. All three are multiples of kRunCodes.
struct Coding {
  CodeType codes = CodeType::E4M3;
  ScaleType scales = ScaleType::F32;
  /// A zero point for each scale, and an f32 for each row by which all its scales are multiplied.
  bool hasZeros = false, hasFactor = false;
  /// 0 if the matrix is not quantised, and at most kMostSpan.
  int64_t span = 0;
  int64_t offset = 0, depth = 0;
  /// In the device's memory, with -1 for padding. If null, positions are columns.
  const int32_t *order = nullptr;
  /// From one matrix's order to the next one's. 0 if they share it.
  int64_t orderStride = 0;

  int64_t groups() const { return depth > 0 ? ceilDiv(depth + offset, span) : 0; }

  /// A device is handed each row as a record: its codes, its factor, its scales, its zero points.
  int64_t factorAt() const { return roundUp(depth * bitsOf(codes) / 8, 16); }
  int64_t scalesAt() const { return factorAt() + (hasFactor ? 4 : 0); }
  int64_t zerosAt() const { return scalesAt() + groups() * sizeOf(scales); }
  int64_t recordBytes() const { return roundUp(zerosAt() + (hasZeros ? groups() : 0), 16); }

  /// From a byte for each. A run of four bits has its even codes in its first two bytes, so that
  /// one shift of a word finds a pair.
  void writeCodes(const uint8_t *from, std::byte *record) const {
    auto *to = reinterpret_cast<uint8_t *>(record);
    if (bitsOf(codes) == 8) {
      std::copy_n(from, depth, to);
      return;
    }
    for (const uint8_t *end = from + depth; from < end; from += kRunCodes)
      for (int first : {0, 4, 1, 5})
        *to++ = from[first] | from[first + 2] << 4;
  }
};

/// In a layout that only its device knows.
struct Matrix {
  std::byte *data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  DType type = DType::F32;
  /// The matrices of the experts.
  int64_t count = 1;
  Coding coding;

  bool isQuantized() const { return coding.span > 0; }
};

} // namespace kerf::runtime
