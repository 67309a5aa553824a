// What a replica can run, which all its ranks have agreed on.
#pragma once

#include "hal/Step.h"
#include "support/Numbers.h"

namespace kerf::runtime {

struct SchedulerLimits {
  StepLimits step;
  int32_t maxContext = 0;
  /// Not counting the scratch pages. There are slots only if a layer has recurrent state.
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
  bool sharesPrefixes = false;
  /// With this many pages that only the prefix cache keeps, it gives up old ones for new.
  PerPool idlePages{INT64_MAX, INT64_MAX, INT64_MAX};
  bool timesChunks = false;
  /// Drafts fill a decode step up to this many rows, which cost little more than one. 0 for none.
  int32_t speculativeRows = 0;

  /// The pages of the second pool with which a request can always go on.
  int64_t windowPages() const {
    return window ? std::min(step.requestPages, ceilDiv(window, step.pageTokens) + 1) : 0;
  }
  bool hasSlots() const { return pages[kSlotPool] > 0; }
};

/// As kerf_engine_stats.
struct Statistics {
  int64_t waitingRequests = 0, runningRequests = 0, heldTokens = 0, keptTokens = 0;
  int64_t steps = 0, promptTokens = 0, cachedPromptTokens = 0, generatedTokens = 0, preemptions = 0;
  int64_t draftTokens = 0, acceptedDraftTokens = 0;
};

} // namespace kerf::runtime
