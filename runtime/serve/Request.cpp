#include "serve/Request.h"

#include "support/Numbers.h"

#include <algorithm>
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

void Desk::ring() {
  std::scoped_lock lock(mutex);
  hasNews = true;
  changed.notify_all();
}

Request::Request(RequestOptions given, int32_t limit, int32_t vocabSize)
    : options(std::move(given)), limit(limit), vocabSize(vocabSize), sequence(options.prompt) {
  sequence.reserve(sequence.size() + limit);
  size_t scored = limit + (options.scoreFrom ? sequence.size() - options.scoreFrom : 0);
  logprobs.reserve(options.logprobs ? scored * (1 + options.topLogprobs) : 0);
}

Request::State Request::wait(size_t count, double timeout) {
  constexpr double kForever = 1e9;
  std::unique_lock lock(mutex);
  changed.wait_for(lock, Seconds(timeout >= 0 ? std::min(timeout, kForever) : kForever), [&] {
    if (has(count))
      return true;
    awaited = std::min(awaited, count);
    return false;
  });
  return state;
}

void Request::watch(size_t count, std::shared_ptr<Watcher> watcher, uint64_t tag) {
  std::scoped_lock lock(mutex);
  watches.push_back({count, std::move(watcher), tag});
  announce();
}

void Request::announce() {
  if (has(awaited)) {
    awaited = SIZE_MAX;
    changed.notify_all();
  }
  std::erase_if(watches, [&](const Watch &watch) {
    if (has(watch.count))
      watch.watcher->post(watch.tag);
    return has(watch.count);
  });
}

void Request::allow(std::span<const uint32_t> words) {
  if (!options.constrained)
    fail(ErrorCode::InvalidArgument, "only a constrained request takes masks");
  if (std::ssize(words) != ceilDiv(vocabSize, 32))
    fail(ErrorCode::InvalidArgument, "a mask for ", vocabSize, " tokens has ",
         ceilDiv(vocabSize, 32), " words, not ", words.size());
  if (std::ranges::all_of(words.first(words.size() - 1), std::logical_not()) &&
      words.back() << (32 * words.size() - vocabSize) == 0)
    fail(ErrorCode::InvalidArgument, "the mask allows no token");
  {
    std::scoped_lock lock(mutex);
    if (!lacksMask())
      fail(ErrorCode::InvalidArgument, "token ", generated(), " has its mask already");
    allowed.assign(words.begin(), words.end());
    ++masks;
  }
  if (desk)
    desk->ring();
}

void Request::cancel() {
  {
    std::scoped_lock lock(mutex);
    if (cancelled.exchange(true) || !cancellations)
      return;
    cancellations->add(this);
  }
  if (desk)
    desk->ring();
}

void Request::reportCancellationTo(std::shared_ptr<Cancellations> list) {
  std::scoped_lock lock(mutex);
  cancellations = std::move(list);
  if (cancelled)
    cancellations->add(this);
}

void Request::setCachedTokens(int32_t count) {
  std::scoped_lock lock(mutex);
  state.cachedTokens = count;
}

void Request::addLogprobs(std::span<const Logprob> row) {
  logprobs.insert(logprobs.end(), row.begin(), row.begin() + 1 + options.topLogprobs);
}

void Request::append(int32_t token, bool isLast) {
  std::scoped_lock lock(mutex);
  sequence.push_back(token);
  state.lastTokenSeconds = Seconds(std::chrono::steady_clock::now() - submitted).count();
  if (generated() == 1)
    state.firstTokenSeconds = state.lastTokenSeconds;
  if (!isLast)
    publish();
}

void Request::publish() {
  state.generated = tokens().subspan(options.prompt.size());
  state.logprobs = logprobs;
  announce();
}

void Request::finish(Finish reason, std::optional<Error> error) {
  std::scoped_lock lock(mutex);
  if (desk)
    --desk->open;
  cancellations.reset();
  state.finish = reason;
  state.error = std::move(error);
  state.logits = logits;
  publish();
}

} // namespace kerf::runtime
