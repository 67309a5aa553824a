// Whole engines on the bundles that the build compiles from tiny.json.
#include "serve/Engine.h"

#include "Emulation.h"

#include <gtest/gtest.h>

#include <dlfcn.h>

namespace {
std::atomic<int64_t> heapAllocations = 0;
} // namespace

void *operator new(size_t bytes) {
  ++heapAllocations;
  if (void *memory = std::malloc(bytes))
    return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void *memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void *memory, size_t) noexcept { std::free(memory); }

namespace kerf::runtime {
namespace {

using Ids = std::vector<int32_t>;

EngineOptions optionsFor(const char *bundle) {
  ::setenv("KERF_CUDA_BACKEND", KERF_EMULATED_BACKEND, 1);
  return {.bundle = std::filesystem::path(KERF_TEST_BUNDLES) / bundle, .randomWeights = true};
}

RequestOptions sampled(Ids prompt, int32_t count, uint64_t seed = 1) {
  return {std::move(prompt), count, 1.0F, 20, 0.9F, seed, /*ignoreEos=*/true};
}

Ids result(const std::shared_ptr<Request> &request) {
  Request::State state = request->wait(SIZE_MAX, -1);
  EXPECT_EQ(state.finish, Finish::Length);
  return {state.generated.begin(), state.generated.end()};
}

/// How much more `count()` grows with ten more decode steps.
template <typename Count>
int64_t costOfTenSteps(Engine &engine, const Count &count) {
  auto cost = [&](int32_t tokens) {
    int64_t before = count();
    for (const auto &request : engine.submit(std::vector(3, sampled({1, 2, 3}, tokens))))
      request->wait(SIZE_MAX, -1);
    return count() - before;
  };
  cost(2);
  return cost(12) - cost(2);
}

TEST(Engine, ADecodeStepAllocatesNothing) {
  EngineOptions options = optionsFor("cpu-tp3");
  options.threads = 6;
  Engine engine(options);
  EXPECT_EQ(costOfTenSteps(engine, [] { return heapAllocations.load(); }), 0);
}

TEST(Engine, ACudaDecodeStepIsOneGraphAndOneWait) {
  Engine engine(optionsFor("cuda-tp1"));
  auto *read = reinterpret_cast<decltype(&kerfEmulatedCounters)>(
      ::dlsym(::dlopen(KERF_EMULATED_BACKEND, RTLD_NOW), "kerfEmulatedCounters"));
  using emulation::Counters;
  auto cost = [&](int64_t Counters::*counter) {
    return costOfTenSteps(engine, [&] {
      Counters now{};
      read(&now);
      return now.*counter;
    });
  };
  EXPECT_EQ(cost(&Counters::graphLaunches), 10);
  EXPECT_EQ(cost(&Counters::waits), 10);
  EXPECT_EQ(cost(&Counters::directLaunches), 0);
  EXPECT_EQ(cost(&Counters::allocations), 0);
}

TEST(Engine, TokensDependOnTheSeedAndNotOnTheBatch) {
  EngineOptions options = optionsFor("cpu-tp3");
  options.stepTokens = 5;
  options.kvMemory = 24 << 10; // Too little for all at once, so pages are reused.
  Engine engine(options);
  std::vector<RequestOptions> batch(12);
  for (int index = 0; index < 12; ++index)
    batch[index] = sampled(Ids(1 + 3 * index, index), 20, index);
  ASSERT_LT(engine.info().limits.pages[kFullPool], 20);
  auto requests = engine.submit(batch);
  for (int index = 0; index < 12; ++index)
    EXPECT_EQ(result(requests[index]), result(engine.submit({batch[index]})[0])) << index;
  ++batch[0].seed;
  EXPECT_NE(result(requests[0]), result(engine.submit({batch[0]})[0]));
}

TEST(Engine, ARefusedBatchLeavesItWorking) {
  Engine engine(optionsFor("cpu-tp3"));
  EXPECT_THROW(engine.submit({sampled({1}, 2), sampled({1000}, 2)}), Error);
  EXPECT_EQ(result(engine.submit({sampled({1}, 2)})[0]).size(), 2U);
}

TEST(Engine, AFullQueueSaysSoAndTakesMoreOnceOneHasEnded) {
  EngineOptions options = optionsFor("cpu-tp3");
  options.maxRequests = 2;
  Engine engine(options);
  auto open = engine.submit(std::vector(2, sampled({1}, 2000)));
  try {
    engine.submit(std::vector(2, sampled({1}, 1)));
    ADD_FAILURE() << "the queue took more than its limit";
  } catch (const Error &error) {
    EXPECT_EQ(error.code, ErrorCode::QueueFull);
  }
  open[0]->cancel();
  open[0]->wait(SIZE_MAX, -1);
  EXPECT_EQ(result(engine.submit({sampled({1}, 1)})[0]).size(), 1U);
}

TEST(Engine, DestroyingItEndsOpenRequests) {
  std::vector<std::shared_ptr<Request>> requests;
  {
    EngineOptions options = optionsFor("cpu-tp3");
    options.maxBatch = 1;
    requests = Engine(options).submit(std::vector(50, sampled({1}, 2000)));
  }
  EXPECT_EQ(requests.back()->wait(SIZE_MAX, -1).finish, Finish::Cancelled);
}

} // namespace
} // namespace kerf::runtime
