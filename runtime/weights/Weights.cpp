#include "weights/Weights.h"

#include "format/Unread.h"
#include "weights/CodedRows.h"

#include <cstring>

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
  std::optional<Encoding> encoding = blocks ? specOf(piece).encoding : std::nullopt;
  require(encoding ? dims >= 2 + piece.stacked() && !encoding->check() &&
                         (isPlainMatrix || !parameter.quantized())
                   : !parameter.quantized(),
          "a weight does not match its scales");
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
  return {nullptr, parameter.rows(), parameter.columns(), static_cast<DType>(parameter.type()),
          parameter.matrices() < 0 ? 1 : parameter.matrices()};
}

/// The readers of all of a parameter's pieces. Rows that none fills are zeros.
struct Pieces {
  Pieces(const fb::Parameter &parameter, const Checkpoint *checkpoint,
         const RandomWeights *random) {
    int64_t filled = 0;
    for (const fb::Piece *piece : *parameter.pieces()) {
      readers.emplace_back(parameter, *piece, checkpoint, random);
      filled += sizeInside(*piece->rows(), INT64_MAX);
    }
    if (filled != allRows(parameter))
      gapBytes = sizeOf(static_cast<DType>(parameter.type()));
  }

  void operator()(int64_t first, int64_t count, std::byte *to, int64_t stride) const {
    std::fill_n(to, count * stride * gapBytes, std::byte{0});
    for (const PieceReader &piece : readers)
      piece.read(first, count, to, stride);
  }

  std::vector<PieceReader> readers;
  int64_t gapBytes = 0;
};

Matrix loadCodes(Matrix matrix, const Pieces &pieces, Device &device) {
  CodedRows rows(pieces.readers, matrix);
  if (auto order = std::as_bytes(rows.order()); !order.empty()) {
    std::byte *copy = device.allocate(std::ssize(order));
    device.upload(copy, order.data(), std::ssize(order));
    matrix.coding.order = reinterpret_cast<int32_t *>(copy);
  }
  return device.loadMatrix(matrix, std::cref(rows));
}

} // namespace

void addBytesOf(const fb::Parameter &parameter, int64_t &total) {
  Matrix matrix = shapeOf(parameter);
  // One that is gathered has no pieces to say how wide its codes are.
  auto each = static_cast<double>(parameter.quantized() ? 1 : sizeOf(matrix.type));
  if (parameter.quantized() && parameter.pieces()->size() > 0)
    each = specOf(*parameter.pieces()->Get(0)).encoding.value().bytesPerWeight();
  auto rowBytes = static_cast<int64_t>(std::ceil(each * static_cast<double>(matrix.columns)));
  int64_t bytes = 0;
  require(!__builtin_mul_overflow(allRows(parameter), rowBytes, &bytes) &&
              !__builtin_add_overflow(total, bytes, &total),
          "a parameter has a bad size");
}

WeightSource::WeightSource(Checkpoint stored, bool isForeign)
    : checkpoint(std::make_unique<Checkpoint>(std::move(stored))), isForeign(isForeign) {}

WeightSource::WeightSource() : random(std::make_unique<RandomWeights>()) {}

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
    if (!checkpoint || piece->values() || parameter.holds_integers())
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
  require(2 * countElements(spec.shape) == parameter.rows() && !parameter.is_matrix() &&
              parameter.type() == fb::ElementType::F32,
          "a parameter has a bad size");
  return readTensor(checkpoint->requireIntegers(spec.names, spec.shape))
      .convertedTo(ScalarType::I64);
}

RowReader WeightSource::reader(const fb::Parameter &parameter) const {
  return Pieces(parameter, checkpoint.get(), random.get());
}

Matrix WeightSource::load(const fb::Parameter &parameter, Device &device) const {
  Matrix matrix = shapeOf(parameter);
  auto upload = [&](std::span<const std::byte> bytes) {
    matrix.data = device.allocate(std::ssize(bytes));
    device.upload(matrix.data, bytes.data(), std::ssize(bytes));
    return matrix;
  };
  if (parameter.holds_integers())
    return upload(readIntegers(parameter).bytes);
  Pieces pieces(parameter, checkpoint.get(), random.get());
  if (parameter.quantized())
    return loadCodes(matrix, pieces, device);
  if (parameter.is_matrix())
    return device.loadMatrix(matrix, std::cref(pieces));

  // Zeros follow, for a linear that writes past its last column.
  std::vector<std::byte> values(roundUp(matrix.rows + 1, 16) * sizeOf(matrix.type));
  pieces(0, matrix.rows, values.data(), 1);
  return upload(values);
}

} // namespace kerf::runtime
