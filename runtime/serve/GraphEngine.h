// This process's ranks of a graph, each on a thread of its own. They run one set of inputs at a
// time.
#pragma once

#include "serve/GraphRank.h"
#include "serve/Tensors.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace kerf::runtime {

class GraphEngine {
public:
  /// Returns once the ranks are ready.
  explicit GraphEngine(const EngineOptions &options);
  ~GraphEngine();

  std::vector<HostTensor> run(std::vector<HostTensor> inputs);
  /// For a process without rank 0: works until that stops, and throws if this rank failed.
  void serve();

  const Manifest &manifest() const { return local.model->bundle.manifest(); }
  int rank() const { return local.processGroups[0]->rank; }
  std::string device;

private:
  /// Runs `job` on each rank's thread, and throws the first error.
  void onEachRank(const std::function<void(size_t index)> &job);
  void work(size_t index);
  /// Any error of `work` but a refusal ends all ranks.
  template <typename Work>
  auto orAbandon(size_t index, const Work &work);
  /// The inputs of each replica that gets some.
  std::vector<Tensors> shareOut(Tensors inputs) const;
  Tensors lead(const std::vector<Tensors> &shares);
  /// Takes its inputs from rank 0 and runs them. False if that has stopped.
  bool follow(size_t index);
  void stop();

  LocalRanks local;
  std::vector<std::unique_ptr<GraphRank>> ranks;
  std::vector<std::thread> threads;
  std::mutex running;
  std::optional<Error> failure;

  std::mutex mutex;
  std::condition_variable changed;
  /// Null tells the threads to end.
  const std::function<void(size_t)> *job = nullptr;
  int64_t jobsStarted = 0;
  size_t busy = 0;
  std::vector<std::exception_ptr> errors;
};

} // namespace kerf::runtime
