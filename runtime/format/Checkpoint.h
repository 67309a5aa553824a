// The tensors of a Hugging Face folder. The compiler checks them and the runtime reads them.
#pragma once

#include "format/Safetensors.h"

namespace kerf {

class Checkpoint {
public:
  /// Whether `folder` has weight files of any kind, usable or not.
  static bool hasWeights(const std::filesystem::path &folder);

  /// Reads the headers of model.safetensors, or of the files that its index names.
  explicit Checkpoint(const std::filesystem::path &folder);

  /// The first of `names` that is stored, or null.
  const StoredTensor *find(const std::vector<std::string> &names) const;

  /// As `find`, but the tensor must be there, with this shape and a floating-point type.
  const StoredTensor &require(const std::vector<std::string> &names, const Shape &shape,
                              bool ofFloats = true) const;

  /// The type that most floating-point elements are stored in.
  DType mainDType() const;

private:
  void addFilesOfIndex(const std::filesystem::path &index);

  std::filesystem::path folder;
  std::map<std::string, StoredTensor> tensors;
};

} // namespace kerf
