#include "kerf/Import/HuggingFace.h"

#include "Families.h"

#include "kerf/Dialect/Kerf/ElementType.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

struct Family {
  const char *modelType;
  void (*describe)(const Config &, ModelBuilder &);
  const char *basePrefix;
  std::optional<int32_t> defaultEos;
};

constexpr std::array kFamilies{
    Family{"gpt2", describeGpt2, "transformer.", 50256},
    Family{"llama", describeLlama, "model.", 2},
    Family{"mistral", describeMistral, "model.", 2},
    Family{"qwen2", describeQwen2, "model.", std::nullopt},
};

const Family &readFamily(const Config &config) {
  for (const Family &family : kFamilies)
    if (config.text("model_type", "") == family.modelType)
      return family;
  auto names = llvm::map_range(kFamilies, [](const Family &f) { return StringRef(f.modelType); });
  config.refuse("model_type", ", and Kerf imports ", llvm::join(names, ", "));
}

/// Settings that transformers honours in every family.
void refuseUnimplemented(const Config &config) {
  if (config.isSet("quantization_config"))
    config.section("quantization_config")
        .refuse("quant_method", ", and Kerf runs only unquantised weights");
  if (!config.flag("is_causal", true))
    config.refuse("is_causal", ", and Kerf imports only causal models");
  if (config.isSet("per_layer_config"))
    config.refuse("per_layer_config", ", which Kerf does not implement");
}

DType readDType(const Config &config, const Checkpoint *checkpoint) {
  const char *key = config.isSet("dtype") ? "dtype" : "torch_dtype";
  std::string name = config.text(key, "auto");
  StringRef bare = name;
  bare.consume_front("torch.");
  if (bare == "auto")
    return checkpoint ? checkpoint->mainDType() : DType::F32;
  if (bare == "bfloat16")
    return DType::BF16;
  if (bare == "float16" || bare == "half")
    return DType::F16;
  if (bare != "float32" && bare != "float")
    config.refuse(key, "; choose f32, bf16 or f16 with --dtype");
  return DType::F32;
}

std::vector<int32_t> readEosTokens(const Config &config, const Family &family,
                                   const fs::path &model) {
  const char *key = "eos_token_id";
  std::vector<int32_t> ids = config.tokenIds(key);
  if (fs::path generation = model / "generation_config.json"; fs::exists(generation))
    llvm::append_range(ids, Config(generation).tokenIds(key));
  if (ids.empty() && !config.has(key) && family.defaultEos)
    ids.push_back(*family.defaultEos);
  llvm::sort(ids);
  ids.erase(llvm::unique(ids), ids.end());
  return ids;
}

/// Runs `check`. If the weights do not have to be right, its error becomes a warning.
void checkWeights(const ImportOptions &options, MLIRContext *context, function_ref<void()> check) {
  try {
    check();
  } catch (const Error &error) {
    if (options.checkWeights)
      throw;
    emitWarning(UnknownLoc::get(context), error.what());
  }
}

OwningOpRef<ModuleOp> importOrThrow(const fs::path &model, const ImportOptions &options,
                                    MLIRContext *context) {
  bool isFolder = fs::is_directory(model);
  Config config(isFolder ? model / "config.json" : model);
  const Family &family = readFamily(config);
  refuseUnimplemented(config);
  std::unique_ptr<Checkpoint> checkpoint;
  if (isFolder && Checkpoint::hasWeights(model))
    checkWeights(options, context, [&] { checkpoint = std::make_unique<Checkpoint>(model); });
  DType dtype = options.dtype ? *options.dtype : readDType(config, checkpoint.get());

  OpBuilder builder(context);
  OwningOpRef<ModuleOp> module = ModuleOp::create(builder.getUnknownLoc());
  module.get()->setAttr(attr::kVersion, builder.getI64IntegerAttr(kIrVersion));
  builder.setInsertionPointToEnd(module->getBody());
  Type ids = RankedTensorType::get({ShapedType::kDynamic}, builder.getI32Type());
  auto function = func::FuncOp::create(builder, builder.getUnknownLoc(), "main",
                                       builder.getFunctionType({ids, ids}, {}));
  ModelBuilder description(function, toElementType(dtype, context), checkpoint.get(),
                           family.basePrefix);
  family.describe(config, description);
  function->setAttr(attr::kEosTokens,
                    builder.getDenseI32ArrayAttr(readEosTokens(config, family, model)));
  if (checkpoint)
    checkWeights(options, context, [&] {
      for (WeightOp weight : function.getOps<WeightOp>())
        checkpoint->require(weight.getNames(), weight.getFullShape());
    });
  return module;
}

} // namespace

OwningOpRef<ModuleOp> importHuggingFace(const fs::path &model, const ImportOptions &options,
                                        MLIRContext *context) {
  context->loadDialect<KerfDialect, func::FuncDialect>();
  try {
    return importOrThrow(model, options, context);
  } catch (const std::exception &error) {
    emitError(UnknownLoc::get(context), error.what());
    return nullptr;
  }
}

} // namespace kerf
