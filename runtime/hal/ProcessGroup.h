// The ranks of one engine: how their hosts coordinate, and how their devices exchange data.
#pragma once

#include "format/DType.h"
#include "support/Error.h"
#include "support/PrefetchHint.h"

#include <algorithm>
#include <atomic>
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
  /// To the next rank, which calls `receive`.
  virtual void send(const std::byte *in, int64_t count, DType type) = 0;
  virtual void receive(std::byte *out, int64_t count, DType type) = 0;

  using Terms = std::span<const std::byte *const>;
  /// In place of an all-reduce, which other ranks may still call: shows `use` each rank's `in`, for
  /// a kernel that sums as it goes. It does nothing and returns false where that gains nothing.
  virtual bool showTerms(const std::byte * /*in*/, int64_t /*count*/,
                         const std::function<void(Terms)> & /*use*/) {
    return false;
  }
};

/// Whether each rank had best sum all of `count` elements itself, and not a share for everybody.
constexpr bool isSmallSum(int ranks, int64_t count) {
  return ranks <= 2 || count * ranks <= 1 << 14;
}

/// What all the process groups of one rank share.
struct RankState {
  /// The seconds after which a wait for another rank fails; 0 for never.
  std::atomic<double> timeout = 0;
  /// While this is above 0, the rank is waiting for others, and so is not the cause of a stall.
  std::atomic<int> waits = 0;
  /// Whether the caller is a background thread, which must leave the cores to the kernels.
  std::atomic<bool> isInBackground = false;
  /// For the rank's own thread.
  PrefetchHint prefetch;
};

/// One rank's link to the others, as threads of a process or as MPI processes. Its collectives
/// work on host memory, in f32. One thread at a time calls a rank's process groups, except that any
/// may call the last three methods.
class ProcessGroup : public Communicator {
public:
  using Words = std::vector<int32_t>;

  int rank = 0;
  int size = 1;
  /// Among all the ranks on this host.
  int localRank = 0;
  int localSize = 1;
  /// Whether all ranks are threads of this process, and so can use each other's pointers.
  bool sharesMemory = true;
  /// Each one's rank in the whole engine.
  std::vector<int> members;
  std::shared_ptr<RankState> state;

  /// The process group of the `ranks` of the whole engine. All ranks call it equally often.
  virtual std::unique_ptr<ProcessGroup> split(std::vector<int> ranks) = 0;

  /// Copies `words` and returns. Messages between two ranks keep their order.
  virtual void post(int to, std::span<const int32_t> words) = 0;
  /// A posted message may be stuck until this rank waits for something, or calls this.
  virtual void flush() {}
  /// It sleeps if the message takes long.
  virtual void take(int from, Words &words) = 0;
  /// Every rank's `mine`, by rank.
  virtual std::vector<std::string> exchange(const std::string &mine) = 0;
  virtual void barrier() { exchange(""); }

  /// From rank 0 to all.
  void broadcast(Words &words) {
    if (rank != 0)
      take(0, words);
    for (int peer = 1; peer < size && rank == 0; ++peer)
      post(peer, words);
    flush();
  }

  void send(const std::byte *in, int64_t count, DType) override {
    post(rank + 1, {reinterpret_cast<const int32_t *>(in), static_cast<size_t>(count)});
    flush();
  }

  void receive(std::byte *out, int64_t count, DType) override {
    take(rank - 1, received);
    if (std::ssize(received) != count)
      fail(ErrorCode::RankFailure, "rank ", members[rank - 1], " sent ", received.size(),
           " elements, and this one expects ", count);
    std::ranges::copy(std::as_bytes(std::span(received)), out);
  }

  /// Says that this rank cannot go on. The calls of all other ranks then throw that.
  virtual void abandon(const Error &error) = 0;
  /// Throws if a rank is known to have abandoned the engine.
  virtual void checkAbandoned() = 0;
  /// The ranks of the whole engine that are busy or do not answer. It may take two seconds.
  virtual std::vector<int> findStalled() = 0;

private:
  Words received;
};

/// Every rank's `mine`, by rank.
inline std::vector<int64_t> exchangeNumbers(ProcessGroup &group, int64_t mine) {
  std::vector<int64_t> all;
  for (const std::string &text : group.exchange(std::to_string(mine)))
    all.push_back(std::stoll(text));
  return all;
}

/// Marks a rank as waiting for others.
class Waiting {
public:
  explicit Waiting(ProcessGroup &group) : state(*group.state) { ++state.waits; }
  Waiting(const Waiting &) = delete;
  Waiting &operator=(const Waiting &) = delete;
  ~Waiting() { --state.waits; }

private:
  RankState &state;
};

[[noreturn]] inline void failOfTimeout(ProcessGroup &group, double seconds) {
  std::string late;
  for (int rank : group.findStalled())
    if (rank != group.members[group.rank])
      late += cat(late.empty() ? "rank " : ", ", rank);
  fail(ErrorCode::RankFailure, "timed out after ", seconds, " s waiting for ",
       late.empty() ? "the other ranks" : late, "; if steps are just slow, raise --timeout");
}

/// `error` with the rank that met it, unless there is only one.
inline Error onRank(const ProcessGroup &group, const Error &error) {
  return {error.code, group.size > 1 ? cat("rank ", group.rank, ": ", error.what()) : error.what()};
}

/// Runs `work` on every rank. If it throws on any, all throw the first rank's error.
inline void together(ProcessGroup &group, const std::function<void()> &work) {
  std::string outcome;
  try {
    work();
  } catch (const std::exception &) {
    Error error = currentError();
    outcome = static_cast<char>(error.code) + std::string(error.what());
  }
  std::vector<std::string> all = group.exchange(outcome);
  auto failed = std::ranges::find_if(all, [](const std::string &text) { return !text.empty(); });
  if (failed == all.end())
    return;
  bool everywhere = std::ranges::count(all, *failed) == group.size;
  fail(static_cast<ErrorCode>(failed->front()),
       everywhere ? "" : cat("rank ", group.members[failed - all.begin()], ": "),
       failed->substr(1));
}

} // namespace kerf::runtime
