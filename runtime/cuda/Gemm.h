// Linears, through cuBLASLt.
#pragma once

#include "cuda/Launch.h"

#include <cublasLt.h>

#include <array>
#include <map>

namespace kerf::runtime::cuda {

class Gemm {
public:
  Gemm();

  void launch(const Linear &kernel, int64_t rows, cudaStream_t stream);

private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout weight, in, out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Plan makePlan(const Linear &kernel, int64_t rows) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  DeviceMemory workspace;
  /// By everything that `makePlan` reads, so layers of one shape share a plan.
  std::map<std::array<int64_t, 10>, Plan> plans;
};

} // namespace kerf::runtime::cuda
