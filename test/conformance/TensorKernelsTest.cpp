// The kernels on strided tensors, which graphs use.
#include "Harness.h"

#include <cmath>
#include <numeric>

namespace kerf::runtime::testing {
namespace {

Extents extentsOf(const std::vector<int64_t> &sizes) {
  Extents extents{.dims = static_cast<int32_t>(sizes.size())};
  std::ranges::copy(sizes, extents.sizes);
  return extents;
}

Strided strided(const Buffer &buffer, const std::vector<int64_t> &strides) {
  Strided tensor{buffer.view.data, static_cast<ScalarType>(buffer.view.type)};
  std::ranges::copy(strides, tensor.strides);
  return tensor;
}

Strided rowsOf(const Buffer &buffer) { return strided(buffer, {buffer.view.stride, 1}); }

class Integers {
public:
  Integers(Device &device, std::vector<int64_t> values)
      : device(device), count(std::ssize(values)), data(device.allocate(8 * count)) {
    device.upload(data, values.data(), 8 * count);
  }

  Strided seenWith(const std::vector<int64_t> &strides) const {
    Strided tensor{data, ScalarType::I64};
    std::ranges::copy(strides, tensor.strides);
    return tensor;
  }
  FaultFlag asFlag(int64_t code) const { return {reinterpret_cast<int64_t *>(data), code}; }

  std::vector<int64_t> read() const {
    std::vector<int64_t> values(count);
    device.download(values.data(), data, 8 * count);
    return values;
  }

private:
  Device &device;
  int64_t count;
  std::byte *data;
};

TEST_P(KernelTest, EachFunctionOfFloatsRepeatsItsOperands) {
  using enum MapFunction;
  using Definition = double (*)(double, double);
  const std::vector<std::pair<MapFunction, Definition>> functions{
      {Convert, [](double a, double) { return a; }},
      {Neg, [](double a, double) { return -a; }},
      {Abs, [](double a, double) { return std::abs(a); }},
      {Floor, [](double a, double) { return std::floor(a); }},
      {Exp, [](double a, double) { return std::exp(a); }},
      {Expm1, [](double a, double) { return std::expm1(a); }},
      {Log, [](double a, double) { return std::log(a); }},
      {Log1p, [](double a, double) { return std::log1p(a); }},
      {Sqrt, [](double a, double) { return std::sqrt(a); }},
      {Rsqrt, [](double a, double) { return 1 / std::sqrt(a); }},
      {Sin, [](double a, double) { return std::sin(a); }},
      {Cos, [](double a, double) { return std::cos(a); }},
      {Erf, [](double a, double) { return std::erf(a); }},
      {Add, [](double a, double b) { return a + b; }},
      {Sub, [](double a, double b) { return a - b; }},
      {Mul, [](double a, double b) { return a * b; }},
      {Div, [](double a, double b) { return a / b; }},
      {FloorDiv, [](double a, double b) { return std::floor(a / b); }},
      {Rem, [](double a, double b) { return a - b * std::floor(a / b); }},
      {Pow, [](double a, double b) { return std::pow(a, b); }},
      {Min, [](double a, double b) { return std::min(a, b); }},
      {Max, [](double a, double b) { return std::max(a, b); }},
      {Eq, [](double a, double b) -> double { return a == b; }},
      {Ne, [](double a, double b) -> double { return a != b; }},
      {Lt, [](double a, double b) -> double { return a < b; }},
      {Le, [](double a, double b) -> double { return a <= b; }},
      {Select, [](double a, double b) { return a != 0 ? b : 3; }}};
  constexpr int64_t kRows = 5, kWidth = 67;
  const Values column{0.5, -0.75, 2, -1.5, 1};
  for (auto [function, definition] : functions) {
    bool needsPositive = (function >= Log && function <= Rsqrt) || function == Pow;
    Values x = draw(kRows * kWidth, activations), want;
    x[0] = column[0];
    x[1] = needsPositive ? 1 : 0;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      x[i] = needsPositive ? roundTo(activations, std::abs(x[i]) + 0.25) : x[i];
      want.push_back(definition(x[i], column[i / kWidth]));
    }
    Buffer in = filled(x, kRows, kWidth, 3), other = filled(column, kRows, 1);
    Buffer out(*device, activations, kRows, kWidth);
    device->launch(Formula{.extents = extentsOf({kRows, kWidth}),
                           .inputs = 3,
                           .count = 1,
                           .in = {rowsOf(in), strided(other, {other.view.stride, 0}), {.real = 3}},
                           .out = rowsOf(out),
                           .steps = {{function, {0, 1, 2}}}});
    EXPECT_TRUE(isClose(out.read(), want, activations)) << static_cast<int>(function);
  }
}

TEST_P(KernelTest, AFormulaIsItsStepsInTurn) {
  using enum MapFunction;
  const Values column{0.5, -0.75, 2};
  for (int64_t width : {1, 67, 1500}) {
    Values x = draw(3 * width, activations), want;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      double product = x[i] * column[i / width];
      want.push_back(product < 0.25 ? product / (1 + std::exp(-product)) : std::tanh(x[i]));
    }
    Buffer in = filled(x, 3, width, 3), other = filled(column, 3, 1);
    Buffer out(*device, activations, 3, width);
    device->launch(Formula{
        .extents = extentsOf({3, width}),
        .inputs = 3,
        .count = 5,
        .in = {rowsOf(in), strided(other, {other.view.stride, 0}), {.real = 0.25}},
        .out = rowsOf(out),
        .steps = {{Mul, {0, 1}}, {Lt, {3, 2}}, {Silu, {3}}, {Tanh, {0}}, {Select, {4, 5, 6}}}});
    EXPECT_TRUE(isClose(out.read(), want, activations)) << width;
  }
}

