// Rank 0's decisions for one replica: which tokens go into each step.
#pragma once

#include "serve/Adjustments.h"
#include "serve/Cache.h"
#include "serve/Drafts.h"
#include "serve/Pacer.h"

#include <list>
#include <memory>

namespace kerf::runtime {

/// Requests start in the order of their arrival, and take pages as they grow. When there are none,
/// the youngest is preempted, and recomputed later; so the oldest always goes on. One
/// thread makes all calls.
class Scheduler {
public:
  /// Without a `draftModel`, any drafts come from the request's own tokens.
  explicit Scheduler(SchedulerLimits limits, DraftModel *draftModel = nullptr);

  void add(std::shared_ptr<Request> request);
  bool idle() const { return waiting.empty() && running.empty(); }
  /// The tokens that its requests have or ask for.
  int64_t load() const { return openTokens; }
  static int64_t loadOf(const Request &request) {
    return std::ssize(request.options.prompt) + request.options.maxNewTokens;
  }
  /// The tokens of a new request that it would not have to compute.
  int64_t cachedTokensOf(const Request &request);
  /// Whether a request got a token in the last step, and has no mask yet for the next.
  bool expectsMask() const;
  void addTo(Statistics &sums) const;

  /// Writes the next step. False if it has no rows, in which case it needs no completing.
  bool plan(StepWords &words);
  /// Ends the oldest step under way, which took `seconds`. `results` has a token for each output,
  /// and then what StepRunner::results says.
  void complete(std::span<const int32_t> results, double seconds = 0);

  /// Ends every request: as failed if there is an error, else as cancelled.
  void finishAll(const std::optional<Error> &error);

private:
  struct Entry {
    /// Null once it has ended, while steps with its tokens are still under way.
    std::shared_ptr<Request> request;
    Holding holding;
    /// Tokens that are in the cache, or on their way. Drafts count once they are accepted.
    int32_t fed = 0;
    /// The first position whose logits or scores are wanted, and have not been asked for.
    int32_t reportsFrom = INT32_MAX;
    /// The tokens after which a recurrent state is worth keeping: where another request parts from
    /// this one, and at the prompt's last whole page.
    std::array<int32_t, 2> snapshots{};
    int stepsUnderWay = 0;
    /// The number of completed steps when it got its last token.
    size_t advancedAt = 0;
    bool isWaiting = true, hasStarted = false;
    Adjustments adjustments;
    Drafts drafts;

    int32_t unfed() const {
      return request ? static_cast<int32_t>(request->tokens().size()) - fed : 0;
    }
    bool decodes() const { return unfed() == 1 && !request->lacksMask(); }
    /// The tokens that it may take from the cache.
    std::span<const int32_t> skippable() const;
  };
  using Entries = std::list<Entry>;

  /// A request's place in a step.
  struct Part {
    Entries::iterator entry;
    int32_t firstOutput, outputs;
    /// The position of its first output.
    int32_t position;
  };

  struct Step {
    std::vector<Part> parts;
    StepCounts counts;
    int32_t decodes = 0, promptRows = 0;
  };

  std::string scopeOf(const Request &request) const;
  void dropCancelled();
  void admit();
  bool waitsForAnother(const Entry &entry, int64_t cachedPages);
  void makeRoom();
  void draft(int64_t decodes, bool hasPrompts);
  int32_t mostDrafts(const Entry &entry) const;
  int32_t shareOf(Entries::iterator entry, int32_t room);
  void addToStep(Entries::iterator entry, int32_t room, Step &step);
  void sharePrompts(const Step &step);
  void completePart(const Part &part, const StepCounts &counts, std::span<const int32_t> results);
  void advance(Entries::iterator entry, int32_t token);
  void releasePages(Entry &entry);
  void preempt(Entries::iterator entry);
  void retire(Entry &entry, Finish reason, std::optional<Error> error = std::nullopt);
  void dropRetired();

  SchedulerLimits limits;
  DraftModel *draftModel;
  StepBuilder builder;
  Cache cache;
  Pacer pacer;
  Entries waiting, running;
  std::unordered_map<const Request *, Entries::iterator> entries;
  std::shared_ptr<Cancellations> cancellations = std::make_shared<Cancellations>();
  int64_t openTokens = 0;
  Statistics totals;
  /// A ring of the steps under way.
  std::vector<Step> steps;
  size_t planned = 0, completed = 0;
};

} // namespace kerf::runtime
