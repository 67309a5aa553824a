// The scheduler's shortcuts, against a make-believe model whose every token depends on all that its
// pages and its slot hold.
#include "serve/Checks.h"
#include "serve/Scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

namespace kerf::runtime {
namespace {

using Ids = std::vector<int32_t>;
constexpr int32_t kVocabulary = 3;

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15 + 1;
  return state ^ state >> 29;
}

/// Mostly the token of three places back, so that drafts are often right.
int32_t tokenOf(uint64_t state, int32_t earlier) {
  return state % 5 ? earlier : static_cast<int32_t>(state / 5 % kVocabulary);
}

Ids expected(Ids tokens, int32_t count) {
  size_t length = tokens.size();
  while (tokens.size() < length + count)
    tokens.push_back(tokenOf(std::accumulate(tokens.begin(), tokens.end(), uint64_t{0}, mix),
                             tokens[std::max<size_t>(tokens.size(), 3) - 3]));
  return {tokens.begin() + static_cast<int64_t>(length), tokens.end()};
}

class Model {
public:
  explicit Model(SchedulerLimits limits) : limits(std::move(limits)) {}

  Ids run(const StepWords &words) {
    StepView step = viewStep(words, words.data());
    for (auto [from, to] : std::span(step.copyList, step.slotCopies))
      slots[to] = slots[from];
    Ids next(step.rows), picked;
    for (int32_t row = 0; row < step.rows; ++row)
      next[row] = feed(step, row);
    for (int32_t row : std::span(step.outputRows, step.outputs))
      picked.push_back(next[row]);
    return picked;
  }

private:
  struct Cell {
    int32_t token;
    uint64_t state;
  };

  int32_t feed(const StepView &step, int32_t row) {
    auto cell = [&](size_t pool, int32_t position) -> Cell & {
      int32_t first = (pool == kFullPool ? step.firstPages : step.firstWindowPages)[row];
      int32_t page = step.pages[first + position / kPageTokens];
      EXPECT_TRUE(page != kScratchPage && page <= limits.pages[pool]);
      return cells[pool][page * kPageTokens + position % kPageTokens];
    };
    int32_t position = step.positions[row];
    uint64_t state = 0;
    for (int32_t earlier = 0; earlier < position; ++earlier) {
      EXPECT_EQ(cell(kFullPool, earlier).state, state = mix(state, cell(kFullPool, earlier).token));
      if (earlier > position - limits.window)
        EXPECT_EQ(cell(kWindowPool, earlier).state, state);
    }
    if (limits.hasSlots() && position > 0)
      EXPECT_EQ(slots[step.stateSlots[row]], state);
    slots[step.stateSlots[row]] = state = mix(state, step.tokens[row]);
    for (size_t pool = 0; pool <= (limits.window ? kWindowPool : kFullPool); ++pool)
      cell(pool, position) = {step.tokens[row], state};
    return tokenOf(state, cell(kFullPool, std::max(position - 2, 0)).token);
  }

