#include "format/Checkpoint.h"

#include "format/Json.h"
#include "format/Unread.h"
#include "support/Error.h"
#include "support/Numbers.h"
#include "support/Units.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace fs = std::filesystem;

namespace kerf {
namespace {

constexpr const char *kSingleFile = "model.safetensors";
constexpr const char *kIndexFile = "model.safetensors.index.json";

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
  // Any "..", since one that follows a link to a folder leads anywhere.
  return name.empty() || name.is_absolute() || std::ranges::count(name, "..") > 0 ||
         name.native().find('\0') != std::string::npos;
}

[[noreturn]] void refuseType(const StoredTensor &tensor, std::string_view why) {
  fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name, " has type ",
       tensor.typeName, why);
}

/// Writers differ in which dimensions of 1 they give a scale.
bool fitsShape(Shape stored, Shape wanted) {
  if (stored.size() != wanted.size()) {
    std::erase(stored, 1);
    std::erase(wanted, 1);
  }
  return stored == wanted;
}

bool fitsType(const StoredTensor &tensor, const Field &field, const Encoding &encoding) {
  std::optional<ScaleType> scales = parseScaleType(tensor.typeName);
  if (field.role == Field::Role::Scales)
    return scales && (scales == ScaleType::E4M3) == encoding.hasFactor() &&
           (tensor.typeName != "U8" || encoding.scales == ScaleType::E8M0);
  // Tools that lack FP8 save the codes in a wider type.
  return tensor.typeName == field.type ||
         (tensor.dtype && (field.role == Field::Role::Factor || field.type == kStoredE4m3));
}

/// To leave out a table that scatters the groups would give other results.
void requireInOrder(const StoredTensor &table, int64_t groupSize) {
  if (table.typeName != "I32" || table.shape.empty() || table.held)
    return;
  std::vector<int32_t> groups(countElements(table.shape));
  table.read(0, groups.data(), table.bytes);
  for (int64_t input = 0; input < std::ssize(groups); ++input)
    if (groups[input] != input % table.shape.back() / groupSize)
      fail(ErrorCode::InvalidFile, table.file->path().string(), ": ", table.name, " puts input ",
           input, " in group ", groups[input], ", but the quantisation's settings say that groups ",
           "are in order; set desc_act or actorder there, and check group_size");
}

/// Some writers store the zero points of a symmetric weight. They are then 0, or packed the middle.
void requireNeutral(const StoredTensor &zeros) {
  std::vector<uint8_t> bytes(zeros.bytes);
  zeros.file->read(zeros.offset, bytes.data(), zeros.bytes);
  uint8_t allowed = zeros.typeName == "I32" ? 0x88 : 0;
  if (std::ranges::any_of(bytes, [&](uint8_t byte) { return (byte & ~allowed) != 0; }))
    fail(ErrorCode::InvalidFile, zeros.file->path().string(), ": ", zeros.name,
         " holds zero points, but the quantisation's settings say that it is symmetric");
}

/// Only the settings tell GPTQ's two versions apart. Nothing if the folder has none.
std::optional<Encoding::Layout> findGptqVersion(const fs::path &folder) {
  for (std::string_view name : {"config.json", "quantize_config.json"}) {
    Json settings = isListed(folder / name) ? readJsonObject(folder / name) : Json();
    if (name == "config.json")
      settings = Json(settings["quantization_config"]);
    if (!settings.is_object())
      continue;
    Json format =
        settings[settings["checkpoint_format"].is_null() ? "format" : "checkpoint_format"];
    return format.is_string() && lowercase(format.get<std::string>()) == "gptq_v2"
               ? Encoding::Layout::GptqV2
               : Encoding::Layout::Gptq;
  }
  return std::nullopt;
}

} // namespace

std::string nameInStack(std::string name, int64_t index) {
  size_t place = name.find("{}");
  return place == std::string::npos ? name : name.replace(place, 2, std::to_string(index));
}

