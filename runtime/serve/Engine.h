// This process's ranks, each on a thread of its own, and the queue of requests in front of rank 0.
#pragma once

#include "serve/Replicas.h"

#include <thread>

namespace kerf::runtime {

class Engine {
public:
  struct Info {
    int rank = 0;
    int ranks = 1;
    int threads = 1;
    std::string device;
    /// Of each replica.
    SchedulerLimits limits;
    int replicas = 1;
    int32_t maxRequests = 0;
  };

  /// Returns once the ranks are ready.
  explicit Engine(EngineOptions options);
  ~Engine();

  const Info &info() const { return facts; }

  /// Queues all of `batch`, or throws and queues none.
  std::vector<std::shared_ptr<Request>> submit(std::vector<RequestOptions> batch);

  /// Throws if a rank has failed.
  Statistics statistics();

  /// For a process without rank 0: waits until that stops, and throws if this rank failed.
  void serve();

private:
  void runRank(ProcessGroup &group, int threads);
  void lead(ProcessGroup &group, Rank &rank);
  bool takeRequests(ProcessGroup &group, Replicas &replicas, bool hasWork);
  void stop();

  EngineOptions options;
  LocalRanks local;
  Info facts;
  std::vector<std::thread> threads;

  std::unique_ptr<DraftModel> draftModel;
  std::shared_ptr<Desk> desk = std::make_shared<Desk>();
  std::mutex &mutex = desk->mutex;
  std::condition_variable &changed = desk->changed;
  Statistics latest;
  size_t readyRanks = 0, endedRanks = 0;
  bool stopping = false;
  std::optional<Error> failure;
  std::vector<std::shared_ptr<Request>> arrived;
};

} // namespace kerf::runtime
