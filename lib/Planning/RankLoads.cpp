#include "kerf/Planning/RankLoads.h"

#include <algorithm>

namespace kerf {
namespace {

double partOf(const Cut &cut, const std::vector<Assignment> &assignments, int rank) {
  double part = 0;
  for (size_t axis = 0; axis < cut.size(); ++axis)
    part += cut[axis] * static_cast<double>(assignments[axis][rank].size());
  return part;
}

PeakElements peakOf(const LayerWork &layer, const RankLoad &rankLoad, int ranks) {
  PeakElements peak{};
  for (size_t index = 0; index < layer.ops.size(); ++index) {
    const OpWork &op = layer.ops[index];
    double &most = peak[static_cast<size_t>(op.rows)];
    most = std::max(most, op.alive.at(op.cut.empty() ? 1.0 / ranks : rankLoad.parts[index]));
  }
  return peak;
}

} // namespace

Footprint footprintOf(const ModelWork &work, const RankLoad &rankLoad) {
  Footprint sum;
  for (size_t index = 0; const OpWork &op : work.kinds[rankLoad.kind].ops) {
    sum.weights += op.weightBytes.at(rankLoad.parts[index]);
    sum.experts += op.experts > 0 ? op.weightBytes.at(rankLoad.parts[index]) : 0;
    sum.slots += op.slotBytes * rankLoad.cacheParts[index];
    (op.window ? sum.windowCache : sum.cache) +=
        (op.sharesCache ? 0 : op.keyBytes) * rankLoad.cacheParts[index++];
  }
  return sum;
}

std::vector<RankLoad> RankLoads::even(const ModelWork &work, int ranks) {
  std::vector<RankLoad> rankLoads;
  for (int kind = 0; kind < std::ssize(work.kinds); ++kind) {
    RankLoad &rankLoad = rankLoads.emplace_back(RankLoad{kind});
    for (const OpWork &op : work.kinds[kind].ops) {
      rankLoad.parts.push_back(op.cut.empty() ? 1 : 1.0 / ranks);
      rankLoad.cacheParts.push_back(op.cacheCut.empty() ? 1 : 1.0 / ranks);
    }
  }
  return rankLoads;
}

RankLoads::RankLoads(const ModelWork &work, const AssignmentOptions &options)
    : peaks(options.ranks), work(work), before(options.ranks, std::vector<Footprint>(1)) {
  Assigner assigner(options);
  std::vector<std::vector<Assignment>> assignments;
  assignments.reserve(work.blocks.size());
  for (const BlockShape &block : work.blocks)
    assignments.push_back(assigner.assign(block));

  std::vector<std::pair<Footprint, PeakElements>> sizes;
  RankLoad own;
  for (auto [kind, firstBlock] : work.layers) {
    std::vector<int> &ids = byRank.emplace_back();
    for (int rank = 0; rank < options.ranks; ++rank) {
      own.kind = kind;
      own.parts.clear();
      own.cacheParts.clear();
      for (const OpWork &op : work.kinds[kind].ops) {
        auto part = [&](const Cut &cut) {
          return cut.empty() ? 1 : partOf(cut, assignments[firstBlock + op.block], rank);
        };
        own.parts.push_back(part(op.cut));
        own.cacheParts.push_back(part(op.cacheCut));
      }
      auto found = std::ranges::find_if(all, [&](const RankLoad &other) {
        return other.kind == kind && other.parts == own.parts && other.cacheParts == own.cacheParts;
      });
      ids.push_back(static_cast<int>(found - all.begin()));
      if (found == all.end()) {
        all.push_back(own);
        sizes.emplace_back(kerf::footprintOf(work, own),
                           peakOf(work.kinds[kind], own, options.ranks));
      }
      const auto &[size, peak] = sizes[ids.back()];
      Footprint sum = before[rank].back();
      before[rank].push_back({sum.weights + size.weights, sum.cache + size.cache,
                              sum.windowCache + size.windowCache, sum.slots + size.slots,
                              sum.experts + size.experts});
      std::ranges::transform(peaks[rank], peak, peaks[rank].begin(), std::ranges::max);
    }
    std::vector<int> &some = distinct.emplace_back(ids);
    std::ranges::sort(some);
    some.erase(std::ranges::unique(some).begin(), some.end());
  }
}

Footprint RankLoads::footprintOf(int rank, int first, int end) const {
  const Footprint &from = before[rank][first], &to = before[rank][end];
  Footprint size{to.weights - from.weights, to.cache - from.cache,
                 to.windowCache - from.windowCache, to.slots - from.slots,
                 to.experts - from.experts};
  for (auto [earlier, layer, op] : work.ties) {
    if (earlier < first || layer >= end)
      continue;
    const OpWork &again = work.kinds[work.layers[layer].kind].ops[op];
    double bytes = again.weightBytes.at(all[byRank[layer][rank]].parts[op]);
    size.weights -= bytes;
    size.experts -= again.experts > 0 ? bytes : 0;
  }
  return size;
}

} // namespace kerf
