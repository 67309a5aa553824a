// Requests from several threads, with cancellations and a cache that is far too small. It is built
// twice, once under ThreadSanitizer.
#include "serve/Engine.h"
#include "support/Random.h"

#include <gtest/gtest.h>

#include <deque>
#include <malloc.h>

namespace kerf::runtime {
namespace {

using Ids = std::vector<int32_t>;

constexpr int kClients = 4;

struct Job {
  explicit Job(uint64_t seed) {
    uint64_t draws = 0;
    auto below = [&](int32_t limit) {
      return static_cast<int32_t>(randomAt(seed, draws++) % limit);
    };
    options.prompt.resize(1 + below(below(10) == 0 ? 70 : 12));
    std::ranges::generate(options.prompt, [&] { return below(50); });
    options.maxNewTokens = 1 + below(below(5) == 0 ? 40 : 8);
    options.temperature = static_cast<float>(below(2));
    options.seed = seed;
    options.stopTokens.resize(below(3));
    std::ranges::generate(options.stopTokens, [&] { return below(50); });
    cancelAfter = below(8) == 0 ? below(4) : -1;
  }

  RequestOptions options;
  /// Tokens, or -1 for never.
  int32_t cancelAfter;
  Finish finish = Finish::Running;
  Ids tokens;
};

/// Keeps a few requests open, and tries again when the queue is full.
void runClient(Engine &engine, std::span<Job> jobs) {
  std::deque<std::pair<Job *, std::shared_ptr<Request>>> open;
  auto finishOldest = [&] {
    auto [job, request] = open.front();
    open.pop_front();
    if (job->cancelAfter >= 0) {
      request->wait(job->cancelAfter, -1);
      request->cancel();
    }
    Request::State state = request->wait(SIZE_MAX, -1);
    job->finish = state.finish;
    job->tokens.assign(state.generated.begin(), state.generated.end());
  };
  for (auto job = jobs.begin(); job != jobs.end() || !open.empty();) {
    try {
      if (job == jobs.end() || open.size() == 8) {
        finishOldest();
        continue;
      }
      open.emplace_back(&*job, engine.submit({job->options})[0]);
      ++job;
    } catch (const Error &error) {
      ASSERT_EQ(error.code, ErrorCode::QueueFull) << error.what();
      std::this_thread::yield();
      if (!open.empty())
        finishOldest();
    }
  }
}

void runClients(Engine &engine, std::span<Job> jobs) {
  std::vector<std::jthread> clients;
  clients.reserve(kClients);
  for (size_t client = 0, each = jobs.size() / kClients; client < kClients; ++client)
    clients.emplace_back(runClient, std::ref(engine), jobs.subspan(client * each, each));
}

void soak(const char *bundle, size_t count) {
  EngineOptions options{.bundle = std::filesystem::path(KERF_TEST_BUNDLES) / bundle,
                        .randomWeights = true,
                        .maxBatch = 12,
                        .stepTokens = 24,
                        .kvMemory = 20 << 10,
                        .maxRequests = 24};
  Engine engine(options);
  const SchedulerLimits &limits = engine.info().limits;
  ASSERT_LT(limits.cachedTokens, 12 * 110) << "a full batch of the longest must not fit";
  std::vector<Job> jobs;
  for (uint64_t seed = 0; seed < count; ++seed)
    jobs.emplace_back(seed).tokens.reserve(40);
  runClients(engine, std::span(jobs).first(count / 2));
  size_t halfway = ::mallinfo2().uordblks;
  runClients(engine, std::span(jobs).last(count / 2));
  EXPECT_LT(::mallinfo2().uordblks, halfway + (16 << 10)) << "the heap grows";

  options.bundle.replace_filename("soak-alone");
  options.kvMemory = 0;
  options.threads = 1;
  Engine alone(options);
  int64_t cancelled = 0;
  for (Job &job : jobs) {
    SCOPED_TRACE(cat("seed ", job.options.seed));
    std::shared_ptr<Request> request = alone.submit({job.options})[0];
    Request::State want = request->wait(SIZE_MAX, -1);
    if (job.finish == Finish::Cancelled) {
      ++cancelled;
      ASSERT_GE(job.cancelAfter, 0);
      want.generated = want.generated.first(std::min(job.tokens.size(), want.generated.size()));
    } else {
      ASSERT_EQ(job.finish, want.finish);
    }
    ASSERT_EQ(job.tokens, Ids(want.generated.begin(), want.generated.end()));
  }
  EXPECT_GT(cancelled, 0);
}

TEST(Soak, EachResultIsThatOfTheRequestAlone) { soak("soak-tp3", 2000); }
TEST(Soak, TheSameWithPipelineAndContextParallelismThatOverlap) { soak("soak-stages", 400); }
TEST(Soak, TheSameWithReplicasThatShareWeights) { soak("soak-replicas", 400); }

} // namespace
} // namespace kerf::runtime
