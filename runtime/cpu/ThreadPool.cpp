#include "cpu/ThreadPool.h"

namespace kerf::runtime {

ThreadPool::ThreadPool(int threads, bool spins) : spins(spins) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping = true;
  started.advance();
  for (std::thread &worker : workers)
    worker.join();
}

void ThreadPool::run(int64_t count, const void *body, Call call) {
  taskCount = count;
  taskBody = body;
  taskCall = call;
  nextTask = 0;
  busy = size() - 1;
  uint64_t seen = finished.current();
  started.advance();
  drain(0);
  finished.wait(seen, spins);
}

void ThreadPool::drain(int thread) {
  for (int64_t index = nextTask++; index < taskCount; index = nextTask++)
    taskCall(taskBody, index, thread);
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;; ++seen) {
    started.wait(seen, spins);
    if (stopping)
      return;
    drain(thread);
    if (--busy == 0)
      finished.advance();
  }
}

} // namespace kerf::runtime
