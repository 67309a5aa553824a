#include "kerf/Import/HuggingFace.h"

#include "Families/Families.h"
#include "QuantizationConfig.h"

#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Import/Weights.h"

#include "format/Unread.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

struct Family {
  const char *modelType;
  void (*describe)(const Config &, ModelBuilder &);
  std::optional<int32_t> defaultEos;
  /// As in Storage. Without stored prefixes, they are `prefix` and, for a base model, none.
  const char *prefix = "model.";
  std::vector<std::string> headNames{"lm_head.weight"};
  std::vector<std::string> storedPrefixes;
};

ArrayRef<Family> families() {
  static const std::vector<Family> all{
      {"falcon", describeFalcon, 11, "transformer."},
      {"gemma2", describeGemma2, 1},
      {"gemma3",
       describeGemma3,
       1,
       "model.",
       {"language_model.lm_head.weight", "lm_head.weight"},
       {"language_model.model.", "model.language_model.", "language_model."}},
      {"gemma3_text", describeGemma3Text, 1},
      {"gpt2", describeGpt2, 50256, "transformer."},
      {"gpt_neox", describeGptNeox, 2, "gpt_neox.", {"embed_out.weight", "lm_head.weight"}},
      {"llama", describeLlama, 2},
      {"mistral", describeMistral, 2},
      {"mixtral", describeMixtral, 2},
      {"olmo2", describeOlmo2, 50279},
      {"phi3", describePhi3, 32000},
      {"qwen2", describeQwen2},
      {"qwen3", describeQwen3},
      {"qwen3_moe", describeQwen3Moe},
  };
  return all;
}

const Family &readFamily(const Config &config) {
  for (const Family &family : families())
    if (config.text("model_type", "") == family.modelType)
      return family;
  auto names = llvm::map_range(families(), [](const Family &f) { return StringRef(f.modelType); });
  config.leaveToExport("model_type", ", and Kerf imports ", llvm::join(names, ", "));
}

/// Settings that transformers honours in every family.
void refuseUnimplemented(const Config &config) {
  if (!config.flag("is_causal", true))
    config.refuse("is_causal", ", and Kerf imports only causal models");
  if (config.isSet("per_layer_config"))
    config.leaveToExport("per_layer_config", ", which Kerf does not implement");
  std::string file = config.text("transformers_weights", "model.safetensors");
  if (file != "model.safetensors" && file != "model.safetensors.index.json")
    config.refuse("transformers_weights", ", and Kerf reads only model.safetensors or its index");
}

DType readDType(const Config &config, const Checkpoint *checkpoint) {
  const char *key = config.either("dtype", "torch_dtype");
  std::string name = config.text(key, "auto");
  if (name == "auto")
    return checkpoint ? checkpoint->mainDType() : DType::F32;
  std::optional<DType> stated = parseDType(name);
  if (!stated)
    config.refuse(key, "; choose f32, bf16 or f16 with --dtype");
  return *stated;
}

std::vector<int32_t> readEosTokens(const Config &config, const Family &family,
                                   const fs::path &model) {
  const char *key = "eos_token_id";
  std::vector<int32_t> ids = config.tokenIds(key);
  if (fs::path generation = model / "generation_config.json";
      fs::is_directory(model) && isListed(generation))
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
  if (isFolder && !isListed(model / "config.json"))
    refuseAdapter(model);
  Config config(isFolder ? model / "config.json" : model);
  // A model that also takes images keeps some settings with its text model's.
  Config common = config.over(config.section("text_config"));
  QuantizationConfig quantization(common, model);
  const Family &family = readFamily(config);
  refuseUnimplemented(common);
  Storage storage{nullptr, family.prefix, family.storedPrefixes, family.headNames};
  if (storage.storedPrefixes.empty())
    storage.storedPrefixes = {family.prefix, ""};
  std::unique_ptr<Checkpoint> checkpoint;
  if (isFolder && Checkpoint::hasWeights(model))
    checkWeights(options, context, [&] { checkpoint = std::make_unique<Checkpoint>(model); });
  storage.checkpoint = checkpoint.get();
  DType dtype = options.dtype ? *options.dtype : readDType(common, checkpoint.get());

  OpBuilder builder(context);
  OwningOpRef<ModuleOp> module = ModuleOp::create(builder.getUnknownLoc());
  module.get()->setAttr(attr::kVersion, builder.getI64IntegerAttr(kIrVersion));
  builder.setInsertionPointToEnd(module->getBody());
  Type ids = RankedTensorType::get({ShapedType::kDynamic}, builder.getI32Type());
  auto function = func::FuncOp::create(builder, builder.getUnknownLoc(), "main",
                                       builder.getFunctionType({ids, ids}, {}));
  ModelBuilder description(function, toElementType(dtype, context), std::move(storage));
  family.describe(config, description);
  quantization.apply(function, checkpoint.get());
  function->setAttr(attr::kEosTokens,
                    builder.getDenseI32ArrayAttr(readEosTokens(common, family, model)));
  if (checkpoint)
    checkWeights(options, context, [&] {
      // First, since a classifier has no lm_head, and that is the lesser news.
      checkUnread(function, *checkpoint);
      for (WeightOp weight : function.getOps<WeightOp>())
        checkpoint->require(specOf(weight));
    });
  return module;
}

} // namespace

void checkUnread(func::FuncOp function, const Checkpoint &checkpoint) {
  std::set<std::string> read;
  for (WeightOp weight : getCheckpointWeights(function))
    addNamesOf(specOf(weight), read);
  for (const StoredTensor *tensor : findEssential(checkpoint))
    if (!read.contains(tensor->name))
      refuseUnread(*tensor);
  if (std::string names = describeUnread(checkpoint, read); !names.empty())
    emitWarning(UnknownLoc::get(function.getContext()))
        << "the model does not use these tensors of the checkpoint: " << names;
}

void markQuantized(func::FuncOp function, const fs::path &model, const Checkpoint *checkpoint) {
  Config config(fs::is_directory(model) ? model / "config.json" : model);
  QuantizationConfig(config.over(config.section("text_config")), model).apply(function, checkpoint);
}

OwningOpRef<ModuleOp> importHuggingFace(const fs::path &model, const ImportOptions &options,
                                        MLIRContext *context) {
  context->loadDialect<KerfDialect, func::FuncDialect>();
  OwningOpRef<ModuleOp> module;
  (void)diagnoseExceptions(context, [&] { module = importOrThrow(model, options, context); });
  return module;
}

} // namespace kerf
