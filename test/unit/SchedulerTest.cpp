#include "serve/Scheduler.h"
#include "serve/Checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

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
    scheduler.complete(tokens);
    return {last.positions, last.positions + last.rows};
  }

  /// Plans a step, and returns its rows.
  int32_t start() {
    scheduler.plan(words);
    return (last = viewStep(words, words.data())).rows;
  }

  static Finish finishOf(const std::shared_ptr<Request> &request) {
    return request->wait(0, 0).finish;
  }

  SchedulerLimits limits{.step = {6, 4, 4, 3},
                         .maxContext = 40,
                         .pages = {3},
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

TEST_F(SchedulerTest, RequestsWhoseAdjustmentsDoNotFitWaitForALaterStep) {
  limits.step.adjustments = 4;
  Scheduler own(limits);
  for (int32_t first : {1, 2})
    own.add(
        makeRequest({.prompt = {first, 7, 8}, .maxNewTokens = 1, .repetitionPenalty = 2}, limits));
  own.plan(words);
  ASSERT_EQ(viewStep(words, words.data()).rows, 3);
  own.complete(Ids{3});
  ASSERT_TRUE(own.plan(words));
  StepView step = viewStep(words, words.data());
  ASSERT_EQ(step.outputs, 1);
  EXPECT_EQ(step.sampling[0].adjustments, 3);
  EXPECT_EQ(step.pages[step.sampling[0].firstAdjustment], 2);
}

TEST_F(SchedulerTest, AStepDoesNotLookAtTheRequestsThatWait) {
  // A step that did would make this take hours.
  constexpr size_t kCount = 1'000'000;
  std::vector<std::shared_ptr<Request>> requests(kCount);
  std::ranges::generate(requests, [&] { return add(1, 1); });
  for (size_t youngest = kCount - 1; scheduler.plan(words); --youngest) {
    scheduler.complete(Ids(4, 1));
    requests[youngest]->cancel();
  }
  EXPECT_EQ(finishOf(requests.front()), Finish::Length);
  EXPECT_EQ(finishOf(requests.back()), Finish::Cancelled);
  EXPECT_TRUE(scheduler.idle());
}

TEST_F(SchedulerTest, AShortPromptOvertakesALongOne) {
  auto lengthy = add(20, 1), brief = add(2, 1);
  EXPECT_EQ(step({1}), (Ids{0, 1, 2, 3, 0, 1}));
  EXPECT_EQ(finishOf(brief), Finish::Length);
  EXPECT_EQ(step({}), (Ids{4, 5, 6, 7, 8, 9}));
}

TEST_F(SchedulerTest, ARequestWaitsForPagesThatAnotherFrees) {
  auto first = add(33, 1), second = add(1, 20);
  EXPECT_EQ(step({}), (Ids{0, 1, 2, 3, 4, 5}));
  first->cancel();
  EXPECT_EQ(step({1}), (Ids{0}));
  EXPECT_EQ(finishOf(first), Finish::Cancelled);
  EXPECT_EQ(second->generated(), 1);
}

TEST_F(SchedulerTest, TheYoungestGivesUpItsPagesAndIsComputedAgain) {
  auto old = add(1, 40), young = add(1, 20);
  for (int32_t position = 0; position < 16; ++position)
    EXPECT_EQ(step({1, 2}), (Ids{position, position}));
  // The third page goes to the older one, and at 32 it takes the other's too.
  for (int32_t position = 16; position < 40; ++position)
    EXPECT_EQ(step({1}), Ids{position});
  EXPECT_EQ(finishOf(old), Finish::Length);
  EXPECT_EQ(step({}), (Ids{0, 1, 2, 3, 4, 5}));
  step({});
  EXPECT_EQ(step({3}).back(), 16);
  EXPECT_EQ(young->generated(), 17);
}

TEST_F(SchedulerTest, PagesBehindAWindowAreUsedAgain) {
  limits.step.requestPages = 20;
  limits.maxContext = 320;
  limits.pages = {20, 2};
  limits.window = 16;
  scheduler = Scheduler(limits);
  auto request = add(300, 1);
  while (!scheduler.idle()) {
    ASSERT_GT(start(), 0);
    const int32_t *pages = last.pages + last.firstWindowPages[0];
    std::set<int32_t> visible;
    int32_t oldest = std::max(last.positions[0] - 15, 0) / 16;
    for (int32_t index = oldest; index <= last.positions[last.rows - 1] / 16; ++index)
      EXPECT_TRUE(pages[index] != kScratchPage && visible.insert(pages[index]).second);
    scheduler.complete(Ids(last.outputs, 1));
  }
  EXPECT_EQ(finishOf(request), Finish::Length);
}

TEST_F(SchedulerTest, DecodesAreSpreadOverTheStages) {
  limits.pages = {8};
  limits.depth = 2;
  scheduler = Scheduler(limits);
  auto first = add(1, 9), second = add(1, 9), third = add(1, 9), fourth = add(1, 9);
  EXPECT_EQ(start(), 2);
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(start(), 2);
    scheduler.complete(Ids{1, 1});
  }
  // One of them is under way.
  first->cancel();
  third->cancel();
  EXPECT_EQ(start(), 1);
  scheduler.complete(Ids{1, 1});
  EXPECT_EQ((Ids{first->generated(), second->generated(), third->generated()}), (Ids{2, 3, 2}));
}

TEST_F(SchedulerTest, AStopTokenEndsOnlyItsOwnRequest) {
  auto stops = makeRequest({.prompt = {1}, .ignoreEos = true, .stopTokens = {7, 3}}, limits);
  scheduler.add(stops);
  auto other = add(1, 5);
  step({3, 3});
  EXPECT_EQ(finishOf(stops), Finish::Stop);
  EXPECT_EQ(finishOf(other), Finish::Running);
  EXPECT_THROW(makeRequest({.prompt = {1}, .stopTokens = {10}}, limits), Error);
}

TEST_F(SchedulerTest, PadsDecodesWithRowsOnTheScratchPage) {
  auto ends = add(1, 5), ignores = add(1, 5, true), fails = add(1, 5);
  step({9, 9, kNotFinite, 0});
  EXPECT_EQ(last.pages[last.firstPages[3]], kScratchPage);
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
