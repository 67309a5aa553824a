// The steps follow runtime/serve/Scheduler.cpp, and the memory CacheSize.cpp beside it.
#include "kerf/Planning/Cost.h"

#include "kerf/Planning/Stages.h"

#include "support/Numbers.h"
#include "support/Sort.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kerf {
namespace {

constexpr double kGpuReserve = 768 << 20, kHostReserve = 32 << 20;
/// A GPU gives the cache this much of what is left.
constexpr double kGpuCacheShare = 0.9;
/// And leaves at least this much to NCCL.
constexpr double kLeastForNccl = 256 << 20;
constexpr int64_t kPageTokens = 16;
/// Of one replica, since each needs a token of the step.
constexpr double kMostRequests = 1 << 16;

using Seat = std::pair<const RankLoad *, const Speed *>;

Speed fastestOf(const Hardware &hardware, int ranks, double busy) {
  Speed best = hardware.speedOf(0, ranks, busy);
  for (int device = 1; device < hardware.size(); ++device) {
    if (hardware.devices[device].speed == hardware.devices[device - 1].speed)
      continue;
    Speed own = hardware.speedOf(device, ranks, busy);
    best = {std::max(best.bytesPerSecond, own.bytesPerSecond), std::max(best.flops, own.flops),
            std::max(best.flopsF32, own.flopsF32), std::min(best.launchSeconds, own.launchSeconds)};
  }
  return best;
}

/// A context shard that has none of a step's tokens waits for the others.
double busyRanks(const Mesh &mesh, double inFlight, double rows) {
  return mesh.ranks() * inFlight / mesh[MeshAxis::Pp] * std::min(rows / mesh[MeshAxis::Cp], 1.0);
}

/// The first replicas have one expert more, and all have room for the tokens of all.
void shareOutExperts(RankMemory &rank, const ModelWork &work, double expertBytes, const Mesh &mesh,
                     double bytesOfColumn) {
  int replicas = mesh[MeshAxis::Dp];
  double held = 0, columns = 0;
  for (const LayerWork &kind : work.kinds) {
    for (const OpWork &op : kind.ops) {
      if (op.experts == 0)
        continue;
      int64_t own = op.assignsExperts ? ceilDiv(op.experts, mesh[MeshAxis::Tp]) : op.experts;
      held = std::max(held, static_cast<double>(ceilDiv(own, replicas)) / static_cast<double>(own));
      columns = std::max(columns, op.alive.at(op.assignsExperts ? 1 : 1.0 / mesh[MeshAxis::Tp]));
    }
  }
  rank.weights -= expertBytes * (1 - held);
  rank.arena += columns * replicas * bytesOfColumn;
}

} // namespace

CostModel::CostModel(Problem given) : problem(std::move(given)) {
  const ModelWork &work = problem.works.front();
  total = RankLoads(work, {}).footprintOf(0, 0, static_cast<int>(work.layers.size()));
  for (const LayerWork &kind : work.kinds)
    for (const OpWork &op : kind.ops)
      window = std::max(window, op.window);
}

const RankLoads &CostModel::rankLoadsOf(const Layout &layout) {
  AssignmentOptions options{layout.mesh[MeshAxis::Tp], problem.minLocalSize, layout.split,
                            layout.wholeGroups};
  return assigned.try_emplace({layout.work, options}, problem.works[layout.work], options)
      .first->second;
}

std::vector<int> CostModel::devicesOf(const Layout &layout) const {
  const Hardware &hardware = problem.hardware;
  std::vector<int> devices =
      hardware.place(layout.mesh.ranks(), layout.placement == Placement::Fastest);
  if (layout.placement != Placement::ByShares || hardware.host)
    return devices;
  std::vector<int> places(layout.split.size());
  std::iota(places.begin(), places.end(), 0);
  sortStably(places, std::greater(), [&](int place) { return layout.split[place]; });
  for (auto group = devices.begin(); group != devices.end(); group += std::ssize(places)) {
    std::vector<int> own(group, group + std::ssize(places));
    sortStably(own, std::greater(), [&](int device) { return hardware.devices[device].memory; });
    for (size_t index = 0; index < own.size(); ++index)
      group[places[index]] = own[index];
  }
  return devices;
}

