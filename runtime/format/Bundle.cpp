#include "format/Bundle.h"

#include "format/Graph_generated.h"
#include "format/Json.h"
#include "support/Error.h"
#include "support/File.h"
#include "support/Numbers.h"
#include "support/Output.h"
#include "support/Units.h"

#include <flatbuffers/minireflect.h>

#include <regex>

namespace fs = std::filesystem;

namespace kerf {
namespace {

constexpr const char *kManifestFile = "bundle.json";
constexpr const char *kPlanFile = "plan.json";
constexpr const char *kManifestChecksumKey = "manifest_checksum";
constexpr const char *kFormat = "kerf-bundle";
constexpr int64_t kMaxProgramBytes = 1 << 30;

std::string programFile(int rank) { return cat("rank-", rank, ".kerf"); }

/// The manifest, if `folder` has one of any version.
std::optional<Json> findManifest(const fs::path &folder) {
  std::error_code ignored;
  if (!fs::exists(folder / kManifestFile, ignored))
    return std::nullopt;
  Json json = readJsonObject(folder / kManifestFile);
  return json["format"] == kFormat ? std::optional(json) : std::nullopt;
}

nlohmann::ordered_json toJson(const std::vector<TensorSpec> &specs) {
  auto list = nlohmann::ordered_json::array();
  for (const TensorSpec &spec : specs) {
    list.push_back({{"name", spec.name}, {"dtype", nameOf(spec.type)}, {"shape", spec.shape}});
    if (spec.batchDim >= 0)
      list.back()["batch_dim"] = spec.batchDim;
  }
  return list;
}

std::optional<std::vector<TensorSpec>> parseSpecs(const Json &list) try {
  std::vector<TensorSpec> specs;
  for (const Json &spec : list.get<Json::array_t>()) {
    specs.push_back({spec.at("name"), parseScalarType(spec.at("dtype").get<std::string>()).value(),
                     spec.at("shape"), spec.value("batch_dim", -1)});
    if (specs.back().batchDim >= std::ssize(specs.back().shape))
      return std::nullopt;
  }
  return specs;
} catch (const std::exception &) {
  return std::nullopt;
}

/// It leaves out where the weights lie, which users may change, and does not depend on the layout.
uint64_t identityOf(Json manifest) {
  manifest.erase("weights");
  manifest.erase(kManifestChecksumKey);
  return fingerprint(manifest.dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string toJson(const Manifest &manifest, const std::vector<std::string> &checksums) {
  bool isGraph = manifest.kind == ModelKind::Graph;
  nlohmann::ordered_json json = {{"format", kFormat},
                                 {"version", kBundleVersion},
                                 {"kind", isGraph ? "graph" : "language_model"},
                                 {"target", nameOf(manifest.target)},
                                 {"dtype", nameOf(manifest.dtype)},
                                 {"mesh", kerf::toJson(manifest.mesh)},
                                 {"weights", nullptr}};
  if (isGraph) {
    json["inputs"] = toJson(manifest.inputs);
    json["outputs"] = toJson(manifest.outputs);
    json["needs_weights"] = manifest.needsWeights;
  } else {
    json["vocab_size"] = manifest.vocabSize;
    json["context_length"] = manifest.contextLength;
    json["eos_tokens"] = manifest.eosTokens;
    json["restart_lengths"] = manifest.restartLengths;
    json["overlap"] = manifest.overlaps;
    json["reproducible"] = manifest.isReproducible;
  }
  if (!manifest.fault.empty())
    json["fault"] = manifest.fault;
  if (!manifest.weights.empty())
    json["weights"] = manifest.weights.string();
  if (manifest.packed)
    json["packed"] = {{"checksums", manifest.packed->checksums},
                      {"copies", manifest.packed->copies}};
  if (!manifest.source.repository.empty())
    json["source"] = {{"repository", manifest.source.repository},
                      {"commit", manifest.source.commit}};
  json["checksums"] = checksums;
  json[kManifestChecksumKey] = cat(std::hex, identityOf(json));
  try {
    return json.dump(2) + "\n";
  } catch (const Json::type_error &) {
    fail(ErrorCode::InvalidArgument, "a name, or the path ", manifest.weights.string(),
         ", is not UTF-8");
  }
}

/// FlatBuffers' verifier lets a list of 8-byte elements start at any multiple of 4, and a union's
/// value come without a type, which is the field before it.
struct LayoutCheck : flatbuffers::IterationVisitor {
  const uint8_t *previous = nullptr;

  void Field(size_t, size_t, flatbuffers::ElementaryType type, bool,
             const flatbuffers::TypeTable *table, const char *, const uint8_t *value) override {
    if (value && table && table->st == flatbuffers::ST_UNION && (!previous || *previous == 0) &&
        type == flatbuffers::ET_SEQUENCE)
      throw std::invalid_argument("untyped");
    previous = value;
  }

  void Element(size_t, flatbuffers::ElementaryType type, const flatbuffers::TypeTable *table,
               const uint8_t *element) override {
    // A struct's size follows the offsets of its fields.
    bool isWide = type == flatbuffers::ET_LONG || type == flatbuffers::ET_DOUBLE ||
                  (type == flatbuffers::ET_SEQUENCE && table->st == flatbuffers::ST_STRUCT &&
                   table->values[table->num_elems] % 8 == 0);
    if (isWide && reinterpret_cast<uintptr_t>(element) % 8 != 0)
      throw std::invalid_argument("misaligned");
  }
};

bool followsSchema(const std::string &program, bool hasNodes) try {
  const auto *bytes = reinterpret_cast<const uint8_t *>(program.data());
  flatbuffers::Verifier verifier(bytes, program.size(), /*_max_depth=*/16,
                                 /*_max_tables=*/kMaxProgramBytes);
  if (!(hasNodes ? fb::VerifyGraphBuffer(verifier) : fb::VerifyProgramBuffer(verifier)))
    return false;
  LayoutCheck check;
  IterateFlatBuffer(bytes, hasNodes ? fb::GraphTypeTable() : fb::ProgramTypeTable(), &check);
  return true;
} catch (const std::invalid_argument &) {
  return false;
}

/// Keeps the files that a user put in an earlier bundle.
void linkForeignFiles(const fs::path &from, const fs::path &to) {
  std::optional<Json> manifest = findManifest(from);
  bool isPacked = manifest && (*manifest)["packed"].is_object();
  const std::regex own(
      isPacked ? R"(bundle\.json|plan\.json|rank-\d+\.kerf|(rank-\d+|rest)\.safetensors)"
               : R"(bundle\.json|plan\.json|rank-\d+\.kerf)");
  Json copies = isPacked ? (*manifest)["packed"]["copies"] : Json();
  using Option = fs::copy_options;
  for (fs::recursive_directory_iterator entry(from), end; entry != end; ++entry) {
    std::string name = entry->path().lexically_relative(from).string();
    if (name == kTemplatesFolder && !entry->is_symlink() && entry->is_directory())
      continue;
    entry.disable_recursion_pending();
    if (std::regex_match(name, own) || copies.contains(name))
      continue;
    fs::create_directories((to / name).parent_path());
    fs::copy(entry->path(), to / name,
             Option::recursive | Option::copy_symlinks | Option::create_hard_links);
  }
}

} // namespace

std::string_view nameOf(Target target) { return target == Target::Cpu ? "cpu" : "cuda"; }

std::optional<Target> parseTarget(std::string_view name) {
  for (Target target : {Target::Cpu, Target::Cuda})
    if (lowercase(name) == nameOf(target))
      return target;
  return std::nullopt;
}

std::string checksumOf(const std::string &content) { return cat(std::hex, fingerprint(content)); }

bool isPlainName(std::string_view name) {
  if (name.starts_with(cat(kTemplatesFolder, "/")))
    name.remove_prefix(kTemplatesFolder.size() + 1);
  return !name.empty() && name[0] != '.' && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) || letter == '.' || letter == '_' || letter == '-';
  });
}

