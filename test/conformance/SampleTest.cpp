#include "Harness.h"

#include <cmath>

namespace kerf::runtime::testing {
namespace {

struct Case {
  /// The others are far below.
  std::vector<std::pair<int32_t, double>> logits;
  Sampling how;
  int32_t want;
  std::vector<Adjustment> adjustments;
};

TEST_P(KernelTest, SamplingFollowsTheStatedRule) {
  for (int32_t vocabulary : {41, 17001}) {
    int32_t last = vocabulary - 1;
    // At temperature 1, in the order of their ids: 0.237, 0.087, 0.032 and 0.644.
    std::vector<std::pair<int32_t, double>> four{{3, 2}, {20, 1}, {21, 0}, {last, 3}};
    std::vector<Case> cases{
        {four, {}, last},
        {{{30, -1}, {7, -1}, {last, -1}}, {}, 7}, // The lowest id wins a tie.
        {four, {1, 0, 1, 0.23F}, 3},
        {four, {1, 0, 1, 0.24F}, 20},
        {four, {1, 0, 1, 0.34F}, 21},
        {four, {1, 0, 1, 0.99999F}, last},
        {four, {0.5F, 0, 1, 0.11F}, 3}, // Now 0.117, 0.016, 0.002 and 0.865.
        {four, {0.5F, 0, 1, 0.23F}, last},
        {four, {1, 2, 1, 0.26F}, 3}, // Of the best two, 0.269 and 0.731.
        {four, {1, 2, 1, 0.28F}, last},
        {four, {1, 1, 1, 0}, last},
        {four, {1, 0, 0.6F, 0}, last}, // 0.644 is enough alone.
        {four, {1, 0, 0.7F, 0.26F}, 3},
        {four, {1, 0, 0.9F, 0.28F}, 20},
        {four, {1, 2, 0.7F, 0}, last}, // Top-p counts within the top k: 0.731.
        {{{5, 1}, {9, 1}}, {1, 1, 1, 0.75F}, 9},
        {{{2, 1}, {last, NAN}}, {}, kNotFinite},
        {{{0, -NAN}, {2, 1}}, {1, 3, 0.5F, 0.5F}, kNotFinite},
        {{{8, INFINITY}}, {}, kNotFinite},
        {{{8, -INFINITY}}, {}, kNotFinite},
        {four, {.temperature = 1, .uniform = 0.28F, .minP = 0.3F}, last}, // As the best two.
        {four, {.temperature = 1, .uniform = 0.28F, .minP = 0.1F}, 20},
        {four, {.temperature = 1, .minP = 1}, last},
        {four, {}, 3, {{last, -INFINITY}}},
        {four, {1, 0, 1, 0.99999F}, 21, {{last, -INFINITY}}},
        {four, {}, 3, {{3, 1.001F}}}, // bf16 could not hold this logit.
        {four, {.repetitionPenalty = 1.6F}, 3, {{last, 0, 0}}},
        {four, {.repetitionPenalty = 1.6F}, last, {{last, 0, -1}}},
        {four, {.repetitionPenalty = 2}, 3, {{last, 0.5F, 0}}}, // The bias comes first.
        {{{4, -1}, {6, -1.5}}, {.repetitionPenalty = 2}, 6, {{4, 0, 0}}},
        {four, {.presencePenalty = 1.5F}, 3, {{3, 0, 0}, {last, 0, 1}}},
        {four, {.presencePenalty = 0.4F}, last, {{last, 0, 3}}},
        {four, {.frequencyPenalty = 0.4F}, 3, {{last, 0, 3}}},
        {{{8, NAN}}, {}, kNotFinite, {{8, -INFINITY}}},
    };
    StepBuilder step(kLimits);
    Values logits;
    std::vector<int32_t> want;
    for (const Case &one : cases) {
      logits.resize(logits.size() + vocabulary, -200);
      for (auto [token, logit] : one.logits)
        logits[logits.size() - vocabulary + token] = logit;
      step.addOutput(step.add(std::array{0}, 0, std::array{0}), one.how, one.adjustments);
      want.push_back(one.want);
    }
    View view = filled(logits, std::ssize(cases), vocabulary).view;
    view.outputs = true;
    std::vector<int32_t> got(want.size());
    std::byte *tokens = device->allocate(std::ssize(got) * 4);
    run(Sample{view, reinterpret_cast<int32_t *>(tokens)}, step);
    device->download(got.data(), tokens, std::ssize(got) * 4);
    EXPECT_EQ(got, want) << vocabulary;
  }
}

TEST_P(KernelTest, AMaskGoesBeforeAnyBias) {
  constexpr int64_t kWidth = 2050;
  Values logits(4 * kWidth, 0);
  std::vector<uint32_t> mask(ceilDiv(kWidth, 32));
  mask[0] = 1U << 31;
  mask.back() = 2;
  StepBuilder step(kLimits);
  std::array<Adjustment, 2> biases{{{5, 90}, {2049, 1}}};
  auto addRow = [&] { return step.add(std::array{0}, 0, std::array{0}); };
  step.addOutput(addRow(), {}, {}, mask);
  step.addOutput(addRow(), {}, biases, mask);
  step.addOutput(addRow(), {.temperature = 0.5F, .topP = 0.99F, .uniform = 0.6F}, {}, mask);
  step.addOutput(addRow(), {}, std::array<Adjustment, 2>{{{31, -INFINITY}, {2049, -INFINITY}}},
                 mask);
  View view = filled(logits, 4, kWidth).view;
  view.outputs = true;
  std::vector<int32_t> got(4);
  std::byte *tokens = device->allocate(std::ssize(got) * 4);
  run(Sample{view, reinterpret_cast<int32_t *>(tokens)}, step);
  device->download(got.data(), tokens, std::ssize(got) * 4);
  EXPECT_EQ(got, (std::vector{31, 2049, 2049, 31}));
}

TEST_P(KernelTest, AScoreSumsUpAPartOfTheVocabulary) {
  for (int64_t width : {0, 2, 3001}) {
    Values logits(width, -4);
    if (width > 2) {
      logits[2500] = logits[1200] = 2;
      logits[3000] = 1;
    }
    StepBuilder step(kLimits);
    step.addOutput(step.add(std::array{0}, 0, std::array{0}), {.likeliest = 4, .target = 3100});
    View view = filled(logits, 1, width).view;
    Buffer sums(*device, DType::F32, 1, Score::kColumns);
    view.outputs = sums.view.outputs = true;
    run(Score{view, 100, nullptr, sums.view}, step);
    Values got = sums.read(), likeliest;
    for (int64_t at = Score::kLikeliest; at < Score::kColumns && std::isfinite(got[at]); at += 2)
      likeliest.insert(likeliest.end(), {got[at], got[at + 1]});
    if (width > 2) {
      EXPECT_EQ(likeliest, (Values{2, 1300, 2, 2600, 1, 3100, -4, 100}));
      EXPECT_NEAR(got[Score::kSum], 2 + std::exp(-1) + 2998 * std::exp(-6), 1e-4);
    } else {
      EXPECT_EQ(likeliest, width ? (Values{-4, 100, -4, 101}) : Values());
      EXPECT_EQ(got[Score::kSum], width);
    }
    EXPECT_EQ(got[Score::kPeak], width ? likeliest[0] : -INFINITY);
    EXPECT_EQ(got[Score::kTarget], width > 2 ? 1 : -INFINITY);
  }
}

TEST_P(KernelTest, ALocalArgmaxTakesTheFirstBestToken) {
  constexpr int64_t kWidth = 3001;
  Values logits(3 * kWidth, -9);
  logits[2500] = logits[1200] = -2;
  logits[2 * kWidth - 1] = 4;
  logits[2 * kWidth + 5] = -INFINITY;
  StepBuilder step(kLimits);
  for (int row = 0; row < 3; ++row)
    step.addOutput(step.add(std::array{0}, 0, std::array{0}), {});
  View view = filled(logits, 3, kWidth).view;
  Buffer candidates(*device, DType::F32, 3, 6);
  view.outputs = candidates.view.outputs = true;
  run(LocalArgmax{view, 100, 1, candidates.view}, step);
  Values got = candidates.read();
  EXPECT_EQ(Values(got.begin(), got.begin() + 12),
            (Values{0, 0, -2, 1300, 0, 0, 0, 0, 4, 3100, 0, 0}));
  EXPECT_TRUE(std::isnan(got[14]));
  view.width = 0;
  run(LocalArgmax{view, 100, 0, candidates.view}, step);
  EXPECT_EQ(candidates.read()[0], -INFINITY);
}

} // namespace
} // namespace kerf::runtime::testing
