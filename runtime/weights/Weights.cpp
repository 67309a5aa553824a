#include "weights/Weights.h"

#include "format/Unread.h"
#include "weights/PieceReader.h"

#include <cstring>
#include <numeric>

namespace kerf::runtime {
namespace {

using RangeList = flatbuffers::Vector<const fb::Range *>;

void require(bool holds, const char *what) {
  if (!holds)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: ", what);
}

bool isExtent(int64_t size) { return size >= 0 && size <= INT32_MAX; }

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

int64_t allRows(const fb::Parameter &parameter) {
  return parameter.rows() * (parameter.matrices() < 0 ? 1 : parameter.matrices());
}

void checkPiece(const fb::Parameter &parameter, const fb::Piece &piece) {
  auto [rows, columns] = storedExtent(parameter, piece);
  int64_t dims = std::ssize(*piece.shape());
  bool isPlainMatrix = dims == 2 || (dims == 3 && parameter.matrices() >= 0);
  if (piece.transposed())
    std::swap(rows, columns);
  int64_t height = sizeInside(*piece.rows(), rows);
  require(piece.names()->size() > 0 && dims >= piece.stacked() && height >= 0 &&
              piece.first_row() >= 0 && height <= allRows(parameter) - piece.first_row() &&
              sizeInside(*piece.columns(), columns) == parameter.columns() &&
              (parameter.is_matrix() || !piece.transposed()),
          "a slice lies outside its weight");
  const fb::Quantization *blocks = piece.quantization();
  require(!piece.values() ||
              (!blocks && rows <= INT32_MAX && columns <= INT32_MAX &&
               piece.values()->size() % sizeof(float) == 0 &&
               std::cmp_equal(piece.values()->size() / sizeof(float), rows * columns)),
          "a table does not match its values");
  require(blocks ? dims >= 2 + piece.stacked() && isExtent(blocks->block_rows()) &&
                       isExtent(blocks->block_columns()) &&
                       blocks->block_rows() * blocks->block_columns() > 0 &&
                       (isPlainMatrix || !parameter.quantized())
                 : !parameter.quantized(),
          "a weight does not match its scales");
}

/// The widest spans of columns within which no piece goes from one block to another. For one run of
/// columns, those are the blocks themselves.
Scales layOutScales(const fb::Parameter &parameter) {
  int64_t span = 0;
  std::optional<int64_t> firstEdge;
  auto addEdge = [&](int64_t column) {
    firstEdge = firstEdge.value_or(column);
    span = std::gcd(span, column - *firstEdge);
  };
  for (const fb::Piece *piece : *parameter.pieces()) {
    const fb::Quantization &blocks = *piece->quantization();
    int64_t width = piece->transposed() ? blocks.block_rows() : blocks.block_columns(), column = 0;
    span = std::gcd(span, width);
    for (const fb::Range *range : *piece->columns()) {
      if (column > 0)
        addEdge(column);
      // The columns of transposed experts count on from one matrix to the next.
      int64_t matrixRows = std::max<int64_t>(piece->shape()->Get(piece->shape()->size() - 2), 1);
      int64_t begin = piece->transposed() ? range->begin() % matrixRows : range->begin();
      addEdge(column + (width - begin % width) % width);
      column += range->end() - range->begin();
    }
  }
  // One that is gathered has no pieces, and its shards' scales; this serves for an estimate.
  span = span > 0 ? span : std::max<int64_t>(parameter.columns(), 1);
  return {nullptr, span, (span - firstEdge.value_or(0) % span) % span};
}

/// Checks that the parameter is consistent. The result has no memory yet.
Matrix shapeOf(const fb::Parameter &parameter) {
  require(isExtent(parameter.rows()) && isExtent(parameter.columns()) &&
              (parameter.matrices() == -1 || isExtent(parameter.matrices())) &&
              isExtent(allRows(parameter)) && parameter.type() <= fb::ElementType::MAX &&
              (parameter.is_matrix() ||
               (parameter.columns() == 1 && parameter.matrices() < 0 && !parameter.quantized())),
          "a parameter has a bad size");
  for (const fb::Piece *piece : *parameter.pieces())
    checkPiece(parameter, *piece);
  return {nullptr,
          parameter.rows(),
          parameter.columns(),
          static_cast<DType>(parameter.type()),
          parameter.matrices() < 0 ? 1 : parameter.matrices(),
          parameter.quantized() ? layOutScales(parameter) : Scales()};
}

/// The readers of all of a parameter's pieces. Rows that none fills are zeros.
class Pieces {
public:
  Pieces(const fb::Parameter &parameter, const Checkpoint *checkpoint, const RandomPools &pools,
         bool keepsCodes) {
    int64_t filled = 0;
    for (const fb::Piece *piece : *parameter.pieces()) {
      readers.emplace_back(parameter, *piece, checkpoint, pools, keepsCodes);
      filled += sizeInside(*piece->rows(), INT64_MAX);
    }
    if (filled != allRows(parameter))
      gapBytes = keepsCodes ? 1 : sizeOf(static_cast<DType>(parameter.type()));
  }

