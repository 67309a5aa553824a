#include "kerf/Planning/Stages.h"

#include "support/Error.h"

#include <algorithm>
#include <numeric>

namespace kerf {
namespace {

/// The assignments in which no stage's cost is above `limit` times its capacity.
struct Limits {
  /// The cost of all that comes before each layer, and then before the head, and of everything.
  std::vector<double> before;
  std::span<const double> capacities;
  double limit = 0;

  int64_t layers() const { return std::ssize(before) - 2; }
  double startOf(int64_t stage, int64_t layer) const { return stage == 0 ? 0 : before[layer]; }

  /// The furthest that a stage from `start` on may go, leaving a layer for each later one.
  int64_t reach(int64_t stage, int64_t start) const {
    double most = startOf(stage, start) + limit * capacities[stage];
    int64_t later = std::ssize(capacities) - 1 - stage;
    if (later == 0)
      return before.back() <= most ? layers() : start;
    return std::min(std::ranges::upper_bound(before, most) - before.begin() - 1, layers() - later);
  }

  bool canFinish(int64_t stage, int64_t start) const {
    for (; stage < std::ssize(capacities); ++stage) {
      int64_t end = reach(stage, start);
      if (end <= start)
        return false;
      start = end;
    }
    return true;
  }
};

} // namespace

std::vector<int64_t> assignLayers(std::span<const int64_t> costs,
                                  std::span<const double> capacities) {
  int64_t layers = std::ssize(costs) - 2, stages = std::ssize(capacities);
  std::vector<int64_t> assignment(stages);
  if (layers <= stages) {
    std::fill_n(assignment.rbegin(), layers, 1);
    return assignment;
  }
  Limits limits{std::vector<double>(costs.size()), capacities};
  std::inclusive_scan(costs.begin(), costs.end(), limits.before.begin(), std::plus(), 0.0);
  double low = 0, high = 2 * (limits.before.back() + 1) / std::ranges::min(capacities);
  for (int round = 0; round < 60; ++round) {
    limits.limit = (low + high) / 2;
    (limits.canFinish(0, 0) ? high : low) = limits.limit;
  }
  limits.limit = high;

  // Each stage takes its fair share of what is left, and more only if the others could not cope.
  for (int64_t stage = 0, start = 0; stage < stages; start += assignment[stage++]) {
    double from = limits.startOf(stage, start);
    double fair = (limits.before.back() - from) * capacities[stage] /
                  std::reduce(capacities.begin() + stage, capacities.end());
    int64_t end = start + 1, furthest = limits.reach(stage, start);
    while (end < furthest && (limits.before[end + 1] - from <= fair || stage + 1 == stages ||
                              !limits.canFinish(stage + 1, end)))
      ++end;
    assignment[stage] = end - start;
  }
  return assignment;
}

std::optional<std::string> checkStages(std::span<const int64_t> assignment, int64_t stages,
                                       int64_t layers) {
  if (assignment.empty())
    return std::nullopt;
  if (std::ssize(assignment) != stages)
    return cat("stages has ", assignment.size(),
               " numbers, and needs one for each stage of pp=", stages);
  if (std::ranges::any_of(assignment, [&](int64_t count) { return count < 0 || count > layers; }) ||
      std::reduce(assignment.begin(), assignment.end()) != layers)
    return cat("the stages must add up to the model's ", layers,
               " layers, and none may be negative");
  // After the last attention only the wanted rows are computed, which no stage could send.
  if (layers > 0 && assignment.back() == 0)
    return "the last stage needs at least one layer";
  return std::nullopt;
}

} // namespace kerf
