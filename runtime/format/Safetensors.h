// One safetensors file.
#pragma once

#include "format/File.h"
#include "format/HostTensor.h"

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kerf {

/// The type of FP8 codes, as the files spell it.
constexpr std::string_view kStoredE4m3 = "F8_E4M3";

struct StoredTensor {
  std::string name;
  std::shared_ptr<const File> file;
  /// As the file spells it, such as "BF16".
  std::string typeName;
  /// Empty for a type that Kerf does not compute with.
  std::optional<DType> dtype;
  Shape shape;
  /// From the start of the file.
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Reads the header, and checks that each tensor lies inside the file.
std::vector<StoredTensor> readSafetensorsHeader(const std::filesystem::path &path);

HostTensor readTensor(const StoredTensor &tensor);

struct NamedTensor {
  std::string name;
  Shape shape;
  std::span<const std::byte> bytes;
  ScalarType type = ScalarType::F32;
};

void writeSafetensors(const std::filesystem::path &path, const std::vector<NamedTensor> &tensors);

} // namespace kerf
