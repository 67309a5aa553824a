#include "ModelBuilder.h"

#include "llvm/ADT/StringExtras.h"

#include <map>

using namespace mlir;

namespace kerf {
namespace {

int64_t widthOf(Value value) { return cast<ShapedType>(value.getType()).getShape().back(); }

APFloat toF32(double value) { return APFloat(static_cast<float>(value)); }

} // namespace

ModelBuilder::ModelBuilder(func::FuncOp function, FloatType element, Storage storage)
    : function(function), element(element), storage(std::move(storage)),
      builder(OpBuilder::atBlockEnd(function.addEntryBlock())) {}

Location ModelBuilder::named(const std::string &path) {
  return NameLoc::get(builder.getStringAttr(path));
}

RankedTensorType ModelBuilder::perToken(ArrayRef<int64_t> features) {
  SmallVector<int64_t> shape{ShapedType::kDynamic};
  llvm::append_range(shape, features);
  return RankedTensorType::get(shape, element);
}

std::vector<std::string> ModelBuilder::spellings(const std::string &name) const {
  if (!name.starts_with(storage.prefix))
    return {name};
  std::vector<std::string> names = storage.storedPrefixes;
  for (std::string &prefix : names)
    prefix += name.substr(storage.prefix.size());
  return names;
}

const StoredTensor *ModelBuilder::find(std::vector<std::string> names) const {
  for (std::string &name : names)
    name = nameInStack(name, 0);
  return storage.checkpoint ? storage.checkpoint->findWeight(names) : nullptr;
}

bool ModelBuilder::isStored(const std::string &name) const {
  return find(spellings(name)) != nullptr;
}

WeightOp ModelBuilder::weightOf(std::vector<std::string> names, ArrayRef<int64_t> shape) {
  auto stored = llvm::find_if(names, [&](const std::string &name) { return find({name}); });
  if (stored != names.end())
    std::rotate(names.begin(), stored, stored + 1);
  auto weight =
      WeightOp::create(builder, named(names[0]), RankedTensorType::get(shape, element), names[0]);
  if (names.size() > 1)
    weight.setAliasesAttr(
        builder.getStrArrayAttr(SmallVector<StringRef>(names.begin() + 1, names.end())));
  weight.setStacked(weight.getName().contains("{}"));
  return weight;
}

WeightOp ModelBuilder::weight(const std::string &name, ArrayRef<int64_t> shape) {
  return weightOf(spellings(name), shape);
}

Value ModelBuilder::embed(const std::string &path, Value table, Value ids) {
  return EmbeddingOp::create(builder, named(path), perToken(widthOf(table)), table, ids);
}

Value ModelBuilder::linear(const std::string &path, Value input, int64_t outputs, bool hasBias,
                           bool transposed) {
  std::array shape{outputs, widthOf(input)};
  Value weights = weight(path + ".weight", {shape[transposed], shape[!transposed]});
  Value bias = hasBias ? weight(path + ".bias", outputs) : Value();
  return LinearOp::create(builder, named(path), perToken(outputs), input, weights, bias,
                          transposed);
}

Value ModelBuilder::linearPart(const std::string &path, const std::string &part, Value input,
                               int64_t outputs, bool hasBias, ArrayRef<Range> rows) {
  auto narrowed = [&](WeightOp whole) -> Value {
    whole.narrow(0, rows);
    return whole;
  };
  Value weights = narrowed(weight(path + ".weight", {outputs, widthOf(input)}));
  Value bias = hasBias ? narrowed(weight(path + ".bias", outputs)) : nullptr;
  return LinearOp::create(builder, named(path + "." + part), perToken(totalSize(rows)), input,
                          weights, bias);
}

Value ModelBuilder::rmsNorm(const std::string &path, Value input, double epsilon, bool plusOne) {
  Value scale = weight(path + ".weight", widthOf(input));
  return RmsNormOp::create(builder, named(path), input.getType(), input, scale, toF32(epsilon),
                           plusOne);
}

Value ModelBuilder::layerNorm(const std::string &path, Value input, double epsilon) {
  std::array<Value, 2> affine{weight(path + ".weight", widthOf(input)),
                              weight(path + ".bias", widthOf(input))};
  return LayerNormOp::create(builder, named(path), input.getType(), input, affine, toF32(epsilon));
}

Value ModelBuilder::activation(const std::string &path, Activation kind, Value input) {
  return ActivationOp::create(builder, named(path), kind, input);
}

Value ModelBuilder::add(const std::string &path, Value lhs, Value rhs) {
  return AddOp::create(builder, named(path), lhs.getType(), lhs, rhs);
}

Value ModelBuilder::mul(const std::string &path, Value lhs, Value rhs) {
  return MulOp::create(builder, named(path), lhs.getType(), lhs, rhs);
}

Value ModelBuilder::scale(const std::string &path, Value input, double factor) {
  return ScaleOp::create(builder, named(path), input, toF32(factor));
}

ValueRange ModelBuilder::split(const std::string &path, Value input, ArrayRef<int64_t> widths) {
  auto types = llvm::map_to_vector(widths, [&](int64_t width) -> Type { return perToken(width); });
  return SplitOp::create(builder, named(path), types, input, 1).getParts();
}

Value ModelBuilder::route(const std::string &path, Value input, int64_t experts, int64_t topK,
                          bool normalize) {
  Value weights = weight(path + ".weight", {experts, widthOf(input)});
  Value logits = LinearOp::create(builder, named(path), perToken(experts), input, weights, Value());
  return RouteOp::create(builder, named(path + ".route"), logits, topK, normalize);
}

Value ModelBuilder::dispatch(const std::string &path, Value input, Value stack, Value gates) {
  return DispatchOp::create(builder, named(path), perToken(shapeOf(stack).drop_back()), input,
                            stack, gates);
}

Value ModelBuilder::combine(const std::string &path, Value input, Value stack, Value gates) {
  return CombineOp::create(builder, named(path), perToken(shapeOf(stack)[1]), input, stack, gates);
}

Value ModelBuilder::attention(const std::string &path, Value query, Value key, Value value,
                              const AttentionSpec &spec) {
  const Rotation &rotation = spec.rotation;
  stretchedLength = std::max(stretchedLength, rotation.stretchedLength);
  bool isLong = !rotation.longFrequencies.empty();
  auto toHeads = [&](const std::string &name, Value flat, bool isScored) -> Value {
    Type type = perToken({widthOf(flat) / spec.headSize, spec.headSize});
    Value heads = ReshapeOp::create(builder, named(name + "_heads"), type, flat);
    if (isScored && spec.headNorm)
      heads = spec.headNorm(name + "_norm", heads);
    if (!isScored || rotation.frequencies.empty())
      return heads;
    return RotaryOp::create(
        builder, named(name + "_rotary"), type, heads, positions(),
        builder.getDenseF32ArrayAttr(rotation.frequencies), builder.getF32FloatAttr(rotation.scale),
        isLong ? builder.getDenseF32ArrayAttr(rotation.longFrequencies) : nullptr,
        isLong ? builder.getI32IntegerAttr(static_cast<int32_t>(rotation.longAfter)) : nullptr,
        /*interleaved=*/nullptr);
  };
  Value queries = toHeads(path + ".q", query, true);
  Value keys = toHeads(path + ".k", key, true);
  Value values = toHeads(path + ".v", value, false);
  AttentionOp::Properties settings;
  settings.scale = builder.getF32FloatAttr(static_cast<float>(spec.scale));
  settings.window = spec.window ? builder.getI64IntegerAttr(*spec.window) : nullptr;
  settings.soft_cap =
      spec.softCap ? builder.getF32FloatAttr(static_cast<float>(*spec.softCap)) : nullptr;
  Value result = AttentionOp::create(builder, named(path), TypeRange(queries.getType()),
                                     ValueRange{queries, keys, values, positions()}, settings);
  return ReshapeOp::create(builder, named(path + ".flatten"), query.getType(), result);
}

Value ModelBuilder::embedTokens(const std::string &path, int64_t vocabSize, int64_t hidden,
                                bool tied) {
  std::vector<std::string> names = spellings(path + ".weight");
  // As in transformers, a stored head that differs from the embedding wins over the config.
  const StoredTensor *input = find(names), *output = find(storage.headNames);
  tied = tied && (!input || !output || haveEqualValues(*input, *output));
  if (tied)
    llvm::append_range(names, storage.headNames);
  vocabulary = vocabSize;
  Value table = weightOf(names, {vocabSize, hidden});
  tiedTable = tied ? table : nullptr;
  return embed(path, table, tokens());
}

void ModelBuilder::finish(Value hidden, int64_t contextLength, std::optional<double> softCap) {
  Value table = tiedTable;
  if (!table)
    table = weightOf(storage.headNames, {vocabulary, widthOf(hidden)});
  Value logits =
      LinearOp::create(builder, named("lm_head"), perToken(vocabulary), hidden, table, Value());
  if (softCap) {
    logits = activation("lm_head.tanh", Activation::Tanh,
                        scale("lm_head.over_cap", logits, 1 / *softCap));
    logits = scale("lm_head.capped", logits, *softCap);
  }
  func::ReturnOp::create(builder, named("logits"), logits);
  function.setType(builder.getFunctionType(function.getArgumentTypes(), logits.getType()));
  function->setAttr(attr::kContextLength,
                    builder.getI64IntegerAttr(std::max(contextLength, stretchedLength)));
}

Activation readActivation(const Config &config, const std::string &key,
                          const std::string &fallback) {
  const std::map<std::string, Activation> known{
      {"gelu", Activation::Gelu},          {"gelu_accurate", Activation::GeluTanh},
      {"gelu_fast", Activation::GeluTanh}, {"gelu_new", Activation::GeluTanh},
      {"gelu_python", Activation::Gelu},   {"gelu_pytorch_tanh", Activation::GeluTanh},
      {"relu", Activation::Relu},          {"sigmoid", Activation::Sigmoid},
      {"silu", Activation::Silu},          {"swish", Activation::Silu},
      {"tanh", Activation::Tanh}};
  auto found = known.find(config.text(key, fallback));
  if (found == known.end())
    config.leaveToExport(key, ", and Kerf implements ",
                         llvm::join(llvm::make_first_range(known), ", "));
  return found->second;
}

int64_t divideByHeads(const Config &config, const std::string &headsKey, int64_t hidden,
                      int64_t heads) {
  if (hidden % heads != 0)
    config.refuse(headsKey, ", but must divide the hidden size, ", hidden);
  if (hidden / heads > Config::kMaxHeadSize)
    config.refuse(headsKey, ", which makes heads of more than ", Config::kMaxHeadSize, " features");
  return hidden / heads;
}

} // namespace kerf
