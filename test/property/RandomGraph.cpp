#include "RandomGraph.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <map>

using namespace mlir;

namespace kerf::test {
namespace {

/// Without the dimension of the tokens.
using Features = SmallVector<int64_t>;

Features featuresOf(Value value) { return Features(shapeOf(value).drop_front()); }

// Two draws never stand in one argument list, whose order of evaluation depends on the compiler.
class GraphBuilder {
public:
  GraphBuilder(ModuleOp module, Dice &dice, GraphKind kind)
      : builder(OpBuilder::atBlockEnd(module.getBody())), dice(dice),
        isLanguageModel(kind == GraphKind::LanguageModel) {
    Type ids = RankedTensorType::get(ShapedType::kDynamic, builder.getI32Type());
    auto function = func::FuncOp::create(builder, name(), "main",
                                         builder.getFunctionType({ids, ids}, type({kVocabulary})));
    builder.setInsertionPointToStart(function.addEntryBlock());
    positions = function.getArgument(1);
    Value x = embed(function.getArgument(0), kVocabulary);
    values.push_back(norm(dice.chance(0.3) ? add(x, embed(positions, 16)) : x));

    using G = GraphBuilder;
    bool isRecurrent = isLanguageModel && dice.chance(0.3);
    for (int64_t steps = dice.between(3, 14); steps > 0; --steps) {
      auto step = dice.pick({&G::anyLinear, &G::anyLinear, &G::activation, &G::combine, &G::combine,
                             &G::anyReshape, &G::split, &G::concat, &G::slice, &G::norm, &G::bias,
                             &G::attention, &G::attention, &G::mlp, &G::parallelBranches,
                             &G::experts, &G::experts});
      if (kind == GraphKind::Graph && dice.chance(0.5))
        step = dice.pick({&G::transpose, &G::map, &G::along, &G::gather, &G::broadcast, &G::matmul,
                          &G::sdpa, &G::sdpa, &G::perHead, &G::perHead});
      else if (isRecurrent && dice.chance(0.3))
        step = dice.pick({&G::convolve, &G::linearAttention, &G::linearAttention, &G::scan});
      else if (isLanguageModel && dice.chance(0.15))
        step = dice.pick({&G::latentAttention, &G::latentAttention, &G::headLinear, &G::groupNorm});
      else if (dice.chance(0.25))
        step = dice.pick({&G::transpose, &G::map, &G::map, &G::along, &G::gather, &G::broadcast,
                          &G::matmul, &G::perHead});
      values.push_back((this->*step)(dice.chance(0.8) ? values.back() : dice.pick(values)));
    }
    Value logits = linear(flat(values.back()), kVocabulary);
    func::ReturnOp::create(builder, name(), logits);
  }

private:
  Location name() { return NameLoc::get(builder.getStringAttr("op" + Twine(count++))); }

  template <typename Op, typename... Arguments>
  Op make(Arguments &&...arguments) {
    return Op::create(builder, name(), std::forward<Arguments>(arguments)...);
  }

  /// For what only a language model can have.
  UnitAttr flag(double chance) {
    return isLanguageModel && dice.chance(chance) ? builder.getUnitAttr() : nullptr;
  }

  RankedTensorType type(Features features) {
    features.insert(features.begin(), ShapedType::kDynamic);
    return RankedTensorType::get(features, builder.getF32Type());
  }

  /// A new weight, an earlier one, or an earlier one read again.
  Value weight(const Features &shape) {
    WeightOp &known = weights[shape];
    if (known && dice.chance(0.3))
      return dice.chance(0.7) ? known : cast<WeightOp>(builder.clone(*known));
    return known = make<WeightOp>(RankedTensorType::get(shape, builder.getF32Type()),
                                  "w" + std::to_string(count));
  }

  Value vector(const Features &shape) {
    if (dice.chance(0.8))
      return weight(shape);
    Value stored = weight(regroup(llvm::product_of(shape)));
    return make<ReshapeOp>(RankedTensorType::get(shape, builder.getF32Type()), stored);
  }

