#include "Reference.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numbers>
#include <stdexcept>

using namespace mlir;

namespace kerf::test::reference {
namespace {

using Index = SmallVector<int64_t>;
using Place = ArrayRef<int64_t>;

Index plus(Place first, Place second) {
  return llvm::to_vector(llvm::concat<const int64_t>(first, second));
}

Index with(Place place, size_t dim, int64_t value) {
  Index changed(place);
  changed[dim] = value;
  return changed;
}

Index withLast(Place place, int64_t value) { return with(place, place.size() - 1, value); }

/// The tensor's dimensions are the last of `place`, and one of size 1 is repeated.
double at(const Tensor &tensor, Place place) {
  int64_t offset = 0;
  for (auto [size, index] : llvm::zip_equal(tensor.shape, place.take_back(tensor.shape.size()))) {
    if (index < 0 || (index >= size && size != 1))
      throw std::out_of_range("an index is outside its tensor");
    offset = offset * size + (size == 1 ? 0 : index);
  }
  return tensor.values.at(offset);
}

Tensor tabulate(Place shape, function_ref<double(Place)> element) {
  Tensor result{Index(shape), std::vector<double>(llvm::product_of(shape))};
  Index place(shape.size());
  for (double &value : result.values) {
    value = element(place);
    for (auto [index, size] : llvm::zip(llvm::reverse(place), llvm::reverse(shape))) {
      index = (index + 1) % size;
      if (index > 0)
        break;
    }
  }
  return result;
}

double sumOver(int64_t count, function_ref<double(int64_t)> term) {
  double sum = 0;
  for (int64_t index : llvm::seq(count))
    sum += term(index);
  return sum;
}

std::vector<double> along(const Tensor &tensor, Place place, size_t dim) {
  std::vector<double> values;
  for (int64_t index : llvm::seq(tensor.shape[dim]))
    values.push_back(at(tensor, with(place, dim, index)));
  return values;
}

/// Zeros if all scores are minus infinity.
std::vector<double> softmax(std::vector<double> scores) {
  double peak = *llvm::max_element(scores), sum = 0;
  for (double &score : scores)
    sum += score = peak == -INFINITY ? 0 : std::exp(score - peak);
  for (double &score : scores)
    score = sum == 0 ? 0 : score / sum;
  return scores;
}

double toDouble(const APFloat &number) { return number.convertToFloat(); }

double activate(Activation function, double x) {
  using std::numbers::pi, std::numbers::sqrt2;
  switch (function) {
  case Activation::Silu:
    return x / (1 + std::exp(-x));
  case Activation::Gelu:
    return x * (1 + std::erf(x / sqrt2)) / 2;
  case Activation::GeluTanh:
    return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
  case Activation::Relu:
    return std::max(x, 0.0);
  case Activation::Tanh:
    return std::tanh(x);
  case Activation::Sigmoid:
    return 1 / (1 + std::exp(-x));
  }
  throw std::logic_error("unknown activation");
}

// clang-format off
double applyMap(Function function, ArrayRef<double> x) {
  auto bits = [&](size_t index) { return static_cast<int64_t>(x[index]); };
  switch (function) {
  case Function::Convert: return x[0];
  case Function::Neg: return -x[0];
  case Function::Abs: return std::abs(x[0]);
  case Function::Floor: return std::floor(x[0]);
  case Function::Exp: return std::exp(x[0]);
  case Function::Expm1: return std::expm1(x[0]);
  case Function::Log: return std::log(x[0]);
  case Function::Log1p: return std::log1p(x[0]);
  case Function::Sqrt: return std::sqrt(x[0]);
  case Function::Rsqrt: return 1 / std::sqrt(x[0]);
  case Function::Sin: return std::sin(x[0]);
  case Function::Cos: return std::cos(x[0]);
  case Function::Erf: return std::erf(x[0]);
  case Function::Add: return x[0] + x[1];
  case Function::Sub: return x[0] - x[1];
  case Function::Mul: return x[0] * x[1];
  case Function::Div: return x[0] / x[1];
  case Function::FloorDiv: return std::floor(x[0] / x[1]);
  case Function::Rem: return x[0] - x[1] * std::floor(x[0] / x[1]);
  case Function::Pow: return std::pow(x[0], x[1]);
  case Function::Min: return std::min(x[0], x[1]);
  case Function::Max: return std::max(x[0], x[1]);
  case Function::Eq: return x[0] == x[1];
  case Function::Ne: return x[0] != x[1];
  case Function::Lt: return x[0] < x[1];
  case Function::Le: return x[0] <= x[1];
  case Function::And: return static_cast<double>(bits(0) & bits(1));
  case Function::Or: return static_cast<double>(bits(0) | bits(1));
  case Function::Xor: return static_cast<double>(bits(0) ^ bits(1));
  case Function::Select: return x[0] != 0 ? x[1] : x[2];
  }
  throw std::logic_error("unknown function");
}
// clang-format on

int64_t nthIndex(ArrayRef<Range> ranges, int64_t number) {
  for (Range range : ranges) {
    if (number < range.size())
      return range.begin + number;
    number -= range.size();
  }
  throw std::out_of_range("the ranges are too short");
}

class Evaluator {
public:
  explicit Evaluator(const Weights &weights) : weights(weights) {}

