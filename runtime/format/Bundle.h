// A bundle folder: a manifest, and a program for each rank.
#pragma once

#include "format/HostTensor.h"
#include "format/Mesh.h"
#include "format/Target.h"

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace kerf {

/// The newest format that this build reads, and the one that it writes.
constexpr int kBundleVersion = 3;
/// Rows of activations start at multiples of this many bytes.
constexpr int64_t kRowAlignment = 64;
/// A matrix that replicas share is cut at multiples of this many rows, at which every device's
/// layout of it can be joined.
constexpr int64_t kShardRows = 32;

enum class ModelKind : uint8_t { LanguageModel, Graph };

/// The files that a packed bundle adds.
struct PackedFiles {
  /// Of each rank's file, then that of the rest if there is one.
  std::vector<std::string> checksums;
  /// The config, the tokenizer and so on: from name to checksum.
  std::map<std::string, std::string> copies;
};

/// The one folder among the copies. transformers keeps a tokenizer's further chat templates in it.
constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

/// Whether a bundle may have a copy of this name, which cannot lead out of its folder.
bool isPlainName(std::string_view name);

/// Of a program or a copy.
std::string checksumOf(const std::string &content);

struct Manifest {
  ModelKind kind = ModelKind::LanguageModel;
  Target target = Target::Cpu;
  DType dtype = DType::F32;
  Mesh mesh;
  // Of a language model:
  int64_t vocabSize = 0;
  int64_t contextLength = 0;
  std::vector<int32_t> eosTokens;
  /// A request that grows past one of these lengths is recomputed, since its keys then turn by
  /// other frequencies.
  std::vector<int32_t> restartLengths;
  /// Whether a long prefill runs as two halves that take turns at each collective.
  bool overlaps = false;
  /// Whether no sum is split, and the kernels must keep one order in every batch.
  bool isReproducible = false;
  // Of a graph:
  std::vector<TensorSpec> inputs, outputs;
  bool needsWeights = true;
  /// What the verifier finds wrong with a sharding that was compiled without it.
  std::string fault;
  /// The checkpoint's folder; empty for a bundle compiled without weights.
  std::filesystem::path weights;
  /// With these, `weights` is the bundle itself.
  std::optional<PackedFiles> packed;
  /// Of weights from the Hugging Face hub. The runtime does not read it.
  struct Source {
    std::string repository, commit;
  } source;
};

class Bundle {
public:
  explicit Bundle(const std::filesystem::path &folder);

  const Manifest &manifest() const { return content; }
  /// Of all that the ranks must agree on. Where the weights lie is no part of that.
  uint64_t fingerprint() const { return identity; }

  /// Whether it is a graph of Kerf 0.1.0, whose ranks have an fb::Graph and cannot run as they are.
  bool needsUpgrade() const { return hasNodes; }
  /// The rank's serialised fb::Program, checked against the manifest and the schema.
  std::string readProgram(int rank) const;

  /// Refuses a `folder` that exists and is neither empty nor a bundle, or whose content would be
  /// lost.
  static void checkDestination(const std::filesystem::path &folder, bool packs);

  /// Writes the weights into the folder that it is given.
  using Packer = std::function<PackedFiles(const std::filesystem::path &)>;
  /// A rank's program. It is summed as it is made, which ranks can do side by side.
  struct Program {
    Program() = default;
    explicit Program(std::string content)
        : bytes(std::move(content)), checksum(checksumOf(bytes)) {}

    std::string bytes, checksum;
  };
  /// Creates or replaces the bundle. It appears whole or not at all. If there are only the programs
  /// of one replica, all replicas get those.
  static void write(const std::filesystem::path &folder, Manifest manifest,
                    const std::vector<Program> &programs, const std::string &planJson,
                    const Packer &pack = nullptr);

private:
  std::filesystem::path folder;
  Manifest content;
  std::vector<std::string> checksums;
  uint64_t identity = 0;
  bool hasNodes = false;
};

} // namespace kerf
