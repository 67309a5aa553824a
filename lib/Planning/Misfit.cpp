// Each remedy is tried on a changed copy of the problem, so what the message offers does fit.
#include "kerf/Planning/Advice.h"

#include "format/Error.h"
#include "format/Numbers.h"

#include <cmath>

namespace kerf {
namespace {

std::string bytes(double count) { return formatBytes(std::llround(count)); }

std::optional<Outcome> findAny(CostModel &costs, const Constraints &constraints) {
  Search search(costs, constraints);
  std::vector<Mesh> meshes = search.meshes();
  std::erase_if(meshes, [&](const Mesh &mesh) { return costs.leastLoad(mesh) > 1; });
  if (meshes.empty())
    return std::nullopt;
  Outcome closest = search.closest(meshes);
  return closest.memory.fits() ? std::optional(closest) : std::nullopt;
}

std::string moreDevices(const Problem &problem) {
  CostModel costs(problem);
  Hardware &hardware = costs.problem.hardware;
  if (hardware.host && hardware.host->memory)
    return "";
  DeviceSpec largest = std::ranges::max(hardware.devices, {}, &DeviceSpec::memory);
  bool isOneNode = hardware.perNode == hardware.size();
  int step = isOneNode ? 1 : hardware.perNode;
  for (int count = hardware.size(); count <= 256;
       count = static_cast<int>(roundUp(count + 1 + count / 32, step))) {
    hardware.devices.resize(count, largest);
    hardware.perNode = isOneNode ? count : hardware.perNode;
    if (!findAny(costs, {}))
      continue;
    Search search(costs, {});
    if (int more = count - problem.hardware.size(); more > 0)
      return cat(count, " devices", isOneNode ? "" : cat(" in ", count / step, " nodes"),
                 ", that is ", more, " more of ", formatBytes(largest.memory));
    return "other options: " + optionsOf(problem, search.best(search.meshes(), 1).at(0).layout);
  }
  return "";
}

std::string smallerWorkload(const Problem &problem, const Outcome &closest) {
  if (closest.memory.longestContext >= 32)
    return cat("requests of up to ",
               closest.memory.longestContext / (16 * closest.layout.mesh[MeshAxis::Cp]) * 16 *
                   closest.layout.mesh[MeshAxis::Cp],
               " tokens, prompt included, at a batch of ", problem.workload.batch);
  return "";
}

std::string smallerBatch(const Problem &problem, const Outcome &closest) {
  CostModel costs(problem);
  int64_t fitting = 0, failing = problem.workload.batch;
  while (failing - fitting > 1) {
    int64_t middle = costs.problem.workload.batch = (fitting + failing) / 2;
    (costs.memoryOf(closest.layout).fits() ? fitting : failing) = middle;
  }
  return fitting > 0 ? cat("a batch of ", fitting) : "";
}

std::string narrowerWeights(Problem problem, const Constraints &constraints) {
  bool isF32 = problem.works[0].elementBytes == 4;
  for (ModelWork &work : problem.works) {
    for (LayerWork &kind : work.kinds) {
      for (OpWork &op : kind.ops) {
        if (op.isQuantized)
          return "";
        if (isF32 || (op.flops.at(1) > 0 && &kind != &work.kinds.back()))
          op.weightBytes = {op.weightBytes.cut / 2, op.weightBytes.whole / 2};
      }
    }
  }
  CostModel costs(std::move(problem));
  return !findAny(costs, constraints) ? "" : isF32 ? "--dtype bf16" : "a checkpoint in FP8";
}

} // namespace

std::string explainMisfit(const Problem &problem, const Constraints &constraints,
                          const Outcome &closest) {
  const RankMemory &rank = closest.memory.fullest;
  const Hardware &hardware = problem.hardware;
  bool isGiven = std::ranges::min(constraints.mesh.sizes) > 0;
  bool isShared = hardware.host && hardware.host->memory;
  std::string text =
      cat(isGiven ? "the plan does not fit" : "no plan fits",
          " in memory.\n  hardware: ", hardware.describe(),
          "\n  workload: ", describe(problem.workload),
          isGiven ? "\n  plan: " : "\n  closest: ", optionsOf(problem, closest.layout), "\n  rank ",
          rank.rank, " needs ", bytes(rank.needed()), " and has ", bytes(rank.capacity),
          ", so it is ", bytes(rank.needed() - rank.capacity), " short: ", bytes(rank.weights),
          " of weights, ", bytes(rank.cache), " of KV cache, ", bytes(rank.arena),
          " of activations and ", bytes(rank.reserve), " in reserve\nWhat would fit:");
  std::string larger = cat(isShared ? "a machine" : "devices", " with ",
                           std::llround(std::ceil(100 * (rank.load() - 1))), "% more memory");
  if (hardware.isThisMachine && isShared)
    larger += "; --hardware and --memory describe another";
  for (const std::string &remedy :
       {moreDevices(problem), larger, smallerBatch(problem, closest),
        smallerWorkload(problem, closest), narrowerWeights(problem, constraints)})
    if (!remedy.empty())
      text += "\n  - " + remedy;
  return text;
}

} // namespace kerf
