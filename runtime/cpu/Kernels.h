// The CPU's kernels. Activations are f32; weights and the cache keep their own types.
#pragma once

#include "cpu/Angles.h"
#include "cpu/ThreadPool.h"
#include "hal/Kernels.h"
#include "support/Numbers.h"

#include <array>
#include <cmath>
#include <functional>
#include <optional>

namespace kerf::runtime::cpu {

/// A matrix is stored in panels of this many rows. A panel holds its rows' first column, then their
/// second, and so on, so a matmul streams through it once and needs no horizontal sums.
constexpr int64_t kPanelRows = 32;

/// In bf16, two neighbouring columns count as one, whose elements are 32-bit words.
inline int64_t columnsPerWord(const Matrix &matrix) { return matrix.type == DType::BF16 ? 2 : 1; }
inline int64_t paddedColumns(const Matrix &matrix) {
  return roundUp(matrix.columns, columnsPerWord(matrix));
}

/// A quantised panel has its rows' factors, and then for each group their scales, their zero points
/// and their codes. Those come in words of a run of four bits, or of a pair of eight.
inline int64_t startOf(const Coding &coding, int64_t group) {
  return std::clamp<int64_t>(group * coding.span - coding.offset, 0, coding.depth);
}
inline int64_t headerBytes(const Coding &coding) {
  return kPanelRows * (sizeOf(coding.scales) + coding.hasZeros);
}
inline int64_t bytesBefore(const Coding &coding, int64_t group) {
  return (coding.hasFactor ? 4 * kPanelRows : 0) + group * headerBytes(coding) +
         startOf(coding, group) * kPanelRows * bitsOf(coding.codes) / 8;
}

inline int64_t panelBytes(const Matrix &matrix) {
  return matrix.isQuantized() ? bytesBefore(matrix.coding, matrix.coding.groups())
                              : kPanelRows * paddedColumns(matrix) * sizeOf(matrix.type);
}
/// Of one matrix of the experts.
inline int64_t matrixBytes(const Matrix &matrix) {
  return ceilDiv(matrix.rows, kPanelRows) * panelBytes(matrix);
}

inline Matrix matrixOf(Matrix stack, int64_t index) {
  stack.data += index * matrixBytes(stack);
  if (stack.coding.order)
    stack.coding.order += index * stack.coding.orderStride;
  stack.count = 1;
  return stack;
}

/// A matmul works on blocks of this much of its input, which stay in the last-level cache.
constexpr int64_t kBlockRows = 192;
constexpr int64_t kBlockDepth = 2048;
/// A block is copied in whole cache lines.
constexpr int64_t kBlockFloats = kBlockRows * (kBlockDepth + 16);
/// Room for a block, and for the next one or the sums of its groups of codes.
constexpr int64_t kPackedFloats = 2 * kBlockFloats;
/// The most of a panel that is used over and over. It and the next stay in the second-level cache.
constexpr int64_t kPanelBytes = 192 << 10;

/// For many rows, that much of a quantised panel is decoded once, into a thread's scratch memory.
constexpr int64_t kDecodedFloats = kPanelBytes / sizeof(float);

/// Attention works on this many queries of one key/value head at once, and at most this many keys.
constexpr int64_t kTileQueries = 6;
constexpr int64_t kMostBlockKeys = 128;
/// With a cache of rows, it works on up to this many heads of one token.
constexpr int64_t kRowHeads = 16;

/// A recurrence takes a prompt in chunks of this many tokens, and needs so many arrays of a key's
/// size.
constexpr int kChunkTokens = 4, kChunkArrays = 3 * kChunkTokens + 1;

/// Scratch memory for kernels, which CpuDevice::prepare sizes.
struct Context {
  ThreadPool &pool;
  /// Whether matmuls with bf16 matrices round their input, and use the bf16 instructions.
  bool roundsInputs = false;
  /// Whether many rows must go the way of one, where another would round differently.
  bool isReproducible = false;
  float *shared = nullptr;
  float *perThread = nullptr;
  int64_t perThreadFloats = 0;
  /// For Experts: a block of rows on their way out of a matmul, and its assignments.
  std::vector<float> expertRows;
  std::vector<int64_t> expertStarts, assignments;
  /// For SelectKeys: two arrays of `mostScores` for each thread.
  float *scores = nullptr;
  int64_t mostScores = 0;
  AngleTable angles;
  /// For an Attention with linears: the queries and results of its folded form, and their rows.
  float *folded = nullptr;
  int64_t foldedFloats = 0;
  std::vector<int32_t> foldedRows;