bool haveEqualValues(const StoredTensor &first, const StoredTensor &second) {
  if (first.shape != second.shape ||
      (first.dtype ? !second.dtype : first.typeName != second.typeName))
    return false;
  constexpr int64_t kChunk = 1 << 16;
  std::vector<char> raw(kChunk * sizeof(float));
  auto read = [&](const StoredTensor &tensor, int64_t start, int64_t count) {
    std::vector<float> values(count);
    int64_t size = tensor.dtype ? sizeOf(*tensor.dtype) : 1;
    tensor.file->read(tensor.offset + start * size, raw.data(), count * size);
    if (tensor.dtype)
      convert(*tensor.dtype, raw.data(), DType::F32, values.data(), count);
    else
      std::copy_n(raw.begin(), count, values.begin());
    return values;
  };
  for (int64_t start = 0, total = countElements(first.shape); start < total; start += kChunk) {
    int64_t count = std::min(kChunk, total - start);
    if (read(first, start, count) != read(second, start, count))
      return false;
  }
  return true;
}

bool Checkpoint::hasWeights(const fs::path &folder) {
  return isListed(folder / kIndexFile) || !weightFilesIn(folder).empty();
}

Checkpoint::Checkpoint(const fs::path &folder) : folder(folder) {
  refuseAdapter(folder);
  addFiles();
  if (std::ranges::any_of(tensors, [](const auto &any) { return any.first.ends_with(".qzeros"); }))
    gptqVersion = findGptqVersion(folder);
}

void Checkpoint::addFiles() {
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
  if (isListed(folder / "bundle.json"))
    fail(ErrorCode::NotFound, folder.string(),
         " is a bundle and no checkpoint; from a packed one, ", "kerf-merge makes a checkpoint");
  std::set<std::string> others = weightFilesIn(folder);
  fail(ErrorCode::NotFound, folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile,
       others.empty() ? ""
                      : cat(", only ", *others.begin(),
                            others.begin()->ends_with(".gguf")
                                ? cat(", and Kerf does not read GGUF. ", kReadableLayouts)
                            : others.size() == 1 && others.begin()->ends_with(".safetensors")
                                ? cat("; if that has all the weights, rename it to ", kSingleFile)
                                : "; transformers' save_pretrained writes them"));
}

Checkpoint::Checkpoint(fs::path folder, const std::vector<StoredTensor> &all)
    : folder(std::move(folder)) {
  for (const StoredTensor &tensor : all)
    tensors.emplace(tensor.name, tensor);
}

void Checkpoint::addFilesOfIndex(const fs::path &index) {
  Json json = readJsonObject(index, kMaxListed);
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
  std::map<DType, double> elements{{DType::F32, 0}};
  for (const auto &[name, tensor] : tensors)
    if (tensor.dtype)
      elements[*tensor.dtype] +=
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1.0, std::multiplies());
  return std::ranges::max_element(elements, {}, [](const auto &entry) { return entry.second; })
      ->first;
}

uint64_t Checkpoint::fingerprint() const {
  std::string seen;
  for (const auto &[name, tensor] : tensors)
    seen += cat(name, tensor.typeName, formatShape(tensor.shape), tensor.file->stamp(), " ");
  return kerf::fingerprint(seen);
}

uint64_t Checkpoint::checksum(int share, int shares) const {
  constexpr int64_t kChunk = 1 << 22;
  std::vector<char> bytes(kChunk);
  uint64_t sum = 0;
  for (int64_t chunk = 0; const auto &[name, tensor] : tensors) {
    std::string header = cat(name, tensor.typeName, formatShape(tensor.shape));
    for (int64_t start = 0; start < std::max<int64_t>(tensor.bytes, 1); start += kChunk) {
      if (chunk++ % shares != share)
        continue;
      int64_t count = std::min(kChunk, tensor.bytes - start);
      tensor.file->read(tensor.offset + start, bytes.data(), count);
      sum += XXH3_64bits_withSeed(bytes.data(), count, kerf::fingerprint(cat(header, start)));
    }
  }
  return sum;
}

const StoredTensor *Checkpoint::find(const std::vector<std::string> &names) const {
  for (const std::string &name : names)
    if (auto found = tensors.find(name); found != tensors.end())
      return &found->second;
  return nullptr;
}

const StoredTensor *Checkpoint::findWeight(const std::vector<std::string> &names) const {
  for (const std::string &name : names)
    for (const std::string &own : namesOfCodes(name))
      if (auto found = tensors.find(own); found != tensors.end())
        return &found->second;
  return nullptr;
}

const StoredTensor &Checkpoint::requireShape(const std::vector<std::string> &names,
                                             const Shape &shape) const {
  const StoredTensor *tensor = find(names);
  if (!tensor)
    fail(ErrorCode::NotFound, "the checkpoint in ", folder.string(), " has no tensor ",
         names.at(0));
  if (tensor->shape != shape)
    fail(ErrorCode::InvalidFile, tensor->file->path().string(), ": ", tensor->name, " has shape ",
         formatShape(tensor->shape), ", but the model needs ", formatShape(shape));
  return *tensor;
}

