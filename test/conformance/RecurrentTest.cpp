#include "Harness.h"

#include <cmath>
#include <functional>
#include <map>

namespace kerf::runtime::testing {
namespace {

struct SlotRun {
  int32_t slot, position, tokens;
};

/// Chunks beside decodes, chunks shorter than a convolution and longer than a tile, and slots that
/// a new request takes over.
std::vector<std::vector<SlotRun>> raggedSteps() {
  return {{{3, 0, 1}, {1, 0, 37}, {2, 0, 2}},
          {{1, 37, 1}, {3, 1, 2}, {2, 2, 70}},
          {{1, 38, 1}, {2, 0, 1}, {3, 3, 1}},
          {{2, 1, 1}, {1, 0, 5}}};
}

/// `runStep` gets each of those steps, and a part for each of its rows.
void forEachStep(
    const std::function<void(const StepBuilder &, const std::vector<SlotRun> &)> &runStep) {
  for (const std::vector<SlotRun> &parts : raggedSteps()) {
    StepBuilder step({1024, 1024, 1024, 64});
    std::vector<SlotRun> rows;
    for (auto [slot, position, tokens] : parts) {
      step.add(std::vector<int32_t>(tokens), position, std::vector<int32_t>(8), 0, {}, slot);
      for (int32_t token = 0; token < tokens; ++token)
        rows.push_back({slot, position + token, 1});
    }
    runStep(step, rows);
  }
}

/// Four of them, full of NaN.
std::byte *allocateSlots(Device &device, int64_t bytes) {
  std::vector<float> junk(bytes + 1, NAN);
  std::byte *memory = device.allocate(4 * std::ssize(junk));
  device.upload(memory, junk.data(), 4 * std::ssize(junk));
  return memory;
}

TEST_P(KernelTest, ConvolutionEqualsTheDefinitionOverRaggedSteps) {
  for (auto [channels, taps, dilation] :
       {std::tuple<int64_t, int, int>(530, 4, 1), {7, 3, 20}, {33, 1, 1}}) {
    Values weight = draw(taps * channels, DType::F32), bias = draw(channels, DType::F32);
    Convolution op{.weight = uploaded({weight.begin(), weight.end()}),
                   .bias = taps > 1 ? uploaded({bias.begin(), bias.end()}) : nullptr,
                   .taps = taps,
                   .dilation = dilation,
                   .out = {.width = channels}};
    op.cache = allocateSlots(*device, op.slotBytes());
    std::map<std::pair<int, int>, Values> seen;
    forEachStep([&](const StepBuilder &step, const std::vector<SlotRun> &rows) {
      Values x = draw(std::ssize(rows) * channels, activations), want;
      for (auto row = x.begin(); auto [slot, position, one] : rows) {
        seen[{slot, position}].assign(row, row + op.out.width);
        row += op.out.width;
        for (int64_t c = 0; c < op.out.width; ++c) {
          want.push_back(op.bias ? bias[c] : 0);
          for (int tap = 0; tap < op.taps; ++tap)
            if (int from = position - (op.taps - 1 - tap) * op.dilation; from >= 0)
              want.back() += weight[tap * op.out.width + c] * seen[{slot, from}][c];
        }
      }
      Buffer out(*device, activations, std::ssize(rows), op.out.width);
      op.in = filled(x, std::ssize(rows), op.out.width, 3).view;
      op.out = out.view;
      run(op, step);
      EXPECT_TRUE(isClose(out.read(), want, activations)) << op.out.width;
    });
  }
}

struct RecurrenceShape {
  int64_t heads, keyHeads, groupSize, headOffset, keySize, valueSize;
  bool isDelta = false, decaysByFeature = false, hasRates = false;
};

/// One token's operands.
struct TokenOperands {
  const double *value, *key, *query, *decay, *gain;
};

/// Appends the token's result to `out`. `state` is [heads][valueSize][keySize].
void advanceState(const RecurrenceShape &shape, TokenOperands token, const Values &rates,
                  Values &state, Values &out) {
  for (int64_t column = 0; column < shape.heads * shape.valueSize; ++column) {
    int64_t head = column / shape.valueSize, size = shape.keySize;
    int64_t read = (head + shape.headOffset) / shape.groupSize * size;
    double *own = &state[column * size], update = token.value[column];
    for (int64_t i = 0; i < size; ++i) {
      own[i] *= std::exp(token.decay[shape.decaysByFeature ? head * size + i : head] *
                         (shape.hasRates ? rates[i * shape.heads + head] : 1));
      update -= shape.isDelta ? token.key[read + i] * own[i] : 0;
    }
    out.push_back(0);
    for (int64_t i = 0; i < size; ++i) {
      own[i] += token.key[read + i] * token.gain[head] * update;
      out.back() += token.query[read + i] * own[i];
    }
  }
}

TEST_P(KernelTest, RecurrenceEqualsTheDefinitionOverRaggedSteps) {
  for (const RecurrenceShape &shape :
       {RecurrenceShape{3, 2, 2, 1, 40, 70, true}, RecurrenceShape{2, 2, 1, 0, 17, 9, true, true},
        RecurrenceShape{5, 1, 5, 0, 16, 16}, RecurrenceShape{1, 1, 1, 0, 128, 33, false, true},
        RecurrenceShape{1, 1, 1, 0, 130, 4, true}, RecurrenceShape{1, 1, 1, 0, 260, 9, true},
        RecurrenceShape{3, 1, 3, 0, 130, 1, false, false, true},
        RecurrenceShape{37, 1, 37, 0, 6, 1, false, false, true}}) {
    auto drawSizes = [&](int64_t count, DType type, double factor) {
      Values sizes = draw(count, type);
      for (double &size : sizes)
        size = roundTo(type, factor * std::abs(size));
      return sizes;
    };
    Values rates = drawSizes(shape.keySize * shape.heads, DType::F32, 1);
    int64_t width = shape.heads * shape.valueSize, keys = shape.keyHeads * shape.keySize;
    int64_t decays = shape.heads * (shape.decaysByFeature ? shape.keySize : 1);
    Recurrence op{.keySize = shape.keySize,
                  .valueSize = shape.valueSize,
                  .groupSize = shape.groupSize,
                  .headOffset = shape.headOffset,
                  .isDelta = shape.isDelta,
                  .rates = shape.hasRates ? uploaded({rates.begin(), rates.end()}) : nullptr,
                  .out = {.width = width}};
    op.cache = allocateSlots(*device, op.slotBytes());
    std::map<int, Values> states;
    forEachStep([&](const StepBuilder &step, const std::vector<SlotRun> &rows) {
      int64_t count = std::ssize(rows);
      Values value = draw(count * width, activations), query = draw(count * keys, activations);
      Values key = draw(count * keys, activations, 1 / std::sqrt(shape.keySize)), want;
      Values decay = drawSizes(count * decays, DType::F32, -0.2);
      Values gain = drawSizes(count * shape.heads, activations, 0.4);
      for (int64_t row = 0; row < count; ++row) {
        if (rows[row].position == 0)
          states[rows[row].slot].assign(width * shape.keySize, 0);
        advanceState(shape,
                     {&value[row * width], &key[row * keys], &query[row * keys],
                      &decay[row * decays], &gain[row * shape.heads]},
                     rates, states[rows[row].slot], want);
      }
      Buffer out(*device, activations, count, width), logs(*device, DType::F32, count, decays);
      logs.write(decay);
      op.value = filled(value, count, width, 5).view;
      op.key = filled(key, count, keys).view;
      op.query = filled(query, count, keys, 1).view;
      op.decay = logs.view;
      op.gain = filled(gain, count, shape.heads).view;
      op.out = out.view;
      run(op, step);
      EXPECT_TRUE(isClose(out.read(), want, activations)) << shape.heads;
    });
  }
}

} // namespace
} // namespace kerf::runtime::testing