  void operator()(int64_t first, int64_t count, std::byte *to, int64_t stride) const {
    std::fill_n(to, count * stride * gapBytes, std::byte{0});
    for (const PieceReader &piece : readers)
      piece.read(first, count, to, stride);
  }

  RowReader scalesFor(const Matrix &matrix) const {
    return [this, matrix](int64_t first, int64_t count, std::byte *to, int64_t stride) {
      std::fill_n(reinterpret_cast<float *>(to), count * stride, 0);
      for (const PieceReader &piece : readers)
        piece.readScales(matrix, first, count, reinterpret_cast<float *>(to), stride);
    };
  }

private:
  std::vector<PieceReader> readers;
  int64_t gapBytes = 0;
};

} // namespace

void addBytesOf(const fb::Parameter &parameter, int64_t &total) {
  Matrix matrix = shapeOf(parameter);
  int64_t bytes = 0;
  int64_t rowBytes =
      matrix.columns * matrix.elementBytes() + matrix.scalesInRow() * sizeOf(DType::F32);
  require(!__builtin_mul_overflow(allRows(parameter), rowBytes, &bytes) &&
              !__builtin_add_overflow(total, bytes, &total),
          "a parameter has a bad size");
}

WeightSource::WeightSource(Checkpoint stored, bool isForeign)
    : checkpoint(std::make_unique<Checkpoint>(std::move(stored))), isForeign(isForeign) {}

WeightSource::WeightSource() : pools(makeRandomPools()) {}

WeightSource::~WeightSource() = default;

uint64_t WeightSource::fingerprint() const { return checkpoint ? checkpoint->fingerprint() : 0; }

uint64_t WeightSource::checksum(int share, int shares) const {
  return checkpoint ? checkpoint->checksum(share, shares) : 0;
}

std::vector<const StoredTensor *> WeightSource::essentialTensors() const {
  return checkpoint ? findEssential(*checkpoint) : std::vector<const StoredTensor *>();
}

void WeightSource::check(const fb::Parameter &parameter) const {
  shapeOf(parameter);
  for (const fb::Piece *piece : *parameter.pieces()) {
    if (!checkpoint || piece->values())
      continue;
    if (isForeign)
      checkForeign(*piece);
    else
      checkpoint->require(specOf(*piece));
  }
}

/// The compiler settles from a checkpoint whether weights are tied, and how experts are stored.
void WeightSource::checkForeign(const fb::Piece &piece) const {
  WeightSpec spec = specOf(piece);
  try {
    checkpoint->require(spec);
  } catch (const Error &error) {
    fail(error.code, error.what(), "; if it is the right one, compile the bundle from its folder");
  }
  std::scoped_lock lock(mutex);
  if (!compared.contains(spec.names[0]))
    checkpoint->requireOneValue(spec);
  compared.insert(spec.names[0]);
}

HostTensor WeightSource::readIntegers(const fb::Parameter &parameter) const {
  const fb::Piece *piece = parameter.pieces()->size() == 1 ? parameter.pieces()->Get(0) : nullptr;
  require(piece && piece->names()->size() > 0, "a weight has no name");
  WeightSpec spec = specOf(*piece);
  if (!checkpoint)
    fail(ErrorCode::InvalidArgument, spec.names[0],
         " holds integers, which cannot be made up; give --weights DIR");
  return readTensor(checkpoint->requireIntegers(spec.names, spec.shape));
}

RowReader WeightSource::reader(const fb::Parameter &parameter) const {
  return Pieces(parameter, checkpoint.get(), pools, /*keepsCodes=*/false);
}

Matrix WeightSource::load(const fb::Parameter &parameter, Device &device) const {
  Matrix matrix = shapeOf(parameter);
  Pieces pieces(parameter, checkpoint.get(), pools, matrix.isQuantized());
  if (parameter.is_matrix())
    return device.loadMatrix(matrix, std::cref(pieces), pieces.scalesFor(matrix));

  // Zeros follow, for a linear that writes past its last column.
  std::vector<std::byte> values(roundUp(matrix.rows + 1, 16) * sizeOf(matrix.type));
  pieces(0, matrix.rows, values.data(), 1);
  matrix.data = device.allocate(std::ssize(values));
  device.upload(matrix.data, values.data(), std::ssize(values));
  return matrix;
}

} // namespace kerf::runtime
