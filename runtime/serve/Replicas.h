// Rank 0's side of the steps. It works in rounds: a step for each replica, which may be empty.
#pragma once

#include "serve/Rank.h"
#include "serve/Scheduler.h"

namespace kerf::runtime {

class Replicas {
public:
  /// A trace has one replica's steps, so with `usesOne` the others get no requests.
  Replicas(Rank &rank, ProcessGroup &group, bool usesOne, DraftModel *draftModel);

  /// Assigns them, the longest first, each to the replica that would have the least to do.
  void add(std::vector<std::shared_ptr<Request>> requests);
  bool expectsMask() const;
  Statistics statistics() const;

  /// Starts a round if a stage is free for it, and else waits for the oldest. False if there is
  /// nothing to do until a request has news.
  bool advance();
  /// Tells the ranks that no step is due, so that they wait without a timeout.
  void rest();
  /// Lets the rounds under way end, and then the ranks.
  void stop();
  void finishAll(const std::optional<Error> &error);

private:
  bool start();
  void complete();
  void tell(size_t replica, const StepWords &words);

  Rank &rank;
  ProcessGroup &group;
  std::vector<Scheduler> schedulers;
  size_t usable;
  std::vector<StepWords> steps;
  ProcessGroup::Words results;
  /// When each round under way began, as a ring.
  std::vector<std::chrono::steady_clock::time_point> starts;
  size_t completed = 0;
  int underWay = 0;
  bool isResting = true;
};

} // namespace kerf::runtime
