#include "trace/Summary.h"

#include "format/Program_generated.h"
#include "hal/Step.h"
#include "support/Random.h"

#include <cmath>
#include <utility>

namespace kerf::runtime {
namespace {

using RangeList = flatbuffers::Vector<const fb::Range *>;

std::vector<std::array<int64_t, 2>> copyOf(const RangeList &stored) {
  std::vector<std::array<int64_t, 2>> ranges;
  for (const fb::Range *range : stored)
    ranges.push_back({range->begin(), range->end()});
  return ranges;
}

} // namespace

size_t rowDimsOf(const fb::Parameter &weight) {
  return !weight.is_matrix() ? 0 : weight.matrices() < 0 ? 1 : 2;
}

int64_t countHeld(const fb::Part &part, bool perToken) {
  const auto &dimensions = *part.dimensions();
  bool fits = (!perToken || dimensions.size() > 0) &&
              (part.cuts()->size() == 0 || static_cast<size_t>(part.cut_dim()) < dimensions.size());
  int64_t elements = 1, all = kMaxStepTokens;
  for (size_t dim = 0; dim < dimensions.size(); ++dim) {
    int64_t size = dimensions[dim]->size(), held = 0, end = 0;
    fits &= (size < 0) == (perToken && dim == 0);
    for (const fb::Range *range : *dimensions[dim]->ranges()) {
      fits &= end <= range->begin() && range->begin() < range->end() && range->end() <= size;
      end = range->end();
      held += fits ? end - range->begin() : 0;
    }
    fits &= size < 0 || !__builtin_mul_overflow(all, size, &all);
    elements *= fits && size >= 0 ? held : 1;
  }
  if (!fits)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: a probe lies outside its tensor");
  return elements;
}

Summary::Summary(const fb::Part &part, int64_t tokens, size_t rowDims,
                 std::span<const int32_t> held)
    : part(part) {
  Ranges own;
  for (int32_t token : held) {
    if (own.empty() || own.back()[1] != token)
      own.push_back({token, token});
    ++own.back()[1];
  }
  for (const fb::Dimension *dimension : *part.dimensions()) {
    bool countsTokens = dimension->size() < 0;
    shape.push_back(countsTokens ? tokens : dimension->size());
    ranges.push_back(countsTokens ? own : copyOf(*dimension->ranges()));
  }
  for (auto [begin, end] : part.cuts()->size() > 0 ? ranges[part.cut_dim()] : Ranges()) {
    for (int64_t cut : *part.cuts())
      if (begin < cut && cut < end)
        pieces.push_back({std::exchange(begin, cut), cut});
    pieces.push_back({begin, end});
  }
  sketches.resize(std::max<size_t>(pieces.size(), 1));
  rowPlaces = placesOf(0, rowDims);
  columnPlaces = placesOf(rowDims, shape.size());
}

std::vector<Summary::Place> Summary::placesOf(size_t firstDim, size_t endDim) const {
  std::vector<Place> places{{0, 0}};
  for (size_t dim = firstDim; dim < endDim; ++dim) {
    int64_t stride = 1;
    for (size_t inner = dim + 1; inner < shape.size(); ++inner)
      stride *= shape[inner];
    bool isCut = !pieces.empty() && dim == static_cast<size_t>(part.cut_dim());
    const Ranges &runs = isCut ? pieces : ranges[dim];
    std::vector<Place> next;
    for (Place outer : places)
      for (int64_t run = 0; run < std::ssize(runs); ++run)
        for (int64_t index = runs[run][0]; index < runs[run][1]; ++index)
          next.push_back({outer.position + index * stride, isCut ? run : outer.piece});
    places = std::move(next);
  }
  return places;
}

void Summary::add(std::span<const float> row) {
  Place start = rowPlaces[nextRow++];
  for (size_t column = 0; column < row.size(); ++column) {
    float value = row[column];
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? nans : infinities);
      continue;
    }
    ++finite;
    sum += value;
    squares += static_cast<double>(value) * value;
    least = std::min(least, value);
    most = std::max(most, value);
    uint64_t bits = randomAt(0, start.position + columnPlaces[column].position);
    Sketch &sketch = sketches[start.piece + columnPlaces[column].piece];
    sketch[bits % sketch.size()] += value * (1 - 2 * static_cast<double>(bits >> 63));
  }
}

void Summary::write(nlohmann::ordered_json &record) const {
  std::vector<int64_t> localShape;
  for (const Ranges &runs : ranges) {
    int64_t &size = localShape.emplace_back();
    for (auto [begin, end] : runs)
      size += end - begin;
  }
  record["global_shape"] = shape;
  record["local_shape"] = localShape;
  record["ranges"] = ranges;
  if (Ranges terms = copyOf(*part.terms()); terms != Ranges{{0, part.term_count()}}) {
    record["terms"] = terms;
    record["term_count"] = part.term_count();
  }
  // Without finite elements these are NaN or infinite, which JSON writes as null.
  double mean = sum / static_cast<double>(finite);
  record["nan"] = nans;
  record["inf"] = infinities;
  record["mean"] = mean;
  record["std"] = std::sqrt(std::max(squares / static_cast<double>(finite) - mean * mean, 0.0));
  record["min"] = least;
  record["max"] = most;
  for (size_t piece = 0; piece < sketches.size(); ++piece) {
    std::vector<Ranges> within = ranges;
    if (!pieces.empty())
      within[part.cut_dim()] = {pieces[piece]};
    record["pieces"].push_back({{"ranges", within}, {"sketch", sketches[piece]}});
  }
}

} // namespace kerf::runtime