  Features regroup(int64_t elements) {
    Features shape{elements};
    for (int64_t cuts = dice.between(0, 2); cuts > 0; --cuts) {
      int64_t major = dice.between(1, 6);
      while (shape.back() % major != 0)
        --major;
      shape.push_back(std::exchange(shape.back(), major) / major);
    }
    return shape;
  }

  Value embed(Value ids, int64_t rows) {
    return make<EmbeddingOp>(type({12}), weight({rows, 12}), ids);
  }
  Value add(Value x, Value y) { return make<AddOp>(x.getType(), x, y); }

  Value linear(Value x, int64_t outputs) {
    Features shape = featuresOf(x);
    std::array matrix{outputs, std::exchange(shape.back(), outputs)};
    bool transposed = dice.chance(0.3);
    Value w = weight({matrix[transposed], matrix[!transposed]});
    Value b = dice.chance(0.4) ? vector({outputs}) : nullptr;
    Value y = make<LinearOp>(type(shape), x, w, b, transposed);
    return dice.chance(0.1) ? make<ScaleOp>(y, APFloat(0.75F)) : y;
  }

  Value anyLinear(Value x) {
    return linear(x, dice.pick<int64_t>({1, 5, 12, 12, 24, 131, shapeOf(x).back()}));
  }

  Value activation(Value x) {
    return make<ActivationOp>(
        static_cast<Activation>(dice.between(1, getMaxEnumValForActivation())), x);
  }

  Value binary(Value x, Value y) {
    return dice.chance(0.6) ? add(x, y) : make<MulOp>(x.getType(), x, y);
  }

  /// An earlier value of this shape, or a new branch that ends in it.
  Value like(const Features &shape) {
    auto known = llvm::filter_to_vector(values, [&](Value v) { return featuresOf(v) == shape; });
    if (!known.empty() && dice.chance(0.5))
      return dice.pick(known);
    Value branch = flat(dice.pick(values));
    return reshape(linear(dice.chance(0.5) ? anyLinear(branch) : branch, llvm::product_of(shape)),
                   shape);
  }

  Value combine(Value x) { return binary(x, like(featuresOf(x))); }

  Value bias(Value x) {
    ArrayRef<int64_t> shape = shapeOf(x);
    return binary(x, vector(Features(shape.drop_front(dice.between(1, std::ssize(shape) - 1)))));
  }

  Value reshape(Value x, const Features &shape) {
    return shape == featuresOf(x) ? x : make<ReshapeOp>(type(shape), x);
  }
  Value anyReshape(Value x) { return reshape(x, regroup(llvm::product_of(featuresOf(x)))); }
  Value flat(Value x) { return reshape(x, {llvm::product_of(featuresOf(x))}); }
  int64_t anyDim(Value x) { return dice.between(1, std::ssize(shapeOf(x)) - 1); }

  SmallVector<Value> parts(Value x, int64_t dim, ArrayRef<int64_t> sizes) {
    auto types = llvm::map_to_vector(sizes, [&](int64_t n) -> Type { return resized(x, dim, n); });
    return make<SplitOp>(types, x, dim).getParts();
  }

  Value join(Value x, Value y, int64_t dim) {
    return make<ConcatOp>(resized(x, dim, shapeOf(x)[dim] + shapeOf(y)[dim]), ValueRange{x, y},
                          dim);
  }

  Value split(Value x) {
    int64_t dim = anyDim(x), size = shapeOf(x)[dim];
    if (size == 1)
      return x;
    int64_t cut = dice.chance(0.5) ? size / 2 : dice.between(1, size - 1);
    SmallVector<Value> halves = parts(x, dim, {cut, size - cut});
    return 2 * cut == size ? binary(halves[0], halves[1]) : join(halves[1], halves[0], dim);
  }

  Value concat(Value x) {
    Value other = like(featuresOf(x));
    return join(x, other, anyDim(x));
  }

  Value slice(Value x) {
    int64_t dim = anyDim(x), size = shapeOf(x)[dim], hole = dice.between(0, size - 1);
    Ranges kept;
    appendRange(kept, {0, hole});
    appendRange(kept, {hole + 1, size});
    if (size == 1)
      return x;
    return make<SliceOp>(resized(x, dim, size - 1), x, dim, RangesAttr::get(x.getContext(), kept));
  }

