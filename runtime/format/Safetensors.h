// One safetensors file.
#pragma once

#include "format/Box.h"
#include "support/File.h"

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kerf {

/// The type of FP8 codes, as the files spell it.
constexpr std::string_view kStoredE4m3 = "F8_E4M3";

/// 0 for a type that Kerf does not know.
int64_t bytesOfElement(std::string_view typeName);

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
  /// In the file.
  int64_t bytes = 0;
  /// In a rank's file of a packed bundle: the part of `shape` that is there, if there are bytes.
  std::optional<Box> held;
  /// If set, it gives the bytes, and the file only has what they are made from.
  std::function<void(int64_t begin, std::byte *to, int64_t count)> compute;

  int64_t elementBytes() const { return bytesOfElement(typeName); }
  int64_t wholeBytes() const { return held ? countElements(shape) * elementBytes() : bytes; }
  /// Visits what the file has of the bytes [begin, end) of the whole tensor.
  void forEachRun(int64_t begin, int64_t end, const std::function<void(ByteRun)> &visit) const;
  /// Reads bytes of the whole tensor. The file must have them.
  void read(int64_t begin, void *to, int64_t count) const;
};

using Metadata = std::map<std::string, std::string>;

/// Reads the header, and checks that each tensor lies inside the file.
std::vector<StoredTensor> readSafetensorsHeader(const std::filesystem::path &path,
                                                Metadata *metadata = nullptr);

/// What the file does not hold of it is zeros.
HostTensor readTensor(const StoredTensor &tensor);

/// The start of a file in which the tensors' bytes follow in the order of `add`.
class HeaderWriter {
public:
  void add(const std::string &name, std::string_view typeName, const Shape &shape, int64_t bytes);
  std::string finish(const Metadata &metadata) const;

private:
  std::string entries;
  int64_t end = 0;
};

struct NamedTensor {
  std::string name;
  Shape shape;
  std::span<const std::byte> bytes;
  ScalarType type = ScalarType::F32;
};

void writeSafetensors(const std::filesystem::path &path, const std::vector<NamedTensor> &tensors);

} // namespace kerf
