// A bundle folder: a manifest, and a program for each rank.
#pragma once

#include "format/DType.h"

#include <filesystem>
#include <string>
#include <vector>

namespace kerf {

/// The newest format that this build reads, and the one that it writes.
constexpr int kBundleVersion = 1;
constexpr int kMaxRanks = 4096;
/// Rows of activations start at multiples of this many bytes.
constexpr int64_t kRowAlignment = 64;

enum class Target : uint8_t { Cpu, Cuda };

std::string_view nameOf(Target target);
std::optional<Target> parseTarget(std::string_view name);

struct Manifest {
  Target target = Target::Cpu;
  DType dtype = DType::F32;
  int ranks = 1;
  int64_t vocabSize = 0;
  int64_t contextLength = 0;
  std::vector<int32_t> eosTokens;
  /// The checkpoint's folder; empty for a bundle compiled without weights.
  std::filesystem::path weights;
};

class Bundle {
public:
  explicit Bundle(const std::filesystem::path &folder);

  const Manifest &manifest() const { return content; }

  /// The rank's serialised fb::Program, checked against the manifest and the schema.
  std::string readProgram(int rank) const;

  /// Refuses a `folder` that exists and is neither empty nor a bundle.
  static void checkDestination(const std::filesystem::path &folder);

  /// Creates or replaces the bundle. It appears whole or not at all.
  static void write(const std::filesystem::path &folder, const Manifest &manifest,
                    const std::vector<std::string> &programs, const std::string &planJson);

private:
  std::filesystem::path folder;
  Manifest content;
  std::vector<std::string> checksums;
};

} // namespace kerf