Bundle::Bundle(const fs::path &folder) : folder(folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored))
    fail(ErrorCode::NotFound, "the bundle ", folder.string(), " does not exist");
  std::optional<Json> found = findManifest(folder);
  if (!found)
    fail(ErrorCode::InvalidFile, folder.string(), " is not a bundle: it has no ", kManifestFile,
         " of Kerf's. Make one with 'kerf-compile MODEL -o BUNDLE'");
  Json &json = *found;
  std::string origin = (folder / kManifestFile).string();
  auto require = [&](bool holds, const char *key) {
    if (!holds)
      fail(ErrorCode::InvalidFile, origin, ": '", key, "' is missing or damaged");
  };
  auto integer = [&](const Json &value, const char *key, int64_t least, int64_t most) {
    require(value.is_number_integer() && value >= least && value <= most, key);
    return value.get<int32_t>();
  };
  auto named = [&](const char *key, auto parse) {
    auto value = parse(json[key].is_string() ? json[key].get<std::string>() : "");
    require(value.has_value(), key);
    return *value;
  };

  int version = integer(json["version"], "version", 2, INT32_MAX);
  if (version > kBundleVersion)
    fail(ErrorCode::InvalidFile, origin, " has format version ", version,
         ", and this Kerf reads up to ", kBundleVersion, "; upgrade Kerf, or compile it again");
  identity = identityOf(json);
  // Bundles of Kerf 0.1.0 have none.
  if (json.contains(kManifestChecksumKey) && json[kManifestChecksumKey] != cat(std::hex, identity))
    fail(ErrorCode::InvalidFile, origin, " is damaged or was edited: its ", kManifestChecksumKey,
         " is wrong. Only 'weights' may change; compile the model again");
  content.target = named("target", parseTarget);
  content.dtype = named("dtype", parseDType);
  std::optional<Mesh> mesh = readMesh(json["mesh"]);
  require(mesh && (json["kind"] != "graph" || (*mesh)[MeshAxis::Cp] * (*mesh)[MeshAxis::Pp] == 1),
          "mesh");
  content.mesh = *mesh;
  require(json["kind"] == "graph" || json["kind"] == "language_model", "kind");
  if (json["kind"] == "graph") {
    auto inputs = parseSpecs(json["inputs"]), outputs = parseSpecs(json["outputs"]);
    require(inputs.has_value(), "inputs");
    require(outputs.has_value(), "outputs");
    content.kind = ModelKind::Graph;
    hasNodes = version == 2;
    content.inputs = *inputs;
    content.outputs = *outputs;
    content.needsWeights = json["needs_weights"] != false;
  } else {
    content.vocabSize = integer(json["vocab_size"], "vocab_size", 1, INT32_MAX);
    content.contextLength = integer(json["context_length"], "context_length", 1, INT32_MAX);
    require(json["eos_tokens"].is_array(), "eos_tokens");
    for (const Json &token : json["eos_tokens"])
      content.eosTokens.push_back(integer(token, "eos_tokens", 0, INT32_MAX));
    require(json["restart_lengths"].is_array(), "restart_lengths");
    for (const Json &length : json["restart_lengths"])
      content.restartLengths.push_back(integer(length, "restart_lengths", 1, INT32_MAX));
    content.overlaps = json["overlap"] == true;
    content.isReproducible = json["reproducible"] == true;
  }
  if (json["fault"].is_string())
    content.fault = json["fault"];
  require(json["weights"].is_null() || json["weights"].is_string(), "weights");
  if (json["weights"].is_string())
    content.weights = folder / json["weights"].get<std::string>();
  for (const Json &checksum : json["checksums"])
    if (checksum.is_string())
      checksums.push_back(checksum.get<std::string>());
  require(std::ssize(checksums) == content.mesh.ranks(), "checksums");
  if (Json &packed = json["packed"]; !packed.is_null()) {
    require(packed.is_object() && packed["checksums"].is_array() && packed["copies"].is_object(),
            "packed");
    content.packed.emplace();
    for (const Json &checksum : packed["checksums"])
      content.packed->checksums.push_back(checksum.is_string() ? checksum : "");
    for (const auto &[name, checksum] : packed["copies"].items()) {
      require(isPlainName(name) && checksum.is_string(), "packed");
      content.packed->copies[name] = checksum;
    }
    require(content.packed->checksums.size() - checksums.size() <= 1, "packed");
    content.weights = folder;
  }
  if (Json &source = json["source"];
      source.is_object() && source["repository"].is_string() && source["commit"].is_string())
    content.source = {source["repository"], source["commit"]};
}

