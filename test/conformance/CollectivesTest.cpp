// Under mpirun the ranks are the processes; else they are threads, in several numbers.
#include "Harness.h"

#include "comm/ThreadGroup.h"
#include "hal/Plugins.h"

#include <numeric>
#include <thread>

namespace kerf::runtime::testing {
namespace {

struct Member {
  ProcessGroup &group;
  Device &device;
  Communicator &ranks;
  DType type;

  /// Small whole numbers, which every type sums exactly.
  static Values valuesOf(int rank, int64_t first, int64_t count) {
    Values values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = static_cast<double>(((first + i) * 7 + int64_t{rank} * 3) % 13 - 6);
    return values;
  }

  Values sums(int64_t first, int64_t count) const {
    Values total(count);
    for (int rank = 0; rank < group.size; ++rank)
      std::ranges::transform(total, valuesOf(rank, first, count), total.begin(), std::plus());
    return total;
  }

  Buffer input(int64_t count) const {
    Buffer buffer(device, type, 1, count);
    buffer.write(valuesOf(group.rank, 0, count));
    return buffer;
  }

  /// Equal, uneven, and with idle ranks.
  std::vector<std::vector<int64_t>> allCounts() const {
    std::vector<std::vector<int64_t>> all(3);
    for (int64_t rank = 0; rank < group.size; ++rank) {
      all[0].push_back(64);
      all[1].push_back(rank == 1 ? 300001 : 5 + 3 * rank);
      all[2].push_back(rank % 2 == 0 && group.size > 1 ? 0 : 17);
    }
    return all;
  }
};

void runRank(ProcessGroup &group, const std::vector<int32_t> &gpus,
             const std::function<void(Member &)> &body) {
  try {
    std::unique_ptr<Device> device = createDevice(group, gpus);
    Communicator &ranks = device->connect(group, /*relays=*/true);
    for (DType type :
         onCuda() ? std::vector{DType::F32, DType::BF16, DType::F16} : std::vector{DType::F32}) {
      SCOPED_TRACE(cat("rank ", group.rank, " of ", group.size, ", ", nameOf(type)));
      Member member{group, *device, ranks, type};
      body(member);
    }
    group.barrier();
  } catch (const Error &error) {
    group.abandon(error);
    ADD_FAILURE() << error.what();
  }
}

void onEachRank(const std::function<void(Member &)> &body) {
  int gpus = onCuda() ? loadCudaPlugin().countGpus() : 1;
  if (isUnderMpiLauncher()) {
    std::unique_ptr<ProcessGroup> group = loadMpiPlugin().join(nullptr);
    runRank(*group, std::vector<int32_t>(gpus < group->size ? group->size : 0), body);
    return;
  }
  // On CUDA: NCCL between as many GPUs as there are, then ranks that share GPUs.
  std::vector<std::vector<int32_t>> placements{{0}, {0, 0}, {0, gpus - 1, 0, 0, gpus - 1}};
  for (int count = 2; count <= std::min(gpus, 4); ++count) {
    placements.emplace_back(count);
    std::iota(placements.back().begin(), placements.back().end(), 0);
  }
  for (const std::vector<int32_t> &placement : placements) {
    auto processGroups = createThreadGroups(static_cast<int>(placement.size()), false);
    std::vector<std::jthread> threads;
    threads.reserve(processGroups.size());
    for (const std::unique_ptr<ProcessGroup> &group : processGroups)
      threads.emplace_back([&] { runRank(*group, placement, body); });
  }
}

TEST(Collectives, AllReduceSumsEveryRank) {
  onEachRank([](Member &self) {
    for (int64_t count : {1, 576, 600003}) {
      Buffer in = self.input(count), out(self.device, self.type, 1, count);
      self.ranks.allReduce(in.view.data, out.view.data, count, self.type);
      // The input is free for other use at once, as the arena assumes.
      in.write(Values(count, 99));
      EXPECT_TRUE(out.read() == self.sums(0, count)) << count;
    }
  });
}

TEST(Collectives, SomeRanksCanSumTheTermsThemselves) {
  onEachRank([](Member &self) {
    for (int64_t count : {576, 600003}) {
      Buffer in = self.input(count), out(self.device, self.type, 1, count);
      Values got(count);
      auto add = [&](Communicator::Terms terms) {
        for (const std::byte *term : terms)
          std::transform(got.begin(), got.end(), reinterpret_cast<const float *>(term), got.begin(),
                         std::plus());
      };
      if (self.group.rank % 2 == 1 || !self.ranks.showTerms(in.view.data, count, add)) {
        self.ranks.allReduce(in.view.data, out.view.data, count, self.type);
        got = out.read();
      }
      EXPECT_TRUE(got == self.sums(0, count)) << count;
    }
  });
}

TEST(Collectives, AllGatherJoinsInRankOrder) {
  onEachRank([](Member &self) {
    for (const std::vector<int64_t> &counts : self.allCounts()) {
      Values want;
      for (int rank = 0; rank < self.group.size; ++rank)
        std::ranges::copy(Member::valuesOf(rank, 0, counts[rank]), std::back_inserter(want));
      Buffer out(self.device, self.type, 1, std::ssize(want));
      self.ranks.allGather(self.input(counts[self.group.rank]).view.data, out.view.data, counts,
                           self.type);
      EXPECT_TRUE(out.read() == want) << counts[0];
    }
  });
}

TEST(Collectives, ReduceScatterGivesEachRankItsPart) {
  onEachRank([](Member &self) {
    for (const std::vector<int64_t> &counts : self.allCounts()) {
      int64_t own = counts[self.group.rank];
      Buffer out(self.device, self.type, 1, own);
      self.ranks.reduceScatter(self.input(std::reduce(counts.begin(), counts.end())).view.data,
                               out.view.data, counts, self.type);
      int64_t first = std::reduce(counts.begin(), counts.begin() + self.group.rank);
      EXPECT_TRUE(out.read() == self.sums(first, own)) << counts[0];
    }
  });
}

TEST(Collectives, AMessageGoesDownTheLine) {
  onEachRank([](Member &self) {
    for (int64_t count : {1, 70001}) {
      Buffer in = self.input(count), out(self.device, self.type, 1, count);
      if (self.group.rank > 0)
        self.ranks.receive(out.view.data, count, self.type);
      if (self.group.rank + 1 < self.group.size)
        self.ranks.send(in.view.data, count, self.type);
      in.write(Values(count, 99));
      Values got = out.read();
      EXPECT_TRUE(self.group.rank == 0 || got == Member::valuesOf(self.group.rank - 1, 0, count));
    }
  });
}

TEST(Collectives, DetachedOnesHaveEndedOnceTheLastIsJoined) {
  onEachRank([](Member &self) {
    constexpr int64_t kCount = 50000;
    Buffer in = self.input(kCount);
    std::vector<Buffer> outs;
    outs.reserve(3);
    while (outs.size() < 3)
      outs.emplace_back(self.device, self.type, 1, kCount);
    int64_t ticket = 0;
    for (Buffer &out : outs)
      ticket = self.device.detach(
          [&] { self.ranks.allReduce(in.view.data, out.view.data, kCount, self.type); });
    self.device.join(ticket);
    for (const Buffer &out : outs)
      EXPECT_TRUE(out.read() == self.sums(0, kCount));
  });
}

TEST(Collectives, PostsKeepTheirOrderWithinEachGroup) {
  onEachRank([](Member &self) {
    std::vector<int> alike;
    for (int rank = self.group.rank % 2; rank < self.group.size; rank += 2)
      alike.push_back(rank);
    std::unique_ptr<ProcessGroup> subgroup = self.group.split(alike);
    const std::vector<ProcessGroup::Words> messages{ProcessGroup::Words(100000, alike[0]), {}, {7}};
    for (const ProcessGroup::Words &message : messages)
      subgroup->post((subgroup->rank + 1) % subgroup->size, message);
    for (ProcessGroup::Words got; const ProcessGroup::Words &message : messages) {
      subgroup->take((subgroup->rank + subgroup->size - 1) % subgroup->size, got);
      EXPECT_TRUE(got == message);
    }
    subgroup->flush();
  });
}

TEST(Collectives, ACaptureReadsItsInputsWhenReplayed) {
  onEachRank([](Member &self) {
    constexpr int64_t kCount = 96;
    Buffer in(self.device, self.type, 1, kCount), out(self.device, self.type, 1, kCount);
    std::function<void()> work = [&] {
      self.ranks.allReduce(in.view.data, out.view.data, kCount, self.type);
    };
    std::function<void()> replay = self.device.capture(work);
    for (int64_t first : {0, 5}) {
      in.write(Member::valuesOf(self.group.rank, first, kCount));
      (replay ? replay : work)();
      EXPECT_EQ(out.read(), self.sums(first, kCount));
    }
  });
}

TEST(Collectives, AnErrorOnOneRankReachesAll) {
  onEachRank([](Member &self) {
    int last = self.group.size - 1;
    std::string message;
    try {
      together(self.group, [&] {
        if (self.group.rank == last)
          fail(ErrorCode::NotFound, "no such tensor");
      });
    } catch (const Error &error) {
      message = error.what();
    }
    EXPECT_EQ(message, last ? cat("rank ", last, ": no such tensor") : "no such tensor");
  });
}

} // namespace
} // namespace kerf::runtime::testing
