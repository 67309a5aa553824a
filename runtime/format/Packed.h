// The weight files of a packed bundle. docs/bundle.md describes them.
#pragma once

#include "format/Bundle.h"
#include "format/Checkpoint.h"

namespace kerf {

/// The newest format that this build reads, and the one that it writes.
constexpr int kPackedVersion = 1;
constexpr const char *kPackedVersionKey = "kerf.version", *kLayoutsKey = "kerf.layouts",
                     *kChecksumKey = "kerf.checksum";
/// What packing and merging copy at once.
constexpr int64_t kCopyBytes = 16 << 20;

/// A rank's file or, after the last rank's, that of the tensors which the ranks do not make up.
std::string packedFileName(int index, int ranks);

/// All the tensors that the file lists, with their whole shapes. It must be the manifest's, and is
/// read in full to compare its checksum.
std::vector<StoredTensor> readPackedFile(const Manifest &manifest, int index);

/// XXH3, of a file's layouts and then its tensors' bytes.
class Checksum {
public:
  Checksum();
  ~Checksum();

  void add(std::string_view bytes);
  /// 16 hexadecimal digits.
  std::string str() const;

private:
  struct State;
  std::unique_ptr<State> state;
};

/// Gets the bytes that are done, and those in all.
using Progress = std::function<void(int64_t, int64_t)>;

/// The ranks' parts of a stored tensor, or of the stack that has it at `index`.
struct Holders {
  std::shared_ptr<const std::vector<std::optional<Box>>> parts;
  int64_t index = -1;
};

struct PackingJob {
  const Checkpoint &checkpoint;
  int ranks;
  /// By the tensors' names in the checkpoint.
  std::map<std::string, Holders> holders;
  /// By their names in the bundle.
  std::map<std::string, std::filesystem::path> copies;
  Progress progress;
  /// Unless it is empty: JSON that the copy of config.json gets as its quantization_config.
  std::string quantization;
};

/// Writes the files into `folder`. It reads each tensor once, a part at a time.
PackedFiles pack(const PackingJob &job, const std::filesystem::path &folder);

/// Writes the checkpoint that `bundle` was packed from to a new or empty `folder`. Returns the
/// names of the copies that have changed since packing.
std::vector<std::string> merge(const std::filesystem::path &bundle,
                               const std::filesystem::path &folder, const Progress &progress);

} // namespace kerf
