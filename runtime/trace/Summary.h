// The statistics of a rank's part of a tensor.
#pragma once

#include "format/Json.h"
#include "format/Trace.h"

#include <limits>
#include <span>

namespace kerf::fb {
struct Parameter;
struct Part;
} // namespace kerf::fb

namespace kerf::runtime {

class Summary {
public:
  /// `tokens` is the size of the dimension that counts them, if there is one, and `held` those that
  /// the rank has. The elements come in rows, one for each index of the first `rowDims` dimensions.
  Summary(const fb::Part &part, int64_t tokens, size_t rowDims, std::span<const int32_t> held = {});

  int64_t rows() const { return std::ssize(rowPlaces); }
  int64_t width() const { return std::ssize(columnPlaces); }

  /// Takes the next row.
  void add(std::span<const float> row);
  /// Adds the shapes, ranges, terms and statistics to a record.
  void write(nlohmann::ordered_json &record) const;

private:
  using Ranges = std::vector<std::array<int64_t, 2>>;

  /// What some of an element's indices add to its position in the whole tensor, and to the number
  /// of its piece.
  struct Place {
    int64_t position, piece;
  };

  std::vector<Place> placesOf(size_t firstDim, size_t endDim) const;

  const fb::Part &part;
  std::vector<int64_t> shape;
  std::vector<Ranges> ranges;
  /// The ranges along the part's `cut_dim`, cut at its `cuts`. Without any, the part is one piece.
  Ranges pieces;
  std::vector<Place> rowPlaces, columnPlaces;

  int64_t nextRow = 0, finite = 0, nans = 0, infinities = 0;
  double sum = 0, squares = 0;
  float least = std::numeric_limits<float>::infinity(), most = -least;
  std::vector<Sketch> sketches;
};

/// The leading dimensions of a stored weight that make up the rows in which it is read.
size_t rowDimsOf(const fb::Parameter &weight);

/// The part's elements, or those for each token. Throws if it is damaged.
int64_t countHeld(const fb::Part &part, bool perToken);

} // namespace kerf::runtime
