// The ops' syntax, accessors and verifiers.
#include "Constraints.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/CheckedArithmetic.h"

using namespace mlir;

namespace kerf {
namespace {

ParseResult parseSlice(OpAsmParser &parser, ArrayAttr &slice) {
  SmallVector<Attribute> dims;
  while (succeeded(parser.parseOptionalLSquare())) {
    dims.push_back(parseRangesAfterBracket(parser));
    if (!dims.back())
      return failure();
  }
  slice = parser.getBuilder().getArrayAttr(dims);
  return success();
}

void printSlice(OpAsmPrinter &printer, Operation *, ArrayAttr slice) {
  for (RangesAttr ranges : slice.getAsRange<RangesAttr>())
    ranges.print(printer);
}

// MLIR's own short form of an array<f32> keeps only seven digits, which changes the model.
ParseResult parseExactFloats(OpAsmParser &parser, DenseF32ArrayAttr &array) {
  SmallVector<float> values;
  ParseResult result = parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
    APFloat value(0.0F);
    ParseResult parsed = parser.parseFloat(APFloat::IEEEsingle(), value);
    bool inexact = false;
    value.convert(APFloat::IEEEsingle(), APFloat::rmNearestTiesToEven, &inexact);
    values.push_back(value.convertToFloat());
    return parsed;
  });
  array = parser.getBuilder().getDenseF32ArrayAttr(values);
  return result;
}

void printExactFloats(OpAsmPrinter &printer, Operation *, DenseF32ArrayAttr array) {
  printer << "[";
  llvm::interleaveComma(array.asArrayRef(), printer,
                        [&](float value) { printer.printFloat(APFloat(value)); });
  printer << "]";
}

ParseResult parseOneOrTwoTypes(OpAsmParser &parser, Type &first, Type &second) {
  if (parser.parseType(first))
    return failure();
  second = first;
  return succeeded(parser.parseOptionalComma()) ? parser.parseType(second) : success();
}

void printOneOrTwoTypes(OpAsmPrinter &printer, Operation *, Type first, Type second) {
  printer << first;
  if (second != first)
    printer << ", " << second;
}

ParseResult parseValueTypes(OpAsmParser &parser, Type query, Type key, Type &value, Type &result) {
  value = key;
  result = query;
  return failure(
      succeeded(parser.parseOptionalKeyword("values")) &&
      (parser.parseType(value) || parser.parseKeyword("gives") || parser.parseType(result)));
}

void printValueTypes(OpAsmPrinter &printer, Operation *, Type query, Type key, Type value,
                     Type result) {
  if (value != key || result != query)
    printer << " values " << value << " gives " << result;
}

LogicalResult expectStaticDim(Operation *op, Value value, uint64_t dim) {
  if (dim < shapeOf(value).size() && ShapedType::isStatic(shapeOf(value)[dim]))
    return success();
  return op->emitOpError() << "expects dim " << static_cast<int64_t>(dim)
                           << " to be a static dimension of " << value.getType();
}

LogicalResult expectInside(Operation *op, RangesAttr ranges, int64_t size) {
  if (ranges.limit() <= size)
    return success();
  return op->emitOpError() << "has a range that ends at " << ranges.limit()
                           << " in a dimension of size " << size;
}

LogicalResult expectEpsilon(Operation *op, const APFloat &epsilon) {
  if (epsilon.isFinite() && !epsilon.isNegative())
    return success();
  return op->emitOpError("expects epsilon to be finite and not negative");
}

template <typename GroupOp>
LogicalResult verifyGroups(GroupOp op, Value squares) {
  if (failed(expectFeatures(op, "the input", op.getInput(), 1, 1)) ||
      failed(expectFeatures(op, "the squares", squares, 1, 1)) ||
      failed(expectShape(op, "the input", op.getInput(),
                         join(shapeOf(squares).drop_back(), op.getFeatures().size()))))
    return failure();
  if (std::cmp_greater(llvm::divideCeil(op.getFeatures().limit(), op.getSize()),
                       shapeOf(squares).back()))
    return op.emitOpError() << "has features beyond its " << shapeOf(squares).back() << " groups";
  return success();
}

template <typename NormOp>
LogicalResult verifyNorm(NormOp op) {
  if (failed(expectFeatures(op, "the input", op.getInput(), 1, 1)))
    return failure();
  if (op.getAffine().size() > 2)
    return op.emitOpError("takes at most a weight and a bias");
  if (failed(expectEpsilon(op, op.getEpsilon())))
    return failure();
  if (op.getPlusOne() && op.getAffine().empty())
    return op.emitOpError("has no weight to add 1 to");
  for (Value affine : op.getAffine())
    if (failed(expectShape(op, "the weight and bias", affine, shapeOf(op.getInput()).back())))
      return failure();
  return success();
}

