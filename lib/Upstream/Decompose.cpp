// The composite and sequence ops, as their descriptions in the dialect define them. Each computes
// in f32.
#include "kerf/Upstream/Decompose.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;

namespace kerf::upstream {
namespace {

class Decomposition {
public:
  explicit Decomposition(TensorBuilder &b) : b(b) {}

  Value of(AddOp op) { return b.add(op.getLhs(), op.getRhs()); }
  Value of(MulOp op) { return b.mul(op.getLhs(), op.getRhs()); }
  Value of(ScaleOp op) { return b.mul(op.getInput(), number(op.getFactor())); }
  Value of(AwaitOp op) { return op.getInput(); }

  Value of(ActivationOp op) {
    Value x = wide(op.getInput());
    auto half = [&](Value y) { return b.mul(b.mul(x, b.real(0.5)), b.add(y, b.real(1))); };
    auto logistic = [&] { return b.add(exp(b.map(Function::Neg, x)), b.real(1)); };
    switch (op.getFunction()) {
    case Activation::Silu:
      return b.div(x, logistic());
    case Activation::Sigmoid:
      return b.div(b.real(1), logistic());
    case Activation::Relu:
      return b.map(Function::Max, {x, b.real(0)});
    case Activation::Gelu:
      return half(b.map(Function::Erf, b.div(x, b.real(std::numbers::sqrt2))));
    case Activation::GeluTanh: {
      Value cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), b.real(0.044715)));
      return half(tanh(b.mul(cubic, b.real(std::sqrt(2 / std::numbers::pi)))));
    }
    case Activation::Tanh:
      break;
    }
    return nullptr;
  }

  Value of(SoftmaxOp op) {
    auto dim = static_cast<int64_t>(op.getDim());
    Value x = wide(op.getInput()), powers = exp(b.sub(x, b.reduce(Reduction::Max, x, dim)));
    return b.div(powers, b.reduce(Reduction::Sum, powers, dim));
  }

  Value of(CumsumOp op) {
    auto dim = static_cast<int64_t>(op.getDim());
    Value x = wide(op.getInput());
    SmallVector<Size> sizes = b.sizesOf(x), rest(sizes);
    rest.erase(rest.begin() + dim);
    Type element = getElementTypeOrSelf(x);
    return loopAlong(b, element, sizes, dim, b.broadcast(b.convert(b.integer(0), element), rest),
                     [&](Value index, MutableArrayRef<Value> sum) {
                       return sum[0] = b.add(sum[0], b.gather(x, index, dim));
                     });
  }

  Value of(EmbeddingOp op) {
    int64_t rows = shapeOf(op.getTable())[0];
    if (rows == 0) {
      SmallVector<Size> sizes = b.sizesOf(op.getIds());
      sizes.emplace_back(shapeOf(op).back());
      return zeros(sizes);
    }
    Value row =
        b.sub(b.convert(op.getIds(), b.getI64Type()), b.integer(op.getFirstRowAttr().getInt()));
    Value inside = b.clamp(row, b.integer(0), b.integer(rows - 1));
    return b.select(withLast(equal(row, inside)), b.gather(op.getTable(), inside, 0), b.real(0));
  }

  Value of(RmsNormOp op) { return normalized(op, wide(op.getInput())); }

  Value of(LayerNormOp op) {
    Value x = wide(op.getInput());
    return normalized(op, b.sub(x, alongLast(Reduction::Mean, x)));
  }

  Value of(SumSquaresOp op) { return alongLast(Reduction::Sum, squared(op.getInput())); }

  Value of(RmsScaleOp op) { return withAffine(op, overRoot(op, op.getInput(), op.getSquares())); }

  Value of(GroupNormOp op) {
    int64_t size = op.getSizeAttr().getInt();
    Value x = withLastAs(op.getInput(), {shapeOf(op).back() / size, size});
    return b.reshape(overRoot(op, x, alongLast(Reduction::Sum, squared(x))), shapeOf(op));
  }

  Value of(GroupSquaresOp op) {
    Value isIn = equal(withLast(groupsOf(op)), b.iota(shapeOf(op).back()));
    Value terms = b.select(isIn, withLast(squared(op.getInput())), b.real(0));
    return b.reshape(b.reduce(Reduction::Sum, terms, rankOf(op) - 1), shapeOf(op));
  }

  Value of(GroupScaleOp op) {
    return overRoot(op, op.getInput(), b.gather(op.getSquares(), groupsOf(op), rankOf(op) - 1));
  }

  Value of(RotateOp op) {
    int64_t last = rankOf(op) - 1, half = shapeOf(op).back() / 2;
    Value x = wide(op.getInput()), second = b.map(Function::Neg, b.slice(x, last, half, half));
    Value turned = b.concat({second, b.slice(x, last, 0, half)}, last);
    return b.add(b.mul(x, op.getCos()), b.mul(turned, op.getSin()));
  }

  Value of(RotaryOp op) {
    if (op.getLongAfter())
      return nullptr;
    int64_t last = rankOf(op) - 1, count = std::ssize(op.getFrequencies()),
            size = shapeOf(op).back();
    auto frequencies =
        WeightOp::create(b, RankedTensorType::get(count, b.getF32Type()), "frequencies");
    frequencies.setValuesAttr(DenseElementsAttr::get(frequencies.getType(), op.getFrequencies()));
    Value angles = b.mul(frequencies, withLast(withLast(op.getPositions())));
    Value cos = b.mul(b.map(Function::Cos, angles), number(op.getScale()));
    Value sin = b.mul(b.map(Function::Sin, angles), number(op.getScale()));
    bool inPairs = op.getInterleaved();
    Value x = wide(op.getInput()), first = b.slice(x, last, 0, count, 1 + inPairs);
    Value second = b.slice(x, last, inPairs ? 1 : count, count, 1 + inPairs);
    Value left = b.sub(b.mul(first, cos), b.mul(second, sin));
    Value right = b.add(b.mul(second, cos), b.mul(first, sin));
    Value turned = inPairs ? b.concat({withLast(left), withLast(right)}, last + 1)
                           : b.concat({left, right}, last);
    turned = b.reshape(turned, resized(x, last, 2 * count).getShape());
    return b.concat({turned, b.slice(x, last, 2 * count, size - 2 * count)}, last);
  }

  Value of(HeadMatmulOp op) {
    return b.matmul(wide(op.getQuery()), forEachHead(op, op.getKey(), rankOf(op) - 3));
  }

  Value of(SdpaOp op) {
    int64_t rank = rankOf(op);
    Value scores = scoresOf(op, op.getQuery(), op.getKey(), op.getScale().convertToFloat());
    if (Value kept = op.getKept())
      scores = b.select(kept, scores, number(op.getMaskedScore().value_or(APFloat(-INFINITY))));
    if (Value bias = op.getBias())
      scores = b.add(scores, bias);
    if (op.getCausal())
      scores = keep(scores, atMost(b.integer(0), distances(scores)));
    return b.matmul(weightsOf(scores), forEachHead(op, op.getValue(), rank - 3));
  }

  Value of(AttentionOp op) {
    if (op.getSparse())
      return nullptr;
    int64_t rank = rankOf(op);
    auto headsFirst = [&](Value x) { return swapped(x, rank - 3); };
    Value scores =
        scoresOf(op, headsFirst(op.getQuery()), headsFirst(op.getKey()), op.getEffectiveScale());
    Value back = distances(scores), sinks = op.getSinkScores();
    if (Value slopes = op.getSlopes())
      scores = b.sub(scores, b.mul(withLast(withLast(wide(slopes))), back));
    if (Value bias = op.getRelativeBias()) {
      Value inside = b.clamp(back, b.integer(0), b.integer(shapeOf(bias).back() - 1));
      Value near = takeAlong(headsFirst(wide(bias)), inside, rank - 1);
      scores = b.add(scores, b.select(equal(back, inside), near, b.real(0)));
    }
    // A token sees as many earlier ones as its position says, and the window allows.
    Value reach = b.withUnit(withLast(op.getPositions()), rank - 3);
    if (int64_t window = op.getWindow() ? op.getWindowAttr().getInt() : 0)
      reach = op.getChunked() ? b.map(Function::Rem, {reach, b.integer(window)})
                              : b.map(Function::Min, {reach, b.integer(window - 1)});
    scores = keep(scores, b.both(atMost(b.integer(0), back), atMost(back, reach)));
    if (sinks)
      sinks = rankOf(sinks) == 1 ? withLast(withLast(sinks)) : headsFirst(withLast(sinks));
    Value values = headsFirst(b.slice(op.getValue(), rank - 1, 0, op.getValueSize()));
    return headsFirst(b.matmul(weightsOf(scores, sinks), forEachHead(op, values, rank - 3)));
  }

  Value of(HeadLinearOp op) {
    Value weight = b.reshape(op.getWeight(),
                             {op.getHeads(), op.getOwnedRows(), shapeOf(op.getWeight()).back()});
    if (op.getHeads() == 0)
      return zeros(op);
    weight = b.slice(weight, 1, op.getFirstRowAttr().getInt(), op.getUsedRows());
    return timesEach(op.getInput(), weight, op.getTransposed());
  }

  /// One element after another, the first of the largest that are left.
  Value of(TopKOp op) { return topK(op.getInput(), shapeOf(op).back()); }

  Value of(ScatterOp op) { return scatter(op.getInput(), op.getIndices(), shapeOf(op).back()); }

  Value of(TakeAlongOp op) {
    Value x = op.getInput();
    while (rankOf(x) < rankOf(op))
      x = b.withUnit(x, 0);
    return takeAlong(x, op.getIndices(), static_cast<int64_t>(op.getDim()));
  }

  Value of(RouteOp op) {
    int64_t last = rankOf(op) - 1;
    Value x = wide(op.getInput()), chosen = topK(x, op.getTopKAttr().getInt());
    Value gates = op.getNormalize() ? SoftmaxOp::create(b, takeAlong(x, chosen, last), last)
                                    : takeAlong(SoftmaxOp::create(b, x, last), chosen, last);
    return scatter(gates, chosen, shapeOf(op).back());
  }

  Value of(DispatchOp op) {
    Value x = b.withUnit(op.getInput(), rankOf(op.getInput()) - 1);
    return b.select(withLast(op.getGates()), timesEach(x, op.getWeight(), op.getTransposed()),
                    b.real(0));
  }

  Value of(CombineOp op) {
    Value gates = withLast(wide(op.getGates()));
    Value each = b.mul(timesEach(op.getInput(), op.getWeight(), op.getTransposed()), gates);
    Value sum = b.reduce(Reduction::Sum, b.select(gates, each, b.real(0)), rankOf(op) - 1);
    return b.withoutUnit(sum, rankOf(op) - 1);
  }

  Value of(CausalConvOp op) {
    Value x = wide(op.getInput()), sum = op.getBias() ? wide(op.getBias()) : b.real(0);
    int64_t taps = shapeOf(op.getWeight())[1];
    for (int64_t tap : llvm::seq(taps)) {
      Value back = b.integer((taps - 1 - tap) * op.getDilation());
      Value token = b.map(Function::Max, {b.sub(b.iota(b.sizeOf(x, 0)), back), b.integer(0)});
      Value earlier =
          b.select(withLast(atMost(back, op.getPositions())), b.gather(x, token, 0), b.real(0));
      sum = b.add(b.mul(earlier, b.withoutUnit(b.slice(op.getWeight(), 1, tap, 1), 1)), sum);
    }
    return sum;
  }

  Value of(LinearAttentionOp op) {
    Value keys = forEachHead(op, op.getKey(), 1), queries = forEachHead(op, op.getQuery(), 1);
    Value start = zeros({op.getHeads(), shapeOf(keys).back(), shapeOf(op).back()});
    return recur(op, op.getValue(), start, [&](auto at, Value &state) {
      Value decay = withLast(exp(at(op.getDecay()))), key = at(keys), value = at(op.getValue());
      state = b.mul(state, rankOf(decay) == 2 ? withLast(decay) : decay);
      if (op.getDelta())
        value = b.sub(value, timesEach(key, state, /*isTransposed=*/true));
      value = b.withUnit(b.mul(value, withLast(at(op.getGain()))), 1);
      state = b.add(state, b.mul(withLast(key), value));
      return timesEach(at(queries), state, /*isTransposed=*/true);
    });
  }

  Value of(SelectiveScanOp op) {
    return recur(op, op.getInput(), zeros(b.sizesOf(op.getRates())), [&](auto at, Value &state) {
      Value step = withLast(at(op.getStep())), decay = exp(b.mul(step, op.getRates()));
      Value input = b.mul(step, withLast(at(op.getInput())));
      state = b.add(b.mul(state, decay), b.mul(input, at(op.getKey())));
      return b.withoutUnit(alongLast(Reduction::Sum, b.mul(state, at(op.getQuery()))), 1);
    });
  }

