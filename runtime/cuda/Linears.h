// Sends each linear to cuBLASLt, or to the kernel that decodes a quantised matrix in registers.
#pragma once

#include "cuda/Gemm.h"

#include <optional>

namespace kerf::runtime::cuda {

class Linears {
public:
  explicit Linears(const Context &context) : context(context) {}

  /// Returns the scratch memory that it needs.
  int64_t prepare(const Linear &kernel, int64_t rows);
  /// Times both ways on the largest quantised linear, and returns the most rows at which to decode
  /// in registers was faster. It overwrites that linear's result. Nothing if all are too small.
  std::optional<int64_t> measureFewRows();
  void setFewRows(int64_t rows) { fewRows = rows; }

  void launch(const Linear &kernel, const StepView &step);

private:
  void launchInSlabs(const Linear &kernel, int64_t rows);

  const Context &context;
  Gemm gemm;
  std::optional<int64_t> fewRows;
  Linear largest{};
  int64_t rowsOfLargest = 0;
};

} // namespace kerf::runtime::cuda
