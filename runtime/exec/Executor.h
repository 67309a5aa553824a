// Runs one rank's program on its device, a step at a time.
#pragma once

#include "exec/Exchange.h"

#include <map>

namespace kerf::runtime {

class Tracer;

class Executor {
public:
  /// With two copies of the program, each with arenas of its own, a long prefill runs as two
  /// halves.
  Executor(std::vector<BoundProgram> copies, const StepLimits &limits, const Mesh &mesh,
           ProcessGroup &group, Device &device);

  /// The widest window below `context`, or 0. The layers that have one get pages of their own.
  int32_t windowBelow(int32_t context) const;
  /// The bytes of one page or slot, over all layers.
  PerPool pageBytes(int32_t window) const;
  bool communicatesAlong(MeshAxis axis) const;
  /// Whether this is the rank that picks its replica's tokens.
  bool isSampler() const { return samples; }
  /// Null before the last stage.
  const View &logits() const { return microBatches.front().program.logits; }

  // Before the first step, in this order:
  void connect(MeshAxis axis, Communicator &ranks) { exchange.connect(axis, ranks); }
  /// For a program that was bound with its probes.
  void trace(Tracer &to) { tracer = &to; }
  void allocateCache(PerPool pages, int32_t window);
  /// Runs a short prefill on the scratch page, so that its kernels are loaded. All ranks call it.
  void warmUp(int32_t context);
  /// Captures a decode step for each of these batch sizes, where the device can. With `greedy`, it
  /// captures greedy steps apart: all stages must, since a send and its receive have to come from
  /// the same capture.
  void capture(std::span<const int32_t> batchSizes, bool greedy);
  /// Whether greedy steps pick their tokens without gathering the logits.
  bool hasGreedySteps() const { return static_cast<bool>(microBatches.front().program.candidates); }

  /// Runs a step to its end. It calls `relay` once, when the next stage needs to know of the step.
  void run(const StepWords &words, const std::function<void()> &relay);
  /// On the rank that samples, of the last step: its rows and outputs, a token for each output,
  /// and their logits if it keeps them.
  const ProcessGroup::Words &results() const { return outcome; }

private:
  struct MicroBatch {
    BoundProgram program;
    LocalStep step;
    Sample sample;
    size_t next = 0;
  };

  void select(const StepWords &words, bool splits);
  void issue();
  /// Runs to the micro-batch's end or, if another takes turns with it, past its next collective.
  void advance(MicroBatch &batch);
  void communicate(Collective &collective, MicroBatch &batch);
  void launch(const Kernel &kernel, const LocalStep &step);
  void relayOnce();
  void checkFault(const BoundProgram &program);
  void collect(const StepCounts &step);
  void collectTokens(const MicroBatch &batch, std::span<int32_t> tokens);

  StepLimits limits;
  ProcessGroup &group;
  Device &device;
  bool samples;
  bool servesOtherReplicas = false, hasGreedy = false;
  int32_t pooledWindow = 0;
  Tracer *tracer = nullptr;
  std::vector<MicroBatch> microBatches;
  /// Those of the current step.
  std::span<MicroBatch> active;
  Exchange exchange{device};
  const std::function<void()> *pendingRelay = nullptr;
  ProcessGroup::Words outcome;
  /// The kind of the current step.
  Steps steps = Steps::WithLogits;
  std::vector<float> hostCandidates;
  std::map<std::pair<int32_t, Steps>, std::function<void()>> captured;
};

} // namespace kerf::runtime