/// The first layer of each stage, and then the end.
std::vector<int> CostModel::edgesOf(const Layout &layout) const {
  const ModelWork &work = problem.works[layout.work];
  std::vector<int64_t> stages = layout.stages;
  if (stages.empty() && layout.mesh[MeshAxis::Pp] > 1)
    stages = assignLayers(work.stageCosts, std::vector<double>(layout.mesh[MeshAxis::Pp], 1));
  std::vector<int> edges{0};
  for (int end = 1; int64_t layers : stages)
    edges.push_back(end += static_cast<int>(layers));
  edges.resize(layout.mesh[MeshAxis::Pp] + 1);
  edges.back() = static_cast<int>(work.layers.size());
  return edges;
}

int64_t CostModel::requestsOf(const Mesh &mesh) const {
  return ceilDiv(problem.workload.batch, mesh[MeshAxis::Dp]);
}

double CostModel::stepTokens(const Mesh &mesh) const {
  if (!problem.works[0].isLanguageModel())
    return static_cast<double>(problem.workload.prompt * requestsOf(mesh));
  return problem.hardware.host ? 512 : 2048;
}

CostModel::Phase CostModel::prefillOf(const Mesh &mesh, int64_t count) const {
  auto prompt = static_cast<double>(problem.workload.prompt), requests = static_cast<double>(count);
  double tokens = requests * prompt, stages = mesh[MeshAxis::Pp], chunk = stepTokens(mesh);
  if (stages > 1)
    chunk = std::clamp(tokens / 16 / stages, chunk / 8, chunk);
  double steps = std::ceil(tokens / chunk);
  return {{tokens / steps, requests / steps, std::max(requests / steps, 1.0), prompt, true},
          steps,
          std::min(steps, stages)};
}

CostModel::Phase CostModel::decodeOf(const Mesh &mesh) const {
  int64_t requests = requestsOf(mesh), each = ceilDiv(requests, mesh[MeshAxis::Pp]);
  auto rows = static_cast<double>(each), steps = static_cast<double>(ceilDiv(requests, each));
  auto length = static_cast<double>(2 * problem.workload.prompt + problem.workload.generate) / 2;
  return {{rows, rows, rows, length}, steps, steps};
}

/// Between two collectives, all wait for the slowest rank.
CostModel::Duration CostModel::timeLayer(const ModelWork &work, const Roofline &roofline,
                                         const Phase &phase, const Mesh &mesh,
                                         std::span<const Seat> ranks) const {
  const std::vector<OpWork> &ops = work.kinds[ranks.front().first->kind].ops;
  Duration layer;
  double weights = 0;
  for (size_t first = 0, end = 0; first < ops.size(); first = end) {
    do {
      layer.transfer += roofline.transfer(ops[end]);
      weights += ops[end].weightBytes.at(1.0 / mesh[MeshAxis::Tp]);
      ++end;
    } while (end < ops.size() && ops[end - 1].transfer == Transfer::None);
    double slowest = 0;
    for (auto [rankLoad, speed] : ranks) {
      double own = 0;
      for (size_t op = first; op < end; ++op)
        own += roofline.compute(ops[op], rankLoad->parts[op], rankLoad->cacheParts[op], *speed);
      slowest = std::max(slowest, own);
    }
    layer.work += slowest;
  }
  if (problem.shardWeights && mesh[MeshAxis::Dp] > 1)
    layer.transfer =
        std::max(layer.transfer,
                 roofline.collective(Transfer::AllGather, MeshAxis::Dp, weights) - layer.work);
  else if (problem.overlap && phase.step.isPrefill && phase.step.rows >= 128)
    layer.transfer = std::max(layer.transfer - layer.work, 0.0);
  return layer;
}

