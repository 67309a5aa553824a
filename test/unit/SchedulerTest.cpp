#include "core/Scheduler.h"

#include <gtest/gtest.h>

namespace kerf::runtime {
namespace {

using Ids = std::vector<int32_t>;

class SchedulerTest : public testing::Test {
protected:
  std::shared_ptr<Request> add(int length, int32_t newTokens, bool ignoreEos = false) {
    auto request = makeRequest(
        {.prompt = Ids(length, 5), .maxNewTokens = newTokens, .ignoreEos = ignoreEos}, limits);
    scheduler.add(request);
    return request;
  }

  /// Runs a step whose outputs give `tokens`, and returns its positions.
  Ids step(const Ids &tokens) {
    EXPECT_TRUE(scheduler.plan(words));
    last = viewStep(words, words.data());
    EXPECT_EQ(last.outputs, std::ssize(tokens));
    scheduler.complete(tokens, nullptr);
    return {last.positions, last.positions + last.rows};
  }

  static Finish finishOf(const std::shared_ptr<Request> &request) {
    return request->wait(0, 0).finish;
  }

  SchedulerLimits limits{.step = {6, 4, 4, 3},
                         .maxContext = 40,
                         .pages = 3,
                         .vocabSize = 10,
                         .eosTokens = {9},
                         .batchSizes = {1, 2, 4}};
  Scheduler scheduler{limits};
  StepWords words;
  StepView last;
};

TEST_F(SchedulerTest, ChunksPromptsAndPutsDecodesFirst) {
  auto brief = add(2, 3), lengthy = add(11, 1);
  EXPECT_EQ(step({1}), (Ids{0, 1, 0, 1, 2, 3}));
  EXPECT_EQ(step({2}), (Ids{2, 4, 5, 6, 7, 8}));
  EXPECT_EQ(last.singles, 1);
  EXPECT_EQ(step({3, 4}), (Ids{3, 9, 10}));
  EXPECT_EQ(Ids(brief->tokens().begin(), brief->tokens().end()), (Ids{5, 5, 1, 2, 3}));
  EXPECT_EQ(finishOf(lengthy), Finish::Length);
  EXPECT_TRUE(scheduler.idle());
}

TEST_F(SchedulerTest, ARequestWaitsForPagesThatAnotherFrees) {
  auto first = add(1, 30), second = add(1, 20);
  EXPECT_EQ(step({1}), (Ids{0}));
  first->cancel();
  EXPECT_EQ(step({1}), (Ids{0}));
  EXPECT_EQ(finishOf(first), Finish::Cancelled);
  EXPECT_EQ(second->generated(), 1);
}

TEST_F(SchedulerTest, PadsDecodesWithRowsOnTheScratchPage) {
  auto ends = add(1, 5), ignores = add(1, 5, true), fails = add(1, 5);
  step({9, 9, kNotFinite, 0});
  EXPECT_EQ(last.pages[last.firstPages[3]], limits.pages);
  EXPECT_EQ(finishOf(ends), Finish::Eos);
  EXPECT_EQ(finishOf(ignores), Finish::Running);
  EXPECT_EQ(finishOf(fails), Finish::Failed);
  EXPECT_EQ(fails->generated(), 0);
}

TEST_F(SchedulerTest, StopsAtTheContextLength) {
  auto request = add(40, 5);
  for (int chunk = 0; chunk < 6; ++chunk)
    step({});
  EXPECT_EQ(step({1}).back(), 39);
  EXPECT_EQ(finishOf(request), Finish::Context);
  EXPECT_THROW(add(41, 1), Error);
  EXPECT_THROW(add(40, 2, true), Error);
}

} // namespace
} // namespace kerf::runtime
