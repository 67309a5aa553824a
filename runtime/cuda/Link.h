// Communicators between GPUs.
#pragma once

#include "cuda/Launch.h"
#include "hal/ProcessGroup.h"

#include <array>

namespace kerf::runtime::cuda {

/// A GPU's communicators. All their work goes through one stream, in the order of the calls: that
/// of two communicators could otherwise start in different orders on two GPUs, and deadlock.
class Links {
public:
  explicit Links(cudaStream_t compute) : compute(compute) {
    std::ranges::generate(ends, createEvent);
  }
  virtual ~Links() = default;

  /// All of the process group's ranks call it.
  virtual Communicator &connect(ProcessGroup &group) = 0;

  /// The rank has begun to queue work. Captured collectives do not pass through a communicator, so
  /// the device says when to watch for failures.
  virtual void begin() {}
  /// Its wait for that work is over. Throws if the work was aborted, and so gave garbage.
  virtual void end(bool /*succeeded*/) {}

  /// As the device's.
  int64_t detach(const std::function<void()> &issue) {
    isDetaching = true;
    issue();
    isDetaching = false;
    return last;
  }
  /// An event that has been used again since is a later one, which is safe to wait for.
  void join(int64_t ticket) const { await(compute, ends[ticket % ends.size()].get()); }

  /// Orders what `work` puts into `stream` after the kernels so far, and before later ones.
  template <typename Work>
  void run(const Work &work) {
    record(ready, compute);
    await(stream.get(), ready.get());
    work();
    record(ends[++last % ends.size()], stream.get());
    if (!isDetaching)
      join(last);
  }

  const Stream stream = createStream();

private:
  cudaStream_t compute;
  Event ready = createEvent();
  std::array<Event, 64> ends;
  int64_t last = 0;
  bool isDetaching = false;
};

std::unique_ptr<Links> createNcclLinks(ProcessGroup &world, const Context &context, int gpu,
                                       double startSeconds);
/// For ranks that are threads and share a GPU, which NCCL refuses. They cannot be captured in a
/// CUDA graph.
std::unique_ptr<Links> createCopyLinks(const Context &context, int gpu);

} // namespace kerf::runtime::cuda
