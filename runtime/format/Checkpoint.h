// The tensors of a Hugging Face folder. The compiler checks them and the runtime reads them.
#pragma once

#include "format/Safetensors.h"

namespace kerf {

/// How a tensor of e4m3 codes is scaled: by a factor for each block of its last two dimensions, in
/// the tensor whose name adds `suffix`.
struct BlockScaling {
  int64_t rows = 0, columns = 0;
  std::string suffix;

  /// The shape of the factors for codes of `shape`.
  Shape blocksOf(Shape shape) const;
};

/// What a model asks of a checkpoint for one weight of floats.
struct WeightSpec {
  /// The first that is stored is read.
  std::vector<std::string> names;
  Shape shape;
  /// Whether each index of the first dimension is a tensor of its own.
  bool isStacked = false;
  std::optional<BlockScaling> scaling;
};

struct StoredWeight {
  const StoredTensor *values;
  /// Null unless `values` are codes.
  const StoredTensor *scales;
};

/// The name of one tensor of expert weights: `name` with the index in place of "{}".
std::string nameInStack(std::string name, int64_t index);

/// Of tensors of floats or of FP8 codes. It reads both, up to the first difference.
bool haveEqualValues(const StoredTensor &first, const StoredTensor &second);

class Checkpoint {
public:
  /// Whether `folder` has weight files of any kind, usable or not.
  static bool hasWeights(const std::filesystem::path &folder);

  /// Reads the headers of model.safetensors, or of the files that its index names.
  explicit Checkpoint(const std::filesystem::path &folder);

  /// Of tensors that were found in another way.
  Checkpoint(std::filesystem::path folder, const std::vector<StoredTensor> &all);

  const std::map<std::string, StoredTensor> &all() const { return tensors; }
  /// The first of `names` that is stored, or null.
  const StoredTensor *find(const std::vector<std::string> &names) const;

  /// The weight's tensor, or those of its stack. Each must be there, with its shape and type.
  std::vector<StoredWeight> require(const WeightSpec &weight) const;
  /// Refuses if several of the weight's names are stored, with different values.
  void requireOneValue(const WeightSpec &weight) const;
  const StoredTensor &requireIntegers(const std::vector<std::string> &names,
                                      const Shape &shape) const;

  /// It reads no values, and is equal where the very same files are read.
  uint64_t fingerprint() const;
  /// Reads one of `shares` parts of the tensors. The sum over the parts depends only on the
  /// tensors, not on `shares` or on which files hold them.
  uint64_t checksum(int share, int shares) const;

  /// The type that most floating-point elements are stored in.
  DType mainDType() const;

private:
  void addFilesOfIndex(const std::filesystem::path &index);
  const StoredTensor &requireShape(const std::vector<std::string> &names, const Shape &shape) const;
  const StoredTensor &requireFloats(const std::vector<std::string> &names,
                                    const Shape &shape) const;

  std::filesystem::path folder;
  std::map<std::string, StoredTensor> tensors;
};

} // namespace kerf