const StoredTensor &Checkpoint::requireFloats(const std::vector<std::string> &names,
                                              const Shape &shape) const {
  const StoredTensor *any = find(names) ? find(names) : findWeight(names);
  if (any && !any->dtype)
    refuseType(*any, any->elementBytes() == 1 || !find(names)
                         ? ", but the model takes it as unquantised; codes need a "
                           "quantization_config, and are for the matrices of linears"
                         : "; Kerf reads F32, BF16 and F16");
  return requireShape(names, shape);
}

StoredWeight Checkpoint::requireFields(const std::vector<std::string> &names, const Shape &shape,
                                       const Encoding &encoding,
                                       const std::vector<Field> &fields) const {
  auto isStored = [&](const std::string &name) { return find({fields[0].nameFor(name)}); };
  auto stored = std::ranges::find_if(names, isStored);
  const std::string &name = stored == names.end() ? names.at(0) : *stored;
  StoredWeight result{};
  for (const Field &field : fields) {
    const StoredTensor *tensor = find({field.nameFor(name)});
    if (!tensor && result[0] && result[0]->dtype)
      refuseType(*result[0], cat(", but the model takes it as ", fields[0].type));
    if (!tensor)
      fail(ErrorCode::NotFound, "the checkpoint in ", folder.string(), " has no tensor ",
           field.nameFor(name), ", which its quantisation needs");
    if (!fitsType(*tensor, field, encoding))
      refuseType(*tensor, cat(", but the model takes it as ", field.type));
    if (Shape wanted = field.shapeFor(encoding, shape); !fitsShape(tensor->shape, wanted))
      fail(ErrorCode::InvalidFile, tensor->file->path().string(), ": ", tensor->name, " has shape ",
           formatShape(tensor->shape), ", but the model needs ", formatShape(wanted));
    result[static_cast<size_t>(field.role)] = tensor;
  }
  if (encoding.layout >= Encoding::Layout::Gptq && gptqVersion && gptqVersion != encoding.layout)
    fail(ErrorCode::InvalidFile, "the checkpoint in ", folder.string(), " has the format ",
         gptqVersion == Encoding::Layout::Gptq ? "gptq" : "gptq_v2",
         ", but the model takes GPTQ's other one, whose zero points differ; compile it from that "
         "folder");
  if (!encoding.isReordered && isInteger(encoding.codes))
    if (const StoredTensor *table = find({groupsField(encoding).nameFor(name)}))
      requireInOrder(*table, encoding.block[1]);
  if (const StoredTensor *zeros = find({name + "_zero_point"}); zeros && !encoding.hasZeros)
    requireNeutral(*zeros);
  return result;
}

const StoredTensor &Checkpoint::requireIntegers(const std::vector<std::string> &names,
                                                const Shape &shape) const {
  const StoredTensor &tensor = requireShape(names, shape);
  if (!parseStoredType(tensor.typeName) || tensor.dtype)
    refuseType(tensor, "; Kerf reads I64, I32 and BOOL for it");
  return tensor;
}

void Checkpoint::requireOneValue(const WeightSpec &weight) const {
  const StoredTensor *first = find(weight.names);
  for (const std::string &name : weight.names)
    if (const StoredTensor *other = find({name});
        other && other != first && !haveEqualValues(*first, *other))
      fail(ErrorCode::InvalidFile, "the checkpoint in ", folder.string(),
           " has different values for ", first->name, " and ", name,
           ", which the bundle ties; compile it from that folder");
}

std::vector<StoredWeight> Checkpoint::require(const WeightSpec &weight) const {
  Shape shape(weight.shape.begin() + weight.isStacked, weight.shape.end());
  std::vector<StoredWeight> parts;
  std::vector<Field> fields = weight.fields();
  for (int64_t index = 0; index < (weight.isStacked ? weight.shape[0] : 1); ++index) {
    std::vector<std::string> names;
    names.reserve(weight.names.size());
    for (const std::string &name : weight.names)
      names.push_back(weight.isStacked ? nameInStack(name, index) : name);
    parts.push_back(fields.empty() ? StoredWeight{&requireFloats(names, shape)}
                                   : requireFields(names, shape, weight.encoding.value(), fields));
  }
  return parts;
}

} // namespace kerf
