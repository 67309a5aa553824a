// Rank 0's decisions: which tokens go into each step, and which pages of the cache they use.
#pragma once

#include "core/Request.h"
#include "core/Step.h"

#include <deque>
#include <functional>
#include <memory>

namespace kerf::runtime {

struct SchedulerLimits {
  StepLimits step;
  int32_t maxContext = 0;
  /// Pages of the cache, not counting the scratch page that follows them.
  int32_t pages = 0;
  int32_t vocabSize = 0;
  std::vector<int32_t> eosTokens;
  bool keepLogits = false;
  /// Ascending. A decode step is padded to the next of these sizes, if there is one.
  std::vector<int32_t> batchSizes;
  /// As in the manifest.
  std::vector<int32_t> restartLengths;
};

/// Checks a request. Throws an Error that says what would work.
std::shared_ptr<Request> makeRequest(RequestOptions options, const SchedulerLimits &limits);

/// Requests start in the order of their arrival, each once the cache has room for all that it may
/// generate, so a running request never waits for a page. One thread makes all calls.
class Scheduler {
public:
  explicit Scheduler(SchedulerLimits limits);

  void add(std::shared_ptr<Request> request) { waiting.push_back(std::move(request)); }
  bool idle() const { return waiting.empty() && running.empty(); }

  /// Writes the next step. False if cancellations left nothing to do.
  bool plan(StepWords &words);

  /// Appends the logits of `count` outputs, from `first` on.
  using LogitReader = std::function<void(int64_t first, int64_t count, std::vector<float> &to)>;
  /// Takes the planned step's token for each output.
  void complete(std::span<const int32_t> sampled, const LogitReader &readLogits);

  /// Ends every request: as failed if there is an error, else as cancelled.
  void finishAll(const std::optional<Error> &error);

private:
  struct Running {
    std::shared_ptr<Request> request;
    std::vector<int32_t> pages;
    /// Tokens in the cache.
    int32_t fed = 0;
    /// Tokens that had been in it when it was last emptied, and whose logits are thus known.
    int32_t fedBefore = 0;
    // In the planned step:
    int32_t rows = 0, firstOutput = 0, outputs = 0;

    int32_t unfed() const { return static_cast<int32_t>(request->tokens().size()) - fed; }
  };

  void admit();
  void addToStep(Running &entry);
  void advance(Running &entry, std::span<const int32_t> sampled);
  void retire(Running &entry, Finish reason, std::optional<Error> error = std::nullopt);
  void dropRetired();

  SchedulerLimits limits;
  StepBuilder builder;
  std::deque<std::shared_ptr<Request>> waiting;
  std::vector<Running> running;
  /// A stack, so that pages in use stay few and warm.
  std::vector<int32_t> freePages;
};

} // namespace kerf::runtime
