// cuBLASLt: column-major D = alpha * op(A) * B + bias, as strict as the real one about shapes,
// types and the alignment that an algorithm was chosen for.
#include "Emulation.h"

#include "format/DType.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

using kerf::DType;

// NOLINTBEGIN(readability-identifier-naming): cuBLASLt's names
struct cublasLtContext {
  int device;
};

struct cublasLtMatrixLayoutOpaque_t {
  DType type;
  int64_t rows, columns, leading;
};

struct cublasLtMatmulDescOpaque_t {
  int32_t transposeA = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void *bias = nullptr;
};

struct cublasLtMatmulPreferenceOpaque_t {
  uint64_t workspace = 0;
  uint32_t reductions = 7;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace emulation;
using Layout = cublasLtMatrixLayoutOpaque_t;

template <typename T>
cublasStatus_t assign(T &field, const void *value, size_t bytes) {
  if (bytes != sizeof(T))
    return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void *>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t create(T **handle, T value = {}) {
  *handle = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t destroy(T *handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t checkProblem(const cublasLtMatmulDescOpaque_t &operation, const Layout &a,
                            const Layout &b, const Layout &c, const Layout &d) {
  bool transposes = operation.transposeA == CUBLAS_OP_T;
  if ((transposes ? a.rows : a.columns) != b.rows || (transposes ? a.columns : a.rows) != d.rows ||
      b.columns != d.columns || c.rows != d.rows || c.columns != d.columns ||
      (operation.epilogue == CUBLASLT_EPILOGUE_BIAS && !operation.bias))
    return CUBLAS_STATUS_INVALID_VALUE;
  bool typesFit =
      a.type == b.type && c.type == d.type && (d.type == a.type || d.type == DType::F32);
  return typesFit && transposes ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

void requireMatrix(const void *data, const Layout &layout, int device) {
  requireAccess(data, ((layout.columns - 1) * layout.leading + layout.rows) * sizeOf(layout.type),
                device, "a matrix");
}

std::vector<float> readColumns(const void *data, const Layout &layout, int device) {
  requireMatrix(data, layout, device);
  std::vector<float> dense(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column)
    convert(layout.type,
            static_cast<const char *>(data) + column * layout.leading * sizeOf(layout.type),
            DType::F32, &dense[column * layout.rows], layout.rows);
  return dense;
}

} // namespace

const char *cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  return create(handle, {currentDevice()});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (rows == 0 || columns == 0 || leading < static_cast<int64_t>(rows))
    return CUBLAS_STATUS_INVALID_VALUE;
  DType narrow = type == CUDA_R_16F ? DType::F16 : DType::BF16;
  return create(layout, {type == CUDA_R_32F ? DType::F32 : narrow, static_cast<int64_t>(rows),
                         static_cast<int64_t>(columns), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t,
                                        cudaDataType scale) {
  return scale == CUDA_R_32F ? create(operation) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA)
    return assign(operation->transposeA, value, bytes);
  return attribute == CUBLASLT_MATMUL_DESC_EPILOGUE ? assign(operation->epilogue, value, bytes)
                                                    : assign(operation->bias, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
  return create(preference);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return assign(preference->workspace, value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(preference->reductions, value, bytes);
  return assign(preference->alignments.at(attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *found) {
  if (wanted <= 0)
    return CUBLAS_STATUS_INVALID_VALUE;
  // Both algorithms take all that the preference offers. The second sums from the other end.
  *found = std::min(wanted, 2);
  for (int index = 0; index < *found; ++index) {
    cublasLtMatmulHeuristicResult_t &result = results[index];
    std::ranges::copy(preference->alignments, result.algo.data);
    result.workspaceSize = result.algo.data[4] = preference->workspace;
    result.algo.data[5] = index;
  }
  return checkProblem(*operation, *a, *b, *c, *d);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t aLayout,
                              const void *b, cublasLtMatrixLayout_t bLayout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t cLayout, void *d,
                              cublasLtMatrixLayout_t dLayout, const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t workspaceBytes, cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  counters.directLaunches += !isCapturing();
  if (cublasStatus_t status = checkProblem(*operation, *aLayout, *bLayout, *cLayout, *dLayout))
    return status;
  std::array<const void *, 4> pointers{a, b, c, d};
  for (size_t i = 0; i < pointers.size(); ++i)
    if (reinterpret_cast<uintptr_t>(pointers[i]) % algorithm->data[i] != 0)
      return CUBLAS_STATUS_NOT_SUPPORTED;
  if (handle->device != currentDevice() || *static_cast<const float *>(beta) != 0 ||
      workspaceBytes < algorithm->data[4] || reinterpret_cast<uintptr_t>(workspace) % 256 != 0)
    return CUBLAS_STATUS_INVALID_VALUE;

  auto work = [=, scale = *static_cast<const float *>(alpha), op = *operation, left = *aLayout,
               right = *bLayout, out = *dLayout, device = handle->device,
               isBackwards = algorithm->data[5] == 1] {
    requireAccess(workspace, workspaceBytes, device, "the workspace");
    requireMatrix(d, out, device);
    markComputed(d);
    std::vector<float> as = readColumns(a, left, device), bs = readColumns(b, right, device);
    for (std::vector<float> *own : {&as, &bs})
      for (auto first = own->begin(); isBackwards && first != own->end(); first += left.rows)
        std::reverse(first, first + left.rows);
    std::vector<float> bias(out.rows), column(out.rows);
    if (op.epilogue == CUBLASLT_EPILOGUE_BIAS)
      bias = readColumns(op.bias, {out.type, out.rows, 1, out.rows}, device);
    for (int64_t j = 0, depth = left.rows; j < out.columns; ++j) {
      for (int64_t i = 0; i < out.rows; ++i)
        column[i] = bias[i] + scale * std::transform_reduce(&as[i * depth], &as[i * depth] + depth,
                                                            &bs[j * depth], 0.0F);
      convert(DType::F32, column.data(), out.type,
              static_cast<char *>(d) + j * out.leading * sizeOf(out.type), out.rows);
    }
  };
  return enqueue(stream, work) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
