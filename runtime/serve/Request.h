// A request, shared between the thread that runs it and those that wait for it.
#pragma once

#include "exec/Options.h"
#include "hal/Step.h"
#include "serve/Watcher.h"
#include "support/Error.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

namespace kerf::runtime {

/// The values are those of kerf_finish.
enum class Finish : uint8_t { Running, Eos, Length, Context, Cancelled, Failed, Stop };

class Request;

/// Tells a scheduler of cancelled requests, so that no step has to look at all that wait.
class Cancellations {
public:
  void add(const Request *request);
  /// The requests may be gone by now, so these serve only as keys.
  std::vector<const Request *> take();

private:
  std::mutex mutex;
  std::vector<const Request *> requests;
};

/// What an engine shares with its requests, which may outlive it.
struct Desk {
  /// The requests that have not finished.
  std::atomic<int64_t> open = 0;
  std::mutex mutex;
  std::condition_variable changed;
  /// Whether something has happened that may let a request go on.
  bool hasNews = false;

  void ring();
};

class Request {
public:
  struct State {
    Finish finish = Finish::Running;
    std::span<const int32_t> generated;
    std::span<const float> logits;
    double firstTokenSeconds = 0;
    double lastTokenSeconds = 0;
    std::span<const Logprob> logprobs;
    int32_t cachedTokens = 0;
    std::optional<Error> error;
  };

  /// It will generate at most `limit` tokens.
  Request(RequestOptions options, int32_t limit, int32_t vocabSize);

  /// Waits for `count` tokens or the end, but no longer than a `timeout` that is not negative.
  State wait(size_t count, double timeout);
  /// In place of waiting: posts `tag` once.
  void watch(size_t count, std::shared_ptr<Watcher> watcher, uint64_t tag);
  /// Gives the mask for the next token of a constrained request.
  void allow(std::span<const uint32_t> words);
  void cancel();

  // The rest is for the engine's thread.
  void reportCancellationTo(std::shared_ptr<Cancellations> list);
  void setCachedTokens(int32_t count);
  /// Waiters see it with the next token.
  void addLogprobs(std::span<const Logprob> row);
  /// Waiters see the last token only with the reason for the end.
  void append(int32_t token, bool isLast);
  void finish(Finish reason, std::optional<Error> error = std::nullopt);
  /// The prompt, then the generated tokens.
  std::span<const int32_t> tokens() const { return sequence; }
  int32_t generated() const {
    return static_cast<int32_t>(sequence.size() - options.prompt.size());
  }
  bool lacksMask() const { return options.constrained && masks == generated(); }
  /// Unless it lacks one. It is empty if the request is not constrained.
  std::span<const uint32_t> mask() const { return allowed; }

  const RequestOptions options;
  const int32_t limit, vocabSize;
  std::atomic<bool> cancelled = false;
  /// If present, `finish` takes 1 from its `open` before anyone sees the end.
  std::shared_ptr<Desk> desk;
  /// Waiters see it only after `finish`.
  std::vector<float> logits;

private:
  struct Watch {
    size_t count;
    std::shared_ptr<Watcher> watcher;
    uint64_t tag;
  };

  bool has(size_t count) const {
    return state.finish != Finish::Running || state.generated.size() >= count;
  }
  void publish();
  void announce();

  // Reserved in full, so that appending never moves what a waiter reads.
  std::vector<int32_t> sequence;
  std::vector<Logprob> logprobs;
  std::vector<uint32_t> allowed;
  /// How many it has been given.
  std::atomic<int32_t> masks = 0;
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::condition_variable changed;
  /// The fewest tokens that anyone waits for: waking a thread in vain would steal a core.
  size_t awaited = SIZE_MAX;
  std::vector<Watch> watches;
  State state;
  std::shared_ptr<Cancellations> cancellations;
};

} // namespace kerf::runtime
