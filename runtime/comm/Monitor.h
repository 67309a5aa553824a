// Tells every process when one fails or dies, which MPI cannot. Each keeps a TCP connection to a
// hub in rank 0's process; the system closes it when a process ends, however that happens.
#pragma once

#include "comm/ControlSocket.h"
#include "hal/ProcessGroup.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace kerf::runtime {

class Monitor {
public:
  /// All ranks call it together.
  explicit Monitor(ProcessGroup &world);
  ~Monitor();

  /// As ProcessGroup's methods.
  void abandon(const Error &error);
  void checkAbandoned();
  std::vector<int> findStalled();

  bool hasFailed() const { return failed; }

private:
  class Hub;

  void dial(const ProcessGroup &world, const std::string &invitation);
  void watch();
  void hear(const ControlSocket::Message &message);
  void note(const Error &error);

  int rank;
  std::shared_ptr<RankState> state;
  std::unique_ptr<Hub> hub;
  std::optional<ControlSocket> line;
  /// A message on the second wakes the thread, to end it.
  std::pair<ControlSocket, ControlSocket> bell = ControlSocket::createPair();
  std::thread watcher;
  bool hubHasLeft = false;

  std::atomic<bool> failed = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Error> failure;
  std::optional<std::vector<int>> stalled;
};

} // namespace kerf::runtime
