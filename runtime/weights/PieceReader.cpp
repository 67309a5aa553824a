#include "weights/PieceReader.h"

#include "support/Error.h"
#include "support/Half.h"
#include "support/Random.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kerf::runtime {
namespace {

constexpr int64_t kPoolElements = 1 << 18;
/// Uniform with this bound has the deviation that transformers initialises with, 0.02.
constexpr float kRandomBound = 0.035F;
/// Random codes lie between 32 and 448, and this gives them about that deviation too.
constexpr float kRandomScale = 1e-4F;

template <typename T>
void transpose(const std::byte *from, int64_t rows, int64_t columns, std::byte *to,
               int64_t stride) {
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t row = 0; row < rows; ++row)
      reinterpret_cast<T *>(to)[column * stride + row] =
          reinterpret_cast<const T *>(from)[row * columns + column];
}

[[noreturn]] void refuseDamaged(const StoredTensor &tensor, const char *content) {
  fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name, " holds ", content,
       ", so the file is damaged; download it again");
}

/// The kernels decode without a test for NaN.
void refuseNan(const StoredTensor &tensor, std::span<const uint8_t> codes) {
  uint8_t largest = 0;
  for (uint8_t code : codes)
    largest = std::max<uint8_t>(largest, code & 0x7f);
  if (isE4m3Nan(largest))
    refuseDamaged(tensor, "NaN");
}

void readWidenedCodes(const StoredTensor &tensor, DType type, int64_t offset,
                      std::span<uint8_t> codes) {
  std::vector<std::byte> stored(codes.size() * sizeOf(type));
  std::vector<float> values(codes.size());
  tensor.read(offset, stored.data(), std::ssize(stored));
  convert(type, stored.data(), DType::F32, values.data(), std::ssize(values));
  for (size_t index = 0; index < codes.size(); ++index) {
    uint16_t half = floatToF16(values[index] / kE4m3OverF16);
    codes[index] = (half >> 8 & 0x80) | (half >> 7 & 0x7f);
    if (e4m3ToFloat(codes[index]) != values[index])
      fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name,
           " has scales as if it held FP8 codes, but ", values[index],
           " is no such code; if the scales have been applied already, remove them");
  }
}

} // namespace

RandomPools makeRandomPools() {
  RandomPools pools;
  std::vector<float> values(kPoolElements);
  for (int64_t i = 0; i < kPoolElements; ++i) {
    values[i] = (2 * uniformAt(0, i) - 1) * kRandomBound;
    pools.back().push_back(
        static_cast<std::byte>((values[i] < 0) << 7 | (0x60 + randomAt(1, i) % 31)));
  }
  for (DType type : {DType::F32, DType::BF16, DType::F16}) {
    std::vector<std::byte> &pool = pools[static_cast<size_t>(type)];
    pool.resize(kPoolElements * sizeOf(type));
    convert(DType::F32, values.data(), type, pool.data(), kPoolElements);
  }
  return pools;
}

WeightSpec specOf(const fb::Piece &piece) {
  WeightSpec spec{{}, {piece.shape()->begin(), piece.shape()->end()}, piece.stacked()};
  for (const flatbuffers::String *name : *piece.names())
    spec.names.push_back(name->str());
  if (const fb::Quantization *stored = piece.quantization())
    spec.scaling = {stored->block_rows(), stored->block_columns(), stored->suffix()->str()};
  return spec;
}

std::pair<int64_t, int64_t> storedExtent(const fb::Parameter &parameter, const fb::Piece &piece) {
  Shape shape(piece.shape()->begin(), piece.shape()->end());
  int64_t elements = countElements(shape),
          rowDims = parameter.matrices() < 0 || shape.size() == 2 ? 1 : 2;
  if (!parameter.is_matrix())
    return {elements, 1};
  if (std::ssize(shape) <= rowDims)
    return {-1, -1};
  return {countElements({shape.begin(), shape.begin() + rowDims}),
          countElements({shape.begin() + rowDims, shape.end()})};
}

PieceReader::PieceReader(const fb::Parameter &parameter, const fb::Piece &piece,
                         const Checkpoint *checkpoint, const RandomPools &pools, bool keepsCodes)
    : piece(piece), pools(pools), spec(specOf(piece)), type(static_cast<DType>(parameter.type())),
      isMatrix(parameter.is_matrix()), keepsCodes(keepsCodes),
      elementBytes(keepsCodes ? 1 : sizeOf(type)),
      storedColumns(storedExtent(parameter, piece).second),
      tensorElements(countElements({spec.shape.begin() + spec.isStacked, spec.shape.end()})),
      tensors(checkpoint && !piece.values() ? checkpoint->require(spec)
                                            : std::vector<StoredWeight>()) {
  for (const StoredWeight &tensor : tensors) {
    if (!tensor.scales)
      continue;
    HostTensor factors = readTensor(*tensor.scales).convertedTo(ScalarType::F32);
    const auto *first = reinterpret_cast<const float *>(factors.bytes.data());
    const float *last = first + countElements(factors.shape);
    if (!std::all_of(first, last, [](float factor) { return std::isfinite(factor); }))
      refuseDamaged(*tensor.scales, "NaN or infinity");
    scales.insert(scales.end(), first, last);
  }
}

template <typename Visit>
void PieceReader::forEachBlock(int64_t first, int64_t count, const Visit &visit) const {
  int64_t row = piece.first_row();
  for (const fb::Range *rows : *piece.rows()) {
    int64_t size = rows->end() - rows->begin(), column = 0;
    int64_t begin = std::max(row, first), end = std::min(row + size, first + count);
    for (const fb::Range *columns : *piece.columns()) {
      int64_t width = columns->end() - columns->begin();
      if (begin < end && width > 0)
        visit(Block{rows->begin() + begin - row, end - begin, columns->begin(), width},
              begin - first, column);
      column += width;
    }
    row += size;
  }
}

