// Runs one rank of a language model, a step at a time: its cache, its captured steps and sampling.
#pragma once

#include "exec/Scorer.h"

#include <map>

namespace kerf::runtime {

class StepRunner {
public:
  /// With two copies of the program, each with arenas of its own, a long prefill runs as two
  /// halves.
  StepRunner(std::vector<BoundProgram> copies, const StepLimits &limits, const Mesh &mesh,
             ProcessGroup &group, Executor &executor);

  /// The widest window below `context`, or 0. The layers that have one get pages of their own.
  int32_t windowBelow(int32_t context) const;
  /// The bytes of one page or slot, over all layers.
  PerPool pageBytes(int32_t window) const;
  const BoundProgram &program() const { return microBatches.front().program; }
  /// Whether this is the rank that picks its replica's tokens.
  bool isSampler() const { return samples; }
  /// Null before the last stage.
  const View &logits() const { return program().logits; }

  // Before the first step, in this order, once the executor is connected:
  void allocateCache(PerPool pages, int32_t window);
  /// Runs a short prefill on the scratch page, so that its kernels are loaded. All ranks call it.
  void warmUp(int32_t context);
  /// Captures a decode step for each of these batch sizes, where the device can. With `greedy`, it
  /// captures greedy steps apart: all stages must, since a send and its receive have to come from
  /// the same capture.
  void capture(std::span<const int32_t> batchSizes, bool greedy);
  /// Whether greedy steps pick their tokens without gathering the logits.
  bool hasGreedySteps() const { return static_cast<bool>(program().candidates); }

  /// Runs a step to its end. It calls `relay` once, when the next stage needs to know of the step.
  void run(const StepWords &words, const std::function<void()> &relay);
  /// On the rank that samples, of the last step: its rows and outputs, a token for each output,
  /// their Logprobs if it scores any, and their logits if it keeps them.
  const ProcessGroup::Words &results() const { return outcome; }

  /// Whether a step that scores gathers the logits, so that their sum does not depend on tp.
  bool scoresWhole = false;

private:
  struct MicroBatch {
    BoundProgram program;
    LocalStep step;
    Sample sample;
    Scorer scorer;
  };

  void select(const StepWords &words, bool splits);
  void copySlots(const StepView &step);
  void issue(bool scores);
  void relayOnce();
  void collect(const StepView &step);
  void collectTokens(const MicroBatch &batch, std::span<int32_t> tokens);

  StepLimits limits;
  Executor &executor;
  Device &device;
  bool samples;
  bool servesOtherReplicas = false, hasGreedy = false;
  std::vector<MicroBatch> microBatches;
  /// Each kernel's first slot, as a view.
  std::vector<View> slots;
  /// Those of the current step.
  std::span<MicroBatch> active;
  const std::function<void()> *pendingRelay = nullptr;
  ProcessGroup::Words outcome;
  /// The kind of the current step.
  Steps steps = Steps::WithLogits;
  std::vector<float> hostCandidates;
  std::map<std::pair<int32_t, Steps>, std::function<void()>> captured;
};

} // namespace kerf::runtime
