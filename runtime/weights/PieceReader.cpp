#include "weights/PieceReader.h"

#include "format/Quantize.h"
#include "support/Error.h"

#include <utility>

namespace kerf::runtime {
namespace {

template <typename T>
void transpose(const std::byte *from, int64_t rows, int64_t columns, std::byte *to,
               int64_t stride) {
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t row = 0; row < rows; ++row)
      reinterpret_cast<T *>(to)[column * stride + row] =
          reinterpret_cast<const T *>(from)[row * columns + column];
}

/// With the columns of `other` after its own.
void appendColumns(CodeBlock &block, const CodeBlock &other, int64_t rows) {
  auto join = [&]<typename T>(std::vector<T> &left, const std::vector<T> &right) {
    std::vector<T> both;
    both.reserve(left.size() + right.size());
    for (int64_t row = 0; row < rows; ++row)
      for (const std::vector<T> *side : {&std::as_const(left), &right})
        both.insert(both.end(), side->begin() + row * std::ssize(*side) / rows,
                    side->begin() + (row + 1) * std::ssize(*side) / rows);
    left = std::move(both);
  };
  join(block.codes, other.codes);
  join(block.scales, other.scales);
  join(block.zeros, other.zeros);
  for (int32_t group : other.groupOf)
    block.groupOf.push_back(static_cast<int32_t>(block.groups + group));
  block.groups += other.groups;
}

/// A matmul may take blocks of FP8 by either side, which is then the same as another encoding.
Encoding forMatmul(Encoding encoding, bool isTransposed) {
  if (encoding.isTransposed == isTransposed)
    return encoding;
  if (!encoding.canBeTurned())
    fail(ErrorCode::InvalidFile, "the bundle is damaged: a weight's groups run along its outputs");
  std::swap(encoding.block[0], encoding.block[1]);
  encoding.isTransposed = isTransposed;
  return encoding;
}

} // namespace

WeightSpec specOf(const fb::Piece &piece) {
  WeightSpec spec{{}, {piece.shape()->begin(), piece.shape()->end()}, piece.stacked()};
  for (const flatbuffers::String *name : *piece.names())
    spec.names.push_back(name->str());
  if (const fb::Quantization *stored = piece.quantization())
    spec.encoding = {static_cast<CodeType>(stored->codes()),
                     {stored->block_rows(), stored->block_columns()},
                     stored->suffix()->str(),
                     static_cast<Encoding::Layout>(stored->layout()),
                     static_cast<ScaleType>(stored->scales()),
                     stored->zeros(),
                     stored->reordered(),
                     stored->transposed(),
                     stored->from_floats()};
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
                         const Checkpoint *checkpoint, const RandomWeights *random)
    : piece(piece), random(random), spec(specOf(piece)), type(static_cast<DType>(parameter.type())),
      isMatrix(parameter.is_matrix()), storedColumns(storedExtent(parameter, piece).second),
      tensorElements(countElements({spec.shape.begin() + spec.isStacked, spec.shape.end()})),
      tensors(checkpoint && !piece.values() ? checkpoint->require(spec)
                                            : std::vector<StoredWeight>()) {
  if (spec.encoding)
    form.emplace(parameter.quantized() ? forMatmul(*spec.encoding, piece.transposed())
                                       : *spec.encoding,
                 spec.shape);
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
  int64_t elementBytes = sizeOf(type);
  forEachBlock(first, count, [&](Block block, int64_t row, int64_t column) {
    std::byte *corner = to + (row * stride + column) * elementBytes;
    if (!piece.transposed()) {
      readStored(block, corner, stride);
      return;
    }
    std::vector<std::byte> stored(block.rows * block.columns * elementBytes);
    readStored({block.column, block.columns, block.row, block.rows}, stored.data(), block.rows);
    (elementBytes == 2 ? transpose<uint16_t> : transpose<uint32_t>)(stored.data(), block.columns,
                                                                    block.rows, corner, stride);
  });
}

void PieceReader::readStored(Block block, std::byte *to, int64_t stride) const {
  if (form && storedColumns == spec.shape.back()) {
    decode(block, to, stride);
    return;
  }
  if (!tensors.empty() && block.columns == storedColumns && stride == storedColumns)
    block = {block.row, 1, 0, block.rows * storedColumns}; // One read serves all the rows.
  int64_t together = form ? spec.shape.back() : tensorElements;
  for (int64_t row = block.row; row < block.row + block.rows; ++row, to += stride * sizeOf(type)) {
    int64_t first = row * storedColumns + block.column;
    if (const flatbuffers::String *values = piece.values()) {
      convert(DType::F32, values->data() + first * sizeof(float), type, to, block.columns);
    } else if (form || !tensors.empty()) {
      for (int64_t done = 0, part = 0; done < block.columns; done += part) {
        part = std::min(block.columns - done, together - (first + done) % together);
        readElements(first + done, part, to + done * sizeOf(type));
      }
    } else if (isMatrix) {
      random->writeRow(spec.names.front(), row, block.column, block.columns, type, to);
    } else {
      float value = RandomWeights::vectorElement(spec.names.front(), row);
      convert(DType::F32, &value, type, to, 1);
    }
  }
}

