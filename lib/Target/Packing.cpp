#include "kerf/Target/Packing.h"

#include "kerf/Dialect/Diagnostics.h"

#include "kerf/Import/Weights.h"

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

Box toBox(const std::vector<Ranges> &held) {
  Box box;
  for (const Ranges &ranges : held) {
    box.emplace_back();
    for (Range range : ranges)
      box.back().push_back({range.begin, range.end});
  }
  return box;
}

} // namespace

void checkWeights(func::FuncOp original, const Checkpoint &checkpoint) {
  for (WeightOp weight : getCheckpointWeights(original)) {
    WeightSpec spec = specOf(weight);
    if (isa<FloatType>(weight.getType().getElementType()))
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
    auto parts = std::make_shared<std::vector<std::optional<Box>>>();
    for (const auto &held : weight.ranks)
      parts->push_back(held ? std::optional(toBox(*held)) : std::nullopt);
    for (int64_t index : llvm::seq(weight.isStacked ? weight.shape[0] : 1)) {
      std::vector<std::string> names = weight.names;
      for (std::string &each : names)
        each = weight.isStacked ? nameInStack(each, index) : each;
      const StoredTensor *stored = checkpoint.find(names);
      if (!stored || !holders
                          .try_emplace(stored->name + weight.suffix,
                                       Holders{parts, weight.isStacked ? index : -1})
                          .second)
        return diagnose(name.getContext(), "the weight ", names[0], weight.suffix,
                        stored ? " is also read under another name; to be packed, it needs just one"
                               : " is not in the checkpoint");
    }
  }
  return holders;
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
