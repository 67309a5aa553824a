#include "kerf/Planning/Search.h"

#include "kerf/Planning/Stages.h"

#include "support/Sort.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kerf {
namespace {

/// The smallest whole numbers whose ratios are within 1% of those of `values`. Empty if all are 1.
std::vector<int64_t> toSplit(const std::vector<double> &values) {
  double most = std::ranges::max(values);
  std::vector<int64_t> split(values.size());
  for (int top = 1; top <= 200; ++top) {
    bool isClose = true;
    for (size_t index = 0; index < values.size(); ++index) {
      double exact = values[index] / most * top;
      split[index] = std::max<int64_t>(std::llround(exact), 1);
      isClose &= std::abs(static_cast<double>(split[index]) - exact) <= 0.01 * exact;
    }
    if (isClose)
      return top == 1 ? std::vector<int64_t>() : split;
  }
  return split;
}

/// Whether the options that `work` adds to the `given` ones change anything on `mesh`.
bool suits(const ModelWork &work, const ModelWork &given, const Mesh &mesh) {
  bool needsTp = work.sequenceParallel != given.sequenceParallel ||
                 work.expertParallel != given.expertParallel;
  return (!needsTp || mesh[MeshAxis::Tp] > 1) &&
         (work.shardExperts == given.shardExperts ||
          (mesh[MeshAxis::Dp] > 1 && mesh[MeshAxis::Cp] == 1));
}

template <typename Bound>
std::vector<std::pair<double, Mesh>> sortedBy(const std::vector<Mesh> &meshes, Bound bound) {
  std::vector<std::pair<double, Mesh>> sorted;
  sorted.reserve(meshes.size());
  for (const Mesh &mesh : meshes)
    sorted.emplace_back(bound(mesh), mesh);
  sortStably(sorted, std::less(), [](const auto &entry) { return entry.first; });
  return sorted;
}

} // namespace

Search::Search(CostModel &costs, Constraints constraints)
    : costs(costs), constraints(std::move(constraints)) {
  for (const BlockShape &block : costs.problem.works.front().blocks) {
    for (const BlockShape::Axis &axis : block.axes) {
      hasGroups |= axis.leader >= 0;
      if (axis.hasQueryHeads)
        mostTp = static_cast<int>(std::clamp<int64_t>(axis.units, mostTp, 256));
    }
  }
}

std::vector<Mesh> Search::meshes() const {
  const Problem &problem = costs.problem;
  const ModelWork &work = problem.works.front();
  int64_t devices = problem.hardware.size(), outer = work.isLanguageModel() ? devices : 1;
  // A context shard has at least a page of each request, a stage a layer, and a replica a request.
  std::array<int64_t, 4> most{
      mostTp,
      std::min(work.allowsContextParallelism() && !work.shardExperts ? outer : 1,
               (problem.workload.prompt + problem.workload.generate) / 16),
      std::min(outer, std::ssize(work.layers) - 2),
      problem.shardWeights ? outer
                           : std::min(work.allowsReplicas ? devices : 1, problem.workload.batch)};
  std::vector<Mesh> all{Mesh()};
  for (MeshAxis axis : kMeshAxes) {
    int given = constraints.mesh[axis];
    int64_t last = given ? given : std::max<int64_t>(most[static_cast<size_t>(axis)], 1);
    std::vector<Mesh> grown;
    for (Mesh mesh : all)
      for (mesh[axis] = std::max(given, 1); mesh[axis] <= last && mesh.ranks() <= devices;
           ++mesh[axis])
        grown.push_back(mesh);
    all = std::move(grown);
  }
  return all;
}

Layout Search::plainOn(const Mesh &mesh) const {
  return {mesh,
          0,
          constraints.wholeGroups,
          constraints.split,
          constraints.stages,
          constraints.split.empty() ? Placement::Largest : Placement::ByShares};
}

Layout Search::balanced(Layout layout, Balance balance) {
  const Hardware &hardware = costs.problem.hardware;
  const Mesh &mesh = layout.mesh;
  int places = mesh[MeshAxis::Tp], stages = mesh[MeshAxis::Pp];
  std::vector<RankMemory> ranks;
  costs.memoryOf(layout, &ranks);
  // Of the replicas and context shards that have the same part, the weakest counts.
  std::vector sizes(stages, std::vector<double>(places, INFINITY));
  for (const RankMemory &rank : ranks) {
    double size = balance == Balance::Speed ? hardware.devices[rank.device].speed.bytesPerSecond
                  : balance == Balance::Capacity ? rank.capacity
                                                 : rank.capacity - rank.arena - rank.reserve;
    double &least = sizes[mesh.indexOf(rank.rank, MeshAxis::Pp)][rank.rank % places];
    least = std::min(least, std::max(size, 1.0));
  }
  if (constraints.split.empty()) {
    std::vector<double> sums(places);
    for (const std::vector<double> &stage : sizes)
      std::ranges::transform(stage, sums, sums.begin(), std::plus());
    layout.split = toSplit(sums);
  }
  if (stages == 1 || !constraints.stages.empty())
    return layout;
  std::vector<double> capacities(stages, INFINITY);
  for (int stage = 0; stage < stages; ++stage)
    for (int place = 0; place < places; ++place)
      capacities[stage] =
          std::min(capacities[stage],
                   sizes[stage][place] /
                       static_cast<double>(layout.split.empty() ? 1 : layout.split[place]));
  for (double most = std::ranges::max(capacities); double &capacity : capacities)
    capacity /= most;
  layout.stages = assignLayers(balance == Balance::Speed      ? costs.layerNanoseconds(layout)
                               : balance == Balance::Capacity ? costs.problem.works[0].stageCosts
                                                              : costs.layerBytes(mesh),
                               capacities);
  return layout;
}

