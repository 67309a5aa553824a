// A rotary encoding makes each pair of features from one pair of its input's. That is found by
// following each feature back through the ops that move, weigh and add features, in any order.
#include "Patterns.h"

#include "kerf/Analysis/Constants.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::raising {
namespace {

constexpr int kLongestChain = 12, kMostSteps = 128;
constexpr size_t kMostSources = 32;
/// No head is larger.
constexpr int64_t kMostFeatures = 4096;

/// A feature of a tensor, which is repeated to the shape of `reader`.
struct Feature {
  Value tensor, reader;
  int64_t index = 0;
};

/// A feature of the source, times a number and features of other tensors.
struct Term {
  int64_t index = 0;
  float number = 1;
  SmallVector<Feature, 1> factors;
};

using Terms = std::optional<SmallVector<Term, 2>>;

bool movesFeatures(Operation *op) {
  if (auto map = dyn_cast_if_present<MapOp>(op))
    return llvm::is_contained(
        {Function::Add, Function::Sub, Function::Mul, Function::Neg, Function::Convert},
        map.getFunction());
  return isa_and_present<BroadcastOp, ConcatOp, GatherOp, ReduceOp, ReshapeOp, SliceOp, SplitOp>(
      op);
}

/// Sees tensors as rows, such as tokens and heads, and their features, which it numbers flat.
class Rows {
public:
  explicit Rows(ArrayRef<int64_t> shape) : shape(shape) {}

  /// The last dimensions of a tensor with these rows. Sizes of 1 may come and go among the rows.
  std::optional<ArrayRef<int64_t>> featuresOf(Value value) const {
    ArrayRef<int64_t> rest = shapeOf(value);
    for (int64_t size : llvm::make_filter_range(shape, isReal)) {
      rest = rest.drop_until(isReal);
      if (rest.empty() || rest.consume_front() != size)
        return std::nullopt;
    }
    if (!hasFloats(value) || !ShapedType::isStaticShape(rest) || llvm::is_contained(rest, 0))
      return std::nullopt;
    return rest;
  }

  /// What feature `index` of `value` is made of, if that is at most two features of `source`.
  Terms trace(Value value, int64_t index, Value source) const {
    steps = kMostSteps;
    return trace(value, index, source, kLongestChain);
  }

  Terms trace(Value value, int64_t index, Value source, int limit) const {
    std::optional<ArrayRef<int64_t>> sizes = featuresOf(value);
    if (sizes && beforeReshapes(value) == beforeReshapes(source))
      return {{Term{index}}};
    Operation *any = value.getDefiningOp();
    if (limit == 0 || --steps < 0 || !sizes || !movesFeatures(any))
      return std::nullopt;
    SmallVector<int64_t> place = delinearize(index, computeStrides(*sizes));
    auto follow = [&](Value operand) -> Terms {
      // It must have all the rows, and not take some of its features for them.
      std::optional<ArrayRef<int64_t>> own = featuresOf(operand);
      if (!own ||
          llvm::product_of(*own) != llvm::product_of(shapeOf(operand).take_back(place.size())))
        return std::nullopt;
      return trace(operand, indexIn(operand, place), source, limit - 1);
    };
    int64_t unused = 0;
    auto along = any->getAttrOfType<IntegerAttr>("dim");
    int64_t dim = along ? along.getInt() - rankOf(value) + std::ssize(place) : 0;
    if (dim < 0)
      return std::nullopt;
    int64_t &at = along ? place[dim] : unused;
    return TypeSwitch<Operation *, Terms>(any)
        .Case([&](ReshapeOp op) { return trace(op.getInput(), index, source, limit - 1); })
        .Case([&](BroadcastOp op) { return follow(op.getInput()); })
        .Case([&](SliceOp op) {
          at = compose(op.getRanges().getRanges(), ArrayRef(Range{at, at + 1})).front().begin;
          return follow(op.getInput());
        })
        .Case([&](SplitOp op) {
          for (Value part : op.getParts().take_front(cast<OpResult>(value).getResultNumber()))
            at += shapeOf(part)[op.getDim()];
          return follow(op.getInput());
        })
        .Case([&](ConcatOp op) {
          ValueRange parts = op.getParts();
          for (; at >= shapeOf(parts[0])[op.getDim()]; parts = parts.drop_front())
            at -= shapeOf(parts[0])[op.getDim()];
          return follow(parts[0]);
        })
        .Case([&](GatherOp op) -> Terms {
          SmallVector<int64_t> picks;
          if (op.getIndices().size() == 1 && rankOf(op.getIndices()[0]) == 1)
            picks = evaluateIndices(op.getIndices()[0]);
          if (picks.empty() || picks[at] < 0 || picks[at] >= shapeOf(op.getInput())[op.getDim()])
            return std::nullopt;
          at = picks[at];
          return follow(op.getInput());
        })
        .Case([&](ReduceOp op) -> Terms {
          if (op.getKind() != Reduction::Sum || shapeOf(op.getInput())[op.getDim()] != 2)
            return std::nullopt;
          Terms first = follow(op.getInput());
          at = 1;
          return sum(first, follow(op.getInput()));
        })
        .Case([&](MapOp op) { return traceMap(op, place, follow); });
  }

