// The tensors of a Hugging Face folder. The compiler checks them and the runtime reads them.
#pragma once

#include "format/CodeBlock.h"

namespace kerf {

/// What a model asks of a checkpoint for one weight of floats.
struct WeightSpec {
  /// The first that is stored is read.
  std::vector<std::string> names;
  Shape shape;
  /// Whether each index of the first dimension is a tensor of its own.
  bool isStacked = false;
  std::optional<Encoding> encoding;

  /// Empty if the checkpoint has floats for it.
  std::vector<Field> fields() const {
    return encoding && !encoding->isFromFloats ? fieldsOf(*encoding) : std::vector<Field>();
  }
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

  const std::filesystem::path &path() const { return folder; }
  const std::map<std::string, StoredTensor> &all() const { return tensors; }
  /// The first of `names` that is stored, or null.
  const StoredTensor *find(const std::vector<std::string> &names) const;
  /// The same, or the codes that stand for it in any layout.
  const StoredTensor *findWeight(const std::vector<std::string> &names) const;

  /// The weight's tensors, or those of its stack. Each must be there, with its shape and type.
  /// Floats have the place of the codes.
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
  void addFiles();
  void addFilesOfIndex(const std::filesystem::path &index);
  const StoredTensor &requireShape(const std::vector<std::string> &names, const Shape &shape) const;
  const StoredTensor &requireFloats(const std::vector<std::string> &names,
                                    const Shape &shape) const;
  StoredWeight requireFields(const std::vector<std::string> &names, const Shape &shape,
                             const Encoding &encoding, const std::vector<Field> &fields) const;

  std::filesystem::path folder;
  std::map<std::string, StoredTensor> tensors;
  std::optional<Encoding::Layout> gptqVersion;
};

} // namespace kerf