std::string Bundle::readProgram(int rank) const {
  fs::path path = folder / programFile(rank);
  std::string program = readFile(path, kMaxProgramBytes);
  if (checksumOf(program) != checksums.at(rank) || !followsSchema(program, hasNodes))
    fail(ErrorCode::InvalidFile, path.string(),
         " is damaged, or belongs to another bundle; compile the model again");
  return program;
}

void Bundle::checkDestination(const fs::path &folder, bool packs) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored))
    return;
  if (!fs::is_directory(folder, ignored) ||
      !(fs::is_empty(folder, ignored) || findManifest(folder)))
    fail(ErrorCode::InvalidArgument, folder.string(),
         " exists and is not a bundle; name a new or empty folder");
  Json packed = findManifest(folder).value_or(Json())["packed"];
  if (!packed.is_object())
    return;
  if (!packs)
    fail(ErrorCode::InvalidArgument, folder.string(),
         " holds packed weights, which would be lost; add --pack, or remove it first");
  for (const auto &[name, checksum] : packed["copies"].items())
    if (isPlainName(name) && fs::exists(folder / name, ignored) &&
        checksum != checksumOf(readFile(folder / name, INT32_MAX)))
      fail(ErrorCode::InvalidArgument, (folder / name).string(),
           " was changed after packing, and would be lost; move or remove it first");
}

void Bundle::write(const fs::path &folder, Manifest manifest, const std::vector<Program> &programs,
                   const std::string &planJson, const Packer &pack) {
  checkDestination(folder, pack != nullptr);
  writeFolder(folder, [&](const fs::path &staged) {
    if (fs::exists(folder))
      linkForeignFiles(folder, staged);
    if (pack) {
      manifest.packed = pack(staged);
      manifest.weights = ".";
    }
    std::vector<std::string> checksums;
    for (int rank = 0; rank < manifest.mesh.ranks(); ++rank) {
      const Program &program = programs.at(rank % programs.size());
      OutputFile(staged / programFile(rank)).append(program.bytes);
      checksums.push_back(program.checksum);
    }
    OutputFile(staged / kPlanFile).append(planJson);
    OutputFile(staged / kManifestFile).append(toJson(manifest, checksums));
    checkDestination(folder, pack != nullptr); // Packing may have taken an hour.
  });
}

} // namespace kerf