  Value norm(Value x) {
    SmallVector<Value> affine;
    for (int64_t left = dice.between(0, 2); left > 0; --left)
      affine.push_back(vector({shapeOf(x).back()}));
    bool plusOne = !affine.empty() && dice.chance(0.3);
    if (dice.chance(0.6))
      return make<RmsNormOp>(x.getType(), x, affine, APFloat(0.1F), plusOne);
    return make<LayerNormOp>(x.getType(), x, affine, APFloat(0.1F), plusOne);
  }

  Value mlp(Value x) {
    int64_t width = dice.between(1, 20);
    if (dice.chance(0.6))
      return linear(activation(linear(x, width)), shapeOf(x).back());
    auto both = parts(linear(x, 2 * width), std::ssize(shapeOf(x)) - 1, {width, width});
    return linear(make<MulOp>(both[0].getType(), activation(both[0]), both[1]), shapeOf(x).back());
  }

  /// Gates as a model's own router writes them.
  Value choose(Value logits, int64_t count) {
    Value best = make<TopKOp>(type({count}).clone(builder.getI64Type()), logits);
    Value scores = make<ActivationOp>(Activation::Sigmoid, logits);
    return make<ScatterOp>(logits.getType(), make<TakeAlongOp>(type({count}), scores, best, 1),
                           best);
  }

  Value experts(Value input) {
    Value x = flat(input);
    int64_t count = dice.between(1, 6), width = dice.between(1, 9), topK = dice.between(1, count);
    Value logits = linear(x, count);
    Value gates = flag(0.5) ? choose(logits, topK) : make<RouteOp>(logits, topK, dice.chance(0.5));
    bool transposed = flag(0.3) != nullptr;
    auto matrices = [&](int64_t out, int64_t in) {
      return weight({count, transposed ? in : out, transposed ? out : in});
    };
    auto dispatch = [&] {
      return make<DispatchOp>(type({count, width}), x, matrices(width, shapeOf(x).back()), gates,
                              transposed);
    };
    Value y = activation(dispatch());
    if (dice.chance(0.6))
      y = binary(y, dispatch());
    using G = GraphBuilder;
    if (dice.chance(0.4))
      y = (this->*dice.pick({&G::norm, &G::bias, &G::combine, &G::anyLinear}))(y);
    if (dice.chance(0.1))
      return y;
    return make<CombineOp>(type({12}), y, matrices(12, shapeOf(y).back()), gates, transposed);
  }

  Value convolve(Value input) {
    Value x = flat(input);
    int64_t channels = shapeOf(x).back();
    Value taps = weight({channels, dice.between(1, 4)});
    Value bias = dice.chance(0.5) ? vector({channels}) : nullptr;
    return make<CausalConvOp>(x.getType(), x, positions, taps, bias,
                              static_cast<uint32_t>(dice.between(1, 2)));
  }

  /// From 0 to `most`, so that a state stays small.
  Value bounded(Value x, const Features &features, float most) {
    Value y = reshape(linear(x, llvm::product_of(features)), features);
    return make<ScaleOp>(make<ActivationOp>(Activation::Sigmoid, y), APFloat(most));
  }

  Value linearAttention(Value input) {
    Value x = flat(input);
    int64_t keys = dice.between(1, 3), heads = keys * dice.between(1, 3), size = dice.between(1, 3);
    Value value = reshape(convolve(linear(x, 2 * heads)), {heads, 2});
    Value key = bounded(x, {keys, size}, 0.7F);
    Value query = reshape(linear(x, keys * size), {keys, size});
    Value decay = bounded(x, dice.chance(0.3) ? Features{heads, size} : Features{heads}, -1);
    Value gain = bounded(x, {heads}, 1);
    Value y = make<LinearAttentionOp>(value.getType(), value, key, query, decay, gain, positions,
                                      dice.chance(0.5), IntegerAttr(), 0);
    y = dice.chance(0.3) ? flat(norm(reshape(y, {keys, 2 * heads / keys}))) : y;
    return dice.chance(0.7) ? linear(flat(y), shapeOf(x).back()) : y;
  }

