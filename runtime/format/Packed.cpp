#include "format/Packed.h"

#include "format/Json.h"
#include "support/Error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>
#include <utility>

namespace fs = std::filesystem;

namespace kerf {
namespace {

/// `local` is the file's own entry, if it has one. Throws invalid_argument or a JSON error.
StoredTensor applyLayout(const std::string &name, const Json &layout, const StoredTensor *local,
                         const std::shared_ptr<const File> &file) {
  StoredTensor tensor = local ? *local : StoredTensor{name, file, layout.at("dtype")};
  Shape own = std::exchange(tensor.shape, layout.at("shape").get<Shape>());
  if (auto type = parseStoredType(tensor.typeName); type && isFloat(*type))
    tensor.dtype = static_cast<DType>(*type);
  tensor.held = local ? layout.at("ranges").get<Box>() : Box();
  // The checksum covers the layouts, and through these comparisons the header.
  if (local ? !liesIn(*tensor.held, tensor.shape) || shapeOf(*tensor.held) != own ||
                  layout.at("dtype") != tensor.typeName
            : !layout.at("ranges").is_null())
    throw std::invalid_argument(name);
  if (local && own == tensor.shape)
    tensor.held.reset();
  if (tensor.held && (tensor.elementBytes() == 0 || countElements(tensor.shape) > INT64_MAX / 8))
    throw std::invalid_argument(name);
  return tensor;
}

std::string checksumOf(const File &file, const std::string &layouts, int64_t dataStart) {
  constexpr int64_t kCachedBytes = 256 << 10; // Hashed while they are still in the core's cache.
  Checksum checksum;
  checksum.add(layouts);
  std::string buffer;
  for (int64_t at = dataStart; at < file.size(); at += kCachedBytes) {
    buffer.resize(std::min(kCachedBytes, file.size() - at));
    file.read(at, buffer.data(), std::ssize(buffer));
    checksum.add(buffer);
  }
  return checksum.str();
}

} // namespace

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state(std::make_unique<State>()) { XXH3_64bits_reset(&state->hash); }
Checksum::~Checksum() = default;

void Checksum::add(std::string_view bytes) {
  XXH3_64bits_update(&state->hash, bytes.data(), bytes.size());
}

std::string Checksum::str() const {
  return cat(std::hex, std::setw(16), std::setfill('0'), XXH3_64bits_digest(&state->hash));
}

std::string packedFileName(int index, int ranks) {
  return index < ranks ? cat("rank-", index, ".safetensors") : "rest.safetensors";
}

std::vector<StoredTensor> readPackedFile(const Manifest &manifest, int index) {
  fs::path path = manifest.weights / packedFileName(index, manifest.mesh.ranks());
  Metadata metadata;
  std::map<std::string, StoredTensor> present;
  int64_t dataStart = INT64_MAX;
  for (const StoredTensor &tensor : readSafetensorsHeader(path, &metadata))
    dataStart = std::min(dataStart, present.emplace(tensor.name, tensor).first->second.offset);
  if (metadata[kChecksumKey] != manifest.packed.value().checksums.at(index))
    fail(ErrorCode::InvalidFile, path.string(),
         " belongs to another rank, plan or checkpoint; copy it again, or pack the model again");
  if (metadata[kPackedVersionKey] != cat(kPackedVersion))
    fail(ErrorCode::InvalidFile, path.string(), " has format version ", metadata[kPackedVersionKey],
         ", and this Kerf reads up to ", kPackedVersion, "; upgrade Kerf");
  auto file = present.empty() ? std::make_shared<const File>(path) : present.begin()->second.file;
  if (checksumOf(*file, metadata[kLayoutsKey], dataStart) != metadata[kChecksumKey])
    fail(ErrorCode::InvalidFile, path.string(),
         " is damaged: its checksum is wrong; copy it again, or pack the model again");

  Json layouts =
      parseJsonObject(metadata[kLayoutsKey], "the layouts of " + path.string(), kMaxListed);
  std::vector<StoredTensor> tensors;
  for (const auto &[name, layout] : layouts.items()) {
    try {
      auto local = present.find(name);
      tensors.push_back(
          applyLayout(name, layout, local == present.end() ? nullptr : &local->second, file));
    } catch (const std::exception &) {
      fail(ErrorCode::InvalidFile, path.string(), ": ", name, " does not match its layout");
    }
  }
  return tensors;
}

} // namespace kerf
