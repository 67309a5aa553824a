// The CUDA kernels' host side.
#pragma once

#include "cuda/Experiments.h"
#include "cuda/Resources.h"
#include "hal/Kernels.h"
#include "hal/TensorKernels.h"

namespace kerf::runtime::cuda {

struct Context {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
  /// Whether a kernel may be scheduled while the one before it still runs.
  bool overlapsLaunches = false;
  /// As large as `prepareAttention` and `scratchFor` ask.
  float *scratch = nullptr;
  /// For SelectKeys: the most keys that a request has.
  int64_t mostKeys = 0;
  /// Whether each op must take one kernel, whatever its sizes and its alignment.
  bool isReproducible = false;
  Experiments experiments = Experiments::fromEnvironment();
};

void launch(const Embed &kernel, const StepView &step, const Context &context);
void launch(const Norm &kernel, const StepView &step, const Context &context);
void launch(const Elementwise &kernel, const StepView &step, const Context &context);
void launch(const Rotary &kernel, const StepView &step, const Context &context);
void launch(const Attention &kernel, const StepView &step, const Context &context);
void launch(const AttentionMerge &kernel, const StepView &step, const Context &context);
void launch(const SelectKeys &kernel, const StepView &step, const Context &context);
void launch(const Convolution &kernel, const StepView &step, const Context &context);
void launch(const Recurrence &kernel, const StepView &step, const Context &context);
void launch(const Copy &kernel, const StepView &step, const Context &context);
void launch(const Sample &kernel, const StepView &step, const Context &context);
void launch(const LocalArgmax &kernel, const StepView &step, const Context &context);
void launch(const Score &kernel, const StepView &step, const Context &context);
void launch(const SumSquares &kernel, const StepView &step, const Context &context);
void launch(const Route &kernel, const StepView &step, const Context &context);
void launch(const Experts &kernel, const StepView &step, const Context &context);
void launch(const TensorKernel &kernel, const Context &context);

/// A linear with no input columns: its bias, or zeros.
void launchEmptyLinear(const Linear &kernel, const StepView &step, const Context &context);

/// A linear with a quantised matrix, which it decodes in registers. In a reproducible context it
/// takes any, on tiles that sum each output in the order of its columns.
void launchFewRows(const Linear &kernel, int64_t rows, const Context &context);
/// An estimate of the most rows that suit that. On tensor cores it reads the codes for each 24
/// rows, whereas to decode them for cuBLASLt is to read them, and to write and read 16 bits for
/// each.
inline int64_t fewRowsFor(const Matrix &matrix) {
  return matrix.isQuantized() && matrix.type != DType::F32 ? 48 : 8;
}

/// Fills `to` with the values of the rows of `from`, which is quantised, from `firstRow` on.
void launchDecode(const Matrix &from, int64_t firstRow, const Matrix &to, const Context &context);

int64_t scratchFor(const Experts &kernel, int64_t rows);
/// It also sets `mostKeys`.
int64_t scratchFor(const SelectKeys &kernel, const StepLimits &limits, Context &context);
int64_t scratchFor(const Sample &kernel, int64_t requests);

/// Whether the kernels' code for the current GPU waits for the kernel before it. That depends on
/// the build: code for sm_80 does not, even where it runs on a later GPU.
bool kernelsAwaitPredecessors();

/// Adds `terms` arrays of `count` elements, which lie `pitch` elements apart, in f32 and in order.
void launchSum(const std::byte *in, int terms, int64_t pitch, int64_t count, DType type,
               std::byte *out, const Context &context);

/// Starts to bring that memory into the second-level cache, and does not wait for it.
void launchPrefetch(const std::byte *first, int64_t bytes, const Context &context);

/// Checks that the kernels can run this attention, and returns the scratch memory that they need.
int64_t prepareAttention(const Attention &kernel, const StepLimits &limits, const Context &context);

/// Throws if the kernel cannot run it.
void checkRecurrence(const Recurrence &kernel);

/// A matrix is row-major. Its rows are padded to 64 bytes and their number to a multiple of 8, so
/// that an uneven shard keeps the alignment that tensor cores need. A quantised one has records.
inline int64_t strideOf(const Matrix &matrix) {
  return matrix.isQuantized() ? matrix.coding.recordBytes()
                              : roundUp(matrix.columns, 64 / sizeOf(matrix.type));
}
inline int64_t rowBytesOf(const Matrix &matrix) {
  return strideOf(matrix) * (matrix.isQuantized() ? 1 : sizeOf(matrix.type));
}
inline int64_t paddedRows(const Matrix &matrix) { return roundUp(matrix.rows, 8); }

} // namespace kerf::runtime::cuda
