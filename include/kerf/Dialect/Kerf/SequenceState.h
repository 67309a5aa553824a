// What an op that mixes tokens keeps of a request from one step to the next.
#pragma once

#include <cstdint>

namespace kerf {

struct SequenceState {
  enum class Kind : uint8_t {
    /// It grows with each token, as a paged KV cache does.
    Pages,
    /// It has one size for each request, as the state of a recurrence does.
    Slot,
  };

  Kind kind;
  /// For each token with pages, and for each request with a slot.
  int64_t bytes;
  /// The state is split over the ranks as this operand is.
  unsigned operand;
  /// The arithmetic of one new token: with pages, for each earlier token that it reads.
  int64_t flops = 0;
  /// Only so many of the latest tokens are read. 0 is no limit.
  int64_t window = 0;
  /// Whether it reads the state of an earlier op, and so needs no memory for it.
  bool isShared = false;
  /// It reads only so many of the tokens that it keeps. 0 is no limit.
  int64_t mostRead = 0;
};

} // namespace kerf
