// From the ranks' files back to a checkpoint.
#include "format/Packed.h"

#include "format/Json.h"
#include "support/Error.h"
#include "support/Output.h"

#include <iomanip>
#include <set>

namespace fs = std::filesystem;

namespace kerf {
namespace {

/// A file ends before the tensor that would take it past this.
constexpr int64_t kShardBytes = 5'000'000'000;

/// The different parts of one tensor.
using Parts = std::vector<StoredTensor>;

void addPart(Parts &parts, StoredTensor part) {
  auto makesItNeedless = [&](const StoredTensor &known) {
    return !known.held || (known.bytes > 0 && known.held == part.held);
  };
  if (!part.held)
    parts.clear();
  if (parts.empty() || (part.bytes > 0 && std::ranges::none_of(parts, makesItNeedless)))
    parts.push_back(std::move(part));
}

void checkWhole(const Parts &parts) {
  const StoredTensor &first = parts.front();
  std::vector<const Box *> boxes;
  for (const StoredTensor &part : parts)
    if (part.held && part.bytes > 0 && part.shape == first.shape && part.typeName == first.typeName)
      boxes.push_back(&*part.held);
  if (first.held &&
      (boxes.size() + (first.bytes == 0) != parts.size() || !coverAll(boxes, first.shape)))
    fail(ErrorCode::InvalidFile, "the bundle is damaged: its files do not make up ", first.name);
}

/// By name, but the widest elements first, so that each tensor starts at a multiple of its own.
std::vector<Parts> readParts(const Manifest &manifest, const PackedFiles &packed) {
  std::map<std::string, Parts> byName;
  std::set<std::string> seen;
  for (int index = 0; index < std::ssize(packed.checksums); ++index)
    if (seen.insert(packed.checksums[index]).second)
      for (const StoredTensor &part : readPackedFile(manifest, index))
        addPart(byName[part.name], part);
  std::vector<Parts> tensors;
  for (auto &[name, parts] : byName)
    checkWhole(tensors.emplace_back(std::move(parts)));
  std::ranges::sort(tensors, {}, [](const Parts &parts) {
    const StoredTensor &any = parts.front();
    int64_t size = any.wholeBytes() / std::max<int64_t>(countElements(any.shape), 1);
    return std::pair(-size, std::string_view(any.name));
  });
  return tensors;
}

/// A part's bytes within a stretch of the whole are consecutive in its file.
void readInto(std::string &chunk, int64_t begin, const StoredTensor &part, std::string &own) {
  std::vector<ByteRun> runs;
  part.forEachRun(begin, begin + std::ssize(chunk), [&](ByteRun run) { runs.push_back(run); });
  if (runs.empty())
    return;
  int64_t first = runs.front().local;
  own.resize(runs.back().local + runs.back().length - first);
  part.file->read(part.offset + first, own.data(), std::ssize(own));
  for (ByteRun run : runs)
    own.copy(&chunk[run.whole - begin], run.length, run.local - first);
}

void writeShard(const fs::path &path, std::span<const Parts> tensors,
                const std::function<void(int64_t)> &count) {
  HeaderWriter header;
  for (const Parts &parts : tensors)
    header.add(parts[0].name, parts[0].typeName, parts[0].shape, parts[0].wholeBytes());
  OutputFile file(path);
  file.append(header.finish({{"format", "pt"}}));
  std::string chunk, own;
  for (const Parts &parts : tensors) {
    for (int64_t begin = 0, size = parts[0].wholeBytes(); begin < size; begin += kCopyBytes) {
      chunk.resize(std::min(kCopyBytes, size - begin));
      for (const StoredTensor &part : parts)
        readInto(chunk, begin, part, own);
      file.append(chunk);
      count(std::ssize(chunk));
    }
  }
  file.finish();
}

void writeWeights(const fs::path &folder, std::span<const Parts> tensors,
                  const Progress &progress) {
  std::vector<size_t> starts{0};
  int64_t total = 0, inShard = 0, done = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    int64_t bytes = tensors[index][0].wholeBytes();
    if (inShard > 0 && inShard + bytes > kShardBytes) {
      starts.push_back(index);
      inShard = 0;
    }
    inShard += bytes;
    total += bytes;
  }
  requireSpace(folder, total);
  size_t shards = starts.size();
  starts.push_back(tensors.size());
  Json index = {{"metadata", {{"total_size", total}}}};
  for (size_t shard = 0; shard < shards; ++shard) {
    std::string name = shards == 1 ? "model.safetensors"
                                   : cat("model-", std::setfill('0'), std::setw(5), shard + 1,
                                         "-of-", std::setw(5), shards, ".safetensors");
    auto own = tensors.subspan(starts[shard], starts[shard + 1] - starts[shard]);
    for (const Parts &parts : own)
      index["weight_map"][parts[0].name] = name;
    writeShard(folder / name, own, [&](int64_t bytes) { progress(done += bytes, total); });
  }
  if (shards > 1)
    OutputFile(folder / "model.safetensors.index.json").append(index.dump(2));
}

void checkDestination(const fs::path &folder) {
  std::error_code ignored;
  if (isListed(folder) && !(fs::is_directory(folder, ignored) && fs::is_empty(folder, ignored)))
    fail(ErrorCode::InvalidArgument, folder.string(), " exists; name a new or empty folder");
}

} // namespace

std::vector<std::string> merge(const fs::path &bundle, const fs::path &folder,
                               const Progress &progress) {
  Manifest manifest = Bundle(bundle).manifest();
  if (!manifest.packed)
    fail(ErrorCode::InvalidArgument, bundle.string(),
         " holds no weights; 'kerf-compile --pack' makes a bundle that does");
  checkDestination(folder);
  std::vector<Parts> tensors = readParts(manifest, *manifest.packed);
  std::vector<std::string> changed;
  writeFolder(folder, [&](const fs::path &staged) {
    for (const auto &[name, checksum] : manifest.packed->copies) {
      std::string content = readFile(bundle / name, INT32_MAX);
      if (checksumOf(content) != checksum)
        changed.push_back(name);
      fs::create_directories((staged / name).parent_path());
      OutputFile(staged / name).append(content);
    }
    writeWeights(staged, tensors, progress);
    checkDestination(folder);
  });
  return changed;
}

} // namespace kerf
