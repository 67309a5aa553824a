// One step: a ragged batch of tokens, as rank 0 hands it to all ranks and they to their devices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kerf::runtime {

/// Tokens in a page of the KV cache.
constexpr int kPageTokens = 16;
constexpr int32_t kMaxStepTokens = 1 << 16;

struct Sampling {
  /// 0 is greedy.
  float temperature = 0;
  /// 0 keeps all.
  int32_t topK = 0;
  float topP = 1;
  /// The draw, in [0, 1).
  float uniform = 0;
};

/// What sampling gives for a row that holds NaN or infinity.
constexpr int32_t kNotFinite = -1;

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
};

/// A step whose arrays are in some device's memory. Their places depend only on the counts, so a
/// recorded step can be replayed with new contents.
struct StepView : StepCounts {
  const int32_t *tokens = nullptr;
  const int32_t *positions = nullptr;
  /// For each row, the tokens that its request has so far, those of later steps included.
  const int32_t *lengths = nullptr;
  /// For each row, where its request's page numbers start in `pages`.
  const int32_t *firstPages = nullptr;
  const int32_t *outputRows = nullptr;
  const Sampling *sampling = nullptr;
  const Chunk *chunkList = nullptr;
  const int32_t *pages = nullptr;
};

/// A step is sent and uploaded as one array of words. An empty one tells a rank to stop.
using StepWords = std::vector<int32_t>;

/// Views a copy of `words` that lies at `copy`.
StepView viewStep(const StepWords &words, const int32_t *copy);

struct StepLimits {
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t requests = 0;
  /// The most pages that one request has.
  int64_t requestPages = 0;

  int64_t words() const;
};

/// After construction, it allocates nothing for steps within `limits`.
class StepBuilder {
public:
  explicit StepBuilder(const StepLimits &limits);

  void clear();
  /// Adds a request's `tokens` from `position` on, and returns the first one's row. Requests with
  /// one token come first. `later` more of its tokens are known already.
  int32_t add(std::span<const int32_t> tokens, int32_t position, std::span<const int32_t> pages,
              int32_t later = 0);
  void addOutput(int32_t row, const Sampling &sampling);
  /// Adds rows up to `rows` that write to `scratchPage` and are all outputs.
  void pad(int32_t rows, int32_t scratchPage);
  const StepCounts &counts() const { return sizes; }
  void write(StepWords &words) const;

private:
  StepCounts sizes;
  std::vector<int32_t> tokens, positions, lengths, firstPages, outputRows, pages;
  std::vector<Sampling> sampling;
  std::vector<Chunk> chunks;
};

} // namespace kerf::runtime
