// Assigns the blocks of one function, so that the ranks' memory evens out over them.
#pragma once

#include "kerf/Planning/Assignment.h"

#include <map>
#include <optional>
#include <string>

namespace kerf {

/// The greatest entry of a split.
constexpr int64_t kMaxShare = 1 << 16;

/// What the assigner needs of a `#kerf.block`.
struct BlockShape {
  struct Axis {
    int64_t units = 0, unitSize = 1;
    bool hasQueryHeads = false;
    /// The axis of query heads that this one follows, or -1.
    int leader = -1;

    auto operator<=>(const Axis &) const = default;
  };

  std::vector<Axis> axes;
  bool assignsExperts = false;
  /// Blocks that share a weight must be assigned alike, or ranks would hold it twice.
  bool rotates = true;
  /// The features that share a scale, where a cut runs through quantised weights.
  int64_t scaleGroup = 1;

  auto operator<=>(const BlockShape &) const = default;
};

struct AssignmentOptions {
  int ranks = 1;
  int64_t minLocalSize = 1;
  /// Each rank's share; empty for equal ones.
  std::vector<int64_t> split;
  bool wholeGroups = false;

  auto operator<=>(const AssignmentOptions &) const = default;
};

/// What is wrong with `split` for so many ranks, if anything.
std::optional<std::string> checkSplit(std::span<const int64_t> split, int64_t ranks);

class Assigner {
public:
  explicit Assigner(AssignmentOptions options);

  /// An assignment for each axis of the function's next block.
  std::vector<Assignment> assign(const BlockShape &block);

private:
  /// Of one axis, over the blocks of one shape.
  struct History {
    /// With equal shares: the first assignment, and each rank's groups and units so far.
    Assignment first;
    std::vector<std::pair<int64_t, int64_t>> loads;
    /// With unequal ones.
    std::vector<double> owed;
  };
  struct Leader;

  Assignment assignEqually(const Leader &axis) const;
  Assignment assignUnequally(const Leader &axis, std::vector<double> &owed) const;
  static Assignment rotate(History &history, int64_t groupSize);

  AssignmentOptions options;
  std::map<BlockShape, std::vector<History>> histories;
};

} // namespace kerf
