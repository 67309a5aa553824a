#include "weights/CodedRows.h"

#include "weights/Arrangement.h"

#include "support/Error.h"

#include <cstring>

namespace kerf::runtime {
namespace {

/// Scales keep their stored type, unless the pieces have several.
Coding commonCoding(std::span<const PieceReader> pieces) {
  Coding coding;
  for (const PieceReader &piece : pieces) {
    bool isFirst = &piece == pieces.data();
    if (!isFirst && piece.encoding().codes != coding.codes)
      fail(ErrorCode::InvalidFile, "the bundle is damaged: a weight mixes kinds of codes");
    coding.codes = piece.encoding().codes;
    coding.scales =
        isFirst || piece.scaleType() == coding.scales ? piece.scaleType() : ScaleType::F32;
    coding.hasZeros |= piece.encoding().hasZeros;
    coding.hasFactor |= piece.encoding().hasFactor();
  }
  return coding;
}

} // namespace

CodedRows::CodedRows(std::span<const PieceReader> pieces, Matrix &matrix)
    : pieces(pieces), matrix(matrix) {
  bool hasOwnOrders = std::ranges::any_of(
      pieces, [](const PieceReader &piece) { return piece.encoding().isReordered; });
  std::vector groups(hasOwnOrders ? matrix.count : 1, ColumnGroups(matrix.columns));
  for (const PieceReader &piece : pieces)
    for (int64_t index = 0; index < std::ssize(groups); ++index)
      for (const std::vector<int32_t> &own : piece.readGroups(index * matrix.rows, matrix.rows))
        groups[index].refine(own);
  Coding &coding = matrix.coding = commonCoding(pieces);
  orders = arrange(groups, coding);
  coding.orderStride = groups.size() > 1 ? coding.depth : 0;
  for (int64_t at = 0; at < std::ssize(orders); ++at)
    isInOrder &= orders[at] == (at % coding.depth < matrix.columns ? at % coding.depth : -1);
}

std::span<const int32_t> CodedRows::order() const {
  return isInOrder ? std::span<const int32_t>() : orders;
}

void CodedRows::operator()(int64_t first, int64_t count, std::byte *to, int64_t stride) const {
  std::fill_n(to, count * stride, std::byte{0});
  for (const PieceReader &piece : pieces)
    piece.readCodes(first, count, [&](const CodeBlock &block, int64_t row) {
      write(block, first + row, to + row * stride, stride);
    });
}

void CodedRows::write(const CodeBlock &block, int64_t firstRow, std::byte *to,
                      int64_t stride) const {
  const Coding &coding = matrix.coding;
  int64_t scaleBytes = sizeOf(coding.scales), groups = coding.groups();
  std::vector<uint8_t> sorted(coding.depth);
  for (int64_t row = 0; row < std::ssize(block.codes) / matrix.columns; ++row, to += stride) {
    const int32_t *order = &orders[(firstRow + row) / matrix.rows * coding.orderStride];
    const uint8_t *codes = &block.codes[row * matrix.columns];
    if (isInOrder)
      std::copy_n(codes, matrix.columns, sorted.begin());
    else
      std::transform(order, order + coding.depth, sorted.begin(),
                     [=](int32_t column) { return column < 0 ? 0 : codes[column]; });
    coding.writeCodes(sorted.data(), to);
    if (coding.hasFactor)
      std::memcpy(to + coding.factorAt(), &block.factor, sizeof(float));
    std::byte *scales = to + coding.scalesAt(), *zeros = to + coding.zerosAt();
    for (int64_t group = 0; group < groups; ++group) {
      int32_t column = order[std::max<int64_t>(group * coding.span - coding.offset, 0)];
      if (column < 0)
        continue;
      int64_t own = row * block.groups + block.groupOf[column];
      uint32_t bits =
          block.scaleType == coding.scales
              ? block.scales[own]
              : std::bit_cast<uint32_t>(scaleToFloat(block.scaleType, block.scales[own]));
      std::memcpy(scales + group * scaleBytes, &bits, scaleBytes);
      if (coding.hasZeros)
        zeros[group] =
            static_cast<std::byte>(block.zeros.empty() ? middleOf(coding.codes) : block.zeros[own]);
    }
  }
}

} // namespace kerf::runtime