  /// With one dimension for its features, and as few for the rows as it needs.
  Value flattened(TensorBuilder &b, const Feature &feature) const {
    ArrayRef<int64_t> own = shapeOf(feature.tensor), all = shapeOf(feature.reader);
    size_t count = featuresOf(feature.reader).value_or(all).size();
    SmallVector<int64_t> sizes;
    size_t dim = 0;
    for (int64_t size : shape) {
      while (isReal(size) && !isReal(all[dim]))
        ++dim;
      size_t fromEnd = isReal(size) ? all.size() - dim++ : 0;
      size = fromEnd > 0 && fromEnd <= own.size() ? own[own.size() - fromEnd] : 1;
      if (isReal(size) || !sizes.empty())
        sizes.push_back(size);
    }
    sizes.push_back(llvm::product_of(own.take_back(count)));
    return b.reshape(feature.tensor, sizes);
  }

  ArrayRef<int64_t> shape;

private:
  /// Either operand of a product may lead to the source, so the paths could multiply.
  mutable int steps = 0;

  static bool isReal(int64_t size) { return size != 1; }

  static int64_t indexIn(Value tensor, ArrayRef<int64_t> place) {
    ArrayRef<int64_t> sizes = shapeOf(tensor).take_back(place.size());
    int64_t index = 0;
    for (auto [size, at] : llvm::zip(sizes, place.take_back(sizes.size())))
      index = index * size + (size == 1 ? 0 : at);
    return index;
  }

  static Terms sum(Terms first, const Terms &second) {
    if (!first || !second || first->size() + second->size() > 2)
      return std::nullopt;
    first->append(*second);
    return first;
  }

  static Terms times(Terms terms, float number, std::optional<Feature> factor = std::nullopt) {
    for (Term &term : terms ? MutableArrayRef<Term>(*terms) : MutableArrayRef<Term>()) {
      term.number *= number;
      if (factor)
        term.factors.push_back(*factor);
    }
    return terms;
  }

  static Terms traceMap(MapOp op, ArrayRef<int64_t> place, function_ref<Terms(Value)> follow) {
    Function function = op.getFunction();
    for (auto [x, factor] : operandOrders(op, Function::Mul)) {
      std::optional<float> number = constantOf(factor);
      if (Terms terms = follow(x); terms && (number || hasFloats(factor)))
        return number ? times(terms, *number)
                      : times(terms, 1, Feature{factor, op, indexIn(factor, place)});
    }
    Terms first = function == Function::Mul ? std::nullopt : follow(op.getOperand(0));
    if (!first || op.getNumOperands() == 1)
      return times(first, function == Function::Neg ? -1 : 1);
    return sum(first, times(follow(op.getOperand(1)), function == Function::Sub ? -1 : 1));
  }
};

/// The first or the second of each pair, in one operand of `kerf.rotate`: a number times so many
/// features of each of some tensors.
struct Side {
  float number = 1;
  SmallVector<std::pair<Feature, Ranges>, 1> factors;