Times CostModel::combine(const Mesh &mesh, const StageTimer &timer) const {
  // A prompt's chunks follow each other through the stages. A token waits for the one before it.
  auto run = [&](const Phase &phase) {
    auto [sum, longest] = timer(phase);
    double seconds = phase.step.isPrefill ? sum.total() + (phase.steps - 1) * longest
                                          : std::max(sum.total(), phase.steps * longest);
    return std::pair(seconds, seconds * sum.transfer / std::max(sum.total(), 1e-18));
  };
  const Workload &load = problem.workload;
  auto generate = static_cast<double>(load.generate);
  auto first = run(prefillOf(mesh, 1)),
       decode = generate > 0 ? run(decodeOf(mesh)) : std::pair(0.0, 0.0);
  auto all = requestsOf(mesh) > 1 ? run(prefillOf(mesh, requestsOf(mesh))) : first;
  auto counted = load.objective == Objective::Latency ? first : all;
  return {first.first,
          all.first,
          decode.first,
          counted.first + generate * decode.first,
          counted.second + generate * decode.second,
          static_cast<double>(load.batch) * generate /
              (all.first + generate * decode.first + 1e-18)};
}

Times CostModel::timesOf(const Layout &layout) {
  const Hardware &hardware = problem.hardware;
  const ModelWork &work = problem.works[layout.work];
  const RankLoads &rankLoads = rankLoadsOf(layout);
  const Mesh &mesh = layout.mesh;
  std::vector<int> edges = edgesOf(layout), devices = devicesOf(layout);
  return combine(mesh, [&](const Phase &phase) {
    // Devices of equal speed are one kind. Each stage has some kinds at each place along tp.
    std::vector<Speed> kinds;
    std::vector<std::vector<std::pair<int, size_t>>> places(mesh[MeshAxis::Pp]);
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      Speed speed = hardware.speedOf(devices[rank], mesh.ranks(),
                                     busyRanks(mesh, phase.inFlight, phase.step.rows));
      size_t kind = std::ranges::find(kinds, speed) - kinds.begin();
      if (kind == kinds.size())
        kinds.push_back(speed);
      places[mesh.indexOf(rank, MeshAxis::Pp)].emplace_back(mesh.indexOf(rank, MeshAxis::Tp), kind);
    }
    Roofline roofline(work, hardware, mesh, phase.step);
    std::map<std::vector<Seat>, Duration> known;
    std::vector<Seat> seats;
    Duration sum;
    double longest = 0;
    for (int stage = 0; stage < mesh[MeshAxis::Pp]; ++stage) {
      double start = sum.total();
      for (int layer = edges[stage]; layer < edges[stage + 1]; ++layer) {
        seats.clear();
        if (kinds.size() == 1) {
          for (int id : rankLoads.distinct[layer])
            seats.emplace_back(&rankLoads.all[id], kinds.data());
        } else {
          for (auto [place, kind] : places[stage])
            if (Seat seat(&rankLoads.all[rankLoads.byRank[layer][place]], &kinds[kind]);
                std::ranges::find(seats, seat) == seats.end())
              seats.push_back(seat);
        }
        auto [entry, isNew] = known.try_emplace(seats);
        if (isNew)
          entry->second = timeLayer(work, roofline, phase, mesh, seats);
        sum = {sum.work + entry->second.work, sum.transfer + entry->second.transfer};
      }
      if (stage + 1 < mesh[MeshAxis::Pp])
        sum.transfer += roofline.send(work.kinds[work.layers[edges[stage + 1] - 1].kind].leaving);
      longest = std::max(longest, sum.total() - start);
    }
    return std::pair(sum, longest);
  });
}

double CostModel::leastObjective(const Mesh &mesh) const {
  double least = INFINITY;
  for (const ModelWork &work : problem.works) {
    std::vector<RankLoad> even = RankLoads::even(work, mesh[MeshAxis::Tp]);
    std::vector<double> counts(even.size());
    for (const ModelWork::Layer &layer : work.layers)
      ++counts[layer.kind];
    Times times = combine(mesh, [&](const Phase &phase) {
      Roofline roofline(work, problem.hardware, mesh, phase.step);
      Speed speed = fastestOf(problem.hardware, mesh.ranks(),
                              busyRanks(mesh, phase.inFlight, phase.step.rows));
      Duration sum;
      for (const RankLoad &rankLoad : even) {
        Seat seat(&rankLoad, &speed);
        sum.work +=
            counts[rankLoad.kind] * timeLayer(work, roofline, phase, mesh, {&seat, 1}).total();
      }
      sum.work += (mesh[MeshAxis::Pp] - 1) * roofline.send(0);
      return std::pair(sum, sum.work / mesh[MeshAxis::Pp]);
    });
    least = std::min(least, times.objective);
  }
  return least;
}

