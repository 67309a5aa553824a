#include "cpu/Background.h"

namespace kerf::runtime {

Background::~Background() {
  {
    std::scoped_lock lock(mutex);
    stopping = true;
  }
  changed.notify_all();
  if (thread.joinable())
    thread.join();
}

int64_t Background::add(std::function<void()> job) {
  if (!thread.joinable())
    thread = std::thread(&Background::work, this);
  std::scoped_lock lock(mutex);
  group.state->isInBackground = true;
  jobs.push_back(std::move(job));
  changed.notify_all();
  return ++added;
}

void Background::await(int64_t number) {
  std::unique_lock lock(mutex);
  // The rank's core is idle now, so the job may spin on it.
  group.state->isInBackground = false;
  changed.wait(lock, [&] { return done >= number || failure; });
  group.state->isInBackground = done < added;
  if (failure)
    throw Error(*failure);
}

void Background::work() {
  std::unique_lock lock(mutex);
  while (!failure) {
    changed.wait(lock, [&] { return stopping || !jobs.empty(); });
    if (stopping)
      return;
    std::function<void()> job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    std::optional<Error> error;
    try {
      job();
    } catch (const std::exception &) {
      error = currentError();
    }
    lock.lock();
    failure = error;
    if (++done == added)
      group.state->isInBackground = false;
    changed.notify_all();
  }
}

} // namespace kerf::runtime
