// Rank 0's decisions for one replica: which tokens go into each step, and which pages they use.
#pragma once

#include "hal/Step.h"
#include "serve/Adjustments.h"
#include "serve/Request.h"
#include "support/Numbers.h"

#include <array>
#include <list>
#include <memory>

namespace kerf::runtime {

struct SchedulerLimits {
  StepLimits step;
  int32_t maxContext = 0;
  /// Not counting the scratch pages. With no slots, requests need none.
  PerPool pages{};
  /// The widest of the layers that use the second pool; 0 if none does.
  int32_t window = 0;
  /// What the pages hold, over all requests.
  int64_t cachedTokens = 0;
  int32_t vocabSize = 0;
  std::vector<int32_t> eosTokens;
  bool keepLogits = false;
  /// Ascending. A decode step is padded to the next of these sizes, if there is one.
  std::vector<int32_t> batchSizes;
  /// As in the manifest.
  std::vector<int32_t> restartLengths;
  /// The steps that may be under way at once: one for each stage.
  int depth = 1;
  /// Whether `maxContext` is all that the cache has room for.
  bool cacheLimitsContext = false;

  /// The pages of the second pool with which a request can always go on.
  int64_t windowPages() const {
    return window ? std::min(step.requestPages, ceilDiv(window, step.pageTokens) + 1) : 0;
  }
};

/// Checks a request. Throws an Error that says what would work.
std::shared_ptr<Request> makeRequest(RequestOptions options, const SchedulerLimits &limits);

/// Requests start in the order of their arrival, and take pages as they grow. When there are none,
/// the youngest is preempted, and recomputed later; so the oldest always goes on. One
/// thread makes all calls.
class Scheduler {
public:
  explicit Scheduler(SchedulerLimits limits);

  void add(std::shared_ptr<Request> request);
  bool idle() const { return waiting.empty() && running.empty(); }
  /// The tokens that its requests have or ask for.
  int64_t load() const { return openTokens; }
  static int64_t loadOf(const Request &request) {
    return std::ssize(request.options.prompt) + request.options.maxNewTokens;
  }

  /// Writes the next step. False if it has no rows, in which case it needs no completing.
  bool plan(StepWords &words);
  /// Ends the oldest step under way, with a token and perhaps a row of f32 logits for each output.
  void complete(std::span<const int32_t> sampled, std::span<const std::byte> logits = {});

  /// Ends every request: as failed if there is an error, else as cancelled.
  void finishAll(const std::optional<Error> &error);

private:
  /// Pages that were given back come first, so that those in use stay few and warm.
  struct Pool {
    int64_t size = 0, touched = 0;
    std::vector<int32_t> returned;

    int64_t free() const { return size - touched + std::ssize(returned); }
    int32_t take();
  };

  struct Entry {
    /// Null once it has ended, while steps with its tokens are still under way.
    std::shared_ptr<Request> request;
    std::array<std::vector<int32_t>, 2> pages;
    int32_t stateSlot = kScratchPage;
    /// The leading pages of the second pool, which it has given back.
    int64_t passed = 0;
    /// Tokens that are in the cache, or on their way.
    int32_t fed = 0;
    /// Tokens that had been in it when it was last emptied, and whose logits are thus known.
    int32_t fedBefore = 0;
    int stepsUnderWay = 0;
    bool isWaiting = true;
    Adjustments adjustments;

    int32_t unfed() const {
      return request ? static_cast<int32_t>(request->tokens().size()) - fed : 0;
    }
  };
  using Entries = std::list<Entry>;

  /// A request's place in a step.
  struct Part {
    Entries::iterator entry;
    int32_t firstOutput, outputs;
    bool isLast;
  };

  PerPool pagesFor(int64_t tokens) const;
  void dropCancelled();
  void admit();
  void makeRoom();
  int32_t extend(Entry &entry, int32_t end);
  int32_t shareOf(Entries::iterator entry, int32_t room);
  void addToStep(Entries::iterator entry, int32_t room, std::vector<Part> &parts);
  void advance(Entries::iterator entry, int32_t token);
  void releasePages(Entry &entry);
  void preempt(Entries::iterator entry);
  void retire(Entry &entry, Finish reason, std::optional<Error> error = std::nullopt);
  void dropRetired();

  SchedulerLimits limits;
  StepBuilder builder;
  std::array<Pool, 3> pools;
  Entries waiting, running;
  std::unordered_map<const Request *, Entries::iterator> entries;
  std::shared_ptr<Cancellations> cancellations = std::make_shared<Cancellations>();
  int64_t openTokens = 0;
  /// A ring of the steps under way.
  std::vector<std::vector<Part>> steps;
  size_t planned = 0, completed = 0;
};

} // namespace kerf::runtime
