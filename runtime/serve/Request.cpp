#include "serve/Request.h"

#include <utility>

namespace kerf::runtime {

using Seconds = std::chrono::duration<double>;

void Cancellations::add(const Request *request) {
  std::scoped_lock lock(mutex);
  requests.push_back(request);
}

std::vector<const Request *> Cancellations::take() {
  std::scoped_lock lock(mutex);
  return std::exchange(requests, {});
}

Request::Request(RequestOptions given, int32_t limit)
    : options(std::move(given)), limit(limit), sequence(options.prompt) {
  sequence.reserve(sequence.size() + limit);
}

Request::State Request::wait(size_t count, double timeout) {
  constexpr double kForever = 1e9;
  std::unique_lock lock(mutex);
  changed.wait_for(lock, Seconds(timeout >= 0 ? std::min(timeout, kForever) : kForever), [&] {
    if (state.finish != Finish::Running || state.generated.size() >= count)
      return true;
    awaited = std::min(awaited, count);
    return false;
  });
  return state;
}

void Request::cancel() {
  std::scoped_lock lock(mutex);
  if (!cancelled.exchange(true) && cancellations)
    cancellations->add(this);
}

void Request::reportCancellationTo(std::shared_ptr<Cancellations> list) {
  std::scoped_lock lock(mutex);
  cancellations = std::move(list);
  if (cancelled)
    cancellations->add(this);
}

void Request::append(int32_t token) {
  std::scoped_lock lock(mutex);
  sequence.push_back(token);
  state.generated = tokens().subspan(options.prompt.size());
  state.lastTokenSeconds = Seconds(std::chrono::steady_clock::now() - submitted).count();
  if (state.generated.size() == 1)
    state.firstTokenSeconds = state.lastTokenSeconds;
  if (state.generated.size() >= awaited) {
    awaited = SIZE_MAX;
    changed.notify_all();
  }
}

void Request::finish(Finish reason, std::optional<Error> error) {
  std::scoped_lock lock(mutex);
  if (openRequests)
    --*openRequests;
  cancellations.reset();
  state.finish = reason;
  state.error = std::move(error);
  state.logits = logits;
  changed.notify_all();
}

} // namespace kerf::runtime
