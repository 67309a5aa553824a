// cuBLASLt is column-major, so it sees each of our row-major matrices transposed. It is asked for
// out' = transpose(weight') * in', which is the "TN" form that its fastest kernels take.
#include "cuda/Gemm.h"

namespace kerf::runtime::cuda {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr size_t kWorkspaceBytes = 32 << 20;

void check(cublasStatus_t status, const char *what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::OutOfMemory : ErrorCode::DeviceFailure,
         "cuBLASLt failed in ", what, ": ", cublasLtGetStatusString(status));
}

cudaDataType toCuda(DType type) {
  constexpr std::array kTypes{CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F};
  return kTypes[static_cast<size_t>(type)];
}

/// Up to the 16 bytes that any kernel needs. The heuristic cannot see the pointers.
uint32_t alignmentOf(const std::byte *pointer) {
  return 1U << __builtin_ctzll(reinterpret_cast<uintptr_t>(pointer) | 16);
}

template <typename T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  check(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void *>(&value),
                                       sizeof(T)),
        "cublasLtMatmulDescSetAttribute");
}

template <typename T>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
         T value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(T)),
        "cublasLtMatmulPreferenceSetAttribute");
}

} // namespace

Gemm::Gemm(int candidates) : candidates(candidates), workspace(allocateOnGpu(kWorkspaceBytes)) {
  cublasLtHandle_t created = nullptr;
  check(cublasLtCreate(&created), "cublasLtCreate");
  handle.reset(created);
}

Gemm::Plan Gemm::makePlan(const Linear &kernel, int64_t rows) const {
  auto layout = [](DType type, int64_t width, int64_t height, int64_t stride) {
    cublasLtMatrixLayout_t created = nullptr;
    check(cublasLtMatrixLayoutCreate(&created, toCuda(type), width, height, stride),
          "cublasLtMatrixLayoutCreate");
    return Layout(created);
  };
  const Matrix &weight = kernel.weight;
  Plan plan{nullptr,
            layout(weight.type, weight.columns, paddedRows(weight), strideOf(weight)),
            layout(kernel.in.type, weight.columns, rows, kernel.in.stride),
            layout(kernel.out.type, paddedRows(weight), rows, kernel.out.stride),
            {}};

  // CUBLAS_COMPUTE_32F, unlike its FAST_TF32 variant, keeps all bits of f32 operands.
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  plan.operation.reset(operation);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (kernel.bias) {
    set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, kernel.bias);
  }

  cublasLtMatmulPreference_t preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // The other schemes for split sums round each part to the output's type.
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignmentOf(weight.data));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignmentOf(kernel.in.data));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignmentOf(kernel.out.data));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignmentOf(kernel.out.data));

  plan.algorithms.resize(candidates);
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle.get(), operation, plan.weight.get(), plan.in.get(),
                                       plan.out.get(), plan.out.get(), preference, candidates,
                                       plan.algorithms.data(), &found),
        "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0)
    fail(ErrorCode::DeviceFailure, "cuBLASLt has no algorithm for ", rows, " x ", weight.columns,
         " by ", weight.columns, " x ", weight.rows, " in ", nameOf(weight.type));
  plan.algorithms.resize(found);
  return plan;
}

Gemm::Key Gemm::keyOf(const Linear &kernel, int64_t rows) {
  return {rows,
          kernel.weight.rows,
          kernel.weight.columns,
          kernel.in.stride,
          kernel.out.stride,
          static_cast<int64_t>(kernel.in.type),
          static_cast<int64_t>(kernel.out.type),
          alignmentOf(kernel.in.data),
          alignmentOf(kernel.out.data),
          kernel.bias != nullptr};
}

const Gemm::Plan &Gemm::planFor(const Linear &kernel, int64_t rows) {
  Key key = keyOf(kernel, rows);
  auto found = plans.find(key);
  if (found == plans.end())
    found = plans.emplace(key, makePlan(kernel, rows)).first;
  return found->second;
}

void Gemm::choose(const Key &key, size_t index) {
  if (auto found = plans.find(key); found != plans.end())
    found->second.chosen = index < found->second.algorithms.size() ? index : 0;
}

void Gemm::launch(const Linear &kernel, int64_t rows, cudaStream_t stream) {
  const Plan &plan = planFor(kernel, rows);
  if (kernel.bias)
    set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, kernel.bias);
  const float one = 1, zero = 0;
  check(cublasLtMatmul(handle.get(), plan.operation.get(), &one, kernel.weight.data,
                       plan.weight.get(), kernel.in.data, plan.in.get(), &zero, kernel.out.data,
                       plan.out.get(), kernel.out.data, plan.out.get(),
                       &plan.algorithms[plan.chosen].algo, workspace.get(), kWorkspaceBytes,
                       stream),
        "cublasLtMatmul");
}

} // namespace kerf::runtime::cuda