  void run(Operation *any) {
    TypeSwitch<Operation *>(any)
        .Case<ActivationOp, AddOp, AttentionOp, BroadcastOp, CombineOp, ConcatOp, ConstantOp,
              CumsumOp, DimOp, DispatchOp, EmbeddingOp, FlattenOp, GatherOp, IotaOp, LayerNormOp,
              LinearOp, MapOp, MatmulOp, MulOp, ReduceOp, ReshapeOp, RmsNormOp, RotaryOp, RotateOp,
              RouteOp, ScaleOp, ScatterOp, SdpaOp, SliceOp, SoftmaxOp, TakeAlongOp, TopKOp,
              TransposeOp, UnflattenOp, WeightOp, CausalConvOp, LinearAttentionOp, SelectiveScanOp,
              GroupNormOp, HeadLinearOp, HeadMatmulOp, SelectKeysOp>(
            [&](auto op) { known[op.getResult()] = compute(op); })
        .Case([&](SplitOp op) { split(op); })
        .Case([&](RequireOp op) {
          if (of(op.getCondition()).values[0] == 0)
            throw std::invalid_argument(op.getMessage().str());
        })
        .Default([](Operation *op) {
          throw std::logic_error("no reference for " + op->getName().getStringRef().str());
        });
  }

  const Tensor &of(Value value) const { return known.at(value); }

  DenseMap<Value, Tensor> known;

private:
  int64_t sizeIn(Value scalar) const { return static_cast<int64_t>(of(scalar).values[0]); }

  /// The shape of `result`, with `sizes` for its dynamic dimensions in turn.
  static Index filledIn(Value result, Place sizes) {
    Index shape(shapeOf(result));
    for (int64_t &size : shape)
      size = ShapedType::isDynamic(size) ? sizes.consume_front() : size;
    return shape;
  }

  Index dynamicSizes(Value value) const {
    Index sizes;
    for (auto [stated, actual] : llvm::zip(shapeOf(value), of(value).shape))
      if (ShapedType::isDynamic(stated))
        sizes.push_back(actual);
    return sizes;
  }

  Index commonShape(ValueRange values, size_t without = 0) const {
    return broadcastShapes(
               llvm::map_to_vector(
                   values, [&](Value value) { return Place(of(value).shape).drop_back(without); }))
        .value();
  }

  Tensor elementwise(Operation *op, function_ref<double(ArrayRef<double>)> function) const {
    return tabulate(commonShape(op->getOperands()), [&](Place place) {
      return function(
          llvm::map_to_vector(op->getOperands(), [&](Value v) { return at(of(v), place); }));
    });
  }