void PieceReader::read(int64_t first, int64_t count, std::byte *to, int64_t stride) const {
  forEachBlock(first, count, [&](Block block, int64_t row, int64_t column) {
    std::byte *corner = to + (row * stride + column) * elementBytes;
    if (!piece.transposed()) {
      readStored(block, corner, stride);
      return;
    }
    std::vector<std::byte> stored(block.rows * block.columns * elementBytes);
    readStored({block.column, block.columns, block.row, block.rows}, stored.data(), block.rows);
    constexpr std::array kMoves{transpose<uint8_t>, transpose<uint16_t>, transpose<uint32_t>};
    kMoves[elementBytes / 2](stored.data(), block.columns, block.rows, corner, stride);
  });
}

void PieceReader::readScales(const Matrix &matrix, int64_t first, int64_t count, float *to,
                             int64_t stride) const {
  const Scales &layout = matrix.scales;
  forEachBlock(first, count, [&](Block block, int64_t firstRow, int64_t firstColumn) {
    for (int64_t column = 0; column < block.columns;) {
      int64_t index = (firstColumn + column + layout.offset) / layout.span;
      for (int64_t row = 0; row < block.rows; ++row) {
        std::array place{block.row + row, block.column + column};
        to[(firstRow + row) * stride + index] =
            scaleOf(place[piece.transposed()] * storedColumns + place[!piece.transposed()]);
      }
      column = (index + 1) * layout.span - layout.offset - firstColumn;
    }
  });
}

float PieceReader::scaleOf(int64_t element) const {
  if (tensors.empty())
    return kRandomScale;
  int64_t rows = spec.shape.end()[-2], columns = spec.shape.back();
  int64_t matrix = element / columns / rows, row = element / columns % rows;
  const BlockScaling &block = *spec.scaling;
  return scales[(matrix * ceilDiv(rows, block.rows) + row / block.rows) *
                    ceilDiv(columns, block.columns) +
                element % columns / block.columns];
}

void PieceReader::readStored(Block block, std::byte *to, int64_t stride) const {
  if (!tensors.empty() && block.columns == storedColumns && stride == storedColumns)
    block = {block.row, 1, 0, block.rows * storedColumns}; // One read serves all the rows.
  for (int64_t row = block.row; row < block.row + block.rows; ++row, to += stride * elementBytes) {
    if (const flatbuffers::String *values = piece.values()) {
      convert(DType::F32, values->data() + (row * storedColumns + block.column) * sizeof(float),
              type, to, block.columns);
      continue;
    }
    if (tensors.empty()) {
      inventElements(row, block.column, block.columns, to);
      continue;
    }
    int64_t first = row * storedColumns + block.column;
    for (int64_t done = 0, part = 0; done < block.columns; done += part) {
      part = std::min(block.columns - done, tensorElements - (first + done) % tensorElements);
      readElements(first + done, part, to + done * elementBytes);
    }
  }
}

void PieceReader::readElements(int64_t first, int64_t count, std::byte *to) const {
  const StoredTensor &tensor = *tensors[first / tensorElements].values;
  int64_t size = tensor.dtype ? sizeOf(*tensor.dtype) : 1;
  int64_t offset = first % tensorElements * size;
  if (!spec.scaling) {
    std::vector<std::byte> stored(tensor.dtype == type ? 0 : count * size);
    tensor.read(offset, stored.empty() ? to : stored.data(), count * size);
    if (!stored.empty())
      convert(tensor.dtype.value_or(type), stored.data(), type, to, count);
    return;
  }
  std::vector<uint8_t> own(keepsCodes ? 0 : count);
  std::span codes(keepsCodes ? reinterpret_cast<uint8_t *>(to) : own.data(), count);
  if (tensor.dtype)
    readWidenedCodes(tensor, *tensor.dtype, offset, codes);
  else
    tensor.read(offset, codes.data(), count);
  if (keepsCodes)
    refuseNan(tensor, codes);
  else
    decode(own, first, to);
}

void PieceReader::decode(const std::vector<uint8_t> &codes, int64_t first, std::byte *to) const {
  std::vector<float> values(codes.size());
  for (int64_t i = 0; i < std::ssize(codes); ++i)
    values[i] = e4m3ToFloat(codes[i]) * scaleOf(first + i);
  convert(DType::F32, values.data(), type, to, std::ssize(values));
}

/// A row is a window into the pool, so that 8 billion weights cost no more than copying them.
void PieceReader::inventElements(int64_t row, int64_t column, int64_t count, std::byte *to) const {
  uint64_t seed = fingerprint(spec.names.front());
  if (!isMatrix) { // Near 1, as a norm's weight is.
    float value = 0.75F + uniformAt(seed, row) / 2;
    convert(DType::F32, &value, type, to, 1);
    return;
  }
  std::vector<uint8_t> codes(spec.scaling && !keepsCodes ? count : 0);
  std::byte *next = codes.empty() ? to : reinterpret_cast<std::byte *>(codes.data());
  const std::vector<std::byte> &pool =
      spec.scaling ? pools.back() : pools[static_cast<size_t>(type)];
  int64_t size = std::ssize(pool) / kPoolElements;
  auto start = static_cast<int64_t>((randomAt(seed, row) + column) % kPoolElements);
  for (int64_t part = 0; count > 0; count -= part, next += part * size, start = 0) {
    part = std::min(count, kPoolElements - start);
    std::memcpy(next, &pool[start * size], part * size);
  }
  decode(codes, 0, to);
}

} // namespace kerf::runtime