  float *scratchOf(int thread) const { return perThread + thread * perThreadFloats; }
};

inline float *rowOf(const View &view, int64_t row) {
  return reinterpret_cast<float *>(view.data) + row * view.stride;
}

/// A kernel whose rows a matmul computes as it comes to them.
struct Producer {
  static constexpr int kMostOperands = 5;

  /// Nothing unless it is a Norm or an Elementwise. It refers to `kernel`.
  static std::optional<Producer> of(const Kernel &kernel);

  std::function<void(int64_t row)> run;
  /// To prefetch: some of the buffers that it reads or writes whole rows of.
  std::array<View, kMostOperands> operands;
  int count = 0;
};

/// A Linear whose rows may lie anywhere.
struct Product : Linear {
  /// Each is null if the rows are those of the view.
  float *const *inRows = nullptr, *const *outRows = nullptr;
  /// If present, `in` is not written yet. There must then be a panel, and many rows.
  const Producer *producer = nullptr;

  float *input(int64_t row) const { return inRows ? inRows[row] : rowOf(in, row); }
  float *output(int64_t row) const { return outRows ? outRows[row] : rowOf(out, row); }
};

inline int64_t panelsOf(const Linear &kernel) { return ceilDiv(kernel.out.width, kPanelRows); }

void multiply(const Product &kernel, int64_t rows, Context &context);
/// See Device::launchFused.
bool runFused(const Kernel &first, const Linear &kernel, const StepView &step, Context &context);

/// Reorders kPanelRows rows of `matrix`, each a record or its padded columns, into a panel.
void packPanel(const Matrix &matrix, const std::byte *rows, std::byte *panel);

/// The place of the first of the highest values, or kNotFinite if any is not finite.
int32_t findBest(std::span<const float> values);

/// A logit's weight is exp((logit - peak) / temperature), or 0 if that is under `least`, or if the
/// logit is under `floor`.
struct Weighing {
  float peak, temperature = 1, floor = -INFINITY, least = 0;
};
/// Returns the sum of the weights. If `to` is present, it gets them, in whole vectors.
float weigh(std::span<const float> logits, Weighing how, float *to = nullptr);

void addScaled(const float *values, float factor, float *to, int64_t count);

/// For a quantised matrix. Above kMostRowsForCodes rows, decoding it first is faster.
void multiplyByCodes(const Product &kernel, int64_t rows, Context &context);
constexpr int64_t kMostRowsForCodes = 24;
/// Writes the values at the positions [first, end), which are whole runs, as a panel of f32 or
/// bf16.
void decodePanel(const Matrix &weight, int64_t panel, int64_t first, int64_t end, bool toPairs,
                 float *to);

/// Sizes the context's buffers for up to `rows` rows.
void prepare(const Experts &kernel, int64_t rows, Context &context);

void run(const Embed &kernel, const StepView &step, Context &context);
void run(const Linear &kernel, const StepView &step, Context &context);
void run(const Norm &kernel, const StepView &step, Context &context);
void run(const Elementwise &kernel, const StepView &step, Context &context);
void run(const Rotary &kernel, const StepView &step, Context &context);
void run(const Attention &kernel, const StepView &step, Context &context);
void run(const SelectKeys &kernel, const StepView &step, Context &context);
void run(const AttentionMerge &kernel, const StepView &step, Context &context);
void run(const Convolution &kernel, const StepView &step, Context &context);
void run(const Recurrence &kernel, const StepView &step, Context &context);
void run(const Copy &kernel, const StepView &step, Context &context);
void run(const Sample &kernel, const StepView &step, Context &context);
void run(const LocalArgmax &kernel, const StepView &step, Context &context);
void run(const Score &kernel, const StepView &step, Context &context);
void run(const SumSquares &kernel, const StepView &step, Context &context);
void run(const Route &kernel, const StepView &step, Context &context);
void run(const Experts &kernel, const StepView &step, Context &context);

/// A latent serves as keys and as values, and selected keys are read one by one. Such a cache has
/// its keys as [slot][feature].
inline bool cachesRows(const Attention &kernel) { return kernel.isLatent || kernel.selection; }

/// The first half of an attention: writes any rotated queries to `out`, and fills the cache. For
/// each page and head, that holds the keys as [feature][slot] or as rows, then the values as
/// [slot][feature]. In the first form, the features of bf16 come in pairs, as a matrix's columns
/// do.
void appendToCache(const Attention &kernel, const StepView &step, Context &context);
/// The second half for some of the step's rows, with a cache of rows.
void attendToRows(const Attention &kernel, const StepView &step, Chunk rows, Context &context);

/// Of the scratch memory in which `attendInBlocks` works, which stays in the second-level cache.
struct BlockSizes {
  static constexpr int64_t kMostQueries = 64 * kTileQueries;

