// What a device computes. All pointers are into its memory, and no result overlaps an operand.
#pragma once

#include "hal/Matrix.h"
#include "hal/Step.h"
#include "support/Numbers.h"

#include <cstddef>
#include <variant>

namespace kerf::runtime {

/// Columns of a matrix that has a row for each token of the step, or for each of its outputs.
struct View {
  std::byte *data = nullptr;
  /// In elements.
  int64_t stride = 0;
  int64_t width = 0;
  DType type = DType::F32;
  bool outputs = false;
  /// A kernel is launched with the step of its result's share.
  Share share = Share::Whole;
  /// Unless it is -1, it has this many rows in any step, as a graph's buffers do.
  int32_t count = -1;

  int64_t rows(const StepCounts &step) const {
    return count >= 0 ? count : outputs ? step.outputs : step.rows;
  }
  explicit operator bool() const { return data != nullptr; }
  bool operator==(const View &) const = default;
};

// A `const std::byte *` below is a vector with the element type of `out`. It may be null.

/// Row `id - firstRow` of the table, or zeros if it has none.
struct Embed {
  Matrix table;
  bool byPosition = false;
  int64_t firstRow = 0;
  View out;
  /// If present, in place of the step's.
  const int64_t *ids = nullptr;
};

/// `in * transpose(weight) + bias`. It may overwrite `out` up to the next multiple of 8 columns.
struct Linear {
  View in;
  Matrix weight;
  const std::byte *bias = nullptr;
  View out;
  /// As `fused` in Program.fbs.
  bool isFused = false;
};

/// Normalises each `size` columns of `in`, or of `sum = in + residual`, which may be `out`.
struct Norm {
  View in, residual, sum;
  const std::byte *weight = nullptr;
  const std::byte *bias = nullptr;
  int64_t size = 0;
  float epsilon = 0;
  bool centered = false;
  View out;
  /// Whether it multiplies by 1 + weight.
  bool plusOne = false;
  /// If present, one column of f32 with the sum of `squaresSize` squares, to use in place of its
  /// own.
  View squares;
  int64_t squaresSize = 0;
  /// Only from the device's own Communicator::showTerms: `in` is the sum of these, laid out like
  /// it.
  const std::byte *const *terms = nullptr;
  int64_t termCount = 0;
  /// Whether `weight` was uploaded at load, and so is not the result of a kernel that still runs.
  bool isWeightStored = false;
};

/// Each row's sum of squares, as one column of f32. `in` may have no columns.
struct SumSquares {
  View in, out;
};

/// The softmax of each row at its `topK` largest columns, and zeros elsewhere. Ties go to the
/// first. If it normalises, the softmax is of those columns alone.
struct Route {
  View in;
  int64_t topK = 0;
  bool normalize = false;
  View out;
};

/// Matmuls with those matrices of the experts whose gate is not 0. The side that is per expert has
/// `slots` groups of columns in a row. With as many slots as experts, each expert has its own, and
/// an unchosen one's result is zeros. With fewer, a row's chosen experts take them in order, and
/// the others may hold anything. Without gates, both sides have a slot for each matrix.
struct Experts {
  View in, gates;
  Matrix weight;
  int64_t slots = 0;
  /// Whether `in` has the slots, and `out` is the sum of the matmuls times their gates. Otherwise
  /// `out` has the slots.
  bool combines = false;
  View out;

  bool hasInputSlots() const { return combines || !gates; }
};

enum class Function : uint8_t { Identity, Silu, Gelu, GeluTanh, Relu, Tanh, Sigmoid };
enum class Combine : uint8_t { None, Add, Mul };

/// `function(in * scale)` combined with `other`, whose columns repeat if it is narrower, and whose
/// stride is 0 if it is a vector.
struct Elementwise {
  View in;
  float scale = 1;
  Function function = Function::Identity;
  Combine combine = Combine::None;
  View other;
  View out;
};

struct Rotation {
  const float *frequencies = nullptr;
  /// 0 for no rotation.
  int32_t pairs = 0;
  float scale = 1;
  /// A request of more tokens than this turns by the next `pairs` frequencies instead.
  int32_t longAfter = INT32_MAX;
  /// Whether pair i is features 2i and 2i + 1, and not i and i + `pairs`.
  bool isInterleaved = false;
};

struct Rotary {
  View in;
  int64_t headSize = 0;
  Rotation rotation;
  View out;
};

/// The cache of a context-parallel rank has the positions `index`, `index + count` and so on, one
/// after another.
struct ContextShard {
  int32_t index = 0, count = 1;
};

/// The linears around an attention to a latent, each with a matrix for every head. In effect, a
/// head's key is `key` times the latent, followed by the features that the cache has after the
/// latent, and its value is `value` times the latent. `query` is the transpose of `key`.
struct LatentLinears {
  Matrix query, key, value;
  /// Each head's query for those last features. The attention's own query has the others.
  View sharedQuery;

  explicit operator bool() const { return value.data != nullptr; }
};

/// Rotates queries and keys, appends keys and values to the cache, and attends to it.
struct Attention {
  /// A context shard's keys have other rows than its queries, so it takes two launches. The first
  /// has no query heads.
  enum class Phase : uint8_t { Both, Append, Attend };

