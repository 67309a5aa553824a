// A thread that runs a rank's detached collectives, in order, beside its kernels.
#pragma once

#include "hal/ProcessGroup.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

namespace kerf::runtime {

class Background {
public:
  explicit Background(ProcessGroup &group) : group(group) {}
  Background(const Background &) = delete;
  Background &operator=(const Background &) = delete;
  ~Background();

  /// Returns the job's number, from 1 on.
  int64_t add(std::function<void()> job);
  /// Waits for the jobs up to that one. Once one has thrown, none runs and this throws.
  void await(int64_t number);

private:
  void work();

  ProcessGroup &group;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  int64_t added = 0, done = 0;
  bool stopping = false;
  std::optional<Error> failure;
  /// It starts with the first job.
  std::thread thread;
};

} // namespace kerf::runtime