  Value groupNorm(Value x) {
    int64_t size = dice.between(2, 6);
    Value wide = linear(linear(x, 5), size * dice.between(1, 4));
    Value normed = make<GroupNormOp>(wide, size, APFloat(0.1F));
    // A second pair of linears makes the split worth its statistic.
    return linear(binary(normed, linear(x, shapeOf(wide).back())), 12);
  }

  Value headLinear(Value x) {
    int64_t heads = dice.between(1, 5), owned = dice.between(3, 5);
    bool transposed = dice.chance(0.5);
    Value y = reshape(linear(flat(x), heads * 3), {heads, 3});
    Value rows = weight({heads * owned, transposed ? 2 : 3});
    y = make<HeadLinearOp>(type({heads, 2}), y, rows, dice.between(0, owned - 3), transposed);
    return linear(flat(y), 12);
  }

  Value scan(Value input) {
    int64_t channels = dice.between(1, 20), size = dice.between(1, 4);
    Value x = convolve(linear(flat(input), channels));
    Value step = bounded(linear(x, 2), {channels}, 0.3F);
    Value rates = weight({channels, size}), key = linear(x, size), query = linear(x, size);
    Value y = make<SelectiveScanOp>(x.getType(), x, step, rates, key, query, positions);
    return dice.chance(0.7) ? linear(y, 12) : y;
  }

  /// Ops that a partial sum may pass through.
  Value linearly(Value y, Value x) {
    int64_t kind = dice.between(0, 3), width = shapeOf(y).back();
    if (kind == 0 && width > 1) {
      Value first = linear(anyLinear(x), 1), rest = linear(anyLinear(x), width - 1);
      y = add(y, join(first, rest, std::ssize(shapeOf(y)) - 1));
    } else if (kind == 1) {
      y = reshape(transpose(anyReshape(y)), featuresOf(y));
    } else {
      Value gate = dice.chance(0.3) ? mlp(x) : linear(x, dice.pick<int64_t>({1, width}));
      SmallVector<Value> both{y, dice.chance(0.5) ? gate : activation(gate)};
      std::swap(both[0], both[dice.between(0, 1)]);
      y = make<MapOp>(y.getType(), Function::Mul, both);
    }
    return dice.chance(0.3) ? linearly(y, x) : y;
  }

  Value parallelBranches(Value x) {
    Value sum = dice.chance(0.5) ? x : mlp(x);
    for (int64_t left = dice.between(1, 3); left > 0; --left) {
      Value branch = dice.chance(0.5) ? mlp(x) : linearly(mlp(x), x);
      sum = dice.chance(0.5) ? add(sum, branch) : add(branch, sum);
    }
    return sum;
  }

  Value attention(Value input) {
    constexpr int64_t kSize = 4;
    Value x = flat(input);
    int64_t kv = dice.between(1, 3), group = dice.between(1, 4), all = kv * (group + 2) * kSize;
    std::array widths{kv * group * kSize, kv * kSize, kv * kSize};
    SmallVector<Value> qkv;
    if (int64_t style = dice.between(0, 2); style == 0)
      qkv = llvm::map_to_vector(widths, [&](int64_t width) { return linear(x, width); });
    else if (style == 1)
      qkv = parts(linear(x, all), 1, widths);
    else
      qkv = parts(reshape(linear(x, all), {kv, group + 2, kSize}), 2, {group, 1, 1});
    for (auto [heads, width] : llvm::zip(qkv, widths)) {
      heads = reshape(dice.chance(0.15) ? norm(flat(heads)) : heads, {width / kSize, kSize});
      heads = dice.chance(0.15) ? norm(heads) : heads;
      if (dice.chance(0.3))
        heads =
            make<RotaryOp>(heads.getType(), heads, positions, builder.getDenseF32ArrayAttr({0.5}),
                           FloatAttr(), nullptr, nullptr, flag(0.3));
    }
    if (flag(0.2))
      qkv[2] = linear(qkv[2], 3);
    return attend(x, qkv, shapeOf(qkv[2]).back());
  }

