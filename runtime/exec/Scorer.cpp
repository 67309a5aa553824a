#include "exec/Scorer.h"

#include <bit>
#include <cmath>

namespace kerf::runtime {
namespace {

constexpr int64_t kStride = 48;
static_assert(kStride >= Score::kColumns);

} // namespace

Scorer::Scorer(const BoundProgram &program, const Sample &sample, int64_t outputs, int ranks,
               Device &device)
    : device(device), gathered(device.allocate(ranks * outputs * kStride * kWordBytes)),
      counts(ranks), sums(ranks * outputs * kStride) {
  View out{device.allocate(outputs * kStride * kWordBytes), kStride, Score::kColumns, DType::F32,
           true};
  // All of it is sent, though a kernel writes only the outputs that are scored.
  device.upload(out.data, sums.data(), outputs * kStride * kWordBytes);
  whole = {sample.logits, 0, sample.tokens, out};
  for (const Instruction &instruction : program.instructions)
    if (const auto *argmax = std::get_if<LocalArgmax>(std::get_if<Kernel>(&instruction.work)))
      part = {argmax->logits, argmax->firstToken, nullptr, out};
  candidates.reserve(static_cast<size_t>(ranks) * kMostLikeliest);
}

void Scorer::warmUp(const StepView &step) {
  for (const Score &kernel : {whole, part})
    if (kernel.logits && step.outputs > 0)
      device.launch(kernel, step);
}

void Scorer::launch(const StepView &step, Steps steps, Executor &executor) {
  hasParts = steps == Steps::Greedy && part.out;
  if (step.outputs == 0 || !(hasParts || whole.logits))
    return;
  NamedRange range(device, "score");
  std::ranges::fill(counts, step.outputs * kStride);
  if (hasParts)
    executor.along(MeshAxis::Tp).allGather(part.out.data, gathered, counts, DType::F32);
  else
    device.launch(whole, step);
}

void Scorer::collect(std::span<const Sampling> outputs, std::span<const int32_t> picked,
                     ProcessGroup::Words &to) {
  int64_t parts = hasParts ? std::ssize(counts) : 1, each = std::ssize(outputs) * kStride;
  device.download(sums.data(), hasParts ? gathered : whole.out.data, parts * each * kWordBytes);
  for (size_t row = 0; row < outputs.size(); ++row) {
    const Sampling &how = outputs[row];
    auto at = [&](int64_t rank, int64_t column) {
      return sums[rank * each + row * kStride + column];
    };
    Logprobs result{};
    if (how.likeliest >= 0 && picked[row] != kNotFinite) {
      float peak = -INFINITY, target = -INFINITY;
      candidates.clear();
      for (int64_t rank = 0; rank < parts; ++rank) {
        peak = std::max(peak, at(rank, Score::kPeak));
        target = std::max(target, at(rank, Score::kTarget));
        for (int64_t column = Score::kLikeliest;
             column < Score::kColumns && std::isfinite(at(rank, column)); column += 2)
          candidates.push_back({static_cast<int32_t>(at(rank, column + 1)), at(rank, column)});
      }
      double sum = 0;
      for (int64_t rank = 0; rank < parts; ++rank)
        sum += at(rank, Score::kSum) * std::exp(double{at(rank, Score::kPeak)} - peak);
      // A greedy step's pick is known only here, and is the highest.
      result[0] = {how.target < 0 ? picked[row] : how.target,
                   how.target < 0 && hasParts ? peak : target};
      std::ranges::sort(candidates, {},
                        [](Logprob one) { return std::pair(-one.logprob, one.token); });
      std::copy_n(candidates.begin(), std::min<int64_t>(how.likeliest, std::ssize(candidates)),
                  result.begin() + 1);
      for (Logprob &one : result)
        one.logprob = static_cast<float>(double{one.logprob} - peak - std::log(sum));
    }
    for (auto [token, logprob] : result)
      to.insert(to.end(), {token, std::bit_cast<int32_t>(logprob)});
  }
}

} // namespace kerf::runtime