void PieceReader::readElements(int64_t first, int64_t count, std::byte *to) const {
  if (form) {
    decode({first / spec.shape.back(), 1, first % spec.shape.back(), count}, to, count);
    return;
  }
  const StoredTensor &tensor = *tensors[first / tensorElements].front();
  int64_t size = tensor.elementBytes();
  std::vector<std::byte> stored(tensor.dtype == type ? 0 : count * size);
  tensor.read(first % tensorElements * size, stored.empty() ? to : stored.data(), count * size);
  if (!stored.empty())
    convert(tensor.dtype.value_or(type), stored.data(), type, to, count);
}

void PieceReader::decode(Block block, std::byte *to, int64_t stride) const {
  int64_t height = spec.shape.end()[-2];
  bool isTransposed = encoding().isTransposed;
  for (int64_t done = 0, rows = 0; done < block.rows; done += rows) {
    auto [matrix, row] = std::div(block.row + done, height);
    rows = std::min(block.rows - done, height - row);
    Area area = isTransposed ? Area{matrix, {block.column, row}, {block.columns, rows}}
                             : Area{matrix, {row, block.column}, {rows, block.columns}};
    std::vector<float> values = readArea(area).values(encoding().codes);
    if (isTransposed)
      transpose<float>(reinterpret_cast<const std::byte *>(std::vector(values).data()),
                       block.columns, rows, reinterpret_cast<std::byte *>(values.data()),
                       block.columns);
    for (int64_t index = 0; index < rows; ++index)
      convert(DType::F32, &values[index * block.columns], type,
              to + (done + index) * stride * sizeOf(type), block.columns);
  }
}

const StoredWeight &PieceReader::locate(Area &area) const {
  auto [tensor, matrix] =
      std::div(area.matrix, tensorElements / (spec.shape.end()[-2] * spec.shape.back()));
  area.matrix = matrix;
  return tensors[tensor];
}

CodeBlock PieceReader::readArea(Area area) const {
  const CodeReader &reader = form.value();
  const std::string &name = spec.names.front();
  if (!tensors.empty()) {
    const StoredWeight &own = locate(area);
    return encoding().isFromFloats ? quantize(reader, area, floatsOf(*own[0]), own[0]->name)
                                   : reader.read(own, area);
  }
  auto invent = [&](const Area &part, float *to) {
    for (int64_t row = 0; row < part.size[0]; ++row)
      random->writeRow(name, part.matrix * spec.shape.end()[-2] + part.first[0] + row,
                       part.first[1], part.size[1], DType::F32, to + row * part.size[1]);
  };
  return encoding().isFromFloats ? quantize(reader, area, invent, name)
                                 : random->codes(name, reader, area);
}

ScaleType PieceReader::scaleType() const {
  if (tensors.empty() || encoding().isFromFloats)
    return encoding().scales;
  auto typeOf = [](const StoredWeight &own) { return parseScaleType(own[1]->typeName); };
  bool isAlike = std::ranges::count(tensors, typeOf(tensors[0]), typeOf) == std::ssize(tensors);
  return isAlike ? typeOf(tensors[0]).value_or(ScaleType::F32) : ScaleType::F32;
}

template <typename Visit>
void PieceReader::forEachBand(int64_t first, int64_t count, const Visit &visit) const {
  auto [outputs, inputs] = form.value().sides;
  std::map<int64_t, std::vector<Area>> bands;
  forEachBlock(first, count, [&](Block block, int64_t row, int64_t) {
    // Either the rows or the columns count on from one matrix to the next.
    if (block.column % inputs + block.columns > inputs)
      fail(ErrorCode::InvalidFile, "the bundle is damaged: a slice lies outside its weight");
    for (int64_t done = 0, rows = 0; done < block.rows; done += rows) {
      auto [matrix, output] = std::div(block.row + done, outputs);
      rows = std::min(block.rows - done, outputs - output);
      bands[row + done].push_back(
          {matrix + block.column / inputs, {output, block.column % inputs}, {rows, block.columns}});
    }
  });
  for (const auto &[row, areas] : bands)
    visit(areas, row);
}

void PieceReader::readCodes(int64_t first, int64_t count,
                            const std::function<void(const CodeBlock &, int64_t)> &visit) const {
  forEachBand(first, count, [&](const std::vector<Area> &areas, int64_t row) {
    CodeBlock block = readArea(areas.front());
    for (const Area &area : std::span(areas).subspan(1))
      appendColumns(block, readArea(area), area.size[0]);
    visit(block, row);
  });
}

std::vector<std::vector<int32_t>> PieceReader::readGroups(int64_t first, int64_t count) const {
  std::vector<std::vector<int32_t>> result;
  auto add = [&](const std::vector<Area> &areas, bool isStored) {
    std::vector<int32_t> &groups = result.emplace_back();
    for (Area area : areas) {
      int32_t start = groups.empty() ? 0 : std::ranges::max(groups) + 1;
      StoredWeight own = isStored ? locate(area) : StoredWeight();
      for (int32_t group : form.value().readGroups(own, area))
        groups.push_back(start + group);
    }
  };
  if (encoding().isReordered) {
    forEachBand(first, count,
                [&](const std::vector<Area> &areas, int64_t) { add(areas, !tensors.empty()); });
    return result;
  }
  // Whatever rows it has, since the replicas' shards of a weight must be laid out alike.
  std::vector<Area> areas;
  for (const fb::Range *range : *piece.columns())
    if (range->end() > range->begin())
      areas.push_back(
          {0, {0, range->begin() % form.value().sides[1]}, {1, range->end() - range->begin()}});
  add(areas, false);
  return result;
}

} // namespace kerf::runtime