  /// Either as models write it, for raising to find, or with the latent as key and value.
  Value latentAttention(Value input) {
    Value x = flat(input);
    int64_t heads = dice.between(1, 5);
    Value query = reshape(linear(x, heads * 5), {heads, 5}), latent = norm(linear(x, 3));
    Value shared = reshape(linear(x, 2), {1, 2});
    if (dice.chance(0.6)) {
      Value both = join(reshape(latent, {1, 3}), shared, 2);
      return attend(x, {query, both, both}, 3);
    }
    Value wide = make<LinearOp>(latent, weight({heads * 7, 3}), Value());
    SmallVector<Value> own = parts(reshape(wide, {heads, 7}), 2, {3, 4});
    Value copies = make<BroadcastOp>(type({heads, 2}), shared, ValueRange());
    return attend(x, {query, join(own[0], copies, 2), own[1]}, 4);
  }

  Value selectKeys(Value x) {
    int64_t heads = dice.between(1, 3), group = dice.between(1, 3);
    Value query = reshape(linear(x, heads * 3), {heads, 3}), key = linear(x, 3),
          weights = linear(x, heads);
    return make<SelectKeysOp>(type({dice.between(2, 4) * group - 1}).clone(builder.getI64Type()),
                              query, key, weights, positions, group);
  }

  Value attend(Value x, ArrayRef<Value> qkv, int64_t valueSize) {
    int64_t heads = shapeOf(qkv[0])[1];
    AttentionOp::Properties settings;
    settings.sparse = flag(0.15);
    settings.window = !settings.sparse && dice.chance(0.3) ? builder.getI64IntegerAttr(2) : nullptr;
    settings.chunked = flag(settings.window ? 0.4 : 0);
    settings.soft_cap = dice.chance(0.2) ? builder.getF32FloatAttr(0.5) : nullptr;
    auto operands = llvm::to_vector(qkv);
    operands.push_back(positions);
    if (settings.alibi = flag(settings.sparse ? 0 : 0.2); settings.alibi)
      operands.push_back(weight({heads}));
    if (settings.sinks = flag(0.3); settings.sinks)
      operands.push_back(dice.chance(0.5) ? weight({heads}) : linear(x, heads));
    if (settings.relative = flag(settings.sparse ? 0 : 0.2); settings.relative)
      operands.push_back(reshape(linear(x, heads * 3), {heads, 3}));
    if (settings.sparse)
      operands.push_back(selectKeys(x));
    Value y = make<AttentionOp>(TypeRange(type({heads, valueSize})), operands, settings);
    return dice.chance(0.6) ? linear(flat(y), shapeOf(x).back()) : y;
  }

  RankedTensorType shaped(ArrayRef<int64_t> shape) {
    return RankedTensorType::get(shape, builder.getF32Type());
  }

  Value permute(Value x, ArrayRef<int64_t> order) {
    return make<TransposeOp>(shaped(applyPermutation(shapeOf(x), order)), x, order);
  }

  Value transpose(Value x) {
    auto order = llvm::to_vector(llvm::seq(std::ssize(shapeOf(x))));
    std::swap(order.back(), order[anyDim(x)]);
    return permute(x, order);
  }

  /// With an operand that is repeated along one dimension.
  Value map(Value x) {
    Features shape = featuresOf(x);
    shape[anyDim(x) - 1] = 1;
    Value other = dice.chance(0.5) ? vector(shape) : like(shape);
    if (dice.chance(0.7))
      return make<MapOp>(x.getType(), dice.pick({Function::Sub, Function::Max}),
                         ValueRange{x, other});
    Value isLess = make<MapOp>(cast<ShapedType>(x.getType()).clone(builder.getI1Type()),
                               Function::Lt, ValueRange{other, x});
    return make<MapOp>(x.getType(), Function::Select, ValueRange{isLess, other, x});
  }

  Value along(Value x) {
    int64_t dim = anyDim(x), kind = dice.between(0, 3);
    if (kind < 2)
      return kind == 0 ? Value(make<SoftmaxOp>(x, dim)) : make<CumsumOp>(x, dim);
    return make<ReduceOp>(resized(x, dim, 1), kind == 2 ? Reduction::Mean : Reduction::Max, x, dim);
  }