  Tensor compute(WeightOp op) const {
    Place stored = op.getFullShape();
    return tabulate(shapeOf(op), [&](Place place) {
      std::string name = op.getName().str();
      int64_t offset = 0;
      for (unsigned dim : llvm::seq<unsigned>(place.size())) {
        int64_t index = nthIndex(op.getHeld(dim), place[dim]);
        if (dim == 0 && op.getStacked())
          name.replace(name.find("{}"), 2, std::to_string(index));
        else
          offset = offset * stored[dim] + index;
      }
      if (DenseElementsAttr values = op.getValuesAttr())
        return static_cast<double>(values.getValues<float>()[offset]);
      return static_cast<double>(weights.at(name).at(offset));
    });
  }

  static Tensor compute(ConstantOp op) {
    auto value = cast<DenseElementsAttr>(op.getValue());
    if (value.getElementType().isF32())
      return {{}, {value.getSplatValue<float>()}};
    return {{}, {value.getSplatValue<APInt>().roundToDouble(!value.getElementType().isInteger(1))}};
  }

  Tensor compute(DimOp op) const {
    return {{}, {static_cast<double>(of(op.getInput()).shape[op.getDim()])}};
  }

  Tensor compute(IotaOp op) const {
    return tabulate(op.getSizes().empty() ? shapeOf(op)[0] : sizeIn(op.getSizes()[0]),
                    [](Place place) { return static_cast<double>(place[0]); });
  }

  Tensor compute(LinearOp op) const {
    const Tensor &x = of(op.getInput()), &w = of(op.getWeight());
    return tabulate(withLast(x.shape, shapeOf(op).back()), [&](Place place) {
      double sum = sumOver(x.shape.back(), [&](int64_t in) {
        return at(x, withLast(place, in)) *
               (op.getTransposed() ? at(w, {in, place.back()}) : at(w, {place.back(), in}));
      });
      return sum + (op.getBias() ? at(of(op.getBias()), place) : 0);
    });
  }

  Tensor compute(EmbeddingOp op) const {
    const Tensor &table = of(op.getTable()), &ids = of(op.getIds());
    return tabulate(plus(ids.shape, table.shape[1]), [&](Place place) {
      auto row = static_cast<int64_t>(at(ids, place.drop_back()) - op.getFirstRow());
      return row >= 0 && row < table.shape[0] ? at(table, {row, place.back()}) : 0;
    });
  }

  template <typename NormOp>
  Tensor normalize(NormOp op, bool centers) const {
    const Tensor &x = of(op.getInput());
    return tabulate(x.shape, [&](Place place) {
      std::vector<double> row = along(x, place, place.size() - 1);
      int64_t size = std::ssize(row);
      double mean = centers ? llvm::sum_of(row) / size : 0;
      double squares = sumOver(size, [&](int64_t i) { return std::pow(row[i] - mean, 2); });
      double y = (at(x, place) - mean) / std::sqrt(squares / size + toDouble(op.getEpsilon()));
      if (!op.getAffine().empty())
        y *= at(of(op.getAffine()[0]), place) + op.getPlusOne();
      return op.getAffine().size() == 2 ? y + at(of(op.getAffine()[1]), place) : y;
    });
  }
  Tensor compute(RmsNormOp op) const { return normalize(op, false); }
  Tensor compute(LayerNormOp op) const { return normalize(op, true); }

  Tensor compute(RotaryOp op) const {
    const Tensor &x = of(op.getInput()), &positions = of(op.getPositions());
    int64_t pairs = std::ssize(op.getFrequencies());
    return tabulate(x.shape, [&](Place place) {
      int64_t feature = place.back();
      if (feature >= 2 * pairs)
        return at(x, place);
      Index token(place.drop_back(2)), last = token;
      while (last.back() + 1 < positions.shape.back() &&
             at(positions, withLast(last, last.back() + 1)) != 0)
        ++last.back();
      bool isLong = op.getLongAfter() && at(positions, last) >= *op.getLongAfter();
      int64_t apart = op.getInterleaved() ? 1 : pairs;
      int64_t pair = op.getInterleaved() ? feature / 2 : feature % pairs;
      double angle =
          at(positions, token) * (isLong ? *op.getLongFrequencies() : op.getFrequencies())[pair];
      double other = feature / apart % 2 == 0 ? -at(x, withLast(place, feature + apart))
                                              : at(x, withLast(place, feature - apart));
      return (at(x, place) * std::cos(angle) + other * std::sin(angle)) * toDouble(op.getScale());
    });
  }