private:
  Value wide(Value x) { return hasFloats(x) ? b.convert(x, b.getF32Type()) : x; }
  Value number(const APFloat &value) { return b.real(value.convertToDouble()); }
  Value zeros(ArrayRef<Size> sizes) { return b.broadcast(b.real(0), sizes); }
  /// Of an op whose result is like its first operand, but for the last size.
  Value zeros(Operation *op) {
    SmallVector<Size> sizes = b.sizesOf(op->getOperand(0));
    sizes.back() = shapeOf(op->getResult(0)).back();
    return zeros(sizes);
  }
  Value exp(Value x) { return b.map(Function::Exp, x); }
  Value tanh(Value x) { return ActivationOp::create(b, Activation::Tanh, x); }
  Value equal(Value x, Value y) { return b.map(Function::Eq, {x, y}); }
  Value atMost(Value x, Value y) { return b.map(Function::Le, {x, y}); }
  Value squared(Value x) { return b.map(Function::Mul, {x, x}, b.getF32Type()); }
  Value keep(Value scores, Value where) { return b.select(where, scores, b.real(-INFINITY)); }
  Value withLast(Value x) { return b.withUnit(x, rankOf(x)); }
  Value alongLast(Reduction kind, Value x) { return b.reduce(kind, x, rankOf(x) - 1); }

  Value withLastAs(Value x, ArrayRef<int64_t> sizes) {
    SmallVector<int64_t> shape(shapeOf(x).drop_back());
    llvm::append_range(shape, sizes);
    return b.reshape(x, shape);
  }

  /// Dimension `dim` and the next.
  Value swapped(Value x, int64_t dim) {
    auto order = llvm::to_vector(llvm::seq(rankOf(x)));
    std::swap(order[dim], order[dim + 1]);
    return b.transpose(x, order);
  }

  template <typename Op>
  Value overRoot(Op op, Value x, Value squares) {
    Value mean = b.div(squares, b.real(static_cast<double>(op.getSize())));
    return b.mul(wide(x), b.map(Function::Rsqrt, b.add(mean, number(op.getEpsilon()))));
  }

  template <typename Op>
  Value withAffine(Op op, Value x) {
    OperandRange affine = op.getAffine();
    if (!affine.empty())
      x = b.mul(x, op.getPlusOne() ? b.add(wide(affine[0]), b.real(1)) : affine[0]);
    return affine.size() > 1 ? b.add(x, affine[1]) : x;
  }

  template <typename Op>
  Value normalized(Op op, Value x) {
    Value mean = alongLast(Reduction::Mean, squared(x));
    return withAffine(op, b.mul(x, b.map(Function::Rsqrt, b.add(mean, number(op.getEpsilon())))));
  }

  /// The group of each of the op's features.
  template <typename Op>
  Value groupsOf(Op op) {
    Value all = b.iota(op.getFeatures().limit());
    return b.map(Function::FloorDiv, {SliceOp::create(b, all, 0, op.getFeatures()),
                                      b.integer(op.getSizeAttr().getInt())});
  }

  /// The key/value head of each query head.
  template <typename Op>
  Value forEachHead(Op op, Value x, int64_t dim) {
    if (op.getHeads() == op.getKvHeads() && op.getEffectiveGroupSize() == 1)
      return wide(x);
    Value heads = b.add(b.iota(op.getHeads()), b.integer(static_cast<int64_t>(op.getHeadOffset())));
    return b.gather(wide(x),
                    b.map(Function::FloorDiv, {heads, b.integer(op.getEffectiveGroupSize())}), dim);
  }

  /// Of `[..., heads, tokens, size]`.
  template <typename Op>
  Value scoresOf(Op op, Value queries, Value keys, float scale) {
    keys = swapped(forEachHead(op, keys, rankOf(keys) - 3), rankOf(keys) - 2);
    Value scores = b.mul(b.matmul(wide(queries), keys), b.real(scale));
    std::optional<APFloat> cap = op.getSoftCap();
    return cap ? b.mul(tanh(b.div(scores, number(*cap))), number(*cap)) : scores;
  }

  /// How far each key lies before each query.
  Value distances(Value scores) {
    Value queries = b.iota(b.sizeOf(scores, rankOf(scores) - 2), 0, 2);
    return b.sub(queries, b.iota(b.sizeOf(scores, rankOf(scores) - 1)));
  }

  /// The softmax, but zeros for a query that sees no key.
  Value weightsOf(Value scores, Value sinks = nullptr) {
    Value most = alongLast(Reduction::Max, scores);
    most =
        b.map(Function::Max, {most, sinks ? sinks : b.real(std::numeric_limits<float>::lowest())});
    Value powers = exp(b.sub(scores, most)), sum = alongLast(Reduction::Sum, powers);
    if (sinks)
      sum = b.add(sum, exp(b.sub(wide(sinks), most)));
    return b.div(powers, b.map(Function::Max, {sum, b.real(std::numeric_limits<float>::min())}));
  }

  /// `x` is `[..., n, in]`, and `matrices` is `[n, out, in]`, or `[n, in, out]` if transposed.
  Value timesEach(Value x, Value matrices, bool isTransposed) {
    Value rows = b.withUnit(wide(x), rankOf(x) - 1);
    Value result = b.matmul(rows, wide(isTransposed ? matrices : swapped(matrices, 1)));
    return b.withoutUnit(result, rankOf(result) - 2);
  }

  Value takeAlong(Value x, Value indices, int64_t dim) {
    auto all = llvm::map_to_vector(llvm::seq(rankOf(x)), [&](int64_t own) {
      return own == dim ? indices : b.iota(b.sizeOf(x, own), own, rankOf(x));
    });
    return b.gather(x, all, 0);
  }

  Value scatter(Value x, Value indices, int64_t size) {
    Value terms = b.select(equal(withLast(indices), b.iota(size)), withLast(wide(x)), b.real(0));
    return b.withoutUnit(b.reduce(Reduction::Sum, terms, rankOf(x) - 1), rankOf(x) - 1);
  }

  Value topK(Value x, int64_t count) {
    int64_t last = rankOf(x) - 1;
    SmallVector<Size> sizes = b.sizesOf(x);
    Value all = b.broadcast(b.truth(true), sizes), places = b.iota(sizes.back());
    sizes.back() = count;
    return loopAlong(
        b, b.getI64Type(), sizes, last, all, [&](Value, MutableArrayRef<Value> isLeft) {
          Value best = alongLast(Reduction::Max, keep(x, isLeft[0]));
          Value isBest = b.map(Function::Or, {equal(x, best), b.map(Function::Ne, {x, x})});
          Value first = alongLast(
              Reduction::Min, b.select(b.both(isBest, isLeft[0]), places, b.integer(INT32_MAX)));
          isLeft[0] = b.both(isLeft[0], b.map(Function::Ne, {places, first}));
          return b.withoutUnit(first, last);
        });
  }

  /// `step` gets a function that gives a token's part of a tensor, and the state.
  template <typename Op, typename Step>
  Value recur(Op op, Value like, Value start, const Step &step) {
    return loopAlong(b, b.getF32Type(), b.sizesOf(like), 0, start,
                     [&](Value token, MutableArrayRef<Value> state) {
                       auto at = [&](Value x) { return wide(b.gather(x, token, 0)); };
                       state[0] = b.select(at(op.getPositions()), state[0], b.real(0));
                       return step(at, state[0]);
                     });
  }

  TensorBuilder &b;
};

} // namespace