LogicalResult expectSquares(Operation *op, Value squares) {
  return expectShape(op, "the squares", squares, join(shapeOf(op->getOperand(0)).drop_back(), 1));
}

LogicalResult verifyStorage(WeightOp op) {
  if (auto values = op.getValuesAttr();
      values && (values.getType().getShape() != op.getFullShape() || op.getStacked() ||
                 op.getQuantization() || !hasFloats(op)))
    return op.emitOpError("expects its values to be plain floats of the stored shape");
  if ((op.getStacked() || op.getQuantization()) && !hasFloats(op))
    return op.emitOpError("can stack or quantise only a weight of floats");
  if (int64_t dims = op.getStacked() + (op.getQuantization() ? 2 : 0);
      op.getType().getRank() < dims)
    return op.emitOpError() << "needs at least " << dims
                            << " dimension(s) to be stored in this way";
  if (op.getStacked() &&
      !llvm::all_of(op.getNames(), [](StringRef name) { return name.count("{}") == 1; }))
    return op.emitOpError("is stacked, so each of its names needs one {} for the index");
  if (op.getStacked() && op.getFullShape().front() > kMaxExperts)
    return op.emitOpError() << "can stack at most " << kMaxExperts << " tensors";
  return success();
}

LogicalResult verifyBinary(Operation *op) {
  Value rhs = op->getOperand(1);
  return expectShape(op, "the right operand", rhs,
                     shapeOf(op->getOperand(0)).take_back(shapeOf(rhs).size()));
}

LogicalResult verifyParts(Operation *op, Value whole, ValueRange parts, uint64_t dim) {
  bool isSplit = isa<SplitOp>(op);
  if (failed(isSplit ? expectStaticDim(op, whole, dim) : expectDim(op, whole, dim)))
    return failure();
  if (parts.empty())
    return op->emitOpError("expects at least one part");
  int64_t total = 0;
  for (Value part : parts) {
    if (failed(isSplit ? expectStaticDim(op, part, dim) : expectDim(op, part, dim)) ||
        failed(expectShape(op, "a part", part, resized(whole, dim, shapeOf(part)[dim]).getShape())))
      return failure();
    int64_t size = shapeOf(part)[dim];
    total = ShapedType::isDynamic(total) || ShapedType::isDynamic(size) ? ShapedType::kDynamic
                                                                        : total + size;
  }
  if (ShapedType::isDynamic(total) || ShapedType::isDynamic(shapeOf(whole)[dim]))
    return expectShape(op, "the result", whole, resized(whole, dim, total).getShape());
  if (total != shapeOf(whole)[dim])
    return op->emitOpError() << "has parts that add up to " << total << ", not "
                             << shapeOf(whole)[dim];
  return success();
}

template <typename CountedOp>
LogicalResult verifyCounted(CountedOp op, Value whole, Value part) {
  if (op.getDim() == 0 && op.getCounts().empty() && isPerToken(whole.getType()))
    return expectShape(op, "this rank's part", part, shapeOf(whole));
  if (failed(expectStaticDim(op, whole, op.getDim())))
    return failure();
  ArrayRef<int64_t> counts = op.getCounts();
  int64_t size = shapeOf(whole)[op.getDim()];
  if (llvm::any_of(counts, [&](int64_t count) { return count < 0 || count > size; }) ||
      llvm::sum_of(counts) != size)
    return op.emitOpError() << "expects counts that are not negative and add up to " << size;
  auto function = op->template getParentOfType<func::FuncOp>();
  std::optional<Mesh> mesh = function ? getMesh(function) : std::nullopt;
  if (mesh) {
    // The verifier of shardings names an axis that the mesh lacks.
    MeshAxis axis = parseMeshAxis(op.getAxis()).value_or(MeshAxis::Tp);
    axis = (*mesh)[axis] > 1 ? axis : MeshAxis::Tp;
    if ((*mesh)[axis] != std::ssize(counts))
      return op.emitOpError() << "has " << counts.size() << " counts for " << (*mesh)[axis]
                              << " ranks";
    if (std::optional<int64_t> rank = getRank(function))
      size = counts[mesh->indexOf(static_cast<int>(*rank), axis)];
  }
  return expectShape(op, "this rank's part", part, resized(whole, op.getDim(), size).getShape());
}

} // namespace

LogicalResult expectShape(Operation *op, StringRef what, Value value, ArrayRef<int64_t> shape) {
  if (shapeOf(value) == shape)
    return success();
  return op->emitOpError() << "expects " << what << " to be "
                           << cast<ShapedType>(value.getType()).clone(shape) << ", but it is "
                           << value.getType();
}