  Tensor compute(RotateOp op) const {
    const Tensor &x = of(op.getInput());
    int64_t half = x.shape.back() / 2;
    return tabulate(x.shape, [&](Place place) {
      double other = place.back() < half ? -at(x, withLast(place, place.back() + half))
                                         : at(x, withLast(place, place.back() - half));
      return at(x, place) * at(of(op.getCos()), place) + other * at(of(op.getSin()), place);
    });
  }

  template <typename AnyAttention>
  static int64_t kvHeadOf(AnyAttention op, int64_t head) {
    return (head + static_cast<int64_t>(op.getHeadOffset())) / op.getEffectiveGroupSize();
  }

  double dot(Value left, Place leftPlace, Value right, Place rightPlace) const {
    return sumOver(of(left).shape.back(), [&](int64_t i) {
      return at(of(left), withLast(leftPlace, i)) * at(of(right), withLast(rightPlace, i));
    });
  }

  Tensor compute(AttentionOp op) const {
    double scale = op.getScale() ? toDouble(*op.getScale()) : 1 / std::sqrt(op.getHeadSize());
    return tabulate(withLast(of(op.getQuery()).shape, op.getValueSize()), [&](Place place) {
      double position = at(of(op.getPositions()), place.drop_back(2));
      auto seen = static_cast<int64_t>(position) + 1;
      auto window = static_cast<int64_t>(op.getWindow().value_or(seen));
      seen = op.getChunked() ? (seen - 1) % window + 1 : std::min(seen, window);
      auto ofHead = [&](Value numbers) { return at(of(numbers), place.drop_back()); };
      auto keyAt = [&](int64_t back) {
        return plus(place.drop_back(3),
                    {place.end()[-3] - back, kvHeadOf(op, place.end()[-2]), place.back()});
      };
      std::vector<double> scores;
      for (int64_t back : llvm::seq(seen)) {
        double score = scale * dot(op.getQuery(), place, op.getKey(), keyAt(back));
        double cap = op.getSoftCap() ? toDouble(*op.getSoftCap()) : 0;
        scores.push_back((cap != 0 ? cap * std::tanh(score / cap) : score) -
                         (op.getAlibi() ? ofHead(op.getSlopes()) * static_cast<double>(back) : 0));
        if (Value bias = op.getRelativeBias(); bias && back < shapeOf(bias).back())
          scores.back() += at(of(bias), withLast(place, back));
        if (op.getSparse() &&
            !llvm::is_contained(along(of(op.getSelection()), place.drop_back(), place.size() - 2),
                                position - static_cast<double>(back)))
          scores.back() = -INFINITY;
      }
      if (op.getSinks())
        scores.push_back(ofHead(op.getSinkScores()));
      scores = softmax(scores);
      return sumOver(
          seen, [&](int64_t back) { return scores[back] * at(of(op.getValue()), keyAt(back)); });
    });
  }

  /// The first row of the request that has `row`.
  int64_t startOf(SequenceOpInterface op, int64_t row) const {
    return row - static_cast<int64_t>(at(of(op.getPositions()), row));
  }

