// The CUDA kernels' host side.
#pragma once

#include "core/Kernels.h"
#include "core/TensorKernels.h"
#include "cuda/Resources.h"

namespace kerf::runtime::cuda {

struct Context {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
  /// Whether a kernel may be scheduled while the one before it still runs (sm_90 on).
  bool overlapsLaunches = false;
  /// As large as `prepareAttention` asks.
  float *scratch = nullptr;
};

void launch(const Embed &kernel, const StepView &step, const Context &context);
void launch(const Norm &kernel, const StepView &step, const Context &context);
void launch(const Elementwise &kernel, const StepView &step, const Context &context);
void launch(const Rotary &kernel, const StepView &step, const Context &context);
void launch(const Attention &kernel, const StepView &step, const Context &context);
void launch(const Copy &kernel, const StepView &step, const Context &context);
void launch(const Sample &kernel, const StepView &step, const Context &context);
void launch(const TensorKernel &kernel, const Context &context);

/// A linear with no input columns: its bias, or zeros.
void launchEmptyLinear(const Linear &kernel, const StepView &step, const Context &context);

/// Adds `terms` arrays of `count` elements, which lie `pitch` elements apart, in f32 and in order.
void launchSum(const std::byte *in, int terms, int64_t pitch, int64_t count, DType type,
               std::byte *out, const Context &context);

/// Checks that the kernels can run this attention, and returns the scratch memory that they need.
int64_t prepareAttention(const Attention &kernel, const StepLimits &limits, const Context &context);

/// A matrix is row-major. Its rows are padded to 64 bytes and their number to a multiple of 8, so
/// that an uneven shard keeps the alignment that tensor cores need.
constexpr int64_t strideOf(const Matrix &matrix) {
  return roundUp(matrix.columns, 64 / sizeOf(matrix.type));
}
constexpr int64_t paddedRows(const Matrix &matrix) { return roundUp(matrix.rows, 8); }

} // namespace kerf::runtime::cuda
