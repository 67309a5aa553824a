#include "core/Weights.h"

#include "core/Random.h"
#include "format/Checkpoint.h"
#include "format/Numbers.h"
#include "format/Program_generated.h"

#include <cstring>

namespace kerf::runtime {
namespace {

using RangeList = flatbuffers::Vector<const fb::Range *>;

constexpr int64_t kPoolElements = 1 << 18;
/// Uniform with this bound has the deviation that transformers initialises with, 0.02.
constexpr float kRandomBound = 0.035F;

std::vector<std::string> namesOf(const fb::Piece &piece) {
  std::vector<std::string> names;
  for (const flatbuffers::String *name : *piece.names())
    names.push_back(name->str());
  return names;
}

Shape shapeOf(const fb::Piece &piece) { return {piece.shape()->begin(), piece.shape()->end()}; }

/// The total size of `ranges`, or -1 if one is not inside [0, limit).
int64_t sizeInside(const RangeList &ranges, int64_t limit) {
  int64_t total = 0, end = 0;
  for (const fb::Range *range : ranges) {
    if (range->begin() < end || range->end() < range->begin() || range->end() > limit)
      return -1;
    end = range->end();
    total += end - range->begin();
  }
  return total;
}

/// The stored tensor's rows and columns. For a matrix, its first dimension has the rows; a vector's
/// tensor counts as one column.
std::pair<int64_t, int64_t> storedExtent(const fb::Piece &piece, bool isMatrix) {
  Shape shape = shapeOf(piece);
  if (!isMatrix)
    return {countElements(shape), 1};
  if (shape.size() < 2)
    return {-1, -1};
  return {shape[0], countElements({shape.begin() + 1, shape.end()})};
}

template <typename T>
void transpose(const std::byte *from, int64_t rows, int64_t columns, std::byte *to,
               int64_t stride) {
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t row = 0; row < rows; ++row)
      reinterpret_cast<T *>(to)[column * stride + row] =
          reinterpret_cast<const T *>(from)[row * columns + column];
}

} // namespace

class WeightSource::PieceReader {
public:
  PieceReader(const WeightSource &source, const fb::Parameter &parameter, const fb::Piece &piece)
      : source(source), piece(piece), type(static_cast<DType>(parameter.type())),
        isMatrix(parameter.is_matrix()), storedColumns(storedExtent(piece, isMatrix).second),
        seed(fingerprint(namesOf(piece).at(0))),
        tensor(source.checkpoint ? &source.checkpoint->require(namesOf(piece), shapeOf(piece))
                                 : nullptr) {}

  /// Writes those of the parameter's rows [first, first + count) that this piece fills.
  void read(int64_t first, int64_t count, std::byte *to, int64_t stride) const {
    int64_t row = piece.first_row();
    for (const fb::Range *rows : *piece.rows()) {
      int64_t size = rows->end() - rows->begin();
      int64_t begin = std::max(row, first), end = std::min(row + size, first + count);
      std::byte *corner = to + std::max<int64_t>(begin - first, 0) * stride * sizeOf(type);
      for (const fb::Range *columns : *piece.columns()) {
        int64_t width = columns->end() - columns->begin();
        if (begin < end)
          readBlock({rows->begin() + begin - row, end - begin, columns->begin(), width}, corner,
                    stride);
        corner += width * sizeOf(type);
      }
      row += size;
    }
  }

private:
  struct Block {
    int64_t row, rows, column, columns;
  };

  void readBlock(Block block, std::byte *to, int64_t stride) const {
    if (!piece.transposed()) {
      readStored(block, to, stride);
      return;
    }
    std::vector<std::byte> stored(block.rows * block.columns * sizeOf(type));
    readStored({block.column, block.columns, block.row, block.rows}, stored.data(), block.rows);
    auto *move = type == DType::F32 ? transpose<uint32_t> : transpose<uint16_t>;
    move(stored.data(), block.columns, block.rows, to, stride);
  }

  void readStored(Block block, std::byte *to, int64_t stride) const {
    if (tensor && block.columns == storedColumns && stride == storedColumns)
      block = {block.row, 1, 0, block.rows * storedColumns}; // One read serves all the rows.
    std::vector<std::byte> unconverted;
    for (int64_t row = block.row; row < block.row + block.rows; ++row) {
      if (tensor)
        readElements(row * storedColumns + block.column, block.columns, to, unconverted);
      else
        inventElements(row, block.column, block.columns, to);
      to += stride * sizeOf(type);
    }
  }

  void readElements(int64_t first, int64_t count, std::byte *to,
                    std::vector<std::byte> &unconverted) const {
    DType stored = tensor->dtype.value_or(type);
    int64_t offset = tensor->offset + first * sizeOf(stored), bytes = count * sizeOf(stored);
    if (stored == type) {
      tensor->file->read(offset, to, bytes);
      return;
    }
    unconverted.resize(bytes);
    tensor->file->read(offset, unconverted.data(), bytes);
    convert(stored, unconverted.data(), type, to, count);
  }