SmallVector<Value, 2> decompose(TensorBuilder &b, Operation *any) {
  SmallVector<Value, 2> parts;
  if (auto split = dyn_cast<SplitOp>(any)) {
    int64_t first = 0, dim = split.getDimAttr().getInt();
    for (Value part : split.getParts()) {
      parts.push_back(b.slice(split.getInput(), dim, first, shapeOf(part)[dim]));
      first += shapeOf(part)[dim];
    }
    return parts;
  }
  Value result =
      TypeSwitch<Operation *, Value>(any)
          .Case<ActivationOp, AddOp, AttentionOp, AwaitOp, CausalConvOp, CombineOp, CumsumOp,
                DispatchOp, EmbeddingOp, GroupNormOp, GroupScaleOp, GroupSquaresOp, HeadLinearOp,
                HeadMatmulOp, LayerNormOp, LinearAttentionOp, MulOp, RmsNormOp, RmsScaleOp,
                RotaryOp, RotateOp, RouteOp, ScaleOp, ScatterOp, SdpaOp, SelectiveScanOp, SoftmaxOp,
                SumSquaresOp, TakeAlongOp, TopKOp>([&](auto op) { return Decomposition(b).of(op); })
          .Default(Value());
  if (result)
    parts.push_back(b.convert(result, getElementTypeOrSelf(any->getResult(0))));
  return parts;
}

} // namespace kerf::upstream
