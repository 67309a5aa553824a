// From a checkpoint to a file for each rank.
#include "format/Packed.h"

#include "format/Json.h"
#include "support/Error.h"
#include "support/Output.h"

#include <list>
#include <set>

namespace fs = std::filesystem;

namespace kerf {
namespace {

Box everything(const Shape &shape) {
  Box box(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim)
    if (shape[dim] > 0)
      box[dim] = {{0, shape[dim]}};
  return box;
}

/// It keeps the rest as it is, since Python's JSON has numbers that others cannot write.
std::string withQuantization(const std::string &config, const fs::path &origin,
                             const std::string &settings) {
  bool isEmpty = parseJsonObject(config, origin.string()).empty();
  size_t end = config.find_last_not_of(" \t\r\n", config.rfind('}') - 1) + 1;
  return cat(config.substr(0, end), isEmpty ? "" : ",", "\n  \"quantization_config\": ", settings,
             "\n}\n");
}

class Packing {
public:
  Packing(const PackingJob &job, fs::path folder) : job(job), folder(std::move(folder)) {
    for (const auto &[name, tensor] : job.checkpoint.all())
      tensors.push_back({&tensor, !isCovered(tensor)});
    // The widest elements first, so that each tensor starts at a multiple of its own.
    std::ranges::sort(tensors, {}, [](const Tensor &tensor) {
      const StoredTensor &stored = *tensor.stored;
      int64_t size = stored.bytes / std::max<int64_t>(countElements(stored.shape), 1);
      return std::pair(-size, std::string_view(stored.name));
    });
  }

  PackedFiles run() {
    PackedFiles result;
    for (const auto &[name, source] : job.copies) {
      std::string content = readFile(source, INT32_MAX);
      if (name == "config.json" && !job.quantization.empty())
        content = withQuantization(content, source, job.quantization);
      fs::create_directories((folder / name).parent_path());
      OutputFile copy(freshPath(name));
      copy.append(content);
      copy.finish();
      result.copies[name] = kerf::checksumOf(content);
    }
    bool hasRest = std::ranges::any_of(tensors, &Tensor::isInRest);
    std::vector<const RankFile *> sources;
    sources.reserve(job.ranks + 1);
    for (int index = 0; index < job.ranks + hasRest; ++index)
      sources.push_back(&open(index));
    requireSpace(folder, total);
    for (const Tensor &tensor : tensors)
      copy(tensor);
    for (RankFile &output : outputs)
      finish(output);
    for (const RankFile *source : sources) {
      auto index = static_cast<int>(result.checksums.size());
      if (source->index != index)
        duplicate(folder / nameOf(source->index), freshPath(nameOf(index)));
      result.checksums.push_back(source->checksum.str());
    }
    return result;
  }

private:
  struct Tensor {
    const StoredTensor *stored;
    bool isInRest;
  };

  struct RankFile {
    RankFile(int index, const fs::path &path) : index(index), file(path) {}

    int index;
    OutputFile file;
    Checksum checksum;
  };

  struct Header {
    std::string layouts;
    HeaderWriter entries;
    int64_t bytes = 0;

    std::string text(const Checksum &checksum) const {
      return entries.finish({{"format", "pt"},
                             {kPackedVersionKey, cat(kPackedVersion)},
                             {kLayoutsKey, layouts},
                             {kChecksumKey, checksum.str()}});
    }
  };

  std::string nameOf(int index) const { return packedFileName(index, job.ranks); }

  /// The folder already has the files that a user put in an earlier bundle.
  fs::path freshPath(const std::string &name) const {
    if (isListed(folder / name))
      fail(ErrorCode::InvalidArgument, "the bundle's folder has a file ", name,
           " that is not Kerf's, and packing would replace it; move it away");
    return folder / name;
  }

  std::optional<Box> partOf(const StoredTensor &tensor, int rank) const {
    auto holders = job.holders.find(tensor.name);
    if (holders == job.holders.end())
      return std::nullopt;
    std::optional<Box> part = (*holders->second.parts)[rank];
    int64_t index = holders->second.index;
    if (!part || index < 0)
      return part;
    if (std::ranges::none_of(part->front(),
                             [&](auto run) { return run[0] <= index && index < run[1]; }))
      return std::nullopt;
    part->erase(part->begin());
    return part;
  }

