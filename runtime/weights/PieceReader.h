// Reads the part of one stored weight that goes into a parameter.
#pragma once

#include "format/Checkpoint.h"
#include "format/Program_generated.h"
#include "hal/Kernels.h"

#include <array>

namespace kerf::runtime {

/// Random numbers in each DType, and then as e4m3 codes.
using RandomPools = std::array<std::vector<std::byte>, 4>;
RandomPools makeRandomPools();

WeightSpec specOf(const fb::Piece &piece);

/// The rows and columns that a piece's ranges index, unless it is transposed. -1 if it has none.
std::pair<int64_t, int64_t> storedExtent(const fb::Parameter &parameter, const fb::Piece &piece);

class PieceReader {
public:
  /// The values come from `checkpoint` or, if that is null, from `pools`. With `keepsCodes`, it
  /// gives a quantised weight's codes instead of its values.
  PieceReader(const fb::Parameter &parameter, const fb::Piece &piece, const Checkpoint *checkpoint,
              const RandomPools &pools, bool keepsCodes);

  /// Writes those of the parameter's rows [first, first + count) that this piece fills.
  void read(int64_t first, int64_t count, std::byte *to, int64_t stride) const;
  /// The same for the scales that `matrix` needs.
  void readScales(const Matrix &matrix, int64_t first, int64_t count, float *to,
                  int64_t stride) const;

private:
  struct Block {
    int64_t row, rows, column, columns;
  };

  /// Calls `visit(block, row, column)` for each block of the stored tensor, as the piece indexes
  /// it, with its place among those rows.
  template <typename Visit>
  void forEachBlock(int64_t first, int64_t count, const Visit &visit) const;
  void readStored(Block block, std::byte *to, int64_t stride) const;
  /// Consecutive elements of one stored tensor. `first` counts through the whole stack.
  void readElements(int64_t first, int64_t count, std::byte *to) const;
  void inventElements(int64_t row, int64_t column, int64_t count, std::byte *to) const;
  void decode(const std::vector<uint8_t> &codes, int64_t first, std::byte *to) const;
  float scaleOf(int64_t element) const;

  const fb::Piece &piece;
  const RandomPools &pools;
  WeightSpec spec;
  DType type;
  bool isMatrix, keepsCodes;
  int64_t elementBytes, storedColumns, tensorElements;
  /// Empty for made-up values.
  std::vector<StoredWeight> tensors;
  /// Of all tensors, one after another.
  std::vector<float> scales;
};

} // namespace kerf::runtime