TEST_P(KernelTest, TopKPutsNanFirstAndThenTheFirstOfEquals) {
  constexpr int64_t kWidth = 70;
  Values x(2 * kWidth, -INFINITY);
  x[3] = x[40] = 2;
  x[69] = NAN;
  x[35] = 5;
  Buffer in = filled(x, 2, kWidth, 3);
  Integers out(*device, std::vector<int64_t>(10));
  device->launch(TopK{extentsOf({2}), kWidth, 5, 1, 1, rowsOf(in), out.seenWith({5})});
  EXPECT_EQ(out.read(), (std::vector<int64_t>{69, 35, 3, 40, 0, 0, 1, 2, 3, 4}));
}

TEST_P(KernelTest, AScatterAddsEqualIndicesAndFlagsOneOutside) {
  Buffer in = filled({1, 2, 4, 8, 16, 32}, 2, 3);
  for (int64_t last : {1, 4}) {
    Buffer out(*device, activations, 2, 4);
    Integers indices(*device, {3, 0, 3, 2, 0, last}), flag(*device, {0, 0});
    device->launch(Scatter{extentsOf({2}), 3, 4, 1, 1, 1, rowsOf(in), indices.seenWith({3}),
                           rowsOf(out), flag.asFlag(7)});
    EXPECT_EQ(out.read(), (Values{2, 0, 0, 5, 16, last == 1 ? 32.0 : 0, 8, 0}));
    EXPECT_EQ(flag.read()[0], last == 1 ? 0 : 7);
  }
}

TEST_P(KernelTest, AMapOfIntegersIsExactAndFlagsADivisionByZero) {
  using enum MapFunction;
  constexpr int64_t kLarge = (int64_t{1} << 60) + 1;
  const std::vector<std::pair<MapFunction, std::vector<int64_t>>> functions{
      {Add, {9, -5, 4, kLarge + 1}},  {FloorDiv, {3, -4, -3, kLarge}},
      {Rem, {1, 1, -2, 0}},           {Pow, {49, 49, 0, kLarge}},
      {Xor, {5, -5, -6, kLarge - 1}}, {And, {2, 0, 5, 1}},
      {Or, {7, -5, -1, kLarge}},      {Lt, {0, 1, 0, 0}}};
  Integers left(*device, {7, -7, 7, kLarge}), right(*device, {2, 2, -3, 1});
  Integers out(*device, {0, 0, 0, 0}), flag(*device, {0, 0});
  Map kernel{.extents = extentsOf({4}),
             .count = 2,
             .in = {left.seenWith({1}), right.seenWith({1})},
             .out = out.seenWith({1}),
             .fault = flag.asFlag(5)};
  for (const auto &[function, want] : functions) {
    kernel.function = function;
    device->launch(kernel);
    EXPECT_EQ(out.read(), want) << static_cast<int>(function);
  }
  EXPECT_EQ(flag.read()[0], 0);
  kernel.function = Rem;
  kernel.in[1] = {.type = ScalarType::I64};
  device->launch(kernel);
  EXPECT_EQ(flag.read()[0], 5);
}

