// A step as one rank sees it: which rows are its own, and all their arrays on its device.
#pragma once

#include "format/Mesh.h"
#include "hal/Device.h"

#include <bitset>

namespace kerf::runtime {

constexpr int64_t kWordBytes = sizeof(int32_t);

class LocalStep {
public:
  /// The tokens, or the outputs, of a share. Its parent is the share that it is cut from.
  struct Rows {
    /// For each, its place in the whole step, and in the parent.
    std::vector<int32_t> numbers, picks;
    /// For each rank along the axis, how many it has.
    std::vector<int64_t> counts;
    /// For a context shard: the parent's rows in the order of their ranks, and each one's place in
    /// that.
    std::vector<int32_t> byRank, places;
    const int32_t *picksOnDevice = nullptr, *byRankOnDevice = nullptr, *placesOnDevice = nullptr;
  };

  /// `shares` has a bit for each Share that the program uses.
  LocalStep(const StepLimits &limits, const Mesh &mesh, int rank, std::bitset<4> shares,
            Device &device);

  /// Takes the rows [begin, end) of `step`, without allocating. It touches no device memory.
  void select(const StepWords &step, int32_t begin, int32_t end);
  void upload();

  /// Only the whole has chunks and sampling.
  const StepView &view(Share share) const { return parts[static_cast<size_t>(share)].view; }
  const Rows &rows(Share share, bool outputs) const {
    return parts[static_cast<size_t>(share)].rows[outputs];
  }
  int64_t count(const View &buffer) const { return buffer.rows(view(buffer.share)); }

private:
  struct Part {
    StepView view;
    std::array<Rows, 2> rows;
    std::vector<int32_t> outputRows;
  };

  void selectWhole(const StepView &step, int32_t begin, int32_t end);
  void countReplicas(const StepWords &step, Part &part) const;
  template <typename RankOf>
  void cut(Part &part, const Part &parent, MeshAxis axis, const RankOf &rankOf);
  void place(Part &part, const StepView &step, int32_t begin);
  /// Appends to `words`, and returns where that will be on the device.
  template <typename T>
  const T *place(std::span<const T> items);

  Mesh mesh;
  int rank;
  std::bitset<4> shares;
  Device &device;
  std::array<Part, 4> parts;
  std::vector<Chunk> chunks;
  std::vector<int64_t> nextPlaces;
  StepWords words;
  const int32_t *copy;
};

} // namespace kerf::runtime
