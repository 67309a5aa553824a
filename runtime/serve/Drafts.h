// Guesses at a request's next tokens, which one step then checks all at once.
#pragma once

#include "serve/Request.h"

#include <array>

namespace kerf::runtime {

/// One request's guesses, and how they have fared.
class Drafts {
public:
  static constexpr int32_t kMost = 7;

  std::span<const int32_t> tokens() const { return std::span(guesses).first(count); }
  void truncate(int32_t most) { count = std::clamp(most, 0, count); }

  /// Guesses what followed the longest earlier occurrence of the end of `sequence`, for as long as
  /// that is likely enough to be worth a row.
  void lookUp(std::span<const int32_t> sequence, int32_t most);

  /// How many a draft model should be asked for.
  int32_t wish(int32_t most);
  void set(std::span<const int32_t> drafted);

  /// Learns from the request's token number `place` of this step. True if that was guessed.
  bool check(int32_t place, int32_t token);

private:
  static constexpr int32_t kLongestMatch = 8;

  std::array<int32_t, kMost> guesses{};
  int32_t count = 0;
  /// The length of the match, or 0 for a model. A guess that was not worth a row still teaches.
  int32_t matched = 0, known = 0;
  /// By that length, how often a guess is right.
  std::array<float, 1 + kLongestMatch> chances{0.75, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.85};
  int32_t unasked = 0;
};

class Engine;

/// A small model that drafts, as an engine of its own in rank 0's process. Its prefix cache keeps
/// each request's state from one step to the next.
class DraftModel {
public:
  DraftModel(const EngineOptions &served, int32_t vocabSize);
  ~DraftModel();

  void ask(const Request &request, int32_t count, Drafts &drafts);
  /// Sets all the drafts that were asked for.
  void answer();

private:
  std::unique_ptr<Engine> engine;
  int32_t vocabSize;
  std::vector<RequestOptions> questions;
  std::vector<Drafts *> askers;
};

} // namespace kerf::runtime
