// The threads of one rank.
#pragma once

#include "support/Signal.h"

#include <algorithm>
#include <vector>

namespace kerf::runtime {

class ThreadPool {
public:
  /// The calling thread counts as one of `threads`.
  ThreadPool(int threads, bool spins);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers.size()) + 1; }

  /// Calls `body(index, thread)` for each index below `count`, without allocating. `body` must not
  /// throw.
  template <typename Body>
  void forEach(int64_t count, const Body &body) {
    if (workers.empty() || count < 2) {
      for (int64_t index = 0; index < count; ++index)
        body(index, 0);
      return;
    }
    run(count, &body, [](const void *erased, int64_t index, int thread) {
      (*static_cast<const Body *>(erased))(index, thread);
    });
  }

  /// Calls `body(row)`, in runs long enough to be worth handing to another thread.
  template <typename Body>
  void forEachRow(int64_t rows, int64_t width, const Body &body) {
    int64_t length = 1 + 16384 / (width + 1);
    forEach((rows + length - 1) / length, [&](int64_t part, int) {
      for (int64_t row = part * length; row < std::min(rows, (part + 1) * length); ++row)
        body(row);
    });
  }

private:
  using Call = void (*)(const void *, int64_t, int);

  void run(int64_t count, const void *body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  Signal started, finished;
  bool spins;
  bool stopping = false;
  int64_t taskCount = 0;
  const void *taskBody = nullptr;
  Call taskCall = nullptr;
  std::atomic<int64_t> nextTask = 0;
  std::atomic<int> busy = 0;
  std::vector<std::thread> workers;
};

} // namespace kerf::runtime
