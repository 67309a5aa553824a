// Which tensors a checkpoint stores for a quantised weight. `fieldsOf` is all that Kerf knows of
// each published layout; docs/quantization.md lists them.
#pragma once

#include "format/Codes.h"
#include "format/Safetensors.h"

#include <array>

namespace kerf {

/// A block's side that covers the whole matrix.
constexpr int64_t kWholeSide = int64_t{1} << 40;

/// The outputs and the inputs of a matrix, in this order.
using Sides = std::array<int64_t, 2>;

/// Ends the refusal of any other layout.
constexpr std::string_view kReadableLayouts = "Use a checkpoint in AWQ, GPTQ or another layout "
                                              "that docs/quantization.md lists, or the 16-bit "
                                              "one with --quantize int4";

struct Encoding {
  enum class Layout : uint8_t { Plain, Packed, Blocks, Awq, Gptq, GptqV2 };

  CodeType codes = CodeType::E4M3;
  /// The weights that share a scale. Blocks at the edges may be smaller.
  Sides block{1, kWholeSide};
  /// Of the scales' name.
  std::string suffix;
  Layout layout = Layout::Plain;
  /// What the compiler expected. A reader goes by the checkpoint.
  ScaleType scales = ScaleType::F32;
  bool hasZeros = false;
  /// Whether a table gives each input's group.
  bool isReordered = false;
  /// Whether the model's weight is [inputs, outputs].
  bool isTransposed = false;
  /// Whether the checkpoint has floats, which are quantised as they are read.
  bool isFromFloats = false;

  bool hasFactor() const { return scales == ScaleType::E4M3; }
  /// Whether a matmul can keep the codes if it sums over the outputs instead.
  bool canBeTurned() const {
    return layout == Layout::Plain && bitsOf(codes) == 8 && !isReordered && !isFromFloats;
  }
  /// Of the last two dimensions of a model's weight.
  Sides sidesOf(const Shape &shape) const;
  /// In memory, where each row has its own scales.
  double bytesPerWeight() const;
  /// What is wrong with it, or null.
  const char *check() const;
};

/// One stored tensor, as a grid of entries over the matrix.
struct Field {
  enum class Role : uint8_t { Codes, Scales, Zeros, Groups, Factor };
  static constexpr int kRoles = 5;

  /// A stored dimension: each index covers `size` of a side. With no side, `size` is its length.
  struct Dim {
    std::optional<int> side;
    int64_t size;
  };

  Role role;
  std::string suffix;
  /// As the file spells it.
  std::string_view type;
  /// The weights under one entry.
  Sides block{1, 1};
  /// An element holds this many entries, which are neighbours along `packedSide`, the first lowest.
  int64_t perElement = 1;
  int packedSide = 1;
  /// Whether an element holds its even entries, and then its odd ones.
  bool isInterleaved = false;
  /// Whether the inputs come first in the stored shape.
  bool isByInputs = false;
  /// Whether `suffix` takes the place of the last part of the weight's name.
  bool replacesName = false;
  /// What a reader adds to each element, as a 32-bit word, before it takes the entries apart.
  uint32_t addend = 0;
  /// The stored dimensions, after those that count matrices.
  std::vector<Dim> dims;

  std::string nameFor(const std::string &weight) const;
  Shape shapeFor(const Encoding &encoding, const Shape &weight) const;
  /// The stored elements that a rank needs for its part of the weight.
  Box boxFor(const Encoding &encoding, const Box &weight) const;
};

/// The codes come first, then the scales.
std::vector<Field> fieldsOf(const Encoding &encoding);
/// The table of a reordered weight. Others may store one too, which must then change nothing.
Field groupsField(const Encoding &encoding);

/// The names under which any layout stores the codes of `weight`.
std::array<std::string, 4> namesOfCodes(const std::string &weight);

std::string_view storedNameOf(ScaleType type);
std::optional<ScaleType> parseScaleType(std::string_view stored);

} // namespace kerf