std::vector<int64_t> CostModel::layerNanoseconds(const Layout &layout) const {
  const ModelWork &work = problem.works[layout.work];
  Phase phase = decodeOf(layout.mesh);
  Roofline roofline(work, problem.hardware, layout.mesh, phase.step);
  Speed speed = fastestOf(problem.hardware, layout.mesh.ranks(), layout.mesh.ranks());
  std::vector<int64_t> ofKind, costs;
  for (const RankLoad &rankLoad : RankLoads::even(work, layout.mesh[MeshAxis::Tp])) {
    Seat seat(&rankLoad, &speed);
    ofKind.push_back(
        std::llround(1e9 * timeLayer(work, roofline, phase, layout.mesh, {&seat, 1}).total()));
  }
  costs.reserve(work.layers.size());
  for (const ModelWork::Layer &layer : work.layers)
    costs.push_back(ofKind[layer.kind]);
  return costs;
}

std::vector<CostModel::Span> CostModel::timelineOf(const Layout &layout, bool ofPrefill) {
  const ModelWork &work = problem.works[layout.work];
  const RankLoads &rankLoads = rankLoadsOf(layout);
  const Mesh &mesh = layout.mesh;
  size_t layer = (work.layers.size() - 1) / 2;
  const LayerWork &kind = work.kinds[work.layers[layer].kind];
  Phase phase = ofPrefill ? prefillOf(mesh, requestsOf(mesh)) : decodeOf(mesh);
  Roofline roofline(work, problem.hardware, mesh, phase.step);
  std::vector<int> devices = devicesOf(layout);
  std::vector<double> clocks(mesh[MeshAxis::Tp]);
  std::vector<Span> spans;
  for (size_t index = 0; index < kind.ops.size(); ++index) {
    const OpWork &op = kind.ops[index];
    if (op.transfer != Transfer::None)
      std::ranges::fill(clocks, std::ranges::max(clocks));
    for (int rank = 0; rank < std::ssize(clocks); ++rank) {
      const RankLoad &rankLoad = rankLoads.all[rankLoads.byRank[layer][rank]];
      Speed speed = problem.hardware.speedOf(devices[rank], mesh.ranks(),
                                             busyRanks(mesh, phase.inFlight, phase.step.rows));
      for (bool isTransfer : {false, true}) {
        double seconds = isTransfer ? roofline.transfer(op)
                                    : roofline.compute(op, rankLoad.parts[index],
                                                       rankLoad.cacheParts[index], speed);
        if (seconds > 0)
          spans.push_back({rank, kind.names[index], isTransfer, clocks[rank], seconds});
        clocks[rank] += seconds;
      }
    }
  }
  return spans;
}

double CostModel::requestBytes(Footprint size, const Mesh &mesh) const {
  int64_t page = kPageTokens * mesh[MeshAxis::Cp];
  int64_t tokens = roundUp(problem.workload.prompt + problem.workload.generate, page);
  return (size.slots + size.cache * static_cast<double>(tokens) +
          size.windowCache * static_cast<double>(std::min(tokens, roundUp(window, page) + page))) /
         mesh[MeshAxis::Cp];
}

/// There is one slot more than there are requests.
double CostModel::cacheBytes(Footprint size, const Mesh &mesh) const {
  return size.slots + static_cast<double>(requestsOf(mesh)) * requestBytes(size, mesh);
}

std::vector<int64_t> CostModel::layerBytes(const Mesh &mesh) const {
  const ModelWork &work = problem.works.front();
  std::vector<RankLoad> whole = RankLoads::even(work, 1);
  std::vector<int64_t> bytes;
  for (const ModelWork::Layer &layer : work.layers) {
    Footprint size = footprintOf(work, whole[layer.kind]);
    bytes.push_back(std::llround(size.weights + cacheBytes(size, mesh)));
  }
  return bytes;
}