  View query, key, value;
  int64_t headSize = 0;
  int64_t groupSize = 1;
  int64_t headOffset = 0;
  /// 0 for no limit.
  int64_t window = 0;
  float scale = 1;
  /// It needs values of the keys' size, since the rotated queries wait in `out`.
  Rotation rotation;
  /// Pages of `pageBytes()`, each laid out as the device likes. A slot that its request has not
  /// written may hold anything.
  std::byte *cache = nullptr;
  DType cacheType = DType::F32;
  View out;
  /// Unless it is 0, a scaled score s becomes softCap * tanh(s / softCap).
  float softCap = 0;
  Phase phase = Phase::Both;
  ContextShard contextShard;
  /// If present, it gets for each head the logarithm of the sum of its weights, in f32. Where that
  /// is minus infinity, the head has no keys and its result is unknown.
  View logSumExps;
  /// Whether the window starts at a multiple of its size.
  bool isChunked = false;
  /// If present, a score falls by its head's slope for each position that the key lies back.
  const float *slopes = nullptr;
  int64_t valueSize = headSize;
  /// Whether there is one key/value head, whose values are the first features of its keys.
  bool isLatent = false;
  /// If present, f32 for each head and each of some distances, to add to the score of the key that
  /// lies so far back.
  View relativeBias;
  /// If present, the result of a SelectKeys. A token then attends only to those positions, and
  /// there is no window, slope, bias or context shard.
  View selection;
  /// Only on the CPU. If present, there is no window, slope, bias, selection or log-sum-exp.
  LatentLinears linears;

  int64_t heads() const { return linears ? linears.value.count : out.width / valueSize; }
  int64_t kvHeads() const { return key.width / headSize; }
  int64_t pageBytes() const {
    return (key.width + (isLatent ? 0 : value.width)) * sizeOf(cacheType) * kPageTokens;
  }
};

/// Appends keys to a cache, and picks positions as kerf.select_keys does.
struct SelectKeys {
  /// The weights are f32.
  View query, key, weights;
  int32_t groupSize = 1;
  std::byte *cache = nullptr;
  DType cacheType = DType::F32;
  /// Of int64_t, each in two columns of f32.
  View out;

  int64_t places() const { return out.width / 2; }
  int64_t groupsWanted() const { return (places() + 1) / groupSize - 1; }
  int64_t pageBytes() const { return key.width * sizeOf(cacheType) * kPageTokens; }
};

/// Multiplies each head of a partial attention by this rank's part of the whole
/// softmax.
struct AttentionMerge {
  /// `logSumExps` has those of all context shards, side by side.
  View in, logSumExps;
  int64_t headSize = 0;
  ContextShard contextShard;
  View out;
  /// If present, one more score for each head, which has no value. It is f32, with a stride of 0 if
  /// all tokens have the same.
  View sinks;
};

/// The floats that a slot has for a row of `width`. Kernels may use whole vectors there.
inline int64_t paddedState(int64_t width) { return roundUp(width, 16); }

// The next two keep a slot of `slotBytes()` for each request, laid out as the device likes. At a
// request's position 0, its slot may hold anything.

/// A sum over each channel's `taps` last inputs, `dilation` tokens apart.
struct Convolution {
  View in;
  /// As [tap][channel], from the earliest tap on. `bias` may be null.
  const float *weight = nullptr, *bias = nullptr;
  int32_t taps = 1, dilation = 1;
  std::byte *cache = nullptr;
  View out;

  /// The earlier tokens that it needs.
  int64_t reach() const { return int64_t{taps - 1} * dilation; }
  int64_t slotBytes() const { return reach() * paddedState(out.width) * sizeOf(DType::F32); }
};

/// As kerf.linear_attention. On CUDA, its operands may have any types.
struct Recurrence {
  /// `decay` has a logarithm for each head, or for each head and feature of the key.
  View value, key, query, decay, gain;
  int64_t keySize = 1, valueSize = 1, groupSize = 1, headOffset = 0;
  bool isDelta = false;
  /// If present, the factors of the heads' decays, as [feature][head]. Each head then has one
  /// column, all have one key, and it is no delta rule.
  const float *rates = nullptr;
  std::byte *cache = nullptr;
  View out;

  bool decaysByFeature() const { return decay.width > gain.width; }
  int64_t slotBytes() const {
    return keySize * sizeOf(DType::F32) *
           (rates ? paddedState(out.width) : out.width / valueSize * paddedState(valueSize));
  }
};

/// From a view of tokens to a view of outputs, it picks the step's output rows.
struct Copy {
  View in, out;
  /// If present, the row of `in` for each of `out`.
  const int32_t *rows = nullptr;
};

/// For each output, picks a token as the step's `sampling` says, or gives kNotFinite. Ties at the
/// edge of the top k or top p are kept, the draw goes by token id, and greedy takes the lowest.
/// Adjustments, and then the mask, leave `logits` as they are.
struct Sample {
  View logits;
  int32_t *tokens = nullptr;
};

/// The candidates of a distributed argmax are two columns of f32 for each rank: its highest logit,
/// and the first token that has it. The logit is NaN if any is not finite, and minus infinity if
/// there are none. This fills in those of `rank`, and zeros for the others.
struct LocalArgmax {
  View logits;
  int64_t firstToken = 0, rank = 0;
  View out;
};

/// For each output that the step scores, what log-probabilities need from some of the vocabulary.
/// Where a logit is not finite, the result is unknown.
struct Score {
  /// The columns of `out`, which is f32: the highest logit, the sum of exp(logit - highest), and
  /// the target's logit. Then come a logit and its token for each of the likeliest, of which the
  /// lower token wins a tie. A logit that is not there is minus infinity.
  static constexpr int64_t kPeak = 0, kSum = 1, kTarget = 2, kLikeliest = 3,
                           kColumns = kLikeliest + 2 * int64_t{kMostLikeliest};

  View logits;
  int64_t firstToken = 0;
  /// If present, for each output the target where the step has none.
  const int32_t *picked = nullptr;
  View out;
};

using Kernel = std::variant<Embed, Linear, Norm, Elementwise, Rotary, Attention, Copy, Sample,
                            SumSquares, Route, Experts, AttentionMerge, LocalArgmax, Convolution,
                            Recurrence, SelectKeys, Score>;

} // namespace kerf::runtime
