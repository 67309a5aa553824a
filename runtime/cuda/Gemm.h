// Linears, through cuBLASLt.
#pragma once

#include "cuda/Launch.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <vector>

namespace kerf::runtime::cuda {

class Gemm {
public:
  /// The rows, and all else that the choice of an algorithm depends on.
  using Key = std::array<int64_t, 10>;
  static Key keyOf(const Linear &kernel, int64_t rows);

  /// It asks cuBLASLt's heuristic for so many algorithms, and takes the first unless told
  /// otherwise.
  explicit Gemm(int candidates);

  size_t countAlgorithms(const Linear &kernel, int64_t rows) {
    return planFor(kernel, rows).algorithms.size();
  }
  /// Does nothing for a shape that it has not met.
  void choose(const Key &key, size_t index);

  void launch(const Linear &kernel, int64_t rows, cudaStream_t stream);

private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout weight, in, out;
    std::vector<cublasLtMatmulHeuristicResult_t> algorithms;
    size_t chosen = 0;
  };

  Plan makePlan(const Linear &kernel, int64_t rows) const;
  const Plan &planFor(const Linear &kernel, int64_t rows);

  int candidates;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  DeviceMemory workspace;
  /// Layers of one shape share a plan.
  std::map<Key, Plan> plans;
};

} // namespace kerf::runtime::cuda