double CostModel::leastLoad(const Mesh &mesh) const {
  double capacity = 0, stored = total.weights / (problem.shardWeights ? mesh[MeshAxis::Dp] : 1);
  if (std::ranges::any_of(problem.works, &ModelWork::shardExperts))
    stored -= total.experts * (1 - 1.0 / mesh[MeshAxis::Dp]);
  for (int device : problem.hardware.place(mesh.ranks()))
    capacity += static_cast<double>(problem.hardware.capacityOf(device, mesh.ranks()));
  return (stored + cacheBytes(total, mesh)) * mesh[MeshAxis::Cp] * mesh[MeshAxis::Dp] / capacity;
}

MemoryUse CostModel::memoryOf(const Layout &layout, std::vector<RankMemory> *ranks) {
  const Hardware &hardware = problem.hardware;
  const ModelWork &work = problem.works[layout.work];
  const RankLoads &rankLoads = rankLoadsOf(layout);
  const Mesh &mesh = layout.mesh;
  std::vector<int> edges = edgesOf(layout), devices = devicesOf(layout);
  double cacheShare = hardware.host ? 1 : kGpuCacheShare;
  double elementBytes = hardware.host ? 4 : static_cast<double>(work.elementBytes);
  double longest = work.contextLength ? static_cast<double>(work.contextLength) : INT32_MAX;
  double requests = kMostRequests;
  MemoryUse use;
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    int place = mesh.indexOf(rank, MeshAxis::Tp), stage = mesh.indexOf(rank, MeshAxis::Pp);
    Footprint size = rankLoads.footprintOf(place, edges[stage], edges[stage + 1]);
    auto [fixed, ofToken, ofOutput] = rankLoads.peaks[place];
    RankMemory own{rank, devices[rank], size.weights, cacheBytes(size, mesh)};
    own.arena = (fixed + ofToken * stepTokens(mesh) * (problem.overlap ? 1.5 : 1)) * elementBytes +
                ofOutput * static_cast<double>(std::max(requestsOf(mesh), kDefaultBatch)) * 4;
    if (problem.shardWeights && mesh[MeshAxis::Dp] > 1) {
      own.weights /= mesh[MeshAxis::Dp];
      own.arena +=
          rankLoads.footprintOf(place, 0, 2).weights + rankLoads.footprintOf(place, 1, 2).weights;
    }
    if (work.shardExperts && mesh[MeshAxis::Dp] > 1)
      shareOutExperts(own, work, size.experts, mesh, stepTokens(mesh) * elementBytes);
    double fixedReserve = hardware.host ? kHostReserve : kGpuReserve;
    bool usesNccl =
        !hardware.host && (mesh.ranks() > mesh[MeshAxis::Dp] ||
                           ((problem.shardWeights || work.shardExperts) && mesh.ranks() > 1));
    double leastLeft = usesNccl ? kLeastForNccl : 0;
    own.reserve = fixedReserve + std::max(own.cache * (1 / cacheShare - 1), leastLeft);
    own.capacity = static_cast<double>(hardware.capacityOf(own.device, mesh.ranks()));
    if (rank == 0 || own.load() > use.peak.load())
      use.peak = own;
    if (ranks)
      ranks->push_back(own);

    double free = own.capacity - own.weights - own.arena - fixedReserve - size.slots;
    free = std::min(free * cacheShare, free - leastLeft);
    requests = std::clamp(free / (requestBytes(size, mesh) + 1e-9), 0.0, requests);
    double room = free * mesh[MeshAxis::Cp] / static_cast<double>(requestsOf(mesh)) - size.slots;
    double inWindows = size.windowCache * static_cast<double>(window);
    double tokens = room / (size.cache + size.windowCache + 1e-9);
    if (tokens > static_cast<double>(window))
      tokens = (room - inWindows) / (size.cache + 1e-9);
    longest = std::clamp(tokens, 0.0, longest);
  }
  use.longestContext = static_cast<int64_t>(longest);
  use.mostRequests =
      work.isLanguageModel() ? static_cast<int64_t>(requests) * mesh[MeshAxis::Dp] : 0;
  return use;
}

} // namespace kerf