  Tensor compute(SelectKeysOp op) const {
    int64_t size = op.getGroupSize(), places = shapeOf(op).back();
    return tabulate({of(op.getKey()).shape[0], places}, [&](Place place) {
      int64_t row = place[0], start = startOf(op, row), groups = (row - start + 1) / size;
      std::vector<std::pair<double, int64_t>> order;
      for (int64_t group : llvm::seq(groups))
        order.emplace_back(
            sumOver(shapeOf(op.getWeights()).back(),
                    [&](int64_t head) {
                      double product = dot(op.getQuery(), {row, head, 0}, op.getKey(),
                                           {start + (group + 1) * size - 1, 0});
                      return -at(of(op.getWeights()), {row, head}) * std::max(product, 0.0);
                    }),
            group);
      llvm::sort(order);
      order.resize(std::min(groups, (places + 1) / size - 1));
      auto picked = llvm::filter_to_vector(llvm::seq(row - start + 1), [&](int64_t position) {
        return position / size == groups ||
               llvm::is_contained(llvm::make_second_range(order), position / size);
      });
      return place[1] < std::ssize(picked) ? static_cast<double>(picked[place[1]]) : -1;
    });
  }

  Tensor compute(HeadLinearOp op) const {
    const Tensor &x = of(op.getInput()), &w = of(op.getWeight());
    return tabulate(withLast(x.shape, shapeOf(op).back()), [&](Place place) {
      int64_t first = place.end()[-2] * op.getOwnedRows() + static_cast<int64_t>(op.getFirstRow());
      return sumOver(x.shape.back(), [&](int64_t in) {
        return at(x, withLast(place, in)) * (op.getTransposed()
                                                 ? at(w, {first + in, place.back()})
                                                 : at(w, {first + place.back(), in}));
      });
    });
  }

  Tensor compute(GroupNormOp op) const {
    const Tensor &x = of(op.getInput());
    int64_t size = op.getSizeAttr().getInt();
    return tabulate(x.shape, [&](Place place) {
      double squares = sumOver(size, [&](int64_t i) {
        return std::pow(at(x, withLast(place, place.back() / size * size + i)), 2);
      });
      return at(x, place) / std::sqrt(squares / size + toDouble(op.getEpsilon()));
    });
  }

  Tensor compute(CausalConvOp op) const {
    int64_t taps = shapeOf(op.getWeight()).back();
    return tabulate(of(op.getInput()).shape, [&](Place place) {
      return (op.getBias() ? at(of(op.getBias()), place[1]) : 0) + sumOver(taps, [&](int64_t tap) {
               int64_t row = place[0] - (taps - 1 - tap) * op.getDilation();
               return row < startOf(op, place[0]) ? 0
                                                  : at(of(op.getWeight()), {place[1], tap}) *
                                                        at(of(op.getInput()), {row, place[1]});
             });
    });
  }

  Tensor compute(LinearAttentionOp op) const {
    const Tensor &decay = of(op.getDecay());
    int64_t size = shapeOf(op.getKey()).back();
    return tabulate(of(op.getValue()).shape, [&](Place place) {
      int64_t head = place[1], read = kvHeadOf(op, head);
      std::vector<double> state(size);
      auto recall = [&](Value by, int64_t row) {
        return sumOver(size, [&](int64_t i) { return at(of(by), {row, read, i}) * state[i]; });
      };
      for (int64_t row = startOf(op, place[0]); row <= place[0]; ++row) {
        for (int64_t i : llvm::seq(size))
          state[i] *= std::exp(decay.shape.size() == 3 ? at(decay, {row, head, i})
                                                       : at(decay, {row, head}));
        double update = at(of(op.getValue()), {row, head, place[2]}) -
                        (op.getDelta() ? recall(op.getKey(), row) : 0);
        for (int64_t i : llvm::seq(size))
          state[i] +=
              at(of(op.getKey()), {row, read, i}) * at(of(op.getGain()), {row, head}) * update;
      }
      return recall(op.getQuery(), place[0]);
    });
  }

  Tensor compute(SelectiveScanOp op) const {
    return tabulate(of(op.getInput()).shape, [&](Place place) {
      return sumOver(shapeOf(op.getKey()).back(), [&](int64_t i) {
        double state = 0;
        for (int64_t row = startOf(op, place[0]); row <= place[0]; ++row) {
          double step = at(of(op.getStep()), {row, place[1]});
          state = std::exp(step * at(of(op.getRates()), {place[1], i})) * state +
                  step * at(of(op.getInput()), {row, place[1]}) * at(of(op.getKey()), {row, i});
        }
        return state * at(of(op.getQuery()), {place[0], i});
      });
    });
  }

