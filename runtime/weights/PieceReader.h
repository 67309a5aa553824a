// Reads the part of one stored weight that goes into a parameter.
#pragma once

#include "format/Checkpoint.h"
#include "format/Program_generated.h"
#include "hal/Matrix.h"
#include "weights/RandomWeights.h"

namespace kerf::runtime {

WeightSpec specOf(const fb::Piece &piece);

/// The rows and columns that a piece's ranges index, unless it is transposed. -1 if it has none.
std::pair<int64_t, int64_t> storedExtent(const fb::Parameter &parameter, const fb::Piece &piece);

class PieceReader {
public:
  /// The values come from `checkpoint` or, if that is null, from `random`.
  PieceReader(const fb::Parameter &parameter, const fb::Piece &piece, const Checkpoint *checkpoint,
              const RandomWeights *random);

  /// Writes those of the parameter's rows [first, first + count) that this piece fills.
  void read(int64_t first, int64_t count, std::byte *to, int64_t stride) const;

  // The rest is for a quantised weight.

  const Encoding &encoding() const { return form.value().encoding; }
  ScaleType scaleType() const;
  /// Gives the same rows as codes, a block at a time, with each one's place among them.
  void readCodes(int64_t first, int64_t count,
                 const std::function<void(const CodeBlock &, int64_t)> &visit) const;
  /// The group of each column, for each way in which those rows have them.
  std::vector<std::vector<int32_t>> readGroups(int64_t first, int64_t count) const;

private:
  struct Block {
    int64_t row, rows, column, columns;
  };

  /// Calls `visit(block, row, column)` for each block of the stored tensor, as the piece indexes
  /// it, with its place among those rows.
  template <typename Visit>
  void forEachBlock(int64_t first, int64_t count, const Visit &visit) const;
  /// Calls `visit(areas, row)` for runs of those rows that lie in one stored matrix, with an area
  /// for each range of the piece's columns.
  template <typename Visit>
  void forEachBand(int64_t first, int64_t count, const Visit &visit) const;
  void readStored(Block block, std::byte *to, int64_t stride) const;
  /// Consecutive elements of one stored tensor. `first` counts through the whole stack.
  void readElements(int64_t first, int64_t count, std::byte *to) const;
  /// Of the weight, with all its matrices one below the other.
  void decode(Block block, std::byte *to, int64_t stride) const;
  /// Here `area.matrix` counts through the whole stack.
  CodeBlock readArea(Area area) const;
  /// The tensors that have it. It then counts the matrices in those.
  const StoredWeight &locate(Area &area) const;

  const fb::Piece &piece;
  const RandomWeights *random;
  WeightSpec spec;
  DType type;
  bool isMatrix;
  int64_t storedColumns, tensorElements;
  /// Empty for made-up values.
  std::vector<StoredWeight> tensors;
  std::optional<CodeReader> form;
};

} // namespace kerf::runtime