TEST_P(KernelTest, AGatherCountsFromTheEndAndFlagsAnIndexOutside) {
  constexpr int64_t kRows = 6, kWidth = 37;
  Values x = draw(kRows * kWidth, activations);
  Buffer in = filled(x, kRows, kWidth);
  // For each case: the indices, the rows that they mean or -1 for zeros, and the fault.
  using Numbers = std::vector<int64_t>;
  for (const auto &[indices, rows, fault] :
       {std::tuple(Numbers{5, -1, -6, 2}, Numbers{5, 5, 0, 2}, 0),
        std::tuple(Numbers{0, 6, -7, 1}, Numbers{0, -1, -1, 1}, 9)}) {
    Integers list(*device, indices), flag(*device, {0, 0});
    Buffer out(*device, activations, 4, kWidth);
    device->launch(Gather{.extents = extentsOf({4, kWidth}),
                          .count = 1,
                          .indices = {{list.seenWith({1, 0}), kRows, in.view.stride}},
                          .in = strided(in, {0, 1}),
                          .out = rowsOf(out),
                          .fault = flag.asFlag(9)});
    Values want;
    for (int64_t i = 0; i < 4 * kWidth; ++i)
      want.push_back(rows[i / kWidth] < 0 ? 0 : x[rows[i / kWidth] * kWidth + i % kWidth]);
    EXPECT_EQ(out.read(), want);
    EXPECT_EQ(flag.read()[0], fault);
  }
}

TEST_P(KernelTest, ACheckKeepsTheFirstFaultWithItsInteger) {
  Integers ids(*device, {0, 9, 3, -2}), flag(*device, {0, 0});
  device->launch(Check{extentsOf({4}), -2, 9, ids.seenWith({1}), flag.asFlag(1)});
  device->launch(Check{extentsOf({4}), 0, 9, ids.seenWith({1}), flag.asFlag(2)});
  device->launch(Check{extentsOf({4}), -2, 8, ids.seenWith({1}), flag.asFlag(3)});
  EXPECT_EQ(flag.read(), (std::vector<int64_t>{2, -2}));
}

TEST_P(KernelTest, AScanGoesDownTheColumnsOrAlongTheRows) {
  using enum Scan::Kind;
  constexpr int64_t kLength = 41, kWidth = 35;
  Values x = draw(kLength * kWidth, activations, 3);
  auto transposed = [](const Values &values, int64_t rows) {
    Values result;
    for (int64_t i = 0, width = std::ssize(values) / rows; i < std::ssize(values); ++i)
      result.push_back(values[i % rows * width + i / rows]);
    return result;
  };
  Buffer in = filled(x, kLength, kWidth), inRows = filled(transposed(x, kLength), kWidth, kLength);
  for (Scan::Kind kind : {Sum, Mean, Max, Min, Cumsum, Softmax}) {
    int64_t rows = kind >= Cumsum ? kLength : 1;
    Values want;
    for (int64_t i = 0; i < rows * kWidth; ++i) {
      double sum = 0, exponentials = 0, most = -INFINITY, least = INFINITY;
      for (int64_t row = 0; row < (kind == Cumsum ? i / kWidth + 1 : kLength); ++row) {
        double value = x[row * kWidth + i % kWidth];
        sum += value;
        exponentials += std::exp(value);
        most = std::max(most, value);
        least = std::min(least, value);
      }
      want.push_back(std::array{sum, sum / kLength, most, least, sum,
                                std::exp(x[i]) / exponentials}[static_cast<size_t>(kind)]);
    }
    Buffer out(*device, activations, rows, kWidth);
    device->launch(Scan{extentsOf({kWidth}), kind, kLength, in.view.stride, out.view.stride,
                        strided(in, {1}), strided(out, {1})});
    EXPECT_TRUE(isClose(out.read(), want, activations)) << static_cast<int>(kind);
    Buffer outRows(*device, activations, kWidth, rows);
    device->launch(Scan{extentsOf({kWidth}), kind, kLength, 1, 1, rowsOf(inRows), rowsOf(outRows)});
    EXPECT_TRUE(isClose(outRows.read(), transposed(want, rows), activations))
        << static_cast<int>(kind);
  }
}

TEST_P(KernelTest, ADotIsAMatmulInAnyLayout) {
  constexpr int64_t kBatch = 2;
  for (auto [rows, depth, width] :
       {std::array<int64_t, 3>{7, 53, 5}, {1, 131, 70}, {197, 9, 3}, {35, 17, 19}}) {
    Values a = draw(kBatch * rows * depth, activations),
           b = draw(kBatch * depth * width, activations);
    Buffer left = filled(a, 1, std::ssize(a)), right = filled(b, 1, std::ssize(b));
    // Each bit transposes one of the three, or puts the right side's batch last.
    for (int layout = 0; layout < 16; ++layout) {
      using Strides = std::vector<int64_t>;
      auto stridesOf = [&](int bit, int64_t height, int64_t length) {
        return layout & bit ? Strides{height * length, 1, height}
                            : Strides{height * length, length, 1};
      };
      Strides x = stridesOf(1, rows, depth), y = stridesOf(2, depth, width),
              z = stridesOf(4, rows, width);
      if (layout & 8)
        y = {1, kBatch * y[1], kBatch * y[2]};
      Values want(kBatch * rows * width);
      for (int64_t i = 0; i < std::ssize(want); ++i)
        for (int64_t k = 0, n = i / width / rows, row = i / width % rows; k < depth; ++k)
          want[n * z[0] + row * z[1] + i % width * z[2]] +=
              a[n * x[0] + row * x[1] + k * x[2]] * b[n * y[0] + k * y[1] + i % width * y[2]];
      Buffer out(*device, activations, 1, std::ssize(want));
      device->launch(Dot{extentsOf({kBatch, rows, width}), depth, x[2], y[1],
                         strided(left, {x[0], x[1], 0}), strided(right, {y[0], 0, y[2]}),
                         strided(out, z)});
      EXPECT_TRUE(isClose(out.read(), want, activations)) << rows << " rows, layout " << layout;
    }
  }
}

