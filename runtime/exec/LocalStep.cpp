#include "exec/LocalStep.h"

#include <cstring>
#include <numeric>

namespace kerf::runtime {
namespace {

/// Of `rows` in runs over `ranks`, of which the first are one longer.
int rankOfRun(int32_t row, int32_t rows, int ranks) {
  int32_t least = rows / ranks, inLonger = rows % ranks * (least + 1);
  return row < inLonger ? row / (least + 1) : rows % ranks + (row - inLonger) / least;
}

} // namespace

LocalStep::LocalStep(const StepLimits &limits, const Mesh &mesh, int rank, std::bitset<4> shares,
                     Device &device)
    : mesh(mesh), rank(rank), shares(shares), device(device) {
  constexpr int64_t kArraysOfPart = 13;
  words.reserve(limits.words() + std::ssize(parts) * kArraysOfPart * limits.rows);
  copy = reinterpret_cast<int32_t *>(
      device.allocate(static_cast<int64_t>(words.capacity()) * kWordBytes));
  chunks.reserve(limits.requests);
  for (Part &part : parts) {
    part.outputRows.reserve(limits.outputs);
    for (Rows &rows : part.rows)
      for (std::vector<int32_t> *list : {&rows.numbers, &rows.picks, &rows.byRank, &rows.places})
        list->reserve(limits.rows);
  }
}

template <typename T>
const T *LocalStep::place(std::span<const T> items) {
  size_t start = words.size();
  words.resize(start + items.size_bytes() / kWordBytes);
  std::ranges::copy(std::as_bytes(items), reinterpret_cast<std::byte *>(words.data() + start));
  return reinterpret_cast<const T *>(copy + start);
}

void LocalStep::place(Part &part, const StepView &step, int32_t begin) {
  StepView &view = part.view;
  view.rows = static_cast<int32_t>(part.rows[0].numbers.size());
  view.outputs = static_cast<int32_t>(part.outputRows.size());
  for (auto array : {&StepView::tokens, &StepView::positions, &StepView::lengths,
                     &StepView::firstPages, &StepView::firstWindowPages, &StepView::stateSlots}) {
    view.*array = copy + words.size();
    for (int32_t row : part.rows[0].numbers)
      words.push_back((step.*array)[begin + row]);
  }
  view.outputRows = place<int32_t>(part.outputRows);
  for (Rows &rows : part.rows) {
    rows.picksOnDevice = place<int32_t>(rows.picks);
    rows.byRankOnDevice = place<int32_t>(rows.byRank);
    rows.placesOnDevice = place<int32_t>(rows.places);
  }
}

void LocalStep::selectWhole(const StepView &step, int32_t begin, int32_t end) {
  Part &whole = parts.front();
  std::span outputs(step.outputRows, step.outputs);
  auto first = std::ranges::lower_bound(outputs, begin);
  whole.outputRows.clear();
  for (auto row = first; row != outputs.end() && *row < end; ++row)
    whole.outputRows.push_back(*row - begin);
  whole.rows[0].numbers.resize(end - begin);
  whole.rows[1].numbers.resize(whole.outputRows.size());
  for (Rows &rows : whole.rows)
    std::iota(rows.numbers.begin(), rows.numbers.end(), 0);

  StepView &view = whole.view;
  view.singles = std::clamp(step.singles, begin, end) - begin;
  view.longestChunk = 0;
  chunks.clear();
  for (Chunk chunk : std::span(step.chunkList, step.chunks)) {
    int32_t from = std::max(chunk.firstRow, begin);
    if (int32_t rows = std::min(chunk.firstRow + chunk.rows, end) - from; rows > 0) {
      chunks.push_back({from - begin, rows});
      view.longestChunk = std::max(view.longestChunk, rows);
    }
  }
  view.chunks = static_cast<int32_t>(chunks.size());
  view.chunkList = place<Chunk>(chunks);
  view.sampling =
      place<Sampling>({step.sampling + (first - outputs.begin()), whole.outputRows.size()});
  place(whole, step, begin);
}

template <typename RankOf>
void LocalStep::cut(Part &part, const Part &parent, MeshAxis axis, const RankOf &rankOf) {
  for (bool outputs : {false, true}) {
    Rows &rows = part.rows[outputs];
    const std::vector<int32_t> &numbers = parent.rows[outputs].numbers;
    auto all = static_cast<int32_t>(numbers.size());
    auto ownerOf = [&](int32_t row) { return rankOf(outputs ? parent.outputRows[row] : row); };
    rows.counts.assign(mesh[axis], 0);
    rows.picks.clear();
    rows.numbers.clear();
    for (int32_t row = 0; row < all; ++row) {
      ++rows.counts[ownerOf(row)];
      if (ownerOf(row) == mesh.indexOf(rank, axis)) {
        rows.picks.push_back(row);
        rows.numbers.push_back(numbers[row]);
      }
    }
    if (axis != MeshAxis::Cp)
      continue;
    nextPlaces.resize(rows.counts.size());
    std::exclusive_scan(rows.counts.begin(), rows.counts.end(), nextPlaces.begin(), int64_t{0});
    rows.byRank.resize(all);
    rows.places.clear();
    for (int32_t row = 0; row < all; ++row)
      rows.byRank[rows.places.emplace_back(nextPlaces[ownerOf(row)]++)] = row;
  }
  const std::vector<int32_t> &own = part.rows[0].picks;
  part.outputRows.clear();
  for (int32_t output : part.rows[1].picks)
    part.outputRows.push_back(static_cast<int32_t>(
        std::ranges::lower_bound(own, parent.outputRows[output]) - own.begin()));
}

void LocalStep::countReplicas(const StepWords &step, Part &part) const {
  int replicas = mesh[MeshAxis::Dp];
  for (bool outputs : {false, true}) {
    std::vector<int64_t> &counts = part.rows[outputs].counts;
    counts.resize(replicas);
    for (int replica = 0; replica < replicas; ++replica)
      counts[replica] = countOfReplica(step, replica, replicas, outputs);
    (outputs ? part.view.outputs : part.view.rows) =
        static_cast<int32_t>(std::reduce(counts.begin(), counts.end()));
  }
}

void LocalStep::select(const StepWords &all, int32_t begin, int32_t end) {
  StepView step = viewStep(all, all.data());
  auto &[whole, contextShard, run, allReplicas] = parts;
  words.clear();
  selectWhole(step, begin, end);
  int contextShards = mesh[MeshAxis::Cp];
  if (contextShards > 1) {
    cut(contextShard, whole, MeshAxis::Cp,
        [&](int32_t row) { return step.positions[begin + row] % contextShards; });
    place(contextShard, step, begin);
  }
  if (shares[static_cast<size_t>(Share::AllReplicas)])
    countReplicas(all, allReplicas);
  if (shares[static_cast<size_t>(Share::SequenceShard)]) {
    const Part &parent = contextShards > 1 ? contextShard : whole;
    cut(run, parent, MeshAxis::Tp,
        [&](int32_t row) { return rankOfRun(row, parent.view.rows, mesh[MeshAxis::Tp]); });
    place(run, step, begin);
  }
  // Last, so that the other arrays' places do not depend on their number.
  const int32_t *pages = place<int32_t>({step.pages, all.data() + all.size()});
  for (Part &part : parts)
    part.view.pages = pages;
}

void LocalStep::upload() {
  device.upload(reinterpret_cast<std::byte *>(const_cast<int32_t *>(copy)), words.data(),
                std::ssize(words) * kWordBytes);
}

} // namespace kerf::runtime
