// Rank 0's side of the steps. It works in rounds: a step for each replica, which may be empty.
#pragma once

#include "serve/Rank.h"

namespace kerf::runtime {

class Replicas {
public:
  /// A trace has one replica's steps, so with `usesOne` the others get no requests.
  Replicas(Rank &rank, ProcessGroup &group, bool usesOne);

  /// Assigns them, the longest first, each to the replica that has the least to do.
  void add(std::vector<std::shared_ptr<Request>> requests);
  bool idle() const;

  /// Starts a round if a stage is free for it, and else waits for the oldest.
  void advance();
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
  int underWay = 0;
  bool isResting = true;
};

} // namespace kerf::runtime
