#include "serve/Replicas.h"

#include <numeric>
#include <utility>

namespace kerf::runtime {

Replicas::Replicas(Rank &rank, ProcessGroup &group, bool usesOne, DraftModel *draftModel)
    : rank(rank), group(group), usable(usesOne ? 1 : rank.mesh[MeshAxis::Dp]),
      steps(rank.mesh[MeshAxis::Dp]), starts(rank.limits.depth) {
  schedulers.reserve(steps.size());
  for (StepWords &words : steps) {
    schedulers.emplace_back(rank.limits, draftModel);
    words.reserve(rank.limits.step.words());
  }
}

void Replicas::add(std::vector<std::shared_ptr<Request>> requests) {
  std::vector<size_t> order(requests.size()), chosen(requests.size());
  std::iota(order.begin(), order.end(), 0);
  auto loadOf = [&](size_t index) { return Scheduler::loadOf(*requests[index]); };
  std::ranges::sort(order, {}, [&](size_t index) { return std::pair(-loadOf(index), index); });
  std::vector<int64_t> loads(usable), costs(usable);
  std::ranges::transform(std::span(schedulers).first(usable), loads.begin(), &Scheduler::load);
  for (size_t index : order) {
    for (size_t replica = 0; usable > 1 && replica < usable; ++replica)
      costs[replica] = loads[replica] - schedulers[replica].cachedTokensOf(*requests[index]);
    chosen[index] = std::ranges::min_element(costs) - costs.begin();
    loads[chosen[index]] += loadOf(index);
  }
  for (size_t index = 0; index < requests.size(); ++index)
    schedulers[chosen[index]].add(std::move(requests[index]));
}

bool Replicas::expectsMask() const {
  return std::ranges::any_of(schedulers, &Scheduler::expectsMask);
}

Statistics Replicas::statistics() const {
  Statistics sums;
  for (const Scheduler &scheduler : schedulers)
    scheduler.addTo(sums);
  return sums;
}

/// The first stage's ranks pass it on to the others.
void Replicas::tell(size_t replica, const StepWords &words) {
  int first = static_cast<int>(replica) * rank.mesh.stride(MeshAxis::Dp);
  for (int peer = std::max(first, 1); peer < first + rank.mesh.stride(MeshAxis::Pp); ++peer)
    group.post(peer, words);
}

bool Replicas::start() {
  bool hasRows = false;
  for (size_t replica = 0; replica < steps.size(); ++replica)
    hasRows |= schedulers[replica].plan(steps[replica]);
  if (!hasRows)
    return false;
  isResting = false;
  starts[(completed + underWay) % starts.size()] = std::chrono::steady_clock::now();
  appendReplicaCounts(steps);
  group.state->timeout = rank.timeoutSeconds;
  for (size_t replica = 0; replica < steps.size(); ++replica)
    tell(replica, steps[replica]);
  group.flush();
  rank.run(steps.front());
  ++underWay;
  return true;
}

void Replicas::complete() {
  int each = rank.mesh.stride(MeshAxis::Dp);
  int sampler = each - rank.mesh.stride(MeshAxis::Pp);
  auto start = starts[completed++ % starts.size()];
  for (Scheduler &scheduler : schedulers) {
    if (sampler != 0)
      group.take(sampler, results);
    std::span<const int32_t> words = sampler == 0 ? rank.runner->results() : results;
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (int32_t rows = words[0]; rows > 0)
      scheduler.complete(words.subspan(2), took.count());
    sampler += each;
  }
  --underWay;
}

bool Replicas::advance() {
  bool started = start();
  if (underWay == 0)
    return false;
  if (!started || underWay == rank.limits.depth)
    complete();
  return true;
}

void Replicas::rest() {
  if (std::exchange(isResting, true))
    return;
  for (size_t replica = 0; replica < steps.size(); ++replica)
    tell(replica, Rank::restMessage());
  rank.relay(Rank::restMessage());
}

void Replicas::stop() {
  while (underWay > 0)
    complete();
  for (size_t replica = 0; replica < steps.size(); ++replica)
    tell(replica, {});
  rank.relay({});
  rank.finish();
}

void Replicas::finishAll(const std::optional<Error> &error) {
  for (Scheduler &scheduler : schedulers)
    scheduler.finishAll(error);
}

} // namespace kerf::runtime