LogicalResult expectFeatures(Operation *op, StringRef what, Value value, size_t rank,
                             size_t features) {
  ArrayRef<int64_t> shape = shapeOf(value);
  if (shape.size() >= rank && ShapedType::isStaticShape(shape.take_back(features)))
    return success();
  return op->emitOpError() << "expects " << what << " to have at least " << rank
                           << " dimension(s), the last " << features << " static, but it is "
                           << value.getType();
}

LogicalResult expectDim(Operation *op, Value value, uint64_t dim) {
  if (dim < shapeOf(value).size())
    return success();
  return op->emitOpError() << "expects dim " << static_cast<int64_t>(dim)
                           << " to be a dimension of " << value.getType();
}

LogicalResult expectTokensOf(SequenceOpInterface op, StringRef what, Value value, size_t features) {
  ArrayRef<int64_t> tokens = shapeOf(op.getPositions());
  if (tokens.size() != 1)
    return op.emitOpError("expects the positions to have one dimension");
  return success(
      succeeded(expectFeatures(op, what, value, 1 + features, features)) &&
      succeeded(expectShape(op, what, value, join(tokens, shapeOf(value).take_back(features)))));
}

LogicalResult expectMatrix(Operation *op, StringRef what, Value value) {
  if (shapeOf(value).size() == 2)
    return success();
  return op->emitOpError() << "expects " << what << " to be a matrix, but it is "
                           << value.getType();
}

LogicalResult expectPerToken(Operation *op, Value value) {
  if (isPerToken(value.getType()))
    return success();
  return op->emitOpError() << "expects a tensor whose first dimension, alone, is dynamic, not "
                           << value.getType();
}

bool isStored(Value value) {
  while (isa_and_present<ReshapeOp, SliceOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value.getDefiningOp<WeightOp>() != nullptr;
}

SmallVector<WeightOp> getCheckpointWeights(func::FuncOp function) {
  return llvm::filter_to_vector<6>(function.getOps<WeightOp>(),
                                   [](WeightOp op) { return !op.getValuesAttr(); });
}

RankedTensorType resized(Value tensor, size_t dim, int64_t size) {
  SmallVector<int64_t> shape(shapeOf(tensor));
  shape[dim] = size;
  return cast<RankedTensorType>(tensor.getType()).clone(shape);
}

ArrayRef<int64_t> WeightOp::getFullShape() {
  return getStoredShape().value_or(getType().getShape());
}

Ranges WeightOp::getHeld(unsigned dim) {
  if (ArrayAttr slice = getSliceAttr())
    return cast<RangesAttr>(slice[dim]).getRanges();
  Ranges all;
  appendRange(all, {0, getType().getDimSize(dim)});
  return all;
}

std::vector<std::string> WeightOp::getNames() {
  std::vector<std::string> names{getName().str()};
  if (ArrayAttr aliases = getAliasesAttr())
    for (StringRef alias : aliases.getAsValueRange<StringAttr>())
      names.push_back(alias.str());
  return names;
}

void WeightOp::narrow(unsigned dim, ArrayRef<Range> ranges) {
  if (totalSize(ranges) == getType().getDimSize(dim))
    return;
  SmallVector<Attribute> slice;
  for (unsigned index : llvm::seq<unsigned>(getType().getRank())) {
    Ranges held = getHeld(index);
    slice.push_back(RangesAttr::get(getContext(), index == dim ? compose(held, ranges) : held));
  }
  setStoredShape(getFullShape());
  setSliceAttr(ArrayAttr::get(getContext(), slice));
  getResult().setType(resized(getResult(), dim, totalSize(ranges)));
}

LogicalResult WeightOp::verify() {
  ArrayAttr slice = getSliceAttr();
  if (!slice != !getStoredShapeAttr() || (slice && slice.size() != getFullShape().size()))
    return emitOpError("expects a slice to have ranges for each dimension of its stored shape");
  if (!slice)
    return verifyStorage(*this);
  if (!isa<FloatType>(getType().getElementType()))
    return emitOpError("can slice only a weight of floats");
  SmallVector<int64_t> shape;
  for (auto [ranges, size] : llvm::zip(slice.getAsRange<RangesAttr>(), getFullShape())) {
    if (failed(expectInside(*this, ranges, size)))
      return failure();
    shape.push_back(ranges.size());
  }
  return success(succeeded(expectShape(*this, "the result", getResult(), shape)) &&
                 succeeded(verifyStorage(*this)));
}

LogicalResult LinearOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 1, 1)) ||
      failed(expectMatrix(*this, "the weight", getWeight())))
    return failure();
  int64_t in = shapeOf(getWeight())[!getTransposed()], out = shapeOf(getWeight())[getTransposed()];
  ArrayRef<int64_t> leading = shapeOf(getInput()).drop_back();
  return success(succeeded(expectShape(*this, "the input", getInput(), join(leading, in))) &&
                 (!getBias() || succeeded(expectShape(*this, "the bias", getBias(), out))) &&
                 succeeded(expectShape(*this, "the result", getResult(), join(leading, out))));
}

