// One rank of a language model: it loads in step with the others, and then runs what it is told.
#pragma once

#include "exec/LocalRanks.h"
#include "exec/StepRunner.h"
#include "exec/Tracer.h"
#include "serve/Limits.h"

namespace kerf::runtime {

class Rank {
public:
  /// All ranks succeed, or all throw the same error.
  Rank(const LocalRanks &local, const EngineOptions &options, ProcessGroup &group, int threads);

  /// Between steps, it says that none is due. An empty message says to stop.
  static const StepWords &restMessage();

  /// For ranks other than 0: runs steps until it is told to stop.
  void follow();
  /// Also sends the step to the next stage, or its results to rank 0.
  void run(const StepWords &words);
  /// To the next stage, if there is one.
  void relay(const StepWords &words);
  /// All ranks call it after their last step.
  void finish();

  const Mesh mesh;
  const double timeoutSeconds;
  /// The same on all ranks.
  SchedulerLimits limits;

private:
  bool holdsOnAny(bool holds) const;
  void refuseUnreadTensors(const fb::Program &program) const;
  void capture();
  void load(const fb::Program &program, size_t copies, bool traced);
  void connect();
  void allocateCache(const EngineOptions &options, Target target);

  ProcessGroup &group;
  /// Along each axis. The device uses them, and the executor the device.
  std::vector<std::unique_ptr<ProcessGroup>> subgroups;
  // Kept only for a trace, whose probes read them.
  std::string stored;
  std::shared_ptr<const WeightSource> weights;

public:
  std::unique_ptr<Device> device;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<StepRunner> runner;

private:
  std::unique_ptr<Tracer> tracer;
};

} // namespace kerf::runtime
