// Reorders a matrix's rows into panels, which is most of the work of loading it.
#include "cpu/Kernels.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/Panels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// As many rows as a short vector has lanes.
template <typename T>
using Side = hn::CappedTag<T, 16 / sizeof(T)>;

/// Transposes a square into a panel. Each round moves one bit of the row's number to the lane's.
template <typename T>
HWY_INLINE void transposeSquare(const T *from, int64_t stride, T *to) {
  constexpr int kSide = hn::MaxLanes(Side<T>());
  std::array<hn::Vec<Side<T>>, kSide> rows;
  for (int row = 0; row < kSide; ++row)
    rows[row] = hn::LoadU(Side<T>(), from + row * stride);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int bit = 1; bit < kSide; bit *= 2) {
    decltype(rows) mixed;
    for (int row = 0; row < kSide; row += 2) {
      mixed[row] = hn::InterleaveLower(Side<T>(), rows[row / 2], rows[(row + kSide) / 2]);
      mixed[row + 1] = hn::InterleaveUpper(Side<T>(), rows[row / 2], rows[(row + kSide) / 2]);
    }
    rows = mixed;
  }
#endif
  for (int row = 0; row < kSide; ++row)
    hn::StoreU(rows[row], Side<T>(), to + row * kPanelRows);
}

template <typename T>
void pack(const std::byte *rows, int64_t columns, std::byte *panel) {
  const auto *from = reinterpret_cast<const T *>(rows);
  auto *to = reinterpret_cast<T *>(panel);
  // In runs of columns, whose part of the panel stays in the first-level cache.
  constexpr int64_t kSide = hn::MaxLanes(Side<T>()), kRun = 256 / sizeof(T);
  int64_t whole = columns / kSide * kSide;
  for (int64_t first = 0; first < whole; first += kRun) {
    const T *next = to + (first + kRun) * kPanelRows;
    for (int64_t row = 0; row < kPanelRows; row += kSide) {
      for (int64_t column = first; column < std::min(first + kRun, whole); column += kSide) {
        __builtin_prefetch(next, 1);
        next += kSide * kSide;
        transposeSquare(from + row * columns + column, columns, to + column * kPanelRows + row);
      }
    }
  }
  for (int64_t column = whole; column < columns; ++column)
    for (int64_t row = 0; row < kPanelRows; ++row)
      to[column * kPanelRows + row] = from[row * columns + column];
}

void packWords(const Matrix &matrix, const std::byte *rows, std::byte *panel) {
  int64_t words = paddedColumns(matrix) / columnsPerWord(matrix);
  (matrix.type == DType::F16 ? pack<uint16_t> : pack<uint32_t>)(rows, words, panel);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {

HWY_EXPORT(packWords);

namespace {

void packRecords(const Coding &coding, const std::byte *records, std::byte *panel) {
  int64_t stride = coding.recordBytes();
  auto gather = [&]<int64_t Bytes>(int64_t at, int64_t end) {
    for (; at < end; at += Bytes)
      for (int64_t row = 0; row < kPanelRows; ++row, panel += Bytes)
        std::memcpy(panel, records + row * stride + at, Bytes);
  };
  auto take = [&](int64_t at, int64_t bytes, int64_t count) {
    if (bytes == 4)
      gather.operator()<4>(at, at + 4 * count);
    else if (bytes == 2)
      gather.operator()<2>(at, at + 2 * count);
    else
      gather.operator()<1>(at, at + count);
  };
  take(coding.factorAt(), 4, coding.hasFactor);
  for (int64_t group = 0, bits = bitsOf(coding.codes); group < coding.groups(); ++group) {
    take(coding.scalesAt() + group * sizeOf(coding.scales), sizeOf(coding.scales), 1);
    take(coding.zerosAt() + group, 1, coding.hasZeros);
    int64_t first = startOf(coding, group), codes = startOf(coding, group + 1) - first;
    take(first * bits / 8, bits == 4 ? 4 : 2, codes / (bits == 4 ? 8 : 2));
  }
}

} // namespace

void packPanel(const Matrix &matrix, const std::byte *rows, std::byte *panel) {
  if (matrix.isQuantized())
    packRecords(matrix.coding, rows, panel);
  else
    HWY_DYNAMIC_DISPATCH(packWords)(matrix, rows, panel);
}

} // namespace kerf::runtime::cpu
#endif
