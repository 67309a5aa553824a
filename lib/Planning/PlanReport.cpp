#include "kerf/Planning/PlanReport.h"

#include "format/Json.h"
#include "support/Error.h"
#include "support/Numbers.h"
#include "support/Units.h"

#include <cmath>

namespace kerf {
namespace {

constexpr size_t kShown = 5;

template <typename Number>
std::string join(const std::vector<Number> &numbers) {
  std::string text;
  for (Number number : numbers)
    text += cat(text.empty() ? "" : ",", number);
  return text;
}

std::string compare(const Outcome &one, const Outcome &other) {
  double ratio = one.times.objective / other.times.objective;
  if (std::abs(ratio - 1) < 0.005)
    return "as fast";
  if (ratio >= 2)
    return formatNumber(ratio) + " times as long";
  return cat(std::lround(100 * std::abs(ratio - 1)), ratio > 1 ? "% longer" : "% shorter");
}

std::string whyItLost(const Problem &problem, const Outcome &loser, const Outcome &winner) {
  if (const RankMemory &rank = loser.memory.peak; !loser.memory.fits())
    return cat("does not fit, by ", formatEstimate(rank.needed() - rank.capacity));
  const Mesh &own = loser.layout.mesh, &best = winner.layout.mesh;
  const Times &times = loser.times;
  double more = times.communication - winner.times.communication;
  std::string cause = "the busiest rank has a larger share";
  if (times.objective < 1.005 * winner.times.objective)
    cause = "but no simpler";
  else if (2 * more > times.objective - winner.times.objective)
    cause = cat("it communicates for ", formatSeconds(more), " more");
  else if (own[MeshAxis::Pp] > best[MeshAxis::Pp])
    cause = "a token passes the stages one by one";
  else if (own[MeshAxis::Cp] > best[MeshAxis::Cp])
    cause = "each context-parallel rank reads all of its weights";
  else if (own[MeshAxis::Dp] > best[MeshAxis::Dp])
    cause = "each replica reads all of its weights";
  else if (own.ranks() < best.ranks() && !problem.hardware.host)
    cause = "fewer devices share the work";
  else if (own.ranks() < best.ranks())
    cause = "a rank's threads wait for each other at each kernel";
  return compare(loser, winner) + ", " + cause;
}

void addNotes(PlanReport &planReport, const Problem &problem) {
  const PlanReport::Entry &chosen = planReport.entries.front();
  const Mesh &mesh = chosen.layout.mesh;
  const Hardware &hardware = problem.hardware;
  std::vector<int> devices;
  devices.reserve(planReport.memory.size());
  for (const RankMemory &rank : planReport.memory)
    devices.push_back(rank.device);
  auto isLikeFirst = [&](const DeviceSpec &device) {
    return device.memory == hardware.devices[0].memory && device.speed == hardware.devices[0].speed;
  };
  // Left to itself, loading knows the cards' sizes but not their speeds.
  if (!std::ranges::all_of(hardware.devices, isLikeFirst))
    planReport.notes.push_back((hardware.host || hardware.perNode < hardware.size()
                                    ? "its ranks take the devices "
                                    : "run it with --gpus ") +
                               join(devices));
  if (hardware.isThisMachine && hardware.host && !hardware.host->memory)
    planReport.notes.emplace_back(
        "these devices share this machine's CPU; for GPUs, add --hardware");
  if (int64_t requests = ceilDiv(problem.workload.batch, mesh[MeshAxis::Dp]);
      requests > kDefaultBatch || problem.works.front().hasSlots())
    planReport.notes.push_back(cat("run it with --max-batch ", requests));
  if (problem.works.front().isReproducible)
    planReport.notes.push_back(
        cat("the times count the collectives of --reproducible, but not its slower kernels",
            hardware.host ? "" : ", which on a GPU take several times as long"));
  if (!chosen.memory.fits())
    planReport.notes.push_back("on this hardware it " + whyItLost(problem, chosen, chosen));
}

nlohmann::ordered_json jsonOf(const PlanReport::Entry &entry) {
  return {{"options", entry.options},
          {"mesh", kerf::toJson(entry.layout.mesh)},
          {"fits", entry.memory.fits()},
          {"first_token_s", entry.times.firstToken},
          {"prefill_s", entry.times.prefill},
          {"per_token_s", entry.times.perToken},
          {"tokens_per_s", entry.times.throughput},
          {"longest_context", entry.memory.longestContext},
          {"most_requests", entry.memory.mostRequests},
          {"reason", entry.reason}};
}

/// Whole groups are slower where they are not chosen, but no key/value head is then cached twice.
void offerWholeGroups(PlanReport &planReport, Search &search, const Problem &problem) {
  constexpr double kLeastGain = 1.2;
  const Outcome &chosen = planReport.entries.front();
  std::optional<Outcome> other = search.withWholeGroups(chosen);
  if (!other || !other->memory.fits())
    return;
  auto ratio = [&](int64_t MemoryUse::*count) {
    return static_cast<double>(other->memory.*count) /
           static_cast<double>(std::max<int64_t>(chosen.memory.*count, 1));
  };
  double gain = std::max(ratio(&MemoryUse::longestContext), ratio(&MemoryUse::mostRequests));
  if (gain >= kLeastGain && gain > other->times.objective / chosen.times.objective)
    planReport.entries.insert(
        planReport.entries.begin() + 1,
        {*other, optionsOf(problem, other->layout),
         cat(compare(*other, chosen), ", but room for ", formatNumber(gain), " times the tokens")});
}

[[noreturn]] void refuse(CostModel &costs, const Constraints &constraints, bool searches,
                         const Outcome &closest) {
  PlanReport planReport(costs, closest);
  planReport.entries.front().reason = whyItLost(costs.problem, closest, closest);
  planReport.refusal = explainOutOfMemory(costs.problem, constraints, searches, closest);
  throw NoPlanFits(planReport.refusal, planReport.toJson());
}

} // namespace

std::string describe(const Workload &load) {
  return cat(load.batch, " request(s) of ", load.prompt, " + ", load.generate, " tokens, for ",
             load.objective == Objective::Latency ? "latency" : "throughput");
}

std::string optionsOf(const Problem &problem, const Layout &layout) {
  const ModelWork &work = problem.works[layout.work];
  // Without a split, --memory would derive one.
  const std::vector<DeviceSpec> &devices = problem.hardware.devices;
  std::vector<int64_t> split = layout.split;
  if (split.empty() && layout.mesh[MeshAxis::Tp] > 1 &&
      std::ranges::adjacent_find(devices, std::not_equal_to(), &DeviceSpec::memory) !=
          devices.end())
    split.assign(layout.mesh[MeshAxis::Tp], 1);
  return cat("--mesh ", layout.mesh.str(), split.empty() ? "" : " --split ", join(split),
             layout.stages.empty() ? "" : " --stages ", join(layout.stages),
             layout.wholeGroups ? " --whole-groups" : "",
             work.sequenceParallel ? " --sequence-parallel" : "",
             work.expertParallel ? " --expert-parallel" : "",
             work.shardExperts ? " --shard-experts" : "",
             problem.shardWeights ? " --shard-weights" : "", problem.overlap ? " --overlap" : "",
             problem.minLocalSize > 1 ? cat(" --min-local-size ", problem.minLocalSize) : "");
}

PlanReport::PlanReport(CostModel &costs, const Outcome &outcome)
    : hardware(costs.problem.hardware.describe()), workload(costs.problem.workload),
      sequenceParallel(costs.problem.works[outcome.layout.work].sequenceParallel),
      expertParallel(costs.problem.works[outcome.layout.work].expertParallel),
      shardExperts(costs.problem.works[outcome.layout.work].shardExperts),
      entries{{outcome, optionsOf(costs.problem, outcome.layout), ""}},
      prefillTimeline(costs.timelineOf(outcome.layout, true)) {
  if (workload.generate > 0)
    decodeTimeline = costs.timelineOf(outcome.layout, false);
  costs.memoryOf(outcome.layout, &memory);
  addNotes(*this, costs.problem);
}

PlanReport PlanReport::search(CostModel &costs, const Constraints &constraints) {
  const Problem &problem = costs.problem;
  Search search(costs, constraints);
  std::vector<Mesh> meshes = search.meshes();
  std::vector<Outcome> best = search.best(meshes, kShown);
  if (best.empty())
    refuse(costs, constraints, /*searches=*/true, search.closest(meshes));
  PlanReport planReport(costs, best.front());
  auto add = [&](const Outcome &loser) {
    if (std::ranges::none_of(planReport.entries, [&](const Entry &entry) {
          return entry.layout.mesh == loser.layout.mesh;
        }))
      planReport.entries.push_back(
          {loser, optionsOf(problem, loser.layout), whyItLost(problem, loser, best.front())});
  };
  std::ranges::for_each(best, add);

  // People ask what one device would do, and what all would.
  if (meshes.front() == Mesh())
    add(search.evaluate(search.layoutsOf(Mesh()).front()));
  int devices = problem.hardware.size(), used = best.front().layout.mesh.ranks();
  std::erase_if(meshes, [&](const Mesh &mesh) { return mesh.ranks() < devices; });
  if (used < devices) {
    std::vector<Outcome> onAll = search.best(meshes, 1);
    std::ranges::for_each(onAll, add);
    std::string how = onAll.empty() ? "" : compare(onAll[0], best.front());
    planReport.notes.insert(
        planReport.notes.begin(),
        onAll.empty() ? cat("it uses ", used, " of the ", devices, " devices; no plan on all fits")
        : how == "as fast"
            ? cat("fewer devices are as fast: ", used, " of the ", devices, " are enough")
            : cat("fewer devices are faster: it uses ", used, ", and the best plan on all ",
                  devices, " takes ", how));
  }
  offerWholeGroups(planReport, search, problem);
  return planReport;
}

PlanReport PlanReport::forMesh(CostModel &costs, const Constraints &constraints, bool mustFit) {
  Search search(costs, constraints);
  Outcome outcome = search.byCapacity(constraints.mesh);
  if (mustFit && !outcome.memory.fits())
    refuse(costs, constraints, /*searches=*/false, outcome);
  PlanReport planReport(costs, outcome);
  offerWholeGroups(planReport, search, costs.problem);
  return planReport;
}

void PlanReport::compareWith(CostModel &other, const std::string &name) {
  Layout layout = entries.front().layout;
  layout.work = std::min(layout.work, static_cast<int>(other.problem.works.size()) - 1);
  Outcome outcome = Search(other, {}).evaluate(layout);
  entries.insert(entries.begin() + 1, {outcome, optionsOf(other.problem, layout),
                                       name + ": " + compare(outcome, entries.front())});
}

std::vector<std::string> PlanReport::summarize() const {
  const auto &[layout, use, times] = static_cast<const Outcome &>(entries.front());
  if (workload.generate == 0 || !use.fits())
    return {};
  bool needsFlag = ceilDiv(use.mostRequests, layout.mesh[MeshAxis::Dp]) > kDefaultBatch;
  return {cat("fits: the cache of ", use.mostRequests, " request(s) of ",
              workload.prompt + workload.generate, " tokens, or of ", workload.batch, " of up to ",
              use.longestContext, " tokens",
              needsFlag ? cat(". To run more than ", kDefaultBatch, " at once",
                              layout.mesh[MeshAxis::Dp] > 1 ? " on each replica" : "",
                              ", set --max-batch")
                        : ""),
          cat("speed: the first token in ", formatSeconds(times.firstToken), ", then ",
              formatNumber(1 / times.perToken), " tokens/s for each of ", workload.batch,
              " request(s)")};
}

std::vector<TableRow> PlanReport::toRows() const {
  std::vector<TableRow> rows{{"options", "first token", "per token", "tokens/s", "memory",
                              "context", "requests", "verdict"}};
  for (const Entry &entry : entries) {
    auto figure = [&](const std::string &text, bool decodes) {
      return decodes && workload.generate == 0 ? "-" : text;
    };
    rows.push_back({entry.options, formatSeconds(entry.times.firstToken),
                    figure(formatSeconds(entry.times.perToken), true),
                    figure(formatNumber(entry.times.throughput), true),
                    cat(std::lround(100 * entry.memory.peak.load()), "%"),
                    figure(cat(entry.memory.longestContext), true),
                    figure(cat(entry.memory.mostRequests), true),
                    entry.reason.empty() ? "chosen" : entry.reason});
  }
  return rows;
}

std::string PlanReport::toText() const {
  std::string text = cat("hardware: ", hardware, "\nworkload: ", describe(workload),
                         "\nchosen: ", entries.front().options, "\n");
  for (const std::string &line : summarize())
    text += line + "\n";
  for (const std::string &note : notes)
    text += note + "\n";
  return text + "\n" + alignColumns(toRows());
}

std::string PlanReport::toJson() const {
  nlohmann::ordered_json json = {
      {"version", kChoiceVersion},
      {"hardware", hardware},
      {"workload",
       {{"prompt", workload.prompt},
        {"generate", workload.generate},
        {"batch", workload.batch},
        {"objective", workload.objective == Objective::Latency ? "latency" : "throughput"}}},
      {"notes", notes}};
  if (!refusal.empty())
    json["refusal"] = refusal;
  for (const Entry &entry : entries)
    json["plans"].push_back(jsonOf(entry));
  for (const RankMemory &rank : memory)
    json["ranks"].push_back({{"device", rank.device},
                             {"weight_bytes", std::llround(rank.weights)},
                             {"cache_bytes", std::llround(rank.cache)},
                             {"arena_bytes", std::llround(rank.arena)},
                             {"reserve_bytes", std::llround(rank.reserve)},
                             {"capacity_bytes", std::llround(rank.capacity)}});
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

} // namespace kerf
