#include "ModelBuilder.h"

#include "llvm/ADT/StringExtras.h"

#include <map>

using namespace mlir;

namespace kerf {
namespace {

constexpr const char *kHeadWeight = "lm_head.weight";

int64_t widthOf(Value value) { return cast<ShapedType>(value.getType()).getShape().back(); }

APFloat toF32(double value) { return APFloat(static_cast<float>(value)); }

bool haveEqualValues(const StoredTensor &first, const StoredTensor &second) {
  if (first.shape != second.shape || !first.dtype || !second.dtype)
    return false;
  constexpr int64_t kChunk = 1 << 16;
  std::vector<char> raw(kChunk * sizeof(float));
  auto read = [&](const StoredTensor &tensor, DType dtype, int64_t start, int64_t count) {
    std::vector<float> values(count);
    tensor.file->read(tensor.offset + start * sizeOf(dtype), raw.data(), count * sizeOf(dtype));
    convert(dtype, raw.data(), DType::F32, values.data(), count);
    return values;
  };
  for (int64_t start = 0, total = llvm::product_of(first.shape); start < total; start += kChunk) {
    int64_t count = std::min(kChunk, total - start);
    if (read(first, *first.dtype, start, count) != read(second, *second.dtype, start, count))
      return false;
  }
  return true;
}

} // namespace

ModelBuilder::ModelBuilder(func::FuncOp function, FloatType element, const Checkpoint *checkpoint,
                           std::string basePrefix)
    : function(function), element(element), checkpoint(checkpoint),
      basePrefix(std::move(basePrefix)), builder(OpBuilder::atBlockEnd(function.addEntryBlock())) {}

Location ModelBuilder::named(const std::string &path) {
  return NameLoc::get(builder.getStringAttr(path));
}

RankedTensorType ModelBuilder::perToken(ArrayRef<int64_t> features) {
  SmallVector<int64_t> shape{ShapedType::kDynamic};
  llvm::append_range(shape, features);
  return RankedTensorType::get(shape, element);
}

std::vector<std::string> ModelBuilder::spellings(const std::string &name) const {
  if (name.starts_with(basePrefix))
    return {name, name.substr(basePrefix.size())};
  return {name};
}

Value ModelBuilder::weight(const std::string &name, ArrayRef<int64_t> shape,
                           const std::string &alias) {
  std::vector<std::string> names = spellings(name);
  if (!alias.empty())
    names.push_back(alias);
  if (const StoredTensor *stored = checkpoint ? checkpoint->find(names) : nullptr) {
    auto found = llvm::find(names, stored->name);
    std::rotate(names.begin(), found, found + 1);
  }
  SmallVector<StringRef> aliases(names.begin() + 1, names.end());
  return WeightOp::create(builder, named(names[0]), RankedTensorType::get(shape, element), names[0],
                          aliases.empty() ? nullptr : builder.getStrArrayAttr(aliases), nullptr,
                          nullptr);
}

Value ModelBuilder::embed(const std::string &path, Value table, Value ids) {
  return EmbeddingOp::create(builder, named(path), perToken(widthOf(table)), table, ids);
}

Value ModelBuilder::linear(const std::string &path, Value input, int64_t outputs, bool hasBias,
                           bool transposed) {
  std::array shape{outputs, widthOf(input)};
  Value matrix = weight(path + ".weight", {shape[transposed], shape[!transposed]});
  Value bias = hasBias ? weight(path + ".bias", outputs) : nullptr;
  return LinearOp::create(builder, named(path), perToken(outputs), input, matrix, bias, transposed);
}

Value ModelBuilder::rmsNorm(const std::string &path, Value input, double epsilon) {
  Value scale = weight(path + ".weight", widthOf(input));
  return RmsNormOp::create(builder, named(path), input.getType(), input, scale, toF32(epsilon));
}

Value ModelBuilder::layerNorm(const std::string &path, Value input, double epsilon) {
  std::array affine{weight(path + ".weight", widthOf(input)),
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

ValueRange ModelBuilder::split(const std::string &path, Value input, ArrayRef<int64_t> widths) {
  auto types = llvm::map_to_vector(widths, [&](int64_t width) -> Type { return perToken(width); });
  return SplitOp::create(builder, named(path), types, input, 1).getParts();
}

Value ModelBuilder::attention(const std::string &path, Value query, Value key, Value value,
                              const AttentionSpec &spec) {
  auto toHeads = [&](const std::string &name, Value flat, bool rotates) -> Value {
    Type type = perToken({widthOf(flat) / spec.headSize, spec.headSize});
    Value heads = ReshapeOp::create(builder, named(name + "_heads"), type, flat);
    if (!rotates || spec.frequencies.empty())
      return heads;
    return RotaryOp::create(builder, named(name + "_rotary"), type, heads, positions(),
                            builder.getDenseF32ArrayAttr(spec.frequencies), FloatAttr());
  };
  Value queries = toHeads(path + ".q", query, true);
  Value keys = toHeads(path + ".k", key, true);
  Value values = toHeads(path + ".v", value, false);
  Value result = AttentionOp::create(
      builder, named(path), queries.getType(), queries, keys, values, positions(),
      builder.getF32FloatAttr(static_cast<float>(spec.scale)),
      spec.window ? builder.getI64IntegerAttr(*spec.window) : nullptr, nullptr, IntegerAttr());
  return ReshapeOp::create(builder, named(path + ".flatten"), query.getType(), result);
}

Value ModelBuilder::embedTokens(const std::string &path, int64_t vocabSize, int64_t hidden,
                                bool tied) {
  std::string name = path + ".weight";
  if (tied && checkpoint) {
    // As in transformers, a stored head that differs from the embedding wins over the config.
    const StoredTensor *input = checkpoint->find(spellings(name));
    const StoredTensor *output = checkpoint->find({kHeadWeight});
    tied = !input || !output || haveEqualValues(*input, *output);
  }
  vocabulary = vocabSize;
  Value table = weight(name, {vocabSize, hidden}, tied ? kHeadWeight : "");
  tiedTable = tied ? table : nullptr;
  return embed(path, table, tokens());
}

void ModelBuilder::finish(Value hidden, int64_t contextLength) {
  Value table = tiedTable ? tiedTable : weight(kHeadWeight, {vocabulary, widthOf(hidden)});
  Value logits =
      LinearOp::create(builder, named("lm_head"), perToken(vocabulary), hidden, table, Value());
  func::ReturnOp::create(builder, named("logits"), logits);
  function.setType(builder.getFunctionType(function.getArgumentTypes(), logits.getType()));
  function->setAttr(attr::kContextLength, builder.getI64IntegerAttr(contextLength));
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
    config.refuse(key, ", and Kerf implements ", llvm::join(llvm::make_first_range(known), ", "));
  return found->second;
}

int64_t divideByHeads(const Config &config, const std::string &headsKey, int64_t hidden,
                      int64_t heads) {
  if (hidden % heads != 0)
    config.refuse(headsKey, ", but must divide the hidden size, ", hidden);
  return hidden / heads;
}

} // namespace kerf
