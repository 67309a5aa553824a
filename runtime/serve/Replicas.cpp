#include "serve/Replicas.h"

#include <numeric>
#include <utility>

namespace kerf::runtime {

Replicas::Replicas(Rank &rank, ProcessGroup &group, bool usesOne)
    : rank(rank), group(group), usable(usesOne ? 1 : rank.mesh[MeshAxis::Dp]),
      steps(rank.mesh[MeshAxis::Dp]) {
  schedulers.reserve(steps.size());
  for (StepWords &words : steps) {
    schedulers.emplace_back(rank.limits);
    words.reserve(rank.limits.step.words());
  }
}

void Replicas::add(std::vector<std::shared_ptr<Request>> requests) {
  std::vector<size_t> order(requests.size()), chosen(requests.size());
  std::iota(order.begin(), order.end(), 0);
  auto loadOf = [&](size_t index) { return Scheduler::loadOf(*requests[index]); };
  std::ranges::sort(order, {}, [&](size_t index) { return std::pair(-loadOf(index), index); });
  std::vector<int64_t> loads(usable);
  std::ranges::transform(std::span(schedulers).first(usable), loads.begin(), &Scheduler::load);
  for (size_t index : order) {
    chosen[index] = std::ranges::min_element(loads) - loads.begin();
    loads[chosen[index]] += loadOf(index);
  }
  for (size_t index = 0; index < requests.size(); ++index)
    schedulers[chosen[index]].add(std::move(requests[index]));
}

bool Replicas::idle() const { return std::ranges::all_of(schedulers, &Scheduler::idle); }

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
  for (Scheduler &scheduler : schedulers) {
    if (sampler != 0)
      group.take(sampler, results);
    std::span<const int32_t> words = sampler == 0 ? rank.runner->results() : results;
    if (int32_t rows = words[0], outputs = words[1]; rows > 0)
      scheduler.complete(words.subspan(2, outputs), std::as_bytes(words.subspan(2 + outputs)));
    sampler += each;
  }
  --underWay;
}

void Replicas::advance() {
  if ((!start() && underWay > 0) || underWay == rank.limits.depth)
    complete();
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