  /// A row is a window into the pool, so that 8 billion weights cost no more than copying them.
  void inventElements(int64_t row, int64_t column, int64_t count, std::byte *to) const {
    if (!isMatrix) { // Near 1, as a norm's weight is.
      float value = 0.75F + uniformAt(seed, row) / 2;
      convert(DType::F32, &value, type, to, 1);
      return;
    }
    auto start = static_cast<int64_t>((randomAt(seed, row) + column) % kPoolElements);
    for (int64_t part = 0; count > 0; count -= part, to += part * sizeOf(type), start = 0) {
      part = std::min(count, kPoolElements - start);
      std::memcpy(to, &source.pools[static_cast<size_t>(type)][start * sizeOf(type)],
                  part * sizeOf(type));
    }
  }

  const WeightSource &source;
  const fb::Piece &piece;
  DType type;
  bool isMatrix;
  int64_t storedColumns;
  uint64_t seed;
  const StoredTensor *tensor;
};

void addBytesOf(const fb::Parameter &parameter, int64_t &total) {
  auto isExtent = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  int64_t bytes = 0;
  if (!isExtent(parameter.rows()) || !isExtent(parameter.columns()) ||
      parameter.type() > fb::ElementType::MAX ||
      (!parameter.is_matrix() && parameter.columns() != 1) ||
      __builtin_mul_overflow(parameter.rows() * parameter.columns(),
                             sizeOf(static_cast<DType>(parameter.type())), &bytes) ||
      __builtin_add_overflow(total, bytes, &total))
    fail(ErrorCode::InvalidFile, "the bundle is damaged: a parameter has a bad size");
}

WeightSource::WeightSource(const std::filesystem::path &folder)
    : checkpoint(std::make_unique<Checkpoint>(folder)) {}

WeightSource::WeightSource() {
  std::vector<float> values(kPoolElements);
  for (int64_t i = 0; i < kPoolElements; ++i)
    values[i] = (2 * uniformAt(0, i) - 1) * kRandomBound;
  for (DType type : {DType::F32, DType::BF16, DType::F16})
    convert(DType::F32, values.data(), type,
            pools.emplace_back(kPoolElements * sizeOf(type)).data(), kPoolElements);
}

WeightSource::~WeightSource() = default;

void WeightSource::check(const fb::Parameter &parameter) const {
  for (const fb::Piece *piece : *parameter.pieces()) {
    auto [rows, columns] = storedExtent(*piece, parameter.is_matrix());
    if (piece->transposed())
      std::swap(rows, columns);
    int64_t height = sizeInside(*piece->rows(), rows);
    if (piece->names()->size() == 0 || height < 0 || piece->first_row() < 0 ||
        height > parameter.rows() - piece->first_row() ||
        sizeInside(*piece->columns(), columns) != parameter.columns())
      fail(ErrorCode::InvalidFile, "the bundle is damaged: a slice lies outside its weight");
    if (checkpoint)
      checkpoint->require(namesOf(*piece), shapeOf(*piece));
  }
}

HostTensor WeightSource::readIntegers(const fb::Parameter &parameter) const {
  const fb::Piece *piece = parameter.pieces()->size() == 1 ? parameter.pieces()->Get(0) : nullptr;
  if (!piece || piece->names()->size() == 0)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: a weight has no name");
  if (!checkpoint)
    fail(ErrorCode::InvalidArgument, namesOf(*piece)[0],
         " holds integers, which cannot be made up; give --weights DIR");
  return readTensor(checkpoint->require(namesOf(*piece), shapeOf(*piece), /*ofFloats=*/false));
}

RowReader WeightSource::reader(const fb::Parameter &parameter) const {
  std::vector<PieceReader> readers;
  int64_t filled = 0;
  for (const fb::Piece *piece : *parameter.pieces()) {
    readers.emplace_back(*this, parameter, *piece);
    filled += sizeInside(*piece->rows(), INT64_MAX);
  }
  int64_t gapBytes = filled == parameter.rows() ? 0 : sizeOf(static_cast<DType>(parameter.type()));
  return [readers, gapBytes](int64_t first, int64_t count, std::byte *to, int64_t stride) {
    if (gapBytes > 0)
      std::memset(to, 0, count * stride * gapBytes);
    for (const PieceReader &piece : readers)
      piece.read(first, count, to, stride);
  };
}

Matrix WeightSource::load(const fb::Parameter &parameter, Device &device) const {
  auto type = static_cast<DType>(parameter.type());
  RowReader read = reader(parameter);
  if (parameter.is_matrix())
    return device.loadMatrix(parameter.rows(), parameter.columns(), type, read);

  // Zeros follow, for a linear that writes past its last column.
  std::vector<std::byte> values(roundUp(parameter.rows() + 1, 16) * sizeOf(type));
  read(0, parameter.rows(), values.data(), 1);
  std::byte *data = device.allocate(std::ssize(values));
  device.upload(data, values.data(), std::ssize(values));
  return {data, parameter.rows(), 1, type};
}

} // namespace kerf::runtime
