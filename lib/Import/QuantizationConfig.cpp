#include "QuantizationConfig.h"

#include "kerf/Dialect/Kerf/Quantization.h"

#include "support/Units.h"

#include <fnmatch.h>

#include <regex>

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

using Layout = Encoding::Layout;

[[noreturn]] void refuseLayout(const Config &settings, const std::string &key,
                               std::string_view why = ", which Kerf does not read") {
  settings.refuse(key, why, ". ", kReadableLayouts);
}

/// As Python's re.match. One that the library cannot read is refused only if it is needed.
std::function<bool(const std::string &)>
matcherOfRegex(const Config &settings, const std::string &key, const std::string &pattern) {
  constexpr size_t kLongest = 4096; // The library recurses over a pattern.
  try {
    if (pattern.size() > kLongest)
      throw std::regex_error(std::regex_constants::error_complexity);
    return [regex = std::regex(pattern)](const std::string &module) {
      return std::regex_search(module, regex, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error &) {
    return [=](const std::string &) -> bool {
      settings.refuse(key, ", of which Kerf cannot read the regular expression ",
                      pattern.substr(0, 80), "; write it without flags or lookbehind");
    };
  }
}

/// A regular expression after "re:", or else some whole parts of a module's path, with * for any
/// text.
std::function<bool(const std::string &)> matcherOf(const Config &settings, const std::string &key,
                                                   const std::string &pattern) {
  if (pattern.starts_with("re:"))
    return matcherOfRegex(settings, key, pattern.substr(3));
  return [glob = "*." + pattern + ".*"](const std::string &module) {
    return fnmatch(glob.c_str(), ("." + module + ".").c_str(), 0) == 0;
  };
}

/// -1 stands for a whole row.
Sides readGroup(const Config &settings, const char *key, int64_t fallback) {
  int64_t size = settings.integer(key, fallback, -1, Config::kMaxSize);
  if (size == 0)
    settings.refuse(key, ", but must be positive, or -1 for a whole row");
  return {1, size < 0 ? kWholeSide : size};
}

Sides readBlock(const Config &settings, const char *key) {
  std::vector<int64_t> block = settings.integers(key, 1, Config::kMaxSize);
  if (block.size() != 2)
    settings.refuse(key, ", but must be a block's rows and columns");
  return {block[0], block[1]};
}

CodeType readIntegerBits(const Config &settings, const char *key) {
  int64_t bits = settings.size(key, 4);
  if (bits != 4 && bits != 8)
    refuseLayout(settings, key, ", and Kerf reads integers of 4 or 8 bits");
  return bits == 4 ? CodeType::Int4 : CodeType::Int8;
}

Encoding readGptqScheme(const Config &settings) {
  // Where both are set, GPTQModel's writer makes them agree.
  const char *key = settings.either("checkpoint_format", "format");
  std::string format = lowercase(settings.text(key, "gptq"));
  if (format != "gptq" && format != "gptq_v2")
    refuseLayout(settings, key);
  if (settings.flag("is_marlin_format", false))
    refuseLayout(settings, "is_marlin_format");
  Sides group = readGroup(settings, "group_size", 128);
  return {readIntegerBits(settings, "bits"),
          group,
          "scales",
          format == "gptq" ? Layout::Gptq : Layout::GptqV2,
          ScaleType::F16,
          /*hasZeros=*/true,
          settings.flag("desc_act", false) && group[1] != kWholeSide};
}

Encoding readCompressedScheme(const Config &group, const Config &all) {
  const Config &formatted = group.isSet("format") ? group : all;
  std::string format = formatted.text("format", "");
  Config weights = group.section("weights");
  Encoding encoding{.suffix = "_scale", .scales = ScaleType::BF16};
  if (std::string type = weights.text("type", "int"); type == "int")
    encoding.codes = readIntegerBits(weights, "num_bits");
  else if (int64_t bits = weights.size("num_bits", 8); type == "float" && (bits == 4 || bits == 8))
    encoding.codes = bits == 4 ? CodeType::E2M1 : CodeType::E4M3;
  else
    refuseLayout(weights, type == "float" ? "num_bits" : "type");

  if (llvm::is_contained({"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"},
                         format))
    encoding.layout = Layout::Packed;
  else if (!llvm::is_contained(
               {"int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"}, format))
    refuseLayout(formatted, "format");
  if (format.starts_with("nv") || format.starts_with("mx"))
    encoding.scales = format.starts_with("nv") ? ScaleType::E4M3 : ScaleType::E8M0;

  std::string strategy = weights.text("strategy", weights.isSet("group_size") ? "group" : "tensor");
  if (strategy == "group" || strategy == "tensor_group")
    encoding.block = readGroup(weights, "group_size", 0);
  else if (strategy == "block")
    encoding.block = readBlock(weights, "block_structure");
  else if (strategy == "tensor")
    encoding.block = {kWholeSide, kWholeSide};
  else if (strategy != "channel")
    refuseLayout(weights, "strategy");
  encoding.hasZeros = !weights.flag("symmetric", true);
  encoding.isReordered = weights.is("actorder", true) || weights.is("actorder", "group") ||
                         weights.is("actorder", "dynamic");
  if (encoding.check() || (encoding.codes == CodeType::E2M1 && encoding.layout != Layout::Packed) ||
      (encoding.hasZeros && encoding.layout == Layout::Packed && encoding.block[0] != 1))
    refuseLayout(group, "weights", cat(", which Kerf does not read in the format ", format));
  return encoding;
}

/// Nothing if only the cache is quantised.
std::optional<Encoding> readModelOptScheme(const Config &settings) {
  std::string algorithm = settings.text("quant_algo", "");
  if (algorithm.empty())
    return std::nullopt;
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN")
    return Encoding{CodeType::E4M3, {algorithm == "FP8" ? kWholeSide : 1, kWholeSide}, "_scale"};
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4")
    refuseLayout(settings, "quant_algo");
  return Encoding{CodeType::E2M1, readGroup(settings, "group_size", 16), "_scale", Layout::Plain,
                  ScaleType::E4M3};
}

/// The first encoding whose scales are stored, with their type. Failing that, the first if the
/// weight is not one of floats, so that what it lacks will be named.
std::optional<Encoding> findStored(const std::vector<Encoding> &encodings, WeightOp weight,
                                   const Checkpoint &checkpoint) {
  std::vector<std::string> names = weight.getNames();
  for (std::string &name : names)
    name = nameInStack(name, 0);
  for (Encoding encoding : encodings) {
    Field field = fieldsOf(encoding)[1];
    for (const std::string &name : names) {
      const StoredTensor *scales = checkpoint.find({field.nameFor(name)});
      if (!scales)
        continue;
      if (std::optional<ScaleType> type = parseScaleType(scales->typeName);
          type && type != ScaleType::E4M3 && !encoding.hasFactor() && scales->typeName != "U8")
        encoding.scales = *type;
      return encoding;
    }
  }
  const StoredTensor *stored = checkpoint.findWeight(names);
  return stored && !stored->dtype ? std::optional(encodings.front()) : std::nullopt;
}

} // namespace

QuantizationConfig::QuantizationConfig(const Config &config, const fs::path &model) {
  if (config.section("quantization").isSet("bits"))
    refuseLayout(config, "quantization", ", as MLX writes it, and Kerf does not read MLX's layout");
  if (config.isSet("quantization_config") || config.isSet("compression_config")) {
    read(config.section(config.either("quantization_config", "compression_config")));
    return;
  }
  if (!fs::is_directory(model) && model.filename() != "config.json")
    return;
  fs::path folder = fs::is_directory(model) ? model : model.parent_path();
  if (fs::path file = folder / "hf_quant_config.json"; isListed(file))
    readModelOpt(Config(file).section("quantization"));
  else if (file = folder / "quantize_config.json"; isListed(file))
    Config(file).isSet("quant_method") ? read(Config(file)) : readGptq(Config(file));
  else if (file = folder / "quant_config.json"; isListed(file))
    readAwq(Config(file));
}

void QuantizationConfig::read(const Config &settings) {
  std::string method = lowercase(settings.text("quant_method", ""));
  if (method == "fp8") {
    readFp8(settings);
  } else if (method == "awq") {
    readAwq(settings);
  } else if (method == "gptq") {
    readGptq(settings);
  } else if (method == "compressed-tensors" || method == "compressed_tensors") {
    readCompressed(settings);
  } else if (method == "modelopt" || (method.empty() && settings.isSet("quant_algo"))) {
    readModelOpt(settings);
  } else if (method == "mxfp4") {
    rules.push_back({{}, {CodeType::E2M1, {1, 32}, "_scales", Layout::Blocks, ScaleType::E8M0}});
  } else if (method == "fbgemm_fp8") {
    rules.push_back({{}, {.suffix = "_scale"}});
  } else if (method.empty() && (settings.has("load_in_4bit") || settings.has("load_in_8bit"))) {
    refuseLayout(settings, "quant_method",
                 ", as in old checkpoints of bitsandbytes, which Kerf does not read");
  } else {
    refuseLayout(settings, "quant_method",
                 method.empty() ? ", so the layout is unknown" : ", which Kerf does not read");
  }
  leaveOut(settings, settings.either("modules_to_not_convert", "ignored_layers"));
}

void QuantizationConfig::leaveOut(const Config &settings, const char *key) {
  for (const std::string &pattern : settings.texts(key))
    leftOut.push_back(matcherOf(settings, key, pattern));
}

void QuantizationConfig::readFp8(const Config &settings) {
  if (std::string format = settings.text("fmt", "e4m3");
      format != "e4m3" && format != "float8_e4m3fn")
    refuseLayout(settings, "fmt");
  Encoding encoding{CodeType::E4M3, {128, 128}, "_scale_inv"};
  if (settings.isNull("weight_block_size"))
    encoding.block = {kWholeSide, kWholeSide};
  else if (settings.has("weight_block_size"))
    encoding.block = readBlock(settings, "weight_block_size");
  if (settings.text("scale_fmt", "") == "ue8m0")
    encoding.scales = ScaleType::E8M0;
  rules.push_back({{}, encoding});
  // AutoFP8 names no block, and has one scale for a tensor under this name.
  if (!settings.isSet("weight_block_size"))
    rules.push_back({{}, {CodeType::E4M3, {kWholeSide, kWholeSide}, "_scale"}});
}

void QuantizationConfig::readAwq(const Config &settings) {
  const char *version = settings.either("version", "format"),
             *bits = settings.either("bits", "w_bit");
  if (lowercase(settings.text(version, "gemm")) != "gemm")
    refuseLayout(settings, version, ", and Kerf reads only AWQ's gemm layout");
  if (settings.text("backend", "") == "llm-awq")
    refuseLayout(settings, "backend");
  if (settings.size(bits, 4) != 4)
    refuseLayout(settings, bits, ", and Kerf reads AWQ of 4 bits");
  if (!settings.flag("zero_point", true))
    refuseLayout(settings, "zero_point");
  rules.push_back(
      {{},
       {CodeType::Int4, readGroup(settings, settings.either("group_size", "q_group_size"), 128),
        "scales", Layout::Awq, ScaleType::F16, /*hasZeros=*/true}});
}

void QuantizationConfig::readGptq(const Config &settings) {
  for (const char *key : {"adapter", "rotation"})
    if (settings.isSet(key))
      refuseLayout(settings, key, ", which Kerf does not apply");
  Config overrides = settings.section("dynamic");
  for (const std::string &key : overrides.keys()) {
    bool hasSign = key.starts_with("+:") || key.starts_with("-:");
    Matcher matches = matcherOfRegex(settings, "dynamic", key.substr(hasSign ? 2 : 0));
    if (key.starts_with("-:"))
      leftOut.push_back(matches);
    else
      rules.push_back({matches, readGptqScheme(overrides.section(key).over(settings))});
  }
  rules.push_back({{}, readGptqScheme(settings)});
}

void QuantizationConfig::readCompressed(const Config &settings) {
  if (settings.section("transform_config").isSet("config_groups"))
    refuseLayout(settings, "transform_config", ", and Kerf does not apply such rotations");
  if (Config sparsity = settings.section("sparsity_config");
      sparsity.text("format", "dense") != "dense")
    refuseLayout(sparsity, "format");
  // As in compressed-tensors, a name goes before a regular expression, and both before a class.
  std::map<std::pair<bool, std::string>, Rule> byTarget;
  Config groups = settings.section("config_groups");
  for (const std::string &name : groups.keys()) {
    Config group = groups.section(name);
    if (!group.isSet("weights"))
      continue;
    Encoding encoding = readCompressedScheme(group, settings);
    for (const std::string &target : group.texts("targets")) {
      bool isClass = !target.empty() && std::isupper(static_cast<unsigned char>(target[0]));
      byTarget[{target.starts_with("re:"), target}] = {
          isClass ? Matcher() : matcherOf(group, "targets", target), encoding,
          isClass && target.ends_with("Embedding")};
    }
  }
  llvm::append_range(rules, llvm::make_second_range(byTarget));
  leaveOut(settings, "ignore");
}

void QuantizationConfig::readModelOpt(const Config &settings) {
  Config layers = settings.section("quantized_layers");
  for (const std::string &module : layers.keys())
    if (std::optional<Encoding> encoding = readModelOptScheme(layers.section(module)))
      rules.push_back({matcherOf(layers, module, module), *encoding});
  if (!settings.is("quant_algo", "MIXED_PRECISION"))
    if (std::optional<Encoding> encoding = readModelOptScheme(settings))
      rules.push_back({{}, *encoding});
  leaveOut(settings, settings.either("exclude_modules", "ignore"));
}

std::vector<Encoding> QuantizationConfig::encodingsFor(WeightOp weight,
                                                       const std::string &module) const {
  auto named =
      llvm::find_if(rules, [&](const Rule &rule) { return rule.matches && rule.matches(module); });
  bool isTable = llvm::any_of(weight->getUsers(), llvm::IsaPred<EmbeddingOp>) &&
                 llvm::any_of(rules, [](const Rule &rule) { return rule.isForTables; });
  std::vector<Encoding> encodings;
  for (const Rule &rule : rules) {
    if (named == rules.end() ? rule.matches || rule.isForTables != isTable : &rule != &*named)
      continue;
    Encoding &own = encodings.emplace_back(rule.encoding);
    // Blocks tile a weight as it is stored, and gpt-oss's weights are known to be transposed.
    own.isTransposed =
        own.layout == Layout::Blocks || (own.block[0] == 1 && isUsedTransposed(weight));
  }
  return encodings;
}

void QuantizationConfig::apply(func::FuncOp function, const Checkpoint *checkpoint) const {
  if (rules.empty())
    return;
  for (WeightOp weight :
       checkpoint ? getCheckpointWeights(function) : findLayerMatrices(function)) {
    if (std::ssize(shapeOf(weight)) < 2 + weight.getStacked())
      continue;
    std::string name = nameInStack(weight.getName().str(), 0);
    std::string module = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
    std::vector<Encoding> encodings = encodingsFor(weight, module);
    // Some layouts have names only for a module's `weight`.
    if (encodings.empty() || (module == name && fieldsOf(encodings[0])[0].replacesName))
      continue;
    if (checkpoint) {
      if (std::optional<Encoding> stored = findStored(encodings, weight, *checkpoint))
        setEncoding(weight, *stored);
    } else if (llvm::none_of(leftOut, [&](const Matcher &matches) { return matches(module); })) {
      setEncoding(weight, encodings.front());
    }
  }
}

} // namespace kerf
