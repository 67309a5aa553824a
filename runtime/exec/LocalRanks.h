// The ranks that this process runs, and what they share.
#pragma once

#include "exec/Options.h"
#include "format/Bundle.h"
#include "weights/Weights.h"

namespace kerf::runtime {

struct Model {
  Model(const EngineOptions &options, ModelKind kind);

  /// Of a packed bundle, it opens only that rank's file.
  std::shared_ptr<const WeightSource> weightsOf(int rank) const;

  Bundle bundle;
  /// Null if each rank has a file of its own.
  std::shared_ptr<const WeightSource> weights;
};

struct LocalRanks {
  /// One under MPI, else all.
  LocalRanks(const EngineOptions &options, ModelKind kind);

  int threadsOf(size_t index) const {
    auto count = static_cast<int>(processGroups.size());
    return threads / count + (static_cast<int>(index) < threads % count);
  }

  std::unique_ptr<Model> model;
  std::vector<std::unique_ptr<ProcessGroup>> processGroups;
  /// Compute threads, over all of them.
  int threads = 1;
  /// How long one waits for another in a step.
  double timeoutSeconds = 0;
};

/// All ranks call it. Refuses if a rank has no room for its weights and arenas.
std::unique_ptr<Device> startDevice(Target target, const EngineOptions &options,
                                    ProcessGroup &group, int threads, int64_t weightBytes,
                                    int64_t arenaBytes = 0);

/// As `together`, for long work that checks the process group now and then: a failure ends it on
/// all ranks.
void untilOneFails(ProcessGroup &group, const std::function<void()> &work);

/// Tells the process group of the exception that is being handled. Returns the first failure of any
/// rank, since the others' are only its consequences.
Error abandon(ProcessGroup &group);

} // namespace kerf::runtime