  Tensor compute(SdpaOp op) const {
    const Tensor &value = of(op.getValue());
    double masked = op.getMaskedScore() ? toDouble(*op.getMaskedScore()) : -INFINITY;
    return tabulate(withLast(of(op.getQuery()).shape, value.shape.back()), [&](Place place) {
      int64_t keys = value.shape.end()[-2];
      keys = op.getCausal() ? std::min(keys, place.end()[-2] + 1) : keys;
      auto keyAt = [&](int64_t key) {
        return plus(place.drop_back(3), {kvHeadOf(op, place.end()[-3]), key, place.back()});
      };
      std::vector<double> scores;
      for (int64_t key : llvm::seq(keys)) {
        double score = toDouble(op.getScale()) * dot(op.getQuery(), place, op.getKey(), keyAt(key));
        if (std::optional<APFloat> cap = op.getSoftCap())
          score = toDouble(*cap) * std::tanh(score / toDouble(*cap));
        if (op.getKept() && at(of(op.getKept()), withLast(place, key)) == 0)
          score = masked;
        scores.push_back(score + (op.getBias() ? at(of(op.getBias()), withLast(place, key)) : 0));
      }
      scores = softmax(scores);
      return sumOver(keys, [&](int64_t key) { return scores[key] * at(value, keyAt(key)); });
    });
  }

  Tensor compute(AddOp op) const {
    return elementwise(op, [](auto x) { return x[0] + x[1]; });
  }
  Tensor compute(MulOp op) const {
    return elementwise(op, [](auto x) { return x[0] * x[1]; });
  }
  Tensor compute(ScaleOp op) const {
    return elementwise(op, [&](auto x) { return x[0] * toDouble(op.getFactor()); });
  }
  Tensor compute(ActivationOp op) const {
    return elementwise(op, [&](auto x) { return activate(op.getFunction(), x[0]); });
  }
  Tensor compute(MapOp op) const {
    Type type = op.getType().getElementType();
    return elementwise(op, [&](auto x) -> double {
      double y = applyMap(op.getFunction(), x);
      return type.isInteger(1) ? y != 0 : type.isInteger() ? std::trunc(y) : y;
    });
  }

  Tensor compute(ReduceOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(with(x.shape, op.getDim(), 1), [&](Place place) {
      std::vector<double> all = along(x, place, op.getDim());
      if (op.getKind() == Reduction::Max || op.getKind() == Reduction::Min)
        return op.getKind() == Reduction::Max ? *llvm::max_element(all) : *llvm::min_element(all);
      return llvm::sum_of(all) / (op.getKind() == Reduction::Mean ? std::ssize(all) : 1);
    });
  }

  Tensor compute(CumsumOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(x.shape, [&](Place place) {
      return sumOver(place[op.getDim()] + 1,
                     [&](int64_t i) { return at(x, with(place, op.getDim(), i)); });
    });
  }

  Tensor compute(SoftmaxOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(x.shape, [&](Place place) {
      return softmax(along(x, place, op.getDim()))[place[op.getDim()]];
    });
  }

  Tensor compute(MatmulOp op) const {
    const Tensor &left = of(op.getLhs()), &right = of(op.getRhs());
    Index shape =
        plus(commonShape(op.getOperands(), 2), {left.shape.end()[-2], right.shape.back()});
    return tabulate(shape, [&](Place place) {
      return sumOver(left.shape.back(), [&](int64_t i) {
        return at(left, withLast(place, i)) * at(right, with(place, place.size() - 2, i));
      });
    });
  }

  Tensor compute(HeadMatmulOp op) const {
    const Tensor &query = of(op.getQuery()), &key = of(op.getKey());
    Index shape = plus(commonShape(op.getOperands(), 3),
                       {op.getHeads(), query.shape.end()[-2], key.shape.back()});
    return tabulate(shape, [&](Place place) {
      return sumOver(query.shape.back(), [&](int64_t i) {
        return at(query, withLast(place, i)) *
               at(key, plus(place.drop_back(3), {kvHeadOf(op, place.end()[-3]), i, place.back()}));
      });
    });
  }