  SchedulerLimits limits;
  std::array<std::map<int32_t, Cell>, 2> cells;
  std::map<int32_t, uint64_t> slots;
};

SchedulerLimits usualLimits() {
  return {.step = {40, 16, 5, 10},
          .maxContext = 160,
          .pages = {40},
          .vocabSize = kVocabulary,
          .sharesPrefixes = true,
          .speculativeRows = 12};
}

Statistics statisticsOf(const Scheduler &scheduler) {
  Statistics sums;
  scheduler.addTo(sums);
  return sums;
}

TEST(CacheTest, NoShortcutChangesAToken) {
  Statistics all;
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    auto below = [&](int64_t end) { return static_cast<int32_t>(random() % end); };
    SchedulerLimits limits = usualLimits();
    limits.window = seed % 2 ? 5 + below(40) : 0;
    limits.pages = {10 + below(30), limits.windowPages() + below(12), seed % 3 ? 0 : 1 + below(8)};
    limits.idlePages[kFullPool] = 1 + below(40);
    limits.depth = 1 + below(3);
    limits.restartLengths = seed % 5 ? Ids() : Ids{50};
    Scheduler scheduler(limits);
    Model model(limits);
    std::vector<std::shared_ptr<Request>> requests;
    std::deque<Ids> underWay;
    for (StepWords words; requests.size() < 40 || !scheduler.idle();) {
      if (requests.size() < 40 && below(6) == 0) {
        // Mostly it goes on from some part of an earlier one.
        auto earlier = requests.empty() ? std::span<const int32_t>()
                                        : requests[below(std::ssize(requests))]->tokens();
        Ids prompt(earlier.begin(),
                   earlier.begin() + std::min<int64_t>(below(110), std::ssize(earlier)));
        std::generate_n(std::back_inserter(prompt), prompt.empty() + below(3) * below(10),
                        [&] { return below(kVocabulary); });
        scheduler.add(requests.emplace_back(
            makeRequest({.prompt = prompt, .maxNewTokens = 1 + below(30)}, limits)));
      }
      if (!requests.empty() && below(25) == 0)
        requests.back()->cancel();
      bool started = scheduler.plan(words);
      ASSERT_TRUE(started || !underWay.empty() || scheduler.idle()) << "seed " << seed;
      if (started)
        underWay.push_back(model.run(words));
      if (!underWay.empty() && (!started || std::ssize(underWay) == limits.depth)) {
        scheduler.complete(underWay.front());
        underWay.pop_front();
      }
    }
    for (const std::shared_ptr<Request> &request : requests) {
      std::span<const int32_t> got = request->wait(0, 0).generated;
      int32_t count = request->cancelled ? request->generated() : request->limit;
      EXPECT_EQ(Ids(got.begin(), got.end()), expected(request->options.prompt, count))
          << "seed " << seed;
    }
    scheduler.addTo(all);
  }
  EXPECT_EQ(all.heldTokens, 0);
  EXPECT_GT(all.cachedPromptTokens, all.promptTokens / 5);
  EXPECT_GT(std::min(all.preemptions, all.acceptedDraftTokens), 100);
}

class SharingTest : public testing::Test {
protected:
  /// Runs them together, and returns how many of each one's tokens were cached.
  Ids run(const std::vector<RequestOptions> &batch) {
    std::vector<std::shared_ptr<Request>> requests;
    for (RequestOptions options : batch) {
      options.maxNewTokens = 1;
      scheduler.add(requests.emplace_back(makeRequest(options, limits)));
    }
    for (StepWords words; scheduler.plan(words);)
      scheduler.complete(Ids(viewStep(words, words.data()).outputs));
    Ids cached;
    for (const std::shared_ptr<Request> &request : requests)
      cached.push_back(request->wait(0, 0).cachedTokens);
    return cached;
  }

  SchedulerLimits limits = usualLimits();
  Scheduler scheduler{limits};
  const RequestOptions zeros{Ids(100, 0)}, ones{Ids(100, 1)}, twos{Ids(100, 2)};
};

TEST_F(SharingTest, SamplesComputeTheirPromptOnce) {
  EXPECT_EQ(run({zeros, zeros, ones, zeros}), (Ids{0, 96, 0, 96}));
  limits.pages[kSlotPool] = 8;
  scheduler = Scheduler(limits);
  RequestOptions branch = zeros;
  branch.prompt[70] = 1;
  EXPECT_EQ(run({zeros, zeros, branch}), (Ids{0, 96, 64}));
}

TEST_F(SharingTest, SaltsKeepRequestsApart) {
  RequestOptions salted = zeros;
  salted.cacheSalt = "tenant";
  EXPECT_EQ(run({zeros, salted}), (Ids{0, 0}));
  EXPECT_EQ(run({salted}), Ids{96});
}

TEST_F(SharingTest, TheLeastRecentlyUsedPagesGoFirst) {
  limits.pages = {15};
  scheduler = Scheduler(limits);
  for (const RequestOptions &options : {zeros, ones, zeros, twos})
    run({options});
  EXPECT_EQ(statisticsOf(scheduler).keptTokens, 14 * kPageTokens);
  EXPECT_EQ(run({zeros}), Ids{96});
  EXPECT_EQ(run({ones}), Ids{32});
}

TEST(PacerTest, AStepBesideDecodesTakesAboutFiveOfTheirs) {
  Pacer pacer;
  EXPECT_EQ(pacer.promptRows(1), INT32_MAX);
  pacer.observe(1, 0, 0.01);
  for (double eachRow : {0.0001, 0.001}) {
    for (int step = 0; step < 8; ++step)
      pacer.observe(1, pacer.promptRows(1),
                    0.01 + eachRow * static_cast<double>(pacer.promptRows(1)));
    EXPECT_NEAR(static_cast<double>(pacer.promptRows(1)), 0.04 / eachRow, 1);
  }
  EXPECT_EQ(pacer.promptRows(0), INT32_MAX);
}

} // namespace
} // namespace kerf::runtime
