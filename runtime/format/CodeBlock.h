// Part of a quantised matrix, in the one form that every layout is read into.
#pragma once

#include "format/Encoding.h"

namespace kerf {

/// Some outputs and inputs of the matrix number `matrix` of a tensor.
struct Area {
  int64_t matrix = 0;
  Sides first{}, size{};
};

struct CodeBlock {
  /// [outputs][inputs].
  std::vector<uint8_t> codes;
  /// For each input, its place among a row's `groups`.
  std::vector<int32_t> groupOf;
  int64_t groups = 0;
  /// The bits of each, and any zero points, as [outputs][groups].
  std::vector<uint32_t> scales;
  ScaleType scaleType = ScaleType::F32;
  std::vector<uint8_t> zeros;
  float factor = 1;

  /// Groups that follow one another, from the one that has the area's first input.
  void setGroups(const Encoding &encoding, const Area &area);
  /// As [outputs][inputs].
  std::vector<float> values(CodeType type) const;
};

/// The tensors of one quantised weight, by their roles. Those that it lacks are null.
using StoredWeight = std::array<const StoredTensor *, Field::kRoles>;

class CodeReader {
public:
  /// `shape` is the model's.
  CodeReader(const Encoding &encoding, const Shape &shape);

  /// Throws if it meets a number that no sound file has.
  CodeBlock read(const StoredWeight &tensors, const Area &area) const;
  /// The group of each input of the area.
  std::vector<int32_t> readGroups(const StoredWeight &tensors, const Area &area) const;

  const Encoding encoding;
  const Sides sides;
  const std::vector<Field> fields;

private:
  const Field &fieldOf(Field::Role role) const;
  void readCodes(const StoredTensor &tensor, const Area &area, CodeBlock &block) const;
  void readScales(const StoredWeight &tensors, const Area &area, int64_t firstGroup,
                  CodeBlock &block) const;
};

/// Where the entries of a field lie in the rectangle of stored elements that has them.
struct EntryPlaces {
  /// `entries` counts the field's own entries.
  EntryPlaces(const Field &field, int64_t elementBytes, const Area &entries);

  /// Of the stored elements, by their rows and columns.
  Sides first, size;
  /// For each side and entry, what it adds to the place in bits.
  std::array<std::vector<int64_t>, 2> bits;
};

} // namespace kerf