  Tensor compute(RouteOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(x.shape, [&](Place place) {
      std::vector<double> logits = along(x, place, place.size() - 1), chosen = logits;
      for (size_t own : llvm::seq(logits.size())) {
        size_t ahead = llvm::count_if(llvm::seq(logits.size()), [&](size_t other) {
          return logits[other] > logits[own] || (logits[other] == logits[own] && other < own);
        });
        chosen[own] = ahead < op.getTopK() ? logits[own] : -INFINITY;
      }
      bool isChosen = chosen[place.back()] != -INFINITY;
      return isChosen ? softmax(op.getNormalize() ? chosen : logits)[place.back()] : 0;
    });
  }

  Tensor compute(TopKOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(withLast(x.shape, shapeOf(op).back()), [&](Place place) {
      std::vector<double> row = along(x, place, place.size() - 1);
      auto order = llvm::to_vector(llvm::seq(row.size()));
      llvm::sort(order,
                 [&](size_t a, size_t b) { return std::pair(-row[a], a) < std::pair(-row[b], b); });
      return static_cast<double>(order[place.back()]);
    });
  }

  Tensor compute(ScatterOp op) const {
    const Tensor &x = of(op.getInput());
    return tabulate(withLast(x.shape, shapeOf(op).back()), [&](Place place) {
      return sumOver(x.shape.back(), [&](int64_t i) {
        Index own = withLast(place, i);
        return static_cast<int64_t>(at(of(op.getIndices()), own)) == place.back() ? at(x, own) : 0;
      });
    });
  }

  Tensor compute(TakeAlongOp op) const {
    const Tensor &x = of(op.getInput()), &indices = of(op.getIndices());
    size_t dim = op.getDimOf(op.getInput());
    Index shape = broadcastShapes({with(x.shape, dim, 1), indices.shape}).value();
    return tabulate(shape, [&](Place place) {
      auto index = static_cast<int64_t>(at(indices, place));
      return at(x, with(place, op.getDim(), index < 0 ? index + x.shape[dim] : index));
    });
  }

  /// One result of one expert's linear, whose input is the row of `token`.
  template <typename ExpertOp>
  double applyExpert(ExpertOp op, Place token, int64_t expert, int64_t out) const {
    const Tensor &x = of(op.getInput());
    return sumOver(x.shape.back(), [&](int64_t in) {
      return at(x, plus(token, in)) *
             at(of(op.getWeight()), with(Index{expert, out, out}, op.getInDim(), in));
    });
  }

  Tensor compute(DispatchOp op) const {
    const Tensor &gates = of(op.getGates());
    return tabulate(plus(gates.shape, shapeOf(op).back()), [&](Place place) {
      if (at(gates, place.drop_back()) == 0)
        return 0.0;
      return applyExpert(op, place.drop_back(2), place.end()[-2], place.back());
    });
  }

  Tensor compute(CombineOp op) const {
    const Tensor &gates = of(op.getGates());
    return tabulate(withLast(gates.shape, shapeOf(op).back()), [&](Place place) {
      return sumOver(gates.shape.back(), [&](int64_t expert) {
        Index own = withLast(place, expert);
        return at(gates, own) == 0 ? 0
                                   : at(gates, own) * applyExpert(op, own, expert, place.back());
      });
    });
  }

  Tensor compute(ReshapeOp op) const {
    return {filledIn(op, dynamicSizes(op.getInput())), of(op.getInput()).values};
  }

  Tensor compute(FlattenOp op) const {
    Place shape = of(op.getInput()).shape,
          factors = shape.slice(op.getDim(), op.getFactors().size());
    return {plus(plus(shape.take_front(op.getDim()), llvm::product_of(factors)),
                 shape.drop_front(op.getDim() + factors.size())),
            of(op.getInput()).values};
  }