  explicit BlockSizes(const Attention &kernel)
      : pairs(roundUp(kernel.headSize, 32) / 2), features(roundUp(kernel.valueSize, 64)),
        keys(pairs + features <= 256 ? 256 : 128),
        queries(std::clamp<int64_t>((1 << 14) / (pairs + features), 1, 64) * kTileQueries) {}

  int64_t floats() const {
    return queries * (pairs + features) + keys * (pairs + features / 2 + kTileQueries);
  }

  int64_t pairs, features, keys, queries;
};

/// The scratch memory of each thread, if the kernel has no linears.
inline int64_t scratchFloats(const Attention &kernel) {
  return std::max(
      kRowHeads * (kMostBlockKeys + roundUp(kernel.headSize, 32) + roundUp(kernel.valueSize, 32)),
      BlockSizes(kernel).floats());
}

/// For a kernel with linears and steps of up to `rows`: the same, and the size of Context::folded.
int64_t scratchFloats(const Attention &kernel, int64_t rows);
int64_t foldedFloats(const Attention &kernel, int64_t rows);
void attendThroughLinears(const Attention &kernel, const StepView &step, Context &context);

inline bool canAttendInBlocks(const Attention &kernel, const Context &context) {
  return context.roundsInputs && !context.isReproducible && kernel.cacheType == DType::BF16 &&
         kernel.headSize % 2 == 0 && !kernel.selection;
}
/// The second half, for a chunk of a prompt.
void attendInBlocks(const Attention &kernel, const StepView &step, Chunk chunk, Context &context);

inline const float *queryOf(const Attention &kernel, int64_t row, int64_t head) {
  return rowOf(kernel.rotation.pairs ? kernel.out : kernel.query, row) + head * kernel.headSize;
}

/// One key/value head's part of the pages of a row's request.
class HeadPages {
public:
  HeadPages(const Attention &kernel, const StepView &step, int64_t row, int64_t head)
      : start(kernel.cache +
              head * kPageTokens * (kernel.headSize + kernel.valueSize) * sizeOf(kernel.cacheType)),
        pitch(kernel.pageBytes()), numbers(step.pages + step.firstPages[row]) {}

  /// The keys in the page that holds `slot`. Their values follow.
  template <typename T>
  T *at(int64_t slot) const {
    return reinterpret_cast<T *>(start + numbers[slot / kPageTokens] * pitch);
  }

private:
  std::byte *start;
  int64_t pitch;
  const int32_t *numbers;
};

} // namespace kerf::runtime::cpu