TEST_P(KernelTest, DenseAttentionGroupsHeadsAndMasks) {
  // With the offset, the three heads read key/value heads 0, 1 and 1.
  constexpr int64_t kHeads = 3, kQueries = 15, kKeys = 77, kSize = 37, kWidth = 99;
  Values q = draw(kHeads * kQueries * kSize, dtype), k = draw(2 * kKeys * kSize, dtype);
  Values v = draw(2 * kKeys * kWidth, dtype), bias = draw(kQueries * kKeys, activations);
  std::vector<int64_t> keeps(kQueries * kKeys);
  // The first query sees no key.
  std::generate(keeps.begin() + kKeys, keeps.end(), [&] { return random() % 2; });
  Buffer query = filled(q, kHeads * kQueries, kSize), key = filled(k, 2 * kKeys, kSize);
  Buffer value = filled(v, 2 * kKeys, kWidth), added = filled(bias, kQueries, kKeys);
  Integers selected(*device, keeps);
  for (auto [isCausal, selects, adds] :
       {std::tuple(true, false, true), std::tuple(false, true, false),
        std::tuple(false, false, true), std::tuple(false, true, true)}) {
    float filledScore = adds ? -1 : -INFINITY;
    float cap = isCausal ? 1.5F : 0;
    Values want;
    for (int64_t row = 0; row < kHeads * kQueries; ++row) {
      int64_t own = row % kQueries, first = (row / kQueries + 1) / 2 * kKeys;
      Values sums(kWidth);
      double total = 0;
      for (int64_t at = 0; at < (isCausal ? own + 1 : kKeys); ++at) {
        const double *features = q.data() + row * kSize;
        double score =
            0.25 * std::inner_product(features, features + kSize, &k[(first + at) * kSize], 0.0);
        score = cap != 0 ? cap * std::tanh(score / cap) : score;
        score = selects && keeps[own * kKeys + at] == 0 ? filledScore : score;
        double weight = std::exp(score + (adds ? bias[own * kKeys + at] : 0));
        total += weight;
        for (int64_t i = 0; i < kWidth; ++i)
          sums[i] += weight * v[(first + at) * kWidth + i];
      }
      for (double sum : sums)
        want.push_back(total == 0 ? 0 : sum / total);
    }
    Buffer out(*device, activations, kHeads * kQueries, kWidth);
    auto byQuery = [&](const Buffer &rows) {
      return strided(rows, {kQueries * rows.view.stride, rows.view.stride});
    };
    device->launch(DenseAttention{.extents = extentsOf({kHeads, kQueries}),
                                  .keys = kKeys,
                                  .size = kSize,
                                  .width = kWidth,
                                  .groupSize = 2,
                                  .headOffset = 1,
                                  .keyHeadStep = kKeys * key.view.stride,
                                  .valueHeadStep = kKeys * value.view.stride,
                                  .keyStep = key.view.stride,
                                  .valueStep = value.view.stride,
                                  .maskStep = selects,
                                  .biasStep = adds,
                                  .scale = 0.25F,
                                  .maskedScore = filledScore,
                                  .isCausal = isCausal,
                                  .query = byQuery(query),
                                  .key = strided(key, {}),
                                  .value = strided(value, {}),
                                  .mask = selects ? selected.seenWith({0, kKeys})
                                                  : Strided{.type = ScalarType::I64, .integer = 1},
                                  .bias = adds ? strided(added, {0, added.view.stride}) : Strided(),
                                  .out = byQuery(out),
                                  .mayRound = dtype == DType::BF16,
                                  .softCap = cap});
    EXPECT_TRUE(isClose(out.read(), want, productInputs())) << isCausal << selects << adds;
  }
}

} // namespace
} // namespace kerf::runtime::testing
