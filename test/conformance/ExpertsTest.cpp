// Quantised matrices, and stacks of them.
#include "Harness.h"

#include <cmath>
#include <numeric>

namespace kerf::runtime::testing {
namespace {

double dot(const Values &x, int64_t xAt, const Values &w, int64_t wAt, int64_t count) {
  return std::inner_product(x.begin() + xAt, x.begin() + xAt + count, w.begin() + wAt, 0.0);
}

std::vector<Coding> allCodings() {
  return {{CodeType::E4M3, ScaleType::F32},        {CodeType::E4M3, ScaleType::E8M0},
          {CodeType::Int4, ScaleType::F16, true},  {CodeType::Int4, ScaleType::BF16},
          {CodeType::Int4, ScaleType::BF16, true}, {CodeType::E2M1, ScaleType::E4M3, false, true},
          {CodeType::E2M1, ScaleType::E8M0},       {CodeType::Int8, ScaleType::F16, true},
          {CodeType::Int8, ScaleType::F32}};
}

Coding withSpan(Coding coding, int64_t span, int64_t offset) {
  coding.span = span;
  coding.offset = offset;
  return coding;
}

TEST_P(KernelTest, QuantizedLinearEqualsTheDefinition) {
  struct Shape {
    int64_t rows, inputs, outputs, span, offset;
    bool isScattered = false;
  };
  // Decode and prefill; cuts inside a group and a word; short spans; several passes; no columns.
  std::vector<Shape> shapes{{1, 384, 170, 128, 0},     {4, 203, 33, 128, 72},    {2, 21, 70, 8, 0},
                            {3, 90, 20, 24, 8, true},  {26, 100, 40, 16, 8},     {7, 77, 35, 32, 8},
                            {19, 45, 66, 16, 0, true}, {50, 60, 9, 32, 0, true}, {3, 0, 8, 128, 8},
                            {1, 3300, 8, 512, 0},      {200, 3300, 8, 128, 64}};
  for (Coding coding : allCodings()) {
    for (auto [rows, inputs, outputs, span, offset, isScattered] : shapes) {
      SCOPED_TRACE(cat(static_cast<int>(coding.codes), ": ", rows, " x ", inputs, " x ", outputs));
      Values x = draw(rows * inputs, productInputs()), bias = draw(outputs, dtype), w, want;
      Matrix weight =
          quantized({.rows = outputs, .columns = inputs, .coding = withSpan(coding, span, offset)},
                    w, isScattered);
      for (int64_t at = 0; at < rows * outputs; ++at)
        want.push_back(bias[at % outputs] +
                       dot(x, at / outputs * inputs, w, at % outputs * inputs, inputs));
      DType type = rows % 2 == 0 ? activations : DType::F32;
      Buffer out(*device, type, rows, outputs);
      run(Linear{filled(x, rows, inputs).view, weight, vector(bias, type), out.view}, rows);
      EXPECT_TRUE(isClose(out.read(/*spare=*/15), want, type));
    }
  }
}

TEST_P(KernelTest, QuantizedLinearIsRightWhicheverWayWasTimedFaster) {
  constexpr int64_t kRows = 30, kSide = 1024;
  Values x = draw(kRows * kSide, productInputs()), w, want;
  Matrix weight = quantized(
      {.rows = kSide, .columns = kSide, .coding = withSpan(allCodings().front(), 128, 0)}, w);
  for (int64_t at = 0; at < kRows * kSide; ++at)
    want.push_back(dot(x, at / kSide * kSide, w, at % kSide * kSide, kSide));
  Buffer out(*device, activations, kRows, kSide);
  Linear linear{filled(x, kRows, kSide).view, weight, nullptr, out.view};
  device->prepare(linear, {.rows = kRows});
  device->tune();
  run(linear, kRows);
  EXPECT_TRUE(isClose(out.read(), want, activations));
}

TEST_P(KernelTest, RouteTakesTheLargestAndOfEqualOnesTheFirst) {
  for (auto [experts, topK] : {std::pair<int64_t, int64_t>(5, 2), {1, 1}, {7, 7}, {300, 8}}) {
    for (bool normalize : {false, true}) {
      Values logits = draw(2 * experts, activations), want(logits.size());
      std::fill(logits.begin() + experts, logits.end(), 0.5);
      for (int64_t start : {int64_t{0}, experts}) {
        std::vector<int64_t> order(experts);
        std::iota(order.begin(), order.end(), start);
        std::ranges::sort(order, {}, [&](int64_t at) { return std::pair(-logits[at], at); });
        double expSum = 0;
        for (int64_t at : std::span(order).first(normalize ? topK : experts))
          expSum += std::exp(logits[at]);
        for (int64_t at : std::span(order).first(topK))
          want[at] = std::exp(logits[at]) / expSum;
      }
      Buffer out(*device, activations, 2, experts);
      run(Route{filled(logits, 2, experts).view, topK, normalize, out.view}, 2);
      EXPECT_TRUE(isClose(out.read(), want, activations)) << experts;
    }
  }
}

TEST_P(KernelTest, RouteKeepsNaN) {
  Buffer out(*device, activations, 1, 4);
  run(Route{filled({1, 3, NAN, 2}, 1, 4).view, 2, true, out.view}, 1);
  Values gates = out.read();
  EXPECT_TRUE(std::isnan(gates[2]));
  EXPECT_EQ(std::ranges::count(gates, 0), 2);
}

struct Mixture {
  int64_t rows, experts, slots, inputs, outputs, span;
};

/// For each row and slot, its expert or -1, with the gates to match. Nobody takes expert 1, and
/// some rows take fewer than they could.
std::vector<int64_t> choose(const Mixture &shape, std::mt19937 &random, Values &gates) {
  std::vector<int64_t> owners(shape.rows * shape.slots, -1);
  gates.assign(shape.rows * shape.experts, 0);
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t expert = 0, taken = 0; expert < shape.experts && taken < shape.slots; ++expert) {
      if (expert == 1 || (expert > 0 && std::cmp_greater(random() % shape.experts, shape.slots)))
        continue;
      gates[row * shape.experts + expert] = static_cast<double>(1 + random() % 15) / 16;
      owners[row * shape.slots + (shape.slots == shape.experts ? expert : taken++)] = expert;
    }
  }
  return owners;
}

