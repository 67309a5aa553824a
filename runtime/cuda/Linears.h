// Sends each linear to cuBLASLt, or to the kernel that decodes a quantised matrix in registers.
#pragma once

#include "cuda/Gemm.h"

#include <optional>

namespace kerf::runtime::cuda {

class Linears {
public:
  explicit Linears(const Context &context)
      : context(context), gemm(context.experiments.timesGemms ? 8 : 1) {}

  /// Returns the scratch memory that it needs.
  int64_t prepare(const Linear &kernel, int64_t rows);
  /// Times both ways on the largest quantised linear, and returns the most rows at which to decode
  /// in registers was faster. It overwrites that linear's result. Nothing if all are too small.
  std::optional<int64_t> measureFewRows();
  void setFewRows(int64_t rows) { fewRows = rows; }

  /// Under the experiment time-gemms, returns which of cuBLASLt's algorithms was the fastest for
  /// each shape, with one row and with the most. It overwrites the linears' results.
  std::string timeAlgorithms();
  /// From those of all ranks.
  void setAlgorithms(const std::vector<std::string> &all);

  void launch(const Linear &kernel, const StepView &step);
  /// Under the experiment prefetch-weights, keeps the memory busy until the next linear starts.
  void expect(const Matrix &weight);

private:
  void launchInSlabs(const Linear &kernel, int64_t rows);

  const Context &context;
  Gemm gemm;
  std::optional<int64_t> fewRows;
  Linear largest{};
  int64_t rowsOfLargest = 0, lastRows = 0;
  const std::byte *expected = nullptr;
  /// The linears of each shape to time.
  std::map<Gemm::Key, std::vector<Linear>> alike;
};

} // namespace kerf::runtime::cuda