  /// Adds the next pair's. False unless it has the same tensors, and later features of them.
  bool extend(const Term &term, bool isFirst) {
    if (isFirst) {
      number = term.number;
      for (const Feature &factor : term.factors)
        factors.emplace_back(factor, Ranges());
    }
    if (term.number != number || term.factors.empty() || term.factors.size() != factors.size())
      return false;
    for (auto [next, known] : llvm::zip(term.factors, factors)) {
      auto &[feature, ranges] = known;
      if (next.tensor != feature.tensor || next.reader != feature.reader ||
          (!isFirst && next.index < ranges.back().end))
        return false;
      appendRange(ranges, {next.index, next.index + 1});
    }
    return true;
  }
};

/// The sides of the input, the cosines and the sines.
class Rotation {
public:
  /// Of the features of `parts`, laid end to end. A pair is two neighbours, or one of each half.
  static std::optional<Rotation> match(const Rows &rows, ValueRange parts, Value source,
                                       bool ofNeighbours) {
    int64_t width = llvm::product_of(rows.featuresOf(parts[0]).value_or(ArrayRef<int64_t>()));
    Rotation own(rows, width * std::ssize(parts) / 2, ofNeighbours);
    for (int64_t pair : llvm::seq(own.pairs)) {
      std::array<int64_t, 2> read{};
      for (size_t side : {0, 1}) {
        int64_t index = own.indexOf(pair, side);
        Terms terms = rows.trace(parts[index / width], index % width, source);
        if (!terms || terms->size() != 2 || terms->front().index == terms->back().index)
          return std::nullopt;
        llvm::sort(*terms, [](const Term &x, const Term &y) { return x.index < y.index; });
        std::array indices{terms->front().index, terms->back().index};
        Term input{.factors = {{source, source, indices[side]}}}, sin = (*terms)[1 - side];
        sin.number *= side == 0 ? -1 : 1;
        if ((std::exchange(read, indices) != indices && side == 1) ||
            !own.operands[0][side].extend(input, pair == 0) ||
            !own.operands[1][side].extend((*terms)[side], pair == 0) ||
            !own.operands[2][side].extend(sin, pair == 0))
          return std::nullopt;
      }
    }
    return own;
  }

  Value build(TensorBuilder &b, Type element) const {
    Value input = b.convert(join(b, operands[0], element), element);
    SmallVector<int64_t> shape(rows.shape);
    llvm::append_range(shape, features());
    input = b.reshape(input, shape);
    Value cos = join(b, operands[1], element);
    return RotateOp::create(b, input.getType(), input, cos, join(b, operands[2], element));
  }

private:
  Rotation(const Rows &rows, int64_t pairs, bool ofNeighbours)
      : rows(rows), pairs(pairs), ofNeighbours(ofNeighbours) {}

  int64_t indexOf(int64_t pair, size_t side) const {
    return ofNeighbours ? 2 * pair + static_cast<int64_t>(side) : pair + (side == 0 ? 0 : pairs);
  }

  SmallVector<int64_t> features() const {
    return ofNeighbours ? SmallVector<int64_t>{pairs, 2} : SmallVector<int64_t>{2 * pairs};
  }

  Value take(TensorBuilder &b, const Feature &feature, const Ranges &ranges) const {
    Value flat = rows.flattened(b, feature);
    if (totalSize(ranges) == shapeOf(flat).back())
      return flat;
    return SliceOp::create(b, flat, rankOf(flat) - 1, RangesAttr::get(b.getContext(), ranges));
  }

  /// The features of both sides, if they lie in one tensor in the order of the result's.
  std::optional<Ranges> findInOrder(const std::array<Side, 2> &sides) const {
    const auto &[first, left] = sides[0].factors[0];
    const auto &[second, right] = sides[1].factors[0];
    if (first.tensor != second.tensor || llvm::any_of(sides, [](const Side &side) {
          return side.number != 1 || side.factors.size() != 1;
        }))
      return std::nullopt;
    Ranges both = unite(left, right), wanted;
    for (int64_t pair : llvm::seq(pairs))
      appendRange(wanted, {indexOf(pair, 0), indexOf(pair, 0) + 1});
    return totalSize(both) == 2 * pairs && compose(both, wanted) == left ? std::optional(both)
                                                                         : std::nullopt;
  }

  Value join(TensorBuilder &b, const std::array<Side, 2> &sides, Type element) const {
    if (std::optional<Ranges> both = findInOrder(sides)) {
      Value flat = take(b, sides[0].factors[0].first, *both);
      return b.reshape(flat, spliced(shapeOf(flat), rankOf(flat) - 1, 1, features()));
    }
    auto halves = llvm::map_to_vector(sides, [&](const Side &side) {
      Value product;
      for (const auto &[feature, ranges] : side.factors) {
        Value own = take(b, feature, ranges);
        product = product ? b.map(Function::Mul, {product, own}, element) : own;
      }
      return side.number == 1 ? product
                              : b.map(Function::Mul, {product, b.real(side.number)}, element);
    });
    // Both need the rows that either has, and one type.
    if (std::array given{halves[0], halves[1]}; given[0].getType() != given[1].getType())
      for (size_t side : {0, 1})
        halves[side] =
            b.map(Function::Select, {b.truth(true), given[side], given[1 - side]}, element);
    for (Value &half : halves)
      half = ofNeighbours ? b.withUnit(half, rankOf(half)) : half;
    return b.concat(halves, rankOf(halves[0]) - 1);
  }

