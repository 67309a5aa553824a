// Runs one rank's program on its device, a step at a time.
#pragma once

#include "core/Binding.h"

#include <map>

namespace kerf::runtime {

class Tracer;

class Executor {
public:
  Executor(BoundProgram program, const StepLimits &limits, Team &team, Device &device);

  /// The bytes of one page of the KV cache, over all layers.
  int64_t pageBytes() const;
  bool communicates() const;
  int64_t vocabSize() const { return program.logits.width; }

  // Before the first step, in this order:
  void connect(Communicator &ranks) { communicator = &ranks; }
  /// For a program that was bound with its probes.
  void trace(Tracer &to) { tracer = &to; }
  void allocateCache(int64_t pages);
  /// Records a decode step for each of these batch sizes, where the device can.
  void record(std::span<const int32_t> batchSizes);

  /// Runs a step to its end. On rank 0, returns a token for each output.
  std::span<const int32_t> run(const StepWords &words);
  /// Appends the logits of `count` outputs of the last step, from `first` on.
  void appendLogits(int64_t first, int64_t count, std::vector<float> &to);

private:
  void issue(const StepView &step);
  void issue(const Collective &collective, const StepView &step);

  BoundProgram program;
  StepLimits limits;
  Team &team;
  Device &device;
  Communicator *communicator = nullptr;
  Tracer *tracer = nullptr;
  std::byte *stepCopy;
  Sample sample;
  std::vector<int32_t> sampled;
  std::vector<int64_t> counts;
  std::map<int32_t, std::function<void()>> recorded;
};

} // namespace kerf::runtime