  std::optional<Box> partOf(const Tensor &tensor, int index) const {
    if (index < job.ranks)
      return partOf(*tensor.stored, index);
    return tensor.isInRest ? std::optional(everything(tensor.stored->shape)) : std::nullopt;
  }

  bool isCovered(const StoredTensor &tensor) const {
    std::set<Box> parts;
    for (int rank = 0; rank < job.ranks; ++rank)
      if (std::optional<Box> part = partOf(tensor, rank))
        parts.insert(*part);
    std::vector<const Box *> all;
    all.reserve(parts.size());
    for (const Box &part : parts)
      all.push_back(&part);
    return coverAll(all, tensor.shape);
  }

  /// A rank's file also lists the weights that it holds nothing of.
  Header describe(int index) const {
    Header header;
    for (const Tensor &tensor : tensors) {
      const StoredTensor &stored = *tensor.stored;
      std::optional<Box> part = partOf(tensor, index);
      if (index < job.ranks ? !job.holders.contains(stored.name) : !part)
        continue;
      Json layout = {{"dtype", stored.typeName},
                     {"shape", stored.shape},
                     {"ranges", part ? Json(*part) : Json()}};
      header.layouts +=
          (header.layouts.empty() ? "" : ",") + Json(stored.name).dump() + ":" + layout.dump();
      if (!part)
        continue;
      Shape shape = shapeOf(*part);
      int64_t bytes =
          shape == stored.shape ? stored.bytes : countElements(shape) * stored.elementBytes();
      header.entries.add(stored.name, stored.typeName, shape, bytes);
      header.bytes += bytes;
    }
    header.layouts = "{" + header.layouts + "}";
    return header;
  }

  /// Replicas and context shards hold the same, and so share one file.
  const RankFile &open(int index) {
    Header header = describe(index);
    Checksum ofLayouts;
    ofLayouts.add(header.layouts);
    const RankFile *&known = byLayouts[ofLayouts.str()];
    if (known)
      return *known;
    RankFile &output = outputs.emplace_back(index, freshPath(nameOf(index)));
    output.checksum.add(header.layouts);
    output.file.append(header.text(output.checksum));
    total += header.bytes;
    return *(known = &output);
  }

  void copy(const Tensor &tensor) {
    const StoredTensor &stored = *tensor.stored;
    for (int64_t begin = 0; begin < stored.bytes; begin += kCopyBytes) {
      chunk.resize(std::min(kCopyBytes, stored.bytes - begin));
      stored.read(begin, chunk.data(), std::ssize(chunk));
      for (RankFile &output : outputs) {
        std::optional<Box> part = partOf(tensor, output.index);
        own.clear();
        if (part)
          forEachRun(*part, stored.shape, stored.elementBytes(), begin, begin + std::ssize(chunk),
                     [&](ByteRun run) { own.append(chunk, run.whole - begin, run.length); });
        output.file.append(own);
        output.checksum.add(own);
        done += std::ssize(own);
      }
      if (job.progress)
        job.progress(done, total);
    }
  }

  void finish(RankFile &output) const {
    output.file.overwriteStart(describe(output.index).text(output.checksum));
    output.file.finish();
  }

  static void duplicate(const fs::path &from, const fs::path &to) {
    std::error_code unsupported;
    fs::create_hard_link(from, to, unsupported);
    if (unsupported)
      fs::copy_file(from, to);
  }

  const PackingJob &job;
  fs::path folder;
  std::vector<Tensor> tensors;
  std::list<RankFile> outputs;
  std::map<std::string, const RankFile *> byLayouts;
  std::string chunk, own;
  int64_t done = 0, total = 0;
};

} // namespace

PackedFiles pack(const PackingJob &job, const fs::path &folder) {
  return Packing(job, folder).run();
}

} // namespace kerf
