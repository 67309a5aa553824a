// A request, shared between the thread that runs it and those that wait for it.
#pragma once

#include "exec/Options.h"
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

class Request {
public:
  struct State {
    Finish finish = Finish::Running;
    std::span<const int32_t> generated;
    std::span<const float> logits;
    double firstTokenSeconds = 0;
    double lastTokenSeconds = 0;
    std::optional<Error> error;
  };

  /// It will generate at most `limit` tokens.
  Request(RequestOptions options, int32_t limit);

  /// Waits for `count` tokens or the end, but no longer than a `timeout` that is not negative.
  State wait(size_t count, double timeout);
  void cancel();

  // The rest is for the engine's thread.
  void reportCancellationTo(std::shared_ptr<Cancellations> list);
  void append(int32_t token);
  void finish(Finish reason, std::optional<Error> error = std::nullopt);
  /// The prompt, then the generated tokens.
  std::span<const int32_t> tokens() const { return sequence; }
  int32_t generated() const { return static_cast<int32_t>(state.generated.size()); }

  const RequestOptions options;
  const int32_t limit;
  std::atomic<bool> cancelled = false;
  /// If present, `finish` takes 1 from it before anyone sees the end.
  std::shared_ptr<std::atomic<int64_t>> openRequests;
  /// Waiters see it only after `finish`.
  std::vector<float> logits;

private:
  /// Reserved in full, so that appending never moves what a waiter reads.
  std::vector<int32_t> sequence;
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::condition_variable changed;
  /// The fewest tokens that anyone waits for: waking a thread in vain would steal a core.
  size_t awaited = SIZE_MAX;
  State state;
  std::shared_ptr<Cancellations> cancellations;
};

} // namespace kerf::runtime