  Tensor compute(UnflattenOp op) const {
    Place shape = of(op.getInput()).shape;
    Index factors(op.getFactors());
    int64_t *first = llvm::find(factors, ShapedType::kDynamic);
    *first = 1;
    for (Value size : op.getSizes())
      *llvm::find(factors, ShapedType::kDynamic) = sizeIn(size);
    *first = shape[op.getDim()] / llvm::product_of(factors);
    return {plus(plus(shape.take_front(op.getDim()), factors), shape.drop_front(op.getDim() + 1)),
            of(op.getInput()).values};
  }

  Tensor compute(BroadcastOp op) const {
    const Tensor &x = of(op.getInput());
    Index shape(shapeOf(op));
    for (auto [size, stated, actual] : llvm::zip(MutableArrayRef(shape).take_back(x.shape.size()),
                                                 shapeOf(op.getInput()), x.shape))
      size = ShapedType::isDynamic(stated) ? actual : size;
    for (Value size : op.getSizes())
      *llvm::find(shape, ShapedType::kDynamic) = sizeIn(size);
    return tabulate(shape, [&](Place place) { return at(x, place); });
  }

  Tensor compute(TransposeOp op) const {
    const Tensor &x = of(op.getInput());
    Place order = op.getPermutation();
    return tabulate(llvm::map_to_vector(order, [&](int64_t from) { return x.shape[from]; }),
                    [&](Place place) {
                      Index source(place.size());
                      for (auto [from, index] : llvm::zip(order, place))
                        source[from] = index;
                      return at(x, source);
                    });
  }

  static Tensor keep(const Tensor &x, size_t dim, ArrayRef<Range> ranges) {
    return tabulate(with(x.shape, dim, totalSize(ranges)), [&](Place place) {
      return at(x, with(place, dim, nthIndex(ranges, place[dim])));
    });
  }

  Tensor compute(SliceOp op) const {
    return keep(of(op.getInput()), op.getDim(), op.getRanges().getRanges());
  }

  void split(SplitOp op) {
    Range range;
    for (Value part : op.getParts()) {
      range = {range.end, range.end + shapeOf(part)[op.getDim()]};
      known[part] = keep(of(op.getInput()), op.getDim(), range);
    }
  }

  Tensor compute(ConcatOp op) const {
    size_t dim = op.getDim();
    int64_t total = 0;
    for (Value part : op.getParts())
      total += of(part).shape[dim];
    return tabulate(with(of(op.getParts()[0]).shape, dim, total), [&](Place place) {
      int64_t index = place[dim];
      auto part = op.getParts().begin();
      while (index >= of(*part).shape[dim])
        index -= of(*part++).shape[dim];
      return at(of(*part), with(place, dim, index));
    });
  }

  Tensor compute(GatherOp op) const {
    const Tensor &x = of(op.getInput());
    Index common = commonShape(op.getIndices());
    Place before = Place(x.shape).take_front(op.getDim());
    Place after = Place(x.shape).drop_front(op.getDim() + op.getIndices().size());
    return tabulate(plus(plus(before, common), after), [&](Place place) {
      Index source(place.take_front(before.size()));
      for (Value indices : op.getIndices()) {
        auto index = static_cast<int64_t>(at(of(indices), place.drop_back(after.size())));
        source.push_back(index < 0 ? index + x.shape[source.size()] : index);
      }
      return at(x, plus(source, place.take_back(after.size())));
    });
  }

  const Weights &weights;
};

} // namespace

std::vector<Tensor> evaluate(func::FuncOp function, const std::vector<Tensor> &arguments,
                             const Weights &weights) {
  Evaluator evaluator(weights);
  for (auto [argument, tensor] : llvm::zip_equal(function.getArguments(), arguments))
    evaluator.known[argument] = tensor;
  for (Operation &op : function.front().without_terminator())
    evaluator.run(&op);
  std::vector<Tensor> results;
  for (Value result : function.front().getTerminator()->getOperands())
    results.push_back(evaluator.of(result));
  return results;
}

} // namespace kerf::test::reference
