// Mixtures of experts: the choice, and one matmul for each expert on the rows that chose it.
#include "cpu/Kernels.h"

#include <numeric>

namespace kerf::runtime::cpu {
namespace {

/// A matmul reads and writes whole vectors.
int64_t strideOf(int64_t width) { return roundUp(width, 16); }

void routeRow(const Route &kernel, const float *logits, float *gates) {
  int64_t count = kernel.out.width;
  std::fill_n(gates, count, 0);
  for (int64_t taken = 0; taken < kernel.topK; ++taken) {
    int64_t best = -1;
    for (int64_t expert = 0; expert < count; ++expert)
      if (gates[expert] == 0 &&
          (best < 0 || logits[expert] > logits[best] || std::isnan(logits[expert])))
        best = expert;
    gates[best] = 1;
  }
  float peak = *std::max_element(logits, logits + count), expSum = 0;
  for (int64_t expert = 0; expert < count; ++expert)
    expSum += gates[expert] != 0 || !kernel.normalize ? std::exp(logits[expert] - peak) : 0;
  for (int64_t expert = 0; expert < count; ++expert)
    gates[expert] = gates[expert] != 0 ? std::exp(logits[expert] - peak) / expSum : 0;
}

/// Calls `visit(expert, row * slots + slot)` for each choice, row by row.
template <typename Visit>
void forEachChoice(const Experts &kernel, int64_t rows, const Visit &visit) {
  int64_t experts = kernel.weight.count;
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t expert = 0, taken = 0; expert < experts && taken < kernel.slots; ++expert)
      if (!kernel.gates || rowOf(kernel.gates, row)[expert] != 0)
        visit(expert, row * kernel.slots + (kernel.slots == experts ? expert : taken++));
}

/// A counting sort. Afterwards expert e has the assignments from `expertStarts[e]` to the next.
void groupByExpert(const Experts &kernel, int64_t rows, Context &context) {
  std::span starts(context.expertStarts.data(), kernel.weight.count + 2);
  std::ranges::fill(starts, 0);
  forEachChoice(kernel, rows, [&](int64_t expert, int64_t) { ++starts[expert + 2]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  forEachChoice(kernel, rows, [&](int64_t expert, int64_t assignment) {
    context.assignments[starts[expert + 1]++] = assignment;
  });
}

void runExpert(const Experts &kernel, int64_t expert, std::span<const int64_t> assignments,
               Context &context) {
  int64_t depth = kernel.weight.columns, width = kernel.weight.rows,
          count = std::ssize(assignments);
  View out{reinterpret_cast<std::byte *>(context.expertRows.data()), strideOf(width), width};
  bool writesInPlace = !kernel.combines && width == out.stride;
  std::array<float *, kBlockRows> inRows, outRows;
  for (int64_t index = 0; index < count; ++index) {
    auto [row, slot] = std::div(assignments[index], kernel.slots);
    inRows[index] = rowOf(kernel.in, row) + (kernel.hasInputSlots() ? slot * depth : 0);
    outRows[index] = writesInPlace ? rowOf(kernel.out, row) + slot * width : rowOf(out, index);
  }
  multiply({{{.width = depth}, matrixOf(kernel.weight, expert), nullptr, out},
            inRows.data(),
            outRows.data()},
           count, context);
  context.pool.forEachRow(writesInPlace ? 0 : count, width, [&](int64_t index) {
    auto [row, slot] = std::div(assignments[index], kernel.slots);
    const float *product = rowOf(out, index);
    float *result = rowOf(kernel.out, row);
    if (!kernel.combines) {
      std::copy_n(product, width, result + slot * width);
      return;
    }
    addScaled(product, rowOf(kernel.gates, row)[expert], result, width);
  });
}

} // namespace

void run(const Route &kernel, const StepView &step, Context &context) {
  context.pool.forEachRow(kernel.out.rows(step), kernel.out.width * kernel.topK, [&](int64_t row) {
    routeRow(kernel, rowOf(kernel.in, row), rowOf(kernel.out, row));
  });
}

void prepare(const Experts &kernel, int64_t rows, Context &context) {
  auto reserve = [](auto &buffer, int64_t size) {
    buffer.resize(std::max(std::ssize(buffer), size));
  };
  const Matrix &weight = kernel.weight;
  reserve(context.expertRows, std::min(rows, kBlockRows) * strideOf(weight.rows));
  reserve(context.expertStarts, weight.count + 2);
  reserve(context.assignments, rows * kernel.slots);
}

void run(const Experts &kernel, const StepView &step, Context &context) {
  int64_t rows = kernel.out.rows(step);
  context.pool.forEachRow(kernel.gates ? rows : 0, kernel.out.width, [&](int64_t row) {
    // Chosen experts fill the leading slots, unless each has its own.
    const float *gates = rowOf(kernel.gates, row);
    int64_t experts = kernel.weight.count, filled = 0;
    if (!kernel.combines && kernel.slots < experts)
      filled = std::min(experts - std::count(gates, gates + experts, 0.0F), kernel.slots) *
               kernel.weight.rows;
    std::fill_n(rowOf(kernel.out, row) + filled, kernel.out.width - filled, 0);
  });
  groupByExpert(kernel, rows, context);
  for (int64_t expert = 0; expert < kernel.weight.count; ++expert)
    for (int64_t first = context.expertStarts[expert], end = context.expertStarts[expert + 1];
         first < end; first += kBlockRows)
      runExpert(kernel, expert,
                std::span(context.assignments).subspan(first, std::min(end - first, kBlockRows)),
                context);
}

} // namespace kerf::runtime::cpu
