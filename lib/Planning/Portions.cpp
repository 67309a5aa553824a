#include "kerf/Planning/Portions.h"

#include <algorithm>

namespace kerf {
namespace {

double partOf(const Cut &cut, const std::vector<Deal> &deals, int rank) {
  double part = 0;
  for (size_t axis = 0; axis < cut.size(); ++axis)
    part += cut[axis] * static_cast<double>(deals[axis][rank].size());
  return part;
}

PeakElements peakOf(const LayerWork &layer, const Portion &portion, int ranks) {
  PeakElements peak{};
  for (size_t index = 0; index < layer.ops.size(); ++index) {
    const OpWork &op = layer.ops[index];
    double &most = peak[static_cast<size_t>(op.rows)];
    most = std::max(most, op.alive.at(op.cut.empty() ? 1.0 / ranks : portion.parts[index]));
  }
  return peak;
}

} // namespace

Footprint footprintOf(const ModelWork &work, const Portion &portion) {
  Footprint sum;
  for (size_t index = 0; const OpWork &op : work.kinds[portion.kind].ops) {
    sum.weights += op.weightBytes.at(portion.parts[index]);
    (op.window ? sum.windowCache : sum.cache) += op.keyBytes * portion.cacheParts[index++];
  }
  return sum;
}

std::vector<Portion> Portions::even(const ModelWork &work, int ranks) {
  std::vector<Portion> portions;
  for (int kind = 0; kind < std::ssize(work.kinds); ++kind) {
    Portion &portion = portions.emplace_back(Portion{kind});
    for (const OpWork &op : work.kinds[kind].ops) {
      portion.parts.push_back(op.cut.empty() ? 1 : 1.0 / ranks);
      portion.cacheParts.push_back(op.cacheCut.empty() ? 1 : 1.0 / ranks);
    }
  }
  return portions;
}

Portions::Portions(const ModelWork &work, const DealOptions &options)
    : peaks(options.ranks), work(work), before(options.ranks, std::vector<Footprint>(1)) {
  Dealer dealer(options);
  std::vector<std::vector<Deal>> deals;
  deals.reserve(work.blocks.size());
  for (const BlockShape &block : work.blocks)
    deals.push_back(dealer.deal(block));

  std::vector<std::pair<Footprint, PeakElements>> sizes;
  Portion own;
  for (auto [kind, firstBlock] : work.layers) {
    std::vector<int> &ids = byRank.emplace_back();
    for (int rank = 0; rank < options.ranks; ++rank) {
      own.kind = kind;
      own.parts.clear();
      own.cacheParts.clear();
      for (const OpWork &op : work.kinds[kind].ops) {
        auto part = [&](const Cut &cut) {
          return cut.empty() ? 1 : partOf(cut, deals[firstBlock + op.block], rank);
        };
        own.parts.push_back(part(op.cut));
        own.cacheParts.push_back(part(op.cacheCut));
      }
      auto found = std::ranges::find_if(all, [&](const Portion &other) {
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
      before[rank].push_back(
          {sum.weights + size.weights, sum.cache + size.cache, sum.windowCache + size.windowCache});
      std::ranges::transform(peaks[rank], peak, peaks[rank].begin(), std::ranges::max);
    }
    std::vector<int> &some = distinct.emplace_back(ids);
    std::ranges::sort(some);
    some.erase(std::ranges::unique(some).begin(), some.end());
  }
}

Footprint Portions::footprintOf(int rank, int first, int end) const {
  const Footprint &from = before[rank][first], &to = before[rank][end];
  Footprint size{to.weights - from.weights, to.cache - from.cache,
                 to.windowCache - from.windowCache};
  for (auto [earlier, layer, op] : work.ties)
    if (first <= earlier && layer < end)
      size.weights -= work.kinds[work.layers[layer].kind].ops[op].weightBytes.at(
          all[byRank[layer][rank]].parts[op]);
  return size;
}

} // namespace kerf
