#include "format/Checkpoint.h"

#include "format/Error.h"
#include "format/Json.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace fs = std::filesystem;

namespace kerf {
namespace {

constexpr const char *kSingleFile = "model.safetensors";
constexpr const char *kIndexFile = "model.safetensors.index.json";

/// True of a broken link too, which then gets an error of its own.
bool isListed(const fs::path &path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::set<std::string> weightFilesIn(const fs::path &folder) {
  std::set<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder, ignored))
    for (const char *extension : {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5"})
      if (entry.path().extension() == extension && entry.path().stem() != "training_args")
        names.insert(entry.path().filename().string());
  return names;
}

bool leavesFolder(const fs::path &name) {
  return name.empty() || name.is_absolute() || *name.lexically_normal().begin() == "..";
}

} // namespace

bool Checkpoint::hasWeights(const fs::path &folder) {
  return isListed(folder / kIndexFile) || !weightFilesIn(folder).empty();
}

Checkpoint::Checkpoint(const fs::path &folder) : folder(folder) {
  if (isListed(folder / kSingleFile)) {
    for (StoredTensor &tensor : readSafetensorsHeader(folder / kSingleFile))
      tensors.emplace(tensor.name, tensor);
    return;
  }
  if (isListed(folder / kIndexFile)) {
    addFilesOfIndex(folder / kIndexFile);
    return;
  }
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored))
    fail(ErrorCode::NotFound, "the weights' folder ", folder.string(), " does not exist");
  std::set<std::string> others = weightFilesIn(folder);
  fail(ErrorCode::NotFound, folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile,
       others.empty()
           ? ""
           : cat(", only ", *others.begin(), "; transformers' save_pretrained writes them"));
}

void Checkpoint::addFilesOfIndex(const fs::path &index) {
  Json json = readJsonObject(index);
  const Json &map = json["weight_map"];
  if (!map.is_object())
    fail(ErrorCode::InvalidFile, index.string(), " has no weight_map");
  std::set<std::string> files;
  for (const auto &[name, file] : map.items()) {
    if (!file.is_string() || leavesFolder(file.get<std::string>()))
      fail(ErrorCode::InvalidFile, index.string(), " puts ", name, " in ", file.dump(),
           ", which is not a file of its folder");
    files.insert(file.get<std::string>());
  }
  for (const std::string &file : files)
    for (StoredTensor &tensor : readSafetensorsHeader(folder / file))
      // Where two files hold one name, the index says which is meant.
      if (!map.contains(tensor.name) || map[tensor.name] == file || !tensors.contains(tensor.name))
        tensors.insert_or_assign(tensor.name, tensor);
}

DType Checkpoint::mainDType() const {
  std::map<DType, int64_t> elements{{DType::F32, 0}};
  for (const auto &[name, tensor] : tensors)
    if (tensor.dtype)
      elements[*tensor.dtype] +=
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  return std::ranges::max_element(elements, {}, [](const auto &entry) { return entry.second; })
      ->first;
}

const StoredTensor *Checkpoint::find(const std::vector<std::string> &names) const {
  for (const std::string &name : names)
    if (auto found = tensors.find(name); found != tensors.end())
      return &found->second;
  return nullptr;
}

const StoredTensor &Checkpoint::require(const std::vector<std::string> &names, const Shape &shape,
                                        bool ofFloats) const {
  const StoredTensor *tensor = find(names);
  if (!tensor)
    fail(ErrorCode::NotFound, "the checkpoint in ", folder.string(), " has no tensor ",
         names.at(0));
  std::string origin = tensor->file->path().string();
  if (tensor->shape != shape)
    fail(ErrorCode::InvalidFile, origin, ": ", tensor->name, " has shape ",
         formatShape(tensor->shape), ", but the model needs ", formatShape(shape));
  if (!parseStoredType(tensor->typeName) || tensor->dtype.has_value() != ofFloats)
    fail(ErrorCode::InvalidFile, origin, ": ", tensor->name, " has type ", tensor->typeName,
         "; Kerf reads ", ofFloats ? "F32, BF16 and F16" : "I64, I32 and BOOL for it");
  return *tensor;
}

} // namespace kerf
