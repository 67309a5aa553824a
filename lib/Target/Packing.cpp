#include "kerf/Target/Packing.h"

#include "kerf/Dialect/Diagnostics.h"

#include "kerf/Import/Weights.h"

#include "format/Json.h"

#include <set>

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

/// Writers differ in which dimensions of 1 they give a scale, and a rank has all of such a one.
Box fitted(Box box, ArrayRef<int64_t> planned, const Shape &stored, bool isStacked) {
  if (planned.drop_front(isStacked) == ArrayRef(stored))
    return box;
  Box result(box.begin(), box.begin() + isStacked);
  for (size_t dim = isStacked; int64_t size : stored) {
    while (size != 1 && planned[dim] == 1)
      ++dim;
    result.push_back(size == 1 ? Box::value_type{{0, 1}} : box[dim++]);
  }
  return result;
}

} // namespace

void checkWeights(func::FuncOp original, const Checkpoint &checkpoint) {
  for (WeightOp weight : getCheckpointWeights(original)) {
    WeightSpec spec = specOf(weight);
    if (hasFloats(weight))
      checkpoint.require(spec);
    else
      checkpoint.requireIntegers(spec.names, spec.shape);
    checkpoint.requireOneValue(spec);
  }
}

FailureOr<std::map<std::string, Holders>> findHolders(const Plan &plan,
                                                      const Checkpoint &checkpoint) {
  std::map<std::string, Holders> holders;
  for (const auto &[name, weight] : plan.weights) {
    std::map<Shape, decltype(Holders::parts)> byShape;
    for (int64_t index : llvm::seq(weight.isStacked ? weight.shape[0] : 1)) {
      std::vector<std::string> names = weight.names;
      for (std::string &each : names)
        each = weight.isStacked ? nameInStack(each, index) : each;
      const StoredTensor *stored = checkpoint.find(names);
      if (!stored || holders.contains(stored->name))
        return diagnose(name.getContext(), "the weight ", names[0],
                        stored ? " is also read under another name; to be packed, it needs just one"
                               : " is not in the checkpoint");
      auto &parts = byShape[stored->shape];
      if (!parts) {
        std::vector<std::optional<Box>> all;
        all.reserve(weight.ranks.size());
        for (const auto &held : weight.ranks)
          all.push_back(held ? std::optional(fitted(toBox(*held), weight.shape, stored->shape,
                                                    weight.isStacked))
                             : std::nullopt);
        parts = std::make_shared<std::vector<std::optional<Box>>>(std::move(all));
      }
      holders[stored->name] = {parts, weight.isStacked ? index : -1};
    }
  }
  return holders;
}

std::string describeQuantization(func::FuncOp original) {
  std::optional<Encoding> encoding;
  std::set<std::string> ignored{"lm_head"};
  for (WeightOp weight : getCheckpointWeights(original)) {
    std::optional<Encoding> own = encodingOf(weight);
    if (own && own->isFromFloats)
      encoding = own;
    else if (StringRef name = weight.getName();
             shapeOf(weight).size() == 2 && name.consume_back(".weight"))
      ignored.insert(name.str());
  }
  if (!encoding)
    return "";
  bool isPacked = encoding->layout == Encoding::Layout::Packed,
       isByRow = encoding->block[1] == kWholeSide;
  Json weights = {{"type", isInteger(encoding->codes) ? "int" : "float"},
                  {"num_bits", bitsOf(encoding->codes)},
                  {"symmetric", !encoding->hasZeros},
                  {"strategy", isByRow ? "channel" : "group"},
                  {"group_size", isByRow ? Json() : Json(encoding->block[1])}};
  return Json{{"quant_method", "compressed-tensors"},
              {"format", isPacked ? "pack-quantized" : "naive-quantized"},
              {"quantization_status", "compressed"},
              {"config_groups", {{"group_0", {{"targets", {"Linear"}}, {"weights", weights}}}}},
              {"ignore", ignored}}
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::map<std::string, fs::path> findCompanions(const fs::path &folder) {
  std::map<std::string, fs::path> files;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename().string();
    bool isWanted = llvm::is_contained({".json", ".jinja", ".model", ".tiktoken", ".txt", ".md"},
                                       entry.path().extension().string()) ||
                    name.starts_with("LICENSE") || name.starts_with("NOTICE");
    if (isWanted && isPlainName(name) && !entry.is_directory() && !name.ends_with(".index.json") &&
        name != "bundle.json" && name != "plan.json")
      files.emplace(name, entry.path());
  }
  std::error_code absent;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder / kTemplatesFolder, absent))
    if (std::string name = entry.path().lexically_relative(folder).string();
        name.ends_with(".jinja") && isPlainName(name))
      files.emplace(name, entry.path());
  return files;
}

std::vector<std::string> findUnpacked(const fs::path &folder) {
  std::map<std::string, fs::path> copies = findCompanions(folder);
  std::vector<std::string> names;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder))
    if (std::string name = entry.path().filename().string();
        !copies.contains(name) && name != kTemplatesFolder && !name.starts_with(".") &&
        !name.ends_with(".safetensors") && !name.ends_with(".index.json") &&
        !name.ends_with(".mlir"))
      names.push_back(name);
  llvm::sort(names);
  return names;
}

} // namespace kerf