std::vector<Layout> Search::layoutsOf(const Mesh &mesh) {
  bool isSplit = mesh[MeshAxis::Tp] > 1;
  Layout plain = plainOn(mesh);
  std::vector<Layout> balances, layouts;
  auto add = [&](const Layout &layout) {
    if (std::ranges::find(balances, layout) == balances.end())
      balances.push_back(layout);
  };
  for (Balance balance : {Balance::Speed, Balance::Capacity, Balance::Room})
    add(balanced(plain, balance));
  if (const Hardware &hardware = costs.problem.hardware;
      plain.split.empty() && hardware.place(mesh.ranks(), true) != hardware.place(mesh.ranks())) {
    plain.placement = Placement::Fastest;
    for (Balance balance : {Balance::Speed, Balance::Room})
      add(balanced(plain, balance));
  }
  for (Layout layout : balances) {
    for (; layout.work < std::ssize(costs.problem.works); ++layout.work) {
      if (!suits(costs.problem.works[layout.work], costs.problem.works.front(), mesh))
        continue;
      layouts.push_back(layout);
      if (isSplit && hasGroups && !layout.wholeGroups)
        layouts.emplace_back(layout).wholeGroups = true;
    }
  }
  return layouts;
}

Outcome Search::evaluate(const Layout &layout) {
  return {layout, costs.memoryOf(layout), costs.timesOf(layout)};
}

double Search::scoreOf(const Outcome &outcome) const {
  const Layout &layout = outcome.layout;
  const ModelWork &work = costs.problem.works[layout.work];
  int options = work.sequenceParallel + work.expertParallel + work.shardExperts +
                layout.wholeGroups + !layout.split.empty();
  return outcome.times.objective * (1 + 0.001 * (options + std::log2(layout.mesh.ranks())));
}

std::vector<Outcome> Search::best(const std::vector<Mesh> &meshes, size_t count) {
  auto bound = [&](const Mesh &mesh) {
    return costs.leastLoad(mesh) > 1 ? INFINITY : costs.leastObjective(mesh);
  };
  auto score = [&](const Outcome &outcome) { return scoreOf(outcome); };
  std::vector<Outcome> kept;
  for (const auto &[least, mesh] : sortedBy(meshes, bound)) {
    if (std::isinf(least) || (kept.size() == count && least > scoreOf(kept.back())))
      break;
    std::vector<Outcome> fitting;
    for (const Layout &layout : layoutsOf(mesh))
      if (MemoryUse memory = costs.memoryOf(layout); memory.fits())
        fitting.push_back({layout, memory, costs.timesOf(layout)});
    if (fitting.empty())
      continue;
    const Outcome &own = *std::ranges::min_element(fitting, {}, score);
    kept.insert(std::ranges::upper_bound(kept, scoreOf(own), {}, score), own);
    kept.resize(std::min(kept.size(), count));
  }
  return kept;
}

Outcome Search::closest(const std::vector<Mesh> &meshes) {
  Layout best;
  double lowest = INFINITY;
  for (const auto &[least, mesh] :
       sortedBy(meshes, [&](const Mesh &any) { return costs.leastLoad(any); })) {
    if (least >= lowest)
      break;
    for (const Layout &layout : layoutsOf(mesh)) {
      if (double load = costs.memoryOf(layout).peak.load(); load < lowest * 0.999) {
        lowest = load;
        best = layout;
      }
    }
  }
  return evaluate(best);
}

bool Search::fits(bool searches) {
  if (!searches)
    return byCapacity(constraints.mesh).memory.fits();
  return std::ranges::any_of(meshes(), [&](const Mesh &mesh) {
    return costs.leastLoad(mesh) <= 1 &&
           std::ranges::any_of(layoutsOf(mesh),
                               [&](const Layout &layout) { return costs.memoryOf(layout).fits(); });
  });
}

std::optional<Outcome> Search::withWholeGroups(const Outcome &outcome) {
  if (!hasGroups || outcome.layout.wholeGroups || outcome.layout.mesh[MeshAxis::Tp] == 1)
    return std::nullopt;
  Layout layout = outcome.layout;
  layout.wholeGroups = true;
  return evaluate(layout);
}

Outcome Search::byCapacity(const Mesh &mesh) {
  Layout plain = plainOn(mesh);
  Outcome first = evaluate(balanced(plain, Balance::Capacity));
  if (first.memory.fits())
    return first;
  Outcome second = evaluate(balanced(plain, Balance::Room));
  return second.memory.fits() ? second : first;
}

} // namespace kerf
