#include "Parameters.h"
#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Dialect/Kerf/Quantization.h"

#include "support/Error.h"
#include "support/Numbers.h"

using namespace mlir;

namespace kerf {
namespace {

/// The rows and the columns of a weight that a value holds.
struct Selection {
  WeightOp weight;
  std::array<Ranges, 2> held;
  /// The number of columns that the whole weight has.
  int64_t width;
};

/// The row-major positions, in a tensor of `shape`, of the elements with the indices `held(dim)`.
Ranges flatten(ArrayRef<int64_t> shape, function_ref<Ranges(size_t)> held) {
  Ranges flat{{0, 1}};
  for (auto [dim, size] : llvm::enumerate(shape)) {
    Ranges indices = held(dim), next;
    bool isWhole = totalSize(indices) == size;
    for (Range outer : flat) {
      if (isWhole)
        appendRange(next, {outer.begin * size, outer.end * size});
      for (int64_t index = outer.begin; index < outer.end && !isWhole; ++index)
        for (Range inner : indices)
          appendRange(next, {index * size + inner.begin, index * size + inner.end});
    }
    flat = std::move(next);
  }
  return flat;
}

/// With the flattened tensor as one column.
Selection traceVector(Value stored) {
  if (auto weight = stored.getDefiningOp<WeightOp>())
    return {weight,
            {flatten(weight.getFullShape(), [&](size_t dim) { return weight.getHeld(dim); }),
             Ranges{{0, 1}}},
            /*width=*/1};
  Value input = stored.getDefiningOp()->getOperand(0);
  Selection selection = traceVector(input);
  if (auto slice = stored.getDefiningOp<SliceOp>())
    selection.held[0] =
        compose(selection.held[0], flatten(shapeOf(input), [&](size_t dim) -> Ranges {
                  return dim == slice.getDim() ? slice.getRanges().getRanges().vec()
                                               : Ranges{{0, shapeOf(input)[dim]}};
                }));
  return selection;
}

std::optional<Selection> traceMatrix(Value value) {
  if (shapeOf(value).size() != 2)
    return std::nullopt;
  if (auto slice = value.getDefiningOp<SliceOp>()) {
    std::optional<Selection> selection = traceMatrix(slice.getInput());
    if (selection)
      selection->held[slice.getDim()] =
          compose(selection->held[slice.getDim()], slice.getRanges().getRanges());
    return selection;
  }
  auto reshape = value.getDefiningOp<ReshapeOp>();
  auto weight = (reshape ? reshape.getInput() : value).getDefiningOp<WeightOp>();
  if (!weight || shapeOf(weight).size() < 2 || shapeOf(weight)[0] != shapeOf(value)[0])
    return std::nullopt;
  return Selection{
      weight,
      {weight.getHeld(0), flatten(weight.getFullShape().drop_front(),
                                  [&](size_t dim) { return weight.getHeld(dim + 1); })},
      llvm::product_of(weight.getFullShape().drop_front())};
}

/// With the matrices one below the other.
Selection traceStack(WeightOp weight) {
  return {
      weight,
      {flatten(weight.getFullShape().drop_back(), [&](size_t dim) { return weight.getHeld(dim); }),
       weight.getHeld(shapeOf(weight).size() - 1)},
      weight.getFullShape().back()};
}

/// A piece as the format has it: some rows and columns, perhaps of the transposed tensor.
struct Part {
  Selection selection;
  int64_t firstRow;
  bool transposed;
};

/// Each transposed matrix of a stack is a part of its own, since its columns start where its matrix
/// does.
SmallVector<Part, 1> partsOf(const Piece &piece, ArrayRef<int64_t> shape) {
  auto [stored, firstRow, transposed] = piece;
  size_t dims = shape.size();
  if (dims < 3)
    return {{dims == 2 ? traceMatrix(stored).value() : traceVector(stored), firstRow, transposed}};
  WeightOp weight = getMatrixWeight(stored);
  Selection all = traceStack(weight);
  if (!transposed)
    return {{all, firstRow, false}};
  SmallVector<Part, 1> parts;
  if (shape[0] == 0 && shapeOf(weight).size() == 3) // It still says how the others are laid out.
    parts.push_back({{weight, {weight.getHeld(1), {}}, all.width}, firstRow, true});
  for (int64_t index : llvm::seq(shape[0])) {
    Ranges rows = compose(all.held[0], Ranges{{index * shape[2], (index + 1) * shape[2]}});
    parts.push_back({{weight, {rows, all.held[1]}, all.width}, firstRow + index * shape[1], true});
  }
  return parts;
}

/// Writes only the selected values of a table, as a matrix, and selects all of that.
flatbuffers::Offset<flatbuffers::String> writeValues(flatbuffers::FlatBufferBuilder &out,
                                                     Selection &selection) {
  auto &[rows, columns] = selection.held;
  // A program is at most 2 GiB.
  constexpr int64_t kMostBytes = int64_t{3} << 29;
  int64_t count = totalSize(rows) * totalSize(columns);
  if (out.GetSize() + count * int64_t{sizeof(float)} > kMostBytes)
    fail(ErrorCode::InvalidArgument, "a rank holds at most ", formatBytes(kMostBytes),
         " of constants, as f32; use more ranks, or pass the weights as arguments");
  auto all = selection.weight.getValuesAttr().getValues<float>().begin();
  std::vector<float> values;
  values.reserve(count);
  for (Range some : rows)
    for (int64_t row : llvm::seq(some.begin, some.end))
      for (auto [begin, end] : columns)
        std::copy_n(all + (row * selection.width + begin), end - begin, std::back_inserter(values));
  for (Ranges &held : selection.held)
    held = {{0, totalSize(held)}};
  return out.CreateSharedString(reinterpret_cast<const char *>(values.data()),
                                values.size() * sizeof(float));
}

} // namespace

flatbuffers::Offset<flatbuffers::Vector<const fb::Range *>>
writeRanges(flatbuffers::FlatBufferBuilder &out, ArrayRef<Range> ranges) {
  std::vector<fb::Range> copy;
  for (Range range : ranges)
    copy.emplace_back(range.begin, range.end);
  return out.CreateVectorOfStructs(copy);
}

flatbuffers::Offset<fb::Parameter> writeParameter(flatbuffers::FlatBufferBuilder &out,
                                                  RankedTensorType type, ArrayRef<Piece> pieces,
                                                  bool quantized, int slot) {
  ArrayRef<int64_t> sizes = type.getShape();
  bool isMatrix = sizes.size() > 1, isStack = sizes.size() > 2;
  std::vector<flatbuffers::Offset<fb::Piece>> written;
  SmallVector<Part, 1> parts;
  for (const Piece &piece : pieces)
    parts.append(partsOf(piece, sizes));
  for (auto &[selection, firstRow, transposed] : parts) {
    auto &[weight, held, width] = selection;
    std::vector<int64_t> stored = weight.getFullShape().vec();
    flatbuffers::Offset<flatbuffers::String> values;
    if (weight.getValuesAttr()) {
      values = writeValues(out, selection);
      stored = {totalSize(held[0]), totalSize(held[1])};
    }
    auto names = out.CreateVectorOfStrings(weight.getNames());
    auto shape = out.CreateVector(stored);
    auto rows = writeRanges(out, held[transposed]);
    auto columns = writeRanges(out, held[!transposed]);
    flatbuffers::Offset<fb::Quantization> quantization;
    if (std::optional<Encoding> own = encodingOf(weight))
      quantization = fb::CreateQuantization(
          out, own->block[0], own->block[1], out.CreateSharedString(own->suffix),
          static_cast<fb::CodeType>(own->codes), static_cast<fb::Layout>(own->layout),
          static_cast<fb::ScaleType>(own->scales), own->hasZeros, own->isReordered,
          own->isTransposed, own->isFromFloats);
    written.push_back(fb::CreatePiece(out, names, shape, rows, columns, transposed, firstRow,
                                      weight.getStacked(), quantization, values));
  }
  if (type.getElementType().isInteger())
    return fb::CreateParameterDirect(out, fb::ElementType::F32, false, 2 * sizes[0], 1, &written,
                                     -1, false, slot, /*holds_integers=*/!written.empty());
  return fb::CreateParameterDirect(out, elementTypeOf(type), isMatrix, sizes[isStack],
                                   isMatrix ? sizes.back() : 1, &written, isStack ? sizes[0] : -1,
                                   quantized, slot);
}

} // namespace kerf