  Rows rows;
  int64_t pairs;
  bool ofNeighbours;
  std::array<std::array<Side, 2>, 3> operands;
};

/// Null unless `parts` together are a rotation of their last `dims` dimensions.
Value buildRotation(PatternRewriter &rewriter, Operation *op, ValueRange parts, size_t dims) {
  if (shapeOf(parts[0]).size() < dims || !llvm::all_equal(parts.getTypes()))
    return nullptr;
  Rows rows(shapeOf(parts[0]).drop_back(dims));
  ArrayRef<int64_t> features = shapeOf(parts[0]).take_back(dims);
  if (!rows.featuresOf(parts[0]) || llvm::product_of(features) > kMostFeatures ||
      llvm::product_of(features) * std::ssize(parts) % 2 != 0)
    return nullptr;
  // The nearest come first.
  llvm::SetVector<Value> sources(llvm::from_range, parts);
  for (size_t next = 0; next < std::min(sources.size(), kMostSources); ++next) {
    Value source = sources[next];
    if (!rows.featuresOf(source))
      continue;
    for (bool ofNeighbours : {false, true}) {
      if (std::optional<Rotation> found = Rotation::match(rows, parts, source, ofNeighbours)) {
        TensorBuilder b(op);
        b.setListener(rewriter.getListener());
        SmallVector<int64_t> shape(shapeOf(parts[0]));
        shape.back() *= std::ssize(parts);
        return b.reshape(found->build(b, getElementTypeOrSelf(parts[0])), shape);
      }
    }
    if (movesFeatures(source.getDefiningOp()))
      sources.insert_range(source.getDefiningOp()->getOperands());
  }
  return nullptr;
}

/// The features are the last dimension of a size above 1, or the last two if one has a pair.
LogicalResult replaceByRotation(Operation *op, PatternRewriter &rewriter) {
  Value result = op->getResult(0);
  ArrayRef<int64_t> shape = shapeOf(result);
  while (!shape.empty() && shape.back() == 1)
    shape = shape.drop_back();
  size_t units = shapeOf(result).size() - shape.size();
  Value rotation = buildRotation(rewriter, op, result, units + 1);
  if (!rotation && llvm::is_contained(shape.take_back(2), 2))
    rotation = buildRotation(rewriter, op, result, units + 2);
  if (!rotation)
    return failure();
  rewriter.replaceOp(op, rotation);
  return success();
}

LogicalResult raiseSum(MapOp op, PatternRewriter &rewriter) {
  if (op.getFunction() != Function::Add && op.getFunction() != Function::Sub)
    return failure();
  if (succeeded(replaceByRotation(op, rewriter)))
    return success();
  for (Value side : op.getOperands())
    for (auto [turned, factor] : operandOrders(side, Function::Mul))
      if (turned.getDefiningOp<ConcatOp>())
        return rewriter.notifyMatchFailure(
            op, "not raised to a rotation: its pairs of features are not each made of one pair of "
                "a tensor's, times factors");
  return failure();
}

LogicalResult raiseReduction(ReduceOp op, PatternRewriter &rewriter) {
  return shapeOf(op.getInput())[op.getDim()] == 2 ? replaceByRotation(op, rewriter) : failure();
}

/// The halves may stand beside features that are not rotated.
LogicalResult raiseConcat(ConcatOp op, PatternRewriter &rewriter) {
  ValueRange parts = op.getParts();
  if (parts.size() <= 2 || op.getDim() + 1 != shapeOf(op).size())
    return replaceByRotation(op, rewriter);
  for (size_t first : llvm::seq(parts.size() - 1)) {
    if (Value rotation = buildRotation(rewriter, op, parts.slice(first, 2), 1)) {
      rewriter.modifyOpInPlace(op, [&] { op->setOperands(first, 2, rotation); });
      return success();
    }
  }
  return failure();
}

} // namespace

void addRotationPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseSum).add(raiseReduction).add(raiseConcat);
}

} // namespace kerf::raising