LogicalResult EmbeddingOp::verify() {
  if (failed(expectMatrix(*this, "the table", getTable())))
    return failure();
  return expectShape(*this, "the result", getResult(),
                     join(shapeOf(getIds()), shapeOf(getTable())[1]));
}

LogicalResult RmsNormOp::verify() { return verifyNorm(*this); }

LogicalResult LayerNormOp::verify() { return verifyNorm(*this); }

LogicalResult SumSquaresOp::verify() {
  return success(succeeded(expectFeatures(*this, "the input", getInput(), 1, 1)) &&
                 succeeded(expectSquares(*this, getResult())));
}

LogicalResult RmsScaleOp::verify() {
  for (Value affine : getAffine())
    if (getElementTypeOrSelf(affine) != getType().getElementType())
      return emitOpError("expects the weight and bias to have the input's element type");
  return success(succeeded(verifyNorm(*this)) && succeeded(expectSquares(*this, getSquares())));
}

LogicalResult GroupNormOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 1, 1)))
    return failure();
  if (shapeOf(*this).back() % getSize() != 0)
    return emitOpError() << "has " << shapeOf(*this).back() << " features, which is no multiple of "
                         << getSize();
  return expectEpsilon(*this, getEpsilon());
}

LogicalResult GroupSquaresOp::verify() { return verifyGroups(*this, getResult()); }

LogicalResult GroupScaleOp::verify() {
  return success(succeeded(verifyGroups(*this, getSquares())) &&
                 succeeded(expectEpsilon(*this, getEpsilon())));
}

LogicalResult RotaryOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 2, 2)) ||
      failed(expectShape(*this, "the positions", getPositions(), shapeOf(getInput()).drop_back(2))))
    return failure();
  int64_t turned = 2 * std::ssize(getFrequencies());
  if (turned == 0 || turned > shapeOf(getInput()).back())
    return emitOpError() << "turns " << turned << " features of a head of "
                         << shapeOf(getInput()).back();
  size_t longCount = getLongFrequencies().value_or(ArrayRef<float>()).size();
  if (getLongAfter() ? longCount != getFrequencies().size() : getLongFrequencies().has_value())
    return emitOpError("expects as many long frequencies as others, and a length for them");
  return success();
}

LogicalResult AddOp::verify() { return verifyBinary(*this); }

LogicalResult MulOp::verify() { return verifyBinary(*this); }

LogicalResult ReshapeOp::verify() {
  // The elements before, between and after the dynamic dimensions; nothing on an overflow.
  auto runs = [](ArrayRef<int64_t> shape) {
    SmallVector<std::optional<int64_t>> counts{1};
    for (int64_t size : shape) {
      if (ShapedType::isDynamic(size))
        counts.emplace_back(1);
      else if (counts.back())
        counts.back() = llvm::checkedMul(*counts.back(), size);
    }
    return counts;
  };
  auto from = runs(shapeOf(getInput())), to = runs(shapeOf(getResult()));
  if (from.size() != to.size())
    return emitOpError("expects both shapes to have the same dynamic dimensions");
  if (from != to || llvm::is_contained(from, std::nullopt))
    return emitOpError() << "expects both shapes to have the same number of elements"
                         << (from.size() > 1 ? " on each side of a dynamic dimension" : "");
  return success();
}

LogicalResult SplitOp::verify() { return verifyParts(*this, getInput(), getParts(), getDim()); }

LogicalResult ConcatOp::verify() { return verifyParts(*this, getResult(), getParts(), getDim()); }

LogicalResult ReshardOp::verify() {
  auto layouts = (*this)->getAttrOfType<ArrayAttr>(attr::kLayouts);
  if (!layouts || layouts.size() != 2 || !isa<ReplicatedAttr>(layouts[0]))
    return emitOpError() << "expects '" << attr::kLayouts << "' with a replicated operand";
  return success();
}

LogicalResult SliceOp::verify() {
  if (failed(expectStaticDim(*this, getInput(), getDim())) ||
      failed(expectInside(*this, getRanges(), shapeOf(getInput())[getDim()])))
    return failure();
  return expectShape(*this, "the result", getResult(),
                     resized(getInput(), getDim(), getRanges().size()).getShape());
}

LogicalResult AllGatherOp::verify() { return verifyCounted(*this, getResult(), getInput()); }

LogicalResult ReduceScatterOp::verify() { return verifyCounted(*this, getInput(), getResult()); }

} // namespace kerf

using namespace kerf;

#define GET_OP_CLASSES
#include "kerf/Dialect/Kerf/KerfOps.cpp.inc"
