// One step: a ragged batch of tokens, as rank 0 hands it to all ranks and they to their devices.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace kerf::runtime {

/// Tokens in a page of one rank's KV cache.
constexpr int kPageTokens = 16;
/// No request has this page, or the slot of this number.
constexpr int32_t kScratchPage = 0;
constexpr int32_t kMaxStepTokens = 1 << 16;

/// The cache has three pools. Two are of pages: for the layers that attend to everything, and for
/// those with a window, whose pages come free behind it. The third has a slot for each request.
using PerPool = std::array<int64_t, 3>;
constexpr size_t kFullPool = 0, kWindowPool = 1, kSlotPool = 2;

inline int64_t bytesOf(const PerPool &counts, const PerPool &bytesOfEach) {
  return std::inner_product(counts.begin(), counts.end(), bytesOfEach.begin(), int64_t{0});
}

/// What changes one token's logit before sampling.
struct Adjustment {
  int32_t token = 0;
  float bias = 0;
  /// How often it was generated: 0 if it is only in the prompt, and -1 if in neither.
  int32_t generated = -1;
};

struct Sampling {
  /// 0 is greedy.
  float temperature = 0;
  /// 0 keeps all.
  int32_t topK = 0;
  float topP = 1;
  /// The draw, in [0, 1).
  float uniform = 0;
  float minP = 0;
  float repetitionPenalty = 1, presencePenalty = 0, frequencyPenalty = 0;
  /// The number of its adjustments, each of another token, and their first word in `pages`.
  int32_t adjustments = 0, firstAdjustment = 0;
  /// Unless it is -1, the first word in `pages` of a bit for each token: whether it may be picked.
  int32_t firstMaskWord = -1;
  /// Its number among the step's outputs that are adjusted, of which a request has one at most.
  int32_t slot = 0;
  /// Unless it is -1, the output is scored, along with so many of its likeliest tokens.
  int32_t likeliest = -1;
  /// The token to score, or -1 for the one that is picked.
  int32_t target = -1;
};

constexpr int32_t kMostLikeliest = 20;

/// As kerf_logprob.
struct Logprob {
  int32_t token = 0;
  float logprob = 0;
};
/// Of a scored output: its target, and then its likeliest tokens.
using Logprobs = std::array<Logprob, 1 + kMostLikeliest>;

/// Saves or restores a recurrent state, before the step's own work.
struct SlotCopy {
  int32_t from, to;
};

/// What sampling gives for a row that holds NaN or infinity.
constexpr int32_t kNotFinite = -1;

/// Which of a step's tokens a rank works on. A context shard has those whose position falls to the
/// rank along cp, and a sequence shard is the rank's part, along tp, of its context shard. Of the
/// tokens of all replicas, a rank knows only the counts.
enum class Share : uint8_t { Whole, ContextShard, SequenceShard, AllReplicas };

/// Consecutive tokens of one request.
struct Chunk {
  int32_t firstRow;
  int32_t rows;
};

struct StepCounts {
  int32_t rows = 0;
  /// The leading rows, each the only token of its request. The others are in `chunks`.
  int32_t singles = 0;
  int32_t chunks = 0;
  int32_t longestChunk = 0;
  /// Rows whose logits are wanted.
  int32_t outputs = 0;
  /// Whether rank 0 wants those logits, and not only the tokens.
  int32_t keepsLogits = 0;
  /// Whether any output is scored.
  int32_t scores = 0;
  int32_t slotCopies = 0;
};

/// A step whose arrays are in some device's memory. Their places depend only on the counts, so a
/// captured step can be replayed with new contents.
struct StepView : StepCounts {
  const int32_t *tokens = nullptr;
  const int32_t *positions = nullptr;
  /// For each row, the tokens that its request has so far, those of later steps included.
  const int32_t *lengths = nullptr;
  /// For each row, where its request's page numbers start in `pages`.
  const int32_t *firstPages = nullptr;
  /// The same for the layers that attend to a window, whose pages are others.
  const int32_t *firstWindowPages = nullptr;
  /// For each row, the slot that has its request's recurrent state.
  const int32_t *stateSlots = nullptr;
  const int32_t *outputRows = nullptr;
  const Sampling *sampling = nullptr;
  const Chunk *chunkList = nullptr;
  /// Only on the host.
  const SlotCopy *copyList = nullptr;
  /// The lists whose lengths are not among the counts: page numbers, adjustments and masks.
  const int32_t *pages = nullptr;
};

/// A step is sent as one array of words.
using StepWords = std::vector<int32_t>;

/// Views a copy of `words` that lies at `copy`.
StepView viewStep(const StepWords &words, const int32_t *copy);

/// Ends each step of a round with the rows and the outputs of every replica.
void appendReplicaCounts(std::span<StepWords> round);
/// Of such a step.
int32_t countOfReplica(const StepWords &words, int replica, int replicas, bool outputs);

struct StepLimits {
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t requests = 0;
  /// The most pages that one request has.
  int64_t requestPages = 0;
  /// The positions that a page spans, over all context shards.
  int32_t pageTokens = kPageTokens;
  /// Over all outputs. A mask counts as the adjustments that would take its room.
  int64_t adjustments = 0;
  int64_t replicas = 1;

  int64_t words() const;
  static int64_t costOfMask(int64_t words) { return (words + 2) / 3; }
};

/// After construction, it allocates nothing for steps within `limits`.
class StepBuilder {
public:
  explicit StepBuilder(const StepLimits &limits);

  void clear();
  /// Adds a request's `tokens` from `position` on, and returns the first one's row. Requests with
  /// one token come first. `later` more of its tokens are known already.
  int32_t add(std::span<const int32_t> tokens, int32_t position, std::span<const int32_t> pages,
              int32_t later = 0, std::span<const int32_t> windowPages = {},
              int32_t stateSlot = kScratchPage);
  void addOutput(int32_t row, Sampling sampling, std::span<const Adjustment> adjustments = {},
                 std::span<const uint32_t> mask = {});
  /// At most two for each request.
  void addCopies(std::span<const SlotCopy> list);
  int64_t adjustmentsLeft() const { return maxAdjustments - adjustmentCount; }
  void keepLogits() { sizes.keepsLogits = 1; }
  /// Adds rows up to `rows` that write to kScratchPage and are all outputs.
  void pad(int32_t rows);
  const StepCounts &counts() const { return sizes; }
  void write(StepWords &words) const;

private:
  int32_t pageTokens;
  int64_t maxAdjustments, adjustmentCount = 0;
  int32_t slots = 0;
  StepCounts sizes;
  std::vector<int32_t> tokens, positions, lengths, firstPages, firstWindowPages, stateSlots,
      outputRows, pages;
  std::vector<Sampling> sampling;
  std::vector<Chunk> chunks;
  std::vector<SlotCopy> copies;
};

} // namespace kerf::runtime
