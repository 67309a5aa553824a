#include "Harness.h"

#include <cmath>
#include <numeric>

namespace kerf::runtime::testing {
namespace {

struct Product {
  int64_t rows, inputs, outputs, column;
  bool hasBias;
};

TEST_P(KernelTest, LinearEqualsTheDefinition) {
  // One row, streams with panels left over, part of a tile, several blocks both ways, odd sizes, a
  // misaligned view, an idle rank.
  for (Product shape : std::vector<Product>{{1, 256, 160, 0, false},
                                            {1, 37, 5, 0, true},
                                            {1, 70, 1130, 0, true},
                                            {2, 35, 340, 0, true},
                                            {14, 3300, 70, 0, true},
                                            {3, 64, 131, 0, true},
                                            {13, 203, 96, 0, false},
                                            {7, 48, 33, 3, true},
                                            {200, 1100, 40, 8, true},
                                            {190, 2200, 8, 0, false},
                                            {4, 0, 24, 0, true},
                                            {2, 0, 9, 0, false}}) {
    SCOPED_TRACE(cat(shape.rows, " x ", shape.inputs, " x ", shape.outputs));
    Values x = draw(shape.rows * shape.inputs, productInputs());
    Values w = draw(shape.outputs * shape.inputs, dtype, 0.2), bias = draw(shape.outputs, dtype);
    Values want;
    for (int64_t row = 0; row < shape.rows; ++row)
      for (int64_t out = 0; out < shape.outputs; ++out)
        want.push_back(
            std::inner_product(x.begin() + row * shape.inputs, x.begin() + (row + 1) * shape.inputs,
                               w.begin() + out * shape.inputs, shape.hasBias ? bias[out] : 0.0));
    Matrix weight = matrix(w, shape.outputs, shape.inputs);
    View in = filled(x, shape.rows, shape.inputs, shape.column).view;
    // An f32 result shows that the sum is in f32, and that f32 operands keep all their bits.
    for (DType type : {activations, DType::F32}) {
      Buffer out(*device, type, shape.rows, shape.outputs);
      run(Linear{in, weight, shape.hasBias ? vector(bias, type) : nullptr, out.view}, shape.rows);
      EXPECT_TRUE(isClose(out.read(/*spare=*/15), want, type));
    }
  }
}

Values normalized(const Values &x, int64_t size, bool centered, const Values &weight,
                  const Values &bias) {
  Values result;
  for (auto group = x.begin(); group != x.end(); group += size) {
    double mean = centered ? std::reduce(group, group + size) / static_cast<double>(size) : 0;
    double squares = 0;
    for (int64_t i = 0; i < size; ++i)
      squares += (group[i] - mean) * (group[i] - mean);
    for (int64_t i = 0; i < size; ++i)
      result.push_back((group[i] - mean) / std::sqrt(squares / static_cast<double>(size) + 0.25) *
                           (weight.empty() ? 1 : weight[i]) +
                       (bias.empty() ? 0 : bias[i]));
  }
  return result;
}

TEST_P(KernelTest, NormEqualsTheDefinition) {
  constexpr int64_t kRows = 2;
  for (auto [size, groups] : {std::pair(64, 1), {37, 1}, {8, 5}, {12, 3}, {8200, 1}}) {
    for (int affine : {0, 1, 2}) {
      SCOPED_TRACE(cat(groups, " x ", size, ", ", affine, " affine"));
      bool centered = affine != 1, adds = affine != 0;
      int64_t width = int64_t{size} * groups;
      Values x = draw(kRows * width, activations), residual = draw(kRows * width, activations);
      Values weight = draw(affine > 0 ? size : 0, activations);
      Values bias = draw(affine > 1 ? size : 0, activations), sum = x;
      for (size_t i = 0; i < x.size() && adds; ++i)
        sum[i] = roundTo(activations, x[i] + residual[i]);
      Buffer total(*device, activations, kRows, width), out(*device, activations, kRows, width);
      Norm kernel{filled(x, kRows, width).view,
                  adds ? filled(residual, kRows, width).view : View(),
                  adds ? total.view : View(),
                  affine > 0 ? vector(weight, activations) : nullptr,
                  affine > 1 ? vector(bias, activations) : nullptr,
                  size,
                  0.25F,
                  centered,
                  out.view};
      run(kernel, kRows);
      EXPECT_TRUE(isClose(out.read(), normalized(sum, size, centered, weight, bias), activations));
      if (!adds)
        continue;
      EXPECT_EQ(total.read(), sum);
      kernel.out = kernel.sum;
      run(kernel, kRows);
      EXPECT_EQ(total.read(), out.read()) << "where the result overwrites the sum";
    }
  }
}

TEST_P(KernelTest, PartsOfARowShareTheirSquaresAndAddOneToTheWeight) {
  constexpr int64_t kRows = 3;
  for (int64_t size : {64, 37, 2100}) {
    // In f16, their sum would overflow.
    Values x = draw(kRows * size, activations, 100), weight = draw(size, activations, 0.01), sums,
           full = weight;
    for (auto row = x.begin(); row != x.end(); row += size)
      sums.push_back(std::inner_product(row, row + size, row, 0.0));
    for (double &value : full)
      value += 1;
    View in = filled(x, kRows, size).view;
    Buffer squares(*device, DType::F32, kRows, 1), out(*device, activations, kRows, size);
    run(SumSquares{{in.data, in.stride, 0, in.type}, squares.view}, kRows);
    EXPECT_EQ(squares.read(), Values(kRows));
    run(SumSquares{in, squares.view}, kRows);
    EXPECT_TRUE(isClose(squares.read(), sums, DType::F32));

    // As if three other ranks had the same features.
    for (double &sum : sums)
      sum *= 4;
    squares.write(sums);
    run(Norm{.in = in,
             .weight = vector(weight, activations),
             .size = size,
             .epsilon = 0.25F,
             .out = out.view,
             .plusOne = true,
             .squares = squares.view,
             .squaresSize = 4 * size},
        kRows);
    EXPECT_TRUE(isClose(out.read(), normalized(x, size, false, full, {}), activations));
  }
}

double apply(Function function, double x) {
  std::array values{x,
                    x / (1 + std::exp(-x)),
                    x * std::erfc(-x / std::sqrt(2)) / 2,
                    x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2,
                    std::max(x, 0.0),
                    std::tanh(x),
                    1 / (1 + std::exp(-x))};
  return values.at(static_cast<size_t>(function));
}

TEST_P(KernelTest, ElementwiseEqualsTheDefinition) {
  constexpr int64_t kRows = 3;
  for (int index = 0; index < 21; ++index) {
    auto function = static_cast<Function>(index % 7);
    auto combine = static_cast<Combine>(index / 7);
    for (auto [width, period] :
         {std::pair<int64_t, int64_t>(2064, 0), {39, 0}, {48, 16}, {39, 13}}) {
      SCOPED_TRACE(cat("case ", index, ", width ", width, ", period ", period));
      Values x = draw(kRows * width, activations, 3), want;
      Values other = draw(period ? period : kRows * width, activations);
      for (size_t i = 0; i < x.size(); ++i) {
        double value = apply(function, x[i] * 0.75), second = other[i % other.size()];
        std::array combined{value, value + second, value * second};
        want.push_back(combined.at(static_cast<size_t>(combine)));
      }
      View second = period ? filled(other, 1, period).view : filled(other, kRows, width).view;
      second.stride = period ? 0 : second.stride;
      Buffer out(*device, activations, kRows, width);
      run(Elementwise{filled(x, kRows, width).view, 0.75F, function, combine,
                      combine == Combine::None ? View() : second, out.view},
          kRows);
      EXPECT_TRUE(isClose(out.read(), want, activations));
    }
  }
}

TEST_P(KernelTest, FunctionsSaturateAndKeepNaN) {
  for (int index = 0; index < 7; ++index) {
    auto function = static_cast<Function>(index);
    Buffer out(*device, activations, 1, 3);
    run(Elementwise{filled({-512, 512, NAN}, 1, 3).view, 1, function, Combine::None, {}, out.view},
        1);
    Values got = out.read();
    EXPECT_NEAR(got[0], apply(function, -512), 1e-6) << index;
    EXPECT_NEAR(got[1], apply(function, 512), 1e-6) << index;
    EXPECT_TRUE(std::isnan(got[2])) << index;
  }
}

TEST_P(KernelTest, EmbedGivesZerosOutsideItsRows) {
  constexpr int64_t kRows = 50, kFirstRow = 10;
  std::vector<int32_t> tokens{9, 10, 59, 60, 0, 43, 27}, positions{7, 8, 9, 10, 11, 12, 13};
  StepBuilder step(kLimits);
  step.add(tokens, positions[0], std::array{0});
  for (int64_t width : {32, 21}) {
    for (bool byPosition : {false, true}) {
      Values table = draw(kRows * width, dtype), want;
      for (int64_t id : byPosition ? positions : tokens)
        for (int64_t i = 0, row = id - kFirstRow; i < width; ++i)
          want.push_back(row >= 0 && row < kRows ? table[row * width + i] : 0);
      Buffer out(*device, activations, 7, width);
      run(Embed{matrix(table, kRows, width), byPosition, kFirstRow, out.view}, step);
      EXPECT_EQ(out.read(), want);
    }
  }
}

TEST_P(KernelTest, CopyPicksOutputRowsAndTouchesNothingElse) {
  StepBuilder step(kLimits);
  step.add(std::vector<int32_t>(5), 0, std::array{0});
  step.addOutput(4, {});
  step.addOutput(1, {});
  for (auto [width, column] : {std::pair<int64_t, int64_t>(16, 8), {5, 3}}) {
    Values x = draw(5 * width, activations), picked(x.end() - width, x.end());
    picked.insert(picked.end(), x.begin() + width, x.begin() + 2 * width);
    Buffer all(*device, activations, 5, width, column),
        some(*device, activations, 2, width, column);
    some.view.outputs = true;
    run(Copy{filled(x, 5, width).view, all.view}, step);
    run(Copy{all.view, some.view}, step);
    EXPECT_EQ(all.read(), x);
    EXPECT_EQ(some.read(), picked);
  }
}

} // namespace
} // namespace kerf::runtime::testing
