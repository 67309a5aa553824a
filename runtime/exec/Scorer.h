// Log-probabilities of a step's outputs. In a greedy step each rank sums up its own part of the
// vocabulary, so that the logits need not be gathered.
#pragma once

#include "exec/Executor.h"

namespace kerf::runtime {

class Scorer {
public:
  /// `sample` is that of the program's logits, and `ranks` the size of tp.
  Scorer(const BoundProgram &program, const Sample &sample, int64_t outputs, int ranks,
         Device &device);

  /// Loads its kernels, with no collective.
  void warmUp(const StepView &step);
  /// For a greedy step to run among its own work.
  const Score &ofOwnPart() const { return part; }
  /// After the step's own work. All ranks call it in a greedy step, and else the one that samples.
  void launch(const StepView &step, Steps steps, Executor &executor);
  /// On the rank that samples: appends the Logprobs of each output, as words.
  void collect(std::span<const Sampling> outputs, std::span<const int32_t> picked,
               ProcessGroup::Words &to);

private:
  Device &device;
  Score whole, part;
  std::byte *gathered;
  /// Whether the last step's sums are in `gathered`.
  bool hasParts = false;
  std::vector<int64_t> counts;
  std::vector<float> sums;
  std::vector<Logprob> candidates;
};

} // namespace kerf::runtime