TEST_P(KernelTest, ExpertsComputeOnlyWhatWasChosen) {
  for (Mixture shape : std::vector<Mixture>{{1, 40, 4, 64, 24, 0},
                                            {6, 5, 2, 37, 11, 16},
                                            {9, 3, 3, 16, 70, 0},
                                            {7, 4, 2, 50, 17, 32},
                                            {210, 4, 2, 43, 9, 24},
                                            {3, 4, 2, 0, 8, 0},
                                            {2, 0, 0, 8, 8, 0}}) {
    auto [rows, experts, slots, inputs, outputs, span] = shape;
    Values gates, w = draw(experts * outputs * inputs, dtype, 0.2);
    std::vector<int64_t> owners = choose(shape, random, gates);
    if (experts > 1)
      std::fill_n(w.begin() + outputs * inputs, outputs * inputs, NAN);
    Coding coding = withSpan(allCodings()[rows % 4], span, 8);
    Matrix stack =
        span ? quantized({nullptr, outputs, inputs, dtype, experts, coding}, w, experts == 4)
             : matrix(w, outputs, inputs, experts);
    for (bool combines : {false, true}) {
      SCOPED_TRACE(cat(rows, " rows, ", experts, " experts", combines ? ", combining" : ""));
      int64_t inWidth = inputs * (combines ? slots : 1),
              outWidth = outputs * (combines ? 1 : slots);
      if (outWidth == 0)
        continue;
      Values x = draw(rows * inWidth, productInputs()), want(rows * outWidth);
      for (int64_t at = 0; at < rows * slots; ++at) {
        int64_t row = at / slots, expert = owners[at];
        if (expert < 0 && combines)
          std::fill_n(x.begin() + at * inputs, inputs, NAN);
        for (int64_t out = 0; out < outputs && expert >= 0; ++out)
          want[(combines ? row : at) * outputs + out] +=
              (combines ? gates[row * experts + expert] : 1) *
              dot(x, (combines ? at : row) * inputs, w, (expert * outputs + out) * inputs, inputs);
      }
      Buffer out(*device, activations, rows, outWidth);
      run(Experts{filled(x, rows, inWidth).view, filled(gates, rows, experts).view, stack, slots,
                  combines, out.view},
          rows);
      Values got = out.read();
      for (int64_t at = 0; at < rows * slots && !combines && slots < experts; ++at)
        if (owners[at] < 0)
          std::fill_n(got.begin() + at * outputs, outputs, 0);
      EXPECT_TRUE(isClose(got, want, activations));
    }
  }
}

TEST_P(KernelTest, WithoutGatesEachHeadHasItsOwnMatrix) {
  for (auto [rows, heads, inputs, outputs, span] :
       {std::array<int64_t, 5>{1, 3, 64, 24, 0}, {200, 2, 21, 37, 0}, {11, 4, 40, 9, 16}}) {
    Values w = draw(heads * outputs * inputs, dtype, 0.2),
           x = draw(rows * heads * inputs, productInputs()), want;
    Matrix stack =
        span ? quantized({nullptr, outputs, inputs, dtype, heads, withSpan({}, span, 8)}, w)
             : matrix(w, outputs, inputs, heads);
    for (int64_t at = 0; at < rows * heads; ++at)
      for (int64_t out = 0; out < outputs; ++out)
        want.push_back(dot(x, at * inputs, w, (at % heads * outputs + out) * inputs, inputs));
    Buffer out(*device, activations, rows, heads * outputs);
    run(Experts{.in = filled(x, rows, heads * inputs, 3).view,
                .weight = stack,
                .slots = heads,
                .out = out.view},
        rows);
    EXPECT_TRUE(isClose(out.read(), want, activations)) << rows;
  }
}

} // namespace
} // namespace kerf::runtime::testing