  Value gather(Value x) {
    if (isLanguageModel) {
      Value order = make<TopKOp>(cast<ShapedType>(x.getType()).clone(builder.getI64Type()), x);
      return make<TakeAlongOp>(x.getType(), x, order, shapeOf(x).size() - 1);
    }
    int64_t dim = anyDim(x);
    Type list = RankedTensorType::get(shapeOf(x)[dim], builder.getI64Type());
    Value backwards =
        make<MapOp>(list, Function::Neg, ValueRange{make<IotaOp>(list, ValueRange())});
    return make<GatherOp>(x.getType(), x, backwards, dim);
  }

  Value broadcast(Value input) {
    Value x = reshape(input, {llvm::product_of(featuresOf(input)), 1});
    return shapeOf(x)[1] > 50 ? x : make<BroadcastOp>(resized(x, 2, 2), x, ValueRange());
  }

  Value matmul(Value x) {
    int64_t batch = dice.between(1, 4);
    Value left = reshape(linear(flat(x), batch * 6), {batch, 2, 3});
    Value right = like({dice.pick<int64_t>({1, batch}), 3, 2});
    return make<MatmulOp>(type({batch, 2, 2}), left, right);
  }

  /// One of the other ops between two linears.
  Value perHead(Value x) {
    using G = GraphBuilder;
    int64_t heads = dice.between(2, 5);
    Value y = reshape(linear(flat(x), heads * 4), {heads, 2, 2});
    y = (this->*dice.pick({&G::transpose, &G::map, &G::along, &G::gather, &G::slice}))(y);
    return linear(flat(y), 12);
  }

  Value sdpa(Value input) {
    int64_t kv = dice.between(1, 3), heads = kv * dice.between(1, 3);
    auto qkv = llvm::map_to_vector(std::array{heads, kv, kv}, [&](int64_t count) {
      return permute(reshape(linear(flat(input), count * 4), {count, 4}), {1, 0, 2});
    });
    if (Value factors = vector({heads, 1, 4}); dice.chance(0.5))
      qkv[0] = make<RotateOp>(qkv[0].getType(), qkv[0], factors, vector({4}));
    SmallVector<Value> masks;
    if (dice.chance(0.3))
      masks.push_back(permute(like({heads, 1}), {1, 2, 0}));
    UnitAttr causal = dice.chance(0.5) ? builder.getUnitAttr() : nullptr;
    Value y;
    if (dice.chance(0.3)) {
      Value scores =
          make<HeadMatmulOp>(qkv[0], permute(qkv[1], {0, 2, 1}), IntegerAttr(), IntegerAttr());
      y = make<HeadMatmulOp>(make<ActivationOp>(Activation::Sigmoid, scores), qkv[2], IntegerAttr(),
                             IntegerAttr());
    } else {
      y = make<SdpaOp>(qkv[0].getType(), qkv[0], qkv[1], qkv[2], masks,
                       builder.getF32FloatAttr(0.7), causal, FloatAttr(), IntegerAttr(),
                       IntegerAttr(), kv == 2 ? builder.getF32FloatAttr(1.5) : nullptr);
    }
    return linear(flat(permute(y, {1, 0, 2})), 12);
  }

  OpBuilder builder;
  Dice &dice;
  bool isLanguageModel;
  int count = 0;
  Value positions;
  SmallVector<Value> values;
  std::map<Features, WeightOp> weights;
};

/// Makes a bundle of `module` a graph and no language model.
void nameArguments(ModuleOp module) {
  auto function = module.lookupSymbol<func::FuncOp>("main");
  for (auto [index, name] : llvm::enumerate(std::array{"ids", "positions"}))
    function.setArgAttr(index, attr::kName, StringAttr::get(module.getContext(), name));
}

} // namespace

OwningOpRef<ModuleOp> buildRandomGraph(MLIRContext &context, Dice &dice, GraphKind kind) {
  context.loadDialect<KerfDialect, func::FuncDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  GraphBuilder built(*module, dice, kind);
  if (kind != GraphKind::LanguageModel)
    nameArguments(*module);
  return module;
}

} // namespace kerf::test
