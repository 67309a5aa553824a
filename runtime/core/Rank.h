// Brings up one rank: its device, weights, communicator and cache, in step with the others.
#pragma once

#include "core/Executor.h"
#include "core/LocalRanks.h"
#include "core/Scheduler.h"
#include "trace/Tracer.h"

namespace kerf::runtime {

class Rank {
public:
  /// All ranks succeed, or all throw the same error.
  Rank(const Model &model, const EngineOptions &options, Team &team, int threads);

  std::unique_ptr<Device> device;
  std::unique_ptr<Executor> executor;
  /// The same on all ranks.
  SchedulerLimits limits;

private:
  /// Kept only for a trace, whose probes point into it.
  std::string stored;
  std::unique_ptr<Tracer> tracer;
};

} // namespace kerf::runtime
