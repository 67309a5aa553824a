// A collective has two barriers. Between them, ranks read and write through each other's pointers.
#include "comm/ThreadGroup.h"

#include "support/Numbers.h"
#include "support/Signal.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

namespace kerf::runtime {
namespace {

constexpr int64_t kLineFloats = 16;

/// The messages from one rank to another: for each, its length and its words.
class Queue {
public:
  /// With room enough that decoding allocates nothing.
  Queue() { words.reserve(4096); }

  void push(std::span<const int32_t> message) {
    auto length = static_cast<int64_t>(message.size());
    words.insert(words.end(), {static_cast<int32_t>(length >> 30),
                               static_cast<int32_t>(length & ((1 << 30) - 1))});
    words.insert(words.end(), message.begin(), message.end());
  }

  bool pop(ProcessGroup::Words &message) {
    if (words.empty())
      return false;
    auto end = words.begin() + 2 + (int64_t{words[0]} << 30 | words[1]);
    message.assign(words.begin() + 2, end);
    words.erase(words.begin(), end);
    return true;
  }

private:
  ProcessGroup::Words words;
};

/// What the ranks of one process group share.
struct Shared {
  struct alignas(64) Slot {
    const void *in = nullptr;
    void *out = nullptr;
    std::mutex mutex;
    /// By sender.
    std::map<int, Queue> mail;
    Signal delivered;
  };

  explicit Shared(size_t ranks) : slots(ranks) {}

  std::vector<Slot> slots;
  Signal released;
  std::atomic<int> arrivals = 0;
  /// Ranks that are between the barriers, using the others' memory.
  std::atomic<int> visitors = 0;
};

/// What all ranks share.
struct World {
  World(int ranks, bool spins) : states(ranks), spins(spins) {}

  std::vector<RankState> states;
  bool spins;
  std::atomic<bool> abandoned = false;
  std::mutex mutex;
  std::optional<Error> failure;
  /// By the number of the split, and the first member.
  std::map<std::pair<int, int>, Shared> shared;
};

class ThreadGroup final : public ProcessGroup {
public:
  ThreadGroup(const std::shared_ptr<World> &world, int self, std::vector<int> ranks, int split)
      : world(world) {
    members = std::move(ranks);
    rank = static_cast<int>(std::ranges::find(members, self) - members.begin());
    size = static_cast<int>(members.size());
    terms.resize(size);
    localRank = self;
    localSize = static_cast<int>(world->states.size());
    state = {world, &world->states[self]};
    std::scoped_lock lock(world->mutex);
    shared = &world->shared.try_emplace({split, members[0]}, members.size()).first->second;
  }

  std::unique_ptr<ProcessGroup> split(std::vector<int> ranks) override {
    return std::make_unique<ThreadGroup>(world, localRank, std::move(ranks), ++splits);
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType) override {
    if (isSmallSum(size, count)) {
      meet(in, out, [&] { sum(0, count, reinterpret_cast<float *>(out)); });
      return;
    }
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

  bool showTerms(const std::byte *in, int64_t count,
                 const std::function<void(Terms)> &use) override {
    if (!isSmallSum(size, count))
      return false;
    meet(in, nullptr, [&] {
      for (int peer = 0; peer < size; ++peer)
        terms[peer] = inputOf<std::byte>(peer);
      use(terms);
    });
    return true;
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

  void post(int to, std::span<const int32_t> words) override {
    Shared::Slot &slot = shared->slots[to];
    {
      std::scoped_lock lock(slot.mutex);
      slot.mail[rank].push(words);
    }
    slot.delivered.advance();
  }

  void take(int from, Words &words) override {
    Shared::Slot &slot = shared->slots[rank];
    auto pop = [&] {
      std::scoped_lock lock(slot.mutex);
      return slot.mail[from].pop(words);
    };
    for (uint64_t seen = slot.delivered.current(); !pop(); seen = slot.delivered.current()) {
      checkAbandoned();
      wait(slot.delivered, seen);
    }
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
      wait(shared->released, seen);
    }
    checkAbandoned();
  }

  void abandon(const Error &error) override {
    std::scoped_lock lock(world->mutex);
    world->failure = world->failure.value_or(error);
    if (!world->abandoned.exchange(true)) {
      for (auto &[key, each] : world->shared) {
        each.released.advance();
        for (Shared::Slot &slot : each.slots)
          slot.delivered.advance();
      }
    }
  }

  void checkAbandoned() override {
    if (!world->abandoned)
      return;
    std::scoped_lock lock(world->mutex);
    // Throwing frees this rank's buffers, which a slower rank may still be reading.
    for (const auto &[key, each] : world->shared)
      while (each.visitors > 0)
        std::this_thread::yield();
    throw Error(*world->failure);
  }

  std::vector<int> findStalled() override {
    std::vector<int> busy;
    for (int other = 0; other < localSize; ++other)
      if (world->states[other].waits == 0)
        busy.push_back(other);
    return busy;
  }

private:
  void wait(Signal &signal, uint64_t seen) {
    Waiting waiting(*this);
    double seconds = state->timeout;
    if (signal.wait(seen, world->spins && !state->isInBackground, seconds, &state->prefetch))
      return;
    try {
      failOfTimeout(*this, seconds);
    } catch (const Error &error) {
      // While this rank still counts as waiting, and before a late one can reach its buffers.
      abandon({error.code, cat("rank ", localRank, ": ", error.what())});
    }
    checkAbandoned();
  }

  template <typename Work>
  void meet(const void *in, void *out, Work work) {
    shared->slots[rank].in = in;
    shared->slots[rank].out = out;
    barrier();
    {
      ++shared->visitors;
      std::unique_ptr<Shared, void (*)(Shared *)> leave(shared,
                                                        [](Shared *all) { --all->visitors; });
      if (!world->abandoned)
        work();
    }
    barrier();
  }

  template <typename T>
  const T *inputOf(int peer) const {
    return static_cast<const T *>(shared->slots[peer].in);
  }

  /// In rank order, so that all get the same bits, and in blocks that stay in the first-level
  /// cache.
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

  std::shared_ptr<World> world;
  Shared *shared;
  int splits = 0;
  std::vector<const std::byte *> terms;
};

} // namespace

std::vector<std::unique_ptr<ProcessGroup>> createThreadGroups(int ranks, bool spins) {
  auto world = std::make_shared<World>(ranks, spins);
  std::vector<int> all(ranks);
  std::iota(all.begin(), all.end(), 0);
  std::vector<std::unique_ptr<ProcessGroup>> processGroups(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    processGroups[rank] = std::make_unique<ThreadGroup>(world, rank, all, 0);
  return processGroups;
}

} // namespace kerf::runtime
