// The ranks of one engine: how their hosts coordinate, and how their devices exchange data.
#pragma once

#include "format/DType.h"
#include "format/Error.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace kerf::runtime {

/// Collectives on device memory, ordered with the device's kernels. All ranks make the same calls.
/// `counts` has each rank's elements. An input and an output never overlap.
class Communicator {
public:
  using Counts = std::span<const int64_t>;

  virtual ~Communicator() = default;

  virtual void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) = 0;
  virtual void allGather(const std::byte *in, std::byte *out, Counts counts, DType type) = 0;
  virtual void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType type) = 0;
};

/// One rank's link to the others, as threads of a process or as MPI processes. Its collectives
/// work on host memory, in f32.
class Team : public Communicator {
public:
  int rank = 0;
  int size = 1;
  /// Among the ranks on this host.
  int localRank = 0;
  int localSize = 1;
  /// Whether all ranks are threads of this process, and so can use each other's pointers.
  bool sharesMemory = true;

  /// From rank 0 to all. The others sleep if it takes long.
  virtual void broadcast(std::vector<int32_t> &words) = 0;
  /// Every rank's `mine`, by rank.
  virtual std::vector<std::string> exchange(const std::string &mine) = 0;
  virtual void barrier() = 0;

  /// Says that this rank cannot go on. Where it can, the team makes the others' calls throw that.
  virtual void abandon(const Error &error) = 0;
  /// Throws if a rank is known to have abandoned the team.
  virtual void checkAbandoned() = 0;
};

/// `error` with the rank that met it, unless there is only one.
inline Error onRank(const Team &team, const Error &error) {
  return {error.code, team.size > 1 ? cat("rank ", team.rank, ": ", error.what()) : error.what()};
}

/// Runs `work` on every rank. If it throws on any, all throw the first rank's error.
inline void together(Team &team, const std::function<void()> &work) {
  std::string outcome;
  try {
    work();
  } catch (const std::exception &) {
    Error error = currentError();
    outcome = static_cast<char>(error.code) + std::string(error.what());
  }
  std::vector<std::string> all = team.exchange(outcome);
  auto failed = std::ranges::find_if(all, [](const std::string &text) { return !text.empty(); });
  if (failed == all.end())
    return;
  bool everywhere = std::ranges::count(all, *failed) == team.size;
  fail(static_cast<ErrorCode>(failed->front()),
       everywhere ? "" : cat("rank ", failed - all.begin(), ": "), failed->substr(1));
}

} // namespace kerf::runtime
