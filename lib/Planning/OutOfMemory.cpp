// Each remedy is planned, as the compile that follows it would be, so what is offered does fit.
#include "kerf/Planning/PlanReport.h"

#include "support/Error.h"
#include "support/Numbers.h"

#include <cmath>

namespace kerf {
namespace {

/// The user's command, with a changed problem.
struct Retry {
  const Constraints &constraints;
  bool searches;

  bool fits(CostModel &costs) const { return Search(costs, constraints).fits(searches); }
};

std::string moreDevices(const Problem &problem, const Constraints &constraints) {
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
    Search search(costs,
                  {.wholeGroups = constraints.wholeGroups && count > problem.hardware.size()});
    if (!search.fits(/*searches=*/true))
      continue;
    if (int more = count - problem.hardware.size(); more > 0)
      return cat(count, " devices", isOneNode ? "" : cat(" in ", count / step, " nodes"),
                 ", that is ", more, " more of ", formatBytes(largest.memory),
                 std::ranges::max(constraints.mesh.sizes) > 0 ? ", on a mesh that --devices chooses"
                                                              : "");
    return "other options: " + optionsOf(problem, search.best(search.meshes(), 1).at(0).layout);
  }
  return "";
}

std::string moreMemory(const Problem &problem, const Outcome &closest, const Retry &retry) {
  const Hardware &given = problem.hardware;
  bool isShared = given.host && given.host->memory;
  CostModel costs(problem);
  Hardware &hardware = costs.problem.hardware;
  // Shares follow the devices' free memory, so a larger device may also get more to hold.
  auto percent = static_cast<int64_t>(std::ceil(100 * (closest.memory.peak.load() - 1)));
  for (int attempt = 0; attempt < 20; ++attempt, percent += 1 + percent / 50) {
    auto grown = [&](int64_t memory) {
      return static_cast<int64_t>(
          std::min(static_cast<double>(memory) * static_cast<double>(100 + percent) / 100, 0x1p62));
    };
    for (size_t index = 0; index < given.devices.size(); ++index)
      hardware.devices[index].memory = grown(given.devices[index].memory);
    if (given.host && hardware.host)
      hardware.host->memory = grown(given.host->memory);
    if (retry.fits(costs))
      return cat(isShared ? "a machine" : "devices", " with ", percent, "% more memory",
                 given.isThisMachine && isShared ? "; --hardware and --memory describe another"
                                                 : "");
  }
  return "";
}

/// The largest count from 1 to below `failing` that fits, or 0.
int64_t largestFitting(int64_t failing, const std::function<bool(int64_t)> &fits) {
  if (failing <= 1 || !fits(1))
    return 0;
  int64_t fitting = 1;
  while (failing - fitting > 1) {
    int64_t middle = (fitting + failing) / 2;
    (fits(middle) ? fitting : failing) = middle;
  }
  return fitting;
}

std::string shorterRequests(const Problem &problem, const Retry &retry) {
  constexpr int64_t kStep = 32;
  if (!problem.works[0].isLanguageModel())
    return "";
  CostModel costs(problem);
  Workload &load = costs.problem.workload;
  int64_t steps = largestFitting(ceilDiv(load.prompt + load.generate, kStep), [&](int64_t count) {
    // A prompt needs activations too, so the longest one is the worst case.
    load.prompt = count * kStep - 1;
    load.generate = 1;
    return retry.fits(costs);
  });
  return steps == 0 ? ""
                    : cat("requests of up to ", steps * kStep,
                          " tokens, prompt included, at a batch of ", load.batch);
}

std::string smallerBatch(const Problem &problem, const Retry &retry) {
  CostModel costs(problem);
  int64_t batch = largestFitting(problem.workload.batch, [&](int64_t count) {
    costs.problem.workload.batch = count;
    return retry.fits(costs);
  });
  return batch > 0 ? cat("a batch of ", batch) : "";
}

std::string narrowerWeights(Problem problem, const Retry &retry) {
  if (!problem.findNarrower)
    return "";
  for (NarrowerModel &model : problem.findNarrower()) {
    problem.works = std::move(model.works);
    if (CostModel costs(problem); retry.fits(costs))
      return model.remedy;
  }
  return "";
}

} // namespace

std::string explainOutOfMemory(const Problem &problem, const Constraints &constraints,
                               bool searches, const Outcome &closest) {
  const RankMemory &rank = closest.memory.peak;
  const Hardware &hardware = problem.hardware;
  bool isGiven = std::ranges::min(constraints.mesh.sizes) > 0;
  std::string text = cat(
      isGiven ? "the plan does not fit" : "no plan fits",
      " in memory.\n  hardware: ", hardware.describe(),
      "\n  workload: ", describe(problem.workload),
      isGiven ? "\n  plan: " : "\n  closest: ", optionsOf(problem, closest.layout), "\n  rank ",
      rank.rank, " needs ", formatEstimate(rank.needed()), " and has ",
      formatEstimate(rank.capacity), ", so it is ", formatEstimate(rank.needed() - rank.capacity),
      " short: ", formatEstimate(rank.weights), " of weights, ", formatEstimate(rank.cache),
      problem.works.front().hasSlots() ? " of KV cache and recurrent state, " : " of KV cache, ",
      formatEstimate(rank.arena), " of activations and ", formatEstimate(rank.reserve),
      " in reserve\nWhat would fit:");
  Retry retry{constraints, searches};
  for (const std::string &remedy :
       {moreDevices(problem, constraints), moreMemory(problem, closest, retry),
        smallerBatch(problem, retry), shorterRequests(problem, retry),
        narrowerWeights(problem, retry)})
    if (!remedy.empty())
      text += "\n  - " + remedy;
  return text;
}

} // namespace kerf
