// Communicators between GPUs. Each runs on a stream of its own, which events order with the
// kernels.
#pragma once

#include "core/Team.h"
#include "cuda/Launch.h"

namespace kerf::runtime::cuda {

class Link : public Communicator {
public:
  /// The rank has begun to queue work. Recorded collectives do not pass through the communicator,
  /// so the device says when to watch for failures.
  virtual void begin() {}
  /// It has queued all, and will now wait.
  virtual void issued() {}
  /// The wait is over. Throws if the work was aborted, in which case its results are garbage.
  virtual void end(bool /*succeeded*/) {}
};

// All ranks call these together.
std::unique_ptr<Link> createNcclLink(Team &team, const Context &context, int gpu,
                                     double timeoutSeconds);
/// For ranks that are threads and share a GPU, which NCCL refuses. It cannot be recorded.
std::unique_ptr<Link> createCopyLink(Team &team, const Context &context, int gpu);

/// Gives all threads of a team rank 0's object.
template <typename T>
std::shared_ptr<T> shareAmongThreads(Team &team, std::shared_ptr<T> mine) {
  void *address = nullptr;
  std::istringstream(team.exchange(cat(static_cast<const void *>(&mine))).front()) >> address;
  std::shared_ptr<T> first = *static_cast<const std::shared_ptr<T> *>(address);
  team.barrier();
  return first;
}

} // namespace kerf::runtime::cuda
