// Each operation has two barriers. Between them, ranks read and write through each other's
// pointers.
#include "comm/ThreadTeam.h"

#include "core/Signal.h"
#include "format/Numbers.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace kerf::runtime {
namespace {

constexpr int64_t kLineFloats = 16;

struct Shared {
  struct alignas(64) Slot {
    const void *in = nullptr;
    void *out = nullptr;
  };

  Shared(int ranks, bool spins) : slots(ranks), spins(spins) {}

  std::vector<Slot> slots;
  bool spins;
  Signal released;
  std::atomic<int> arrivals = 0;
  std::atomic<bool> abandoned = false;
  /// Ranks that are between the barriers, using the others' memory.
  std::atomic<int> visitors = 0;
  std::once_flag firstFailure;
  std::optional<Error> failure;
};

class ThreadTeam final : public Team {
public:
  ThreadTeam(std::shared_ptr<Shared> shared, int index) : shared(std::move(shared)) {
    rank = localRank = index;
    size = localSize = static_cast<int>(this->shared->slots.size());
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType) override {
    // Each rank sums one share for everybody, so all get the same bits.
    int64_t share = roundUp(ceilDiv(count, size), kLineFloats);
    int64_t begin = std::min(rank * share, count), length = std::min(share, count - begin);
    meet(in, out, [&] {
      float *total = reinterpret_cast<float *>(out) + begin;
      sum(begin, length, total);
      for (int peer = 0; peer < size; ++peer)
        if (peer != rank)
          std::copy_n(total, length, static_cast<float *>(shared->slots[peer].out) + begin);
    });
  }

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType) override {
    meet(in, out, [&] {
      auto *next = reinterpret_cast<float *>(out);
      for (int peer = 0; peer < size; ++peer)
        next = std::copy_n(inputOf<float>(peer), counts[peer], next);
    });
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType) override {
    meet(in, out, [&] {
      sum(std::reduce(counts.begin(), counts.begin() + rank), counts[rank],
          reinterpret_cast<float *>(out));
    });
  }

  void broadcast(std::vector<int32_t> &words) override {
    meet(&words, nullptr, [&] {
      if (rank != 0)
        words = *inputOf<std::vector<int32_t>>(0);
    });
  }

  std::vector<std::string> exchange(const std::string &mine) override {
    std::vector<std::string> all(size);
    meet(&mine, nullptr, [&] {
      for (int peer = 0; peer < size; ++peer)
        all[peer] = *inputOf<std::string>(peer);
    });
    return all;
  }

  void barrier() override {
    uint64_t seen = shared->released.current();
    checkAbandoned();
    if (++shared->arrivals == size) {
      shared->arrivals = 0;
      shared->released.advance();
    } else {
      shared->released.wait(seen, shared->spins);
    }
    checkAbandoned();
  }

  void abandon(const Error &error) override {
    std::call_once(shared->firstFailure, [&] { shared->failure = error; });
    shared->abandoned = true;
    shared->released.advance();
  }

  void checkAbandoned() override {
    if (!shared->abandoned)
      return;
    // Throwing frees this rank's buffers, which a slower rank may still be reading.
    while (shared->visitors > 0)
      std::this_thread::yield();
    throw shared->failure.value_or(Error(ErrorCode::RankFailure, "a rank failed"));
  }

private:
  template <typename Work>
  void meet(const void *in, void *out, Work work) {
    shared->slots[rank] = {in, out};
    barrier();
    {
      ++shared->visitors;
      std::unique_ptr<Shared, void (*)(Shared *)> leave(shared.get(),
                                                        [](Shared *all) { --all->visitors; });
      if (!shared->abandoned)
        work();
    }
    barrier();
  }

  template <typename T>
  const T *inputOf(int peer) const {
    return static_cast<const T *>(shared->slots[peer].in);
  }

  /// In rank order, and in blocks that stay in the first-level cache.
  void sum(int64_t begin, int64_t length, float *total) const {
    constexpr int64_t kBlock = 2048;
    for (int64_t start = 0; start < length; start += kBlock) {
      int64_t count = std::min(kBlock, length - start);
      std::copy_n(inputOf<float>(0) + begin + start, count, total + start);
      for (int peer = 1; peer < size; ++peer)
        std::transform(total + start, total + start + count, inputOf<float>(peer) + begin + start,
                       total + start, std::plus());
    }
  }

  std::shared_ptr<Shared> shared;
};

} // namespace

std::vector<std::unique_ptr<Team>> createThreadTeams(int ranks, bool spins) {
  auto shared = std::make_shared<Shared>(ranks, spins);
  std::vector<std::unique_ptr<Team>> teams(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    teams[rank] = std::make_unique<ThreadTeam>(shared, rank);
  return teams;
}

} // namespace kerf::runtime
