#include "Harness.h"

#include <bit>
#include <cmath>
#include <numeric>

namespace kerf::runtime::testing {
namespace {

constexpr float kRotaryScale = 1.25F;

std::vector<float> frequenciesFor(int64_t pairs) {
  std::vector<float> frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i)
    frequencies[i] = std::pow(0.7F, static_cast<float>(i));
  return frequencies;
}

/// Turns the heads of one token.
Values rotated(Values x, int64_t size, const std::vector<float> &frequencies, int64_t position,
               bool isInterleaved = false) {
  auto pairs = std::ssize(frequencies);
  for (auto head = x.begin(); head != x.end(); head += size) {
    for (int64_t i = 0; i < pairs; ++i) {
      double &first = head[isInterleaved ? 2 * i : i],
             &second = head[isInterleaved ? 2 * i + 1 : i + pairs];
      double angle = static_cast<float>(position) * frequencies[i], a = first, b = second;
      first = (a * std::cos(angle) - b * std::sin(angle)) * kRotaryScale;
      second = (b * std::cos(angle) + a * std::sin(angle)) * kRotaryScale;
    }
  }
  return x;
}

void append(Values &to, const Values &more) { to.insert(to.end(), more.begin(), more.end()); }

TEST_P(KernelTest, RotaryIsExactAtLatePositions) {
  constexpr int32_t kStart = 130000, kRows = 3;
  StepBuilder step(kLimits);
  step.add(std::vector<int32_t>(kRows), kStart, std::vector<int32_t>(kStart));
  for (auto [size, pairs, isInterleaved] : {std::tuple<int64_t, int64_t, bool>(32, 16, false),
                                            {48, 8, false},
                                            {10, 3, false},
                                            {64, 32, true},
                                            {10, 3, true}}) {
    Values x, want;
    for (int row = 0; row < kRows; ++row) {
      Values token = draw(3 * size, activations);
      append(x, token);
      append(want, rotated(token, size, frequenciesFor(pairs), kStart + row, isInterleaved));
    }
    Buffer out(*device, activations, kRows, 3 * size);
    Rotation turn = rotation(frequenciesFor(pairs), kRotaryScale);
    turn.isInterleaved = isInterleaved;
    run(Rotary{filled(x, kRows, 3 * size).view, size, turn, out.view}, step);
    EXPECT_TRUE(isClose(out.read(), want, activations)) << size;
  }
}

TEST_P(KernelTest, ALongRequestTurnsByOtherFrequencies) {
  std::vector<float> both{0.5, 0.25, 0.1, 0.01};
  Rotation turn = rotation(both, kRotaryScale);
  turn.pairs = 2;
  turn.longAfter = 4;
  StepBuilder step(kLimits);
  Values x, want;
  for (int32_t later : {0, 1}) { // Its length counts, and not the token's position.
    step.add(std::array{0}, 3, std::array{0}, later);
    Values token = draw(4, activations);
    append(x, token);
    append(want, rotated(token, 4, {both.begin() + 2 * later, both.begin() + 2 * later + 2}, 3));
  }
  Buffer out(*device, activations, 2, 4);
  run(Rotary{filled(x, 2, 4).view, 4, turn, out.view}, step);
  EXPECT_TRUE(isClose(out.read(), want, activations));
}

struct Heads {
  int64_t queries, kv, groupSize, offset, size, pairs, window;
  float softCap = 0;
  bool isChunked = false;
  /// Each later head's is half of the one before, and so is each later sink.
  float slope = 0, sink = 0;
  int64_t valueSize = size;
  bool isLatent = false;
  /// The distances that have a bias, and the entries of a selection.
  int64_t reach = 0, selected = 0;

  std::vector<float> halving(float first) const {
    std::vector<float> numbers(queries);
    for (float &number : numbers)
      number = std::exchange(first, first / 2);
    return numbers;
  }

  double capped(double score) const {
    return softCap > 0 ? softCap * std::tanh(score / softCap) : score;
  }
};

/// What one token brings beside its query.
struct Extras {
  Values bias;
  std::vector<int64_t> selection;

  bool sees(int64_t key) const { return selection.empty() || std::ranges::count(selection, key); }
};

/// One request's cache, kept plainly.
struct History {
  std::vector<int32_t> pages;
  std::vector<Values> keys, values;

  /// The terms of the keys in `context shard`.
  Values attend(const Heads &heads, const Values &query, double scale,
                ContextShard contextShard = {}, const Extras &extras = {}) const {
    Values result(heads.queries * heads.valueSize);
    int64_t end = std::ssize(keys), begin = heads.window ? std::max(end - heads.window, 0L) : 0;
    begin = heads.isChunked ? (end - 1) / heads.window * heads.window : begin;
    std::vector<float> slopes = heads.halving(heads.slope), sinks = heads.halving(heads.sink);
    for (int64_t head = 0; head < heads.queries; ++head) {
      int64_t own = head * heads.size, read = (head + heads.offset) / heads.groupSize;
      Values weights;
      for (int64_t key = begin, back = end - 1 - begin; key < end; ++key, --back) {
        double score =
            heads.capped(scale * std::inner_product(&query[own], &query[own] + heads.size,
                                                    &keys[key][read * heads.size], 0.0));
        score += back < heads.reach ? extras.bias[head * heads.reach + back] : 0;
        weights.push_back(
            extras.sees(key) ? std::exp(score - slopes[head] * static_cast<double>(back)) : 0);
      }
      double expSum = std::reduce(weights.begin(), weights.end(),
                                  heads.sink != 0 ? std::exp(double{sinks[head]}) : 0);
      for (int64_t key = begin; key < end; ++key)
        for (int64_t i = 0; i < heads.valueSize && key % contextShard.count == contextShard.index;
             ++i)
          result[head * heads.valueSize + i] +=
              weights[key - begin] / expSum * values[key][read * heads.valueSize + i];
    }
    return result;
  }
};

Values roundedTo(DType type, Values values) {
  for (double &value : values)
    value = roundTo(type, value);
  return values;
}

/// Zeroes each pair that turns into a value so near a tie that f32 and f64 arithmetic could round
/// it differently. One such last bit in a key would move its score by more than the tolerance.
Values withoutTies(DType type, Values x, const Heads &heads, int64_t position) {
  Values turned = rotated(x, heads.size, frequenciesFor(heads.pairs), position);
  for (int64_t i = 0; i < std::ssize(x) && type != DType::F32; ++i) {
    int64_t feature = i % heads.size;
    if (feature < 2 * heads.pairs &&
        roundTo(type, turned[i] - 2e-6) != roundTo(type, turned[i] + 2e-6))
      x[i] = x[feature < heads.pairs ? i + heads.pairs : i - heads.pairs] = 0;
  }
  return x;
}

class AttentionTest : public KernelTest {
protected:
  void checkRaggedSteps(const Heads &heads);

  /// Its selection ends early now and then.
  Extras drawExtras(const Heads &heads, int64_t position) {
    Extras extras{draw(heads.queries * heads.reach, DType::F32)};
    std::vector<int64_t> all(position + 1);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sample(all, std::back_inserter(extras.selection),
                        position % 5 ? heads.selected : (heads.selected + 2) / 3, random);
    extras.selection.resize(heads.selected, -1);
    return extras;
  }

  View floatRows(const std::vector<float> &numbers, int64_t rows) {
    int64_t width = std::ssize(numbers) / rows;
    return width ? View{reinterpret_cast<std::byte *>(const_cast<float *>(uploaded(numbers))),
                        width, width}
                 : View();
  }
};

void AttentionTest::checkRaggedSteps(const Heads &heads) {
  constexpr int kRequests = 3, kPagesEach = 20;
  // For each step, (request, tokens): chunks that end inside pages, decodes beside prefills, and a
  // context that spans several blocks and splits.
  const std::vector<std::vector<std::pair<int, int>>> steps{
      {{2, 1}, {0, 37}, {1, 5}}, {{1, 1}, {2, 1}, {0, 230}}, {{0, 1}, {1, 1}, {2, 1}}, {{0, 1}}};
  SCOPED_TRACE(cat(heads.queries, " heads of ", heads.size));
  int64_t width = heads.queries * heads.size, kvWidth = heads.kv * heads.size;
  int64_t valueWidth = heads.kv * heads.valueSize, outWidth = heads.queries * heads.valueSize;
  std::vector<float> frequencies = frequenciesFor(heads.pairs);
  Attention kernel{.key = {.width = kvWidth},
                   .value = {.width = valueWidth},
                   .headSize = heads.size,
                   .groupSize = heads.groupSize,
                   .headOffset = heads.offset,
                   .window = heads.window,
                   .scale = 0.7F / std::sqrt(static_cast<float>(heads.size)),
                   .rotation = rotation(frequencies, kRotaryScale),
                   .cacheType = dtype,
                   .softCap = heads.softCap,
                   .isChunked = heads.isChunked,
                   .slopes = heads.slope != 0 ? uploaded(heads.halving(heads.slope)) : nullptr,
                   .valueSize = heads.valueSize,
                   .isLatent = heads.isLatent};
  // The cache starts as NaN, and a request's pages are scattered.
  Buffer cache(*device, dtype, 1, kernel.pageBytes() / sizeOf(dtype) * kRequests * kPagesEach);
  kernel.cache = cache.view.data;
  std::array<History, kRequests> requests;
  for (int page = kRequests * kPagesEach; page-- > 0;)
    requests.at(page % kRequests).pages.push_back(page);

  for (const auto &parts : steps) {
    StepBuilder step(kLimits);
    Values queries, keys, values, want;
    std::vector<float> biases, selections;
    for (auto [index, count] : parts) {
      History &request = requests.at(index);
      step.add(std::vector<int32_t>(count), static_cast<int32_t>(request.keys.size()),
               request.pages);
      // A long chunk's scores are a matmul, where the features come in pairs.
      DType ofQueries =
          count >= 16 && heads.size % 2 == 0 && !heads.selected ? productInputs() : activations;
      for (int token = 0; token < count; ++token) {
        int64_t position = std::ssize(request.keys);
        Values query = withoutTies(ofQueries, draw(width, activations), heads, position);
        Values key = withoutTies(dtype, draw(kvWidth, activations), heads, position);
        append(queries, query);
        append(keys, key);
        append(values,
               request.values.emplace_back(
                   heads.isLatent ? roundedTo(dtype, {key.begin(), key.begin() + valueWidth})
                                  : draw(valueWidth, dtype)));
        request.keys.push_back(roundedTo(dtype, rotated(key, heads.size, frequencies, position)));
        query = roundedTo(ofQueries, rotated(query, heads.size, frequencies, position));
        Extras extras = drawExtras(heads, position);
        biases.insert(biases.end(), extras.bias.begin(), extras.bias.end());
        for (int64_t entry : extras.selection)
          std::ranges::copy(std::bit_cast<std::array<float, 2>>(entry),
                            std::back_inserter(selections));
        append(want, request.attend(heads, query, kernel.scale, {}, extras));
      }
    }
    int64_t rows = step.counts().rows;
    Buffer out(*device, activations, rows, outWidth);
    kernel.relativeBias = floatRows(biases, rows);
    kernel.selection = floatRows(selections, rows);
    kernel.query = filled(queries, rows, width).view;
    kernel.key = filled(keys, rows, kvWidth, 8).view;
    kernel.value = filled(values, rows, valueWidth).view;
    kernel.out = out.view;
    run(kernel, step);
    // Row by row: an early token's result is much larger than a late one's.
    Values got = out.read();
    for (int64_t at = 0; at < rows * outWidth; at += outWidth)
      ASSERT_TRUE(
          isClose({&got[at], &got[at] + outWidth}, {&want[at], &want[at] + outWidth}, dtype))
          << "row " << at / outWidth << " of " << rows;
  }
  cache.read();
}

TEST_P(AttentionTest, EqualsTheDefinitionOverRaggedSteps) {
  for (Heads heads :
       std::vector<Heads>{{2, 2, 1, 0, 16, 8, 0},                 // no groups
                          {4, 2, 3, 2, 64, 32, 0},                // a rank across two groups
                          {2, 1, 7, 4, 128, 64, 70},              // inside one group; a window
                          {18, 1, 18, 0, 8, 0, 8},                // a wide group; no rotation
                          {1, 2, 2, 2, 80, 16, 0, 0.5},           // a head that nobody reads; a cap
                          {1, 1, 1, 0, 256, 128, 40},             // the widest on tensor cores
                          {4, 2, 2, 0, 41, 4, 0},                 // a feature without a partner
                          {2, 1, 2, 0, 64, 32, 24, 0, true},      // chunks
                          {4, 2, 2, 0, 64, 0, 0, 0, false, 0.25}, // ALiBi
                          {3, 3, 1, 0, 10, 0, 7, 0, true, 0.5},   // both
                          {3, 1, 3, 0, 10, 5, 0, 2}}) {           // an odd number of pairs; a cap
    checkRaggedSteps(heads);
  }
}

TEST_P(AttentionTest, ValuesMayHaveAnotherSizeThanKeys) {
  for (auto [size, valueSize] : {std::pair(48, 32), {16, 72}, {7, 12}})
    checkRaggedSteps(
        {.queries = 3, .kv = 2, .groupSize = 2, .offset = 1, .size = size, .valueSize = valueSize});
}

TEST_P(AttentionTest, ALatentServesAsKeysAndValues) {
  for (auto [queries, size, valueSize, window] :
       {std::array{2, 576, 512, 0}, {19, 264, 136, 50}, {5, 40, 32, 0}, {3, 13, 9, 0}})
    checkRaggedSteps({.queries = queries,
                      .kv = 1,
                      .groupSize = 32,
                      .offset = 7,
                      .size = size,
                      .window = window,
                      .valueSize = valueSize,
                      .isLatent = true});
}

Values times(const Values &matrix, const Values &x) {
  Values product(matrix.size() / x.size());
  for (size_t row = 0; row < product.size(); ++row)
    product[row] = std::inner_product(x.begin(), x.end(), &matrix[row * x.size()], 0.0);
  return product;
}

/// For each head, its part of `own`, followed by its part of `shared` or, if `step` is 0, by all.
Values joined(const Values &own, const Values &shared, int64_t heads, int64_t step) {
  Values both;
  for (int64_t head = 0, size = std::ssize(own) / heads; head < heads; ++head) {
    std::copy_n(own.begin() + head * size, size, std::back_inserter(both));
    std::copy_n(shared.begin() + head * step, step ? step : std::ssize(shared),
                std::back_inserter(both));
  }
  return both;
}

TEST_P(AttentionTest, LinearsAroundALatentGiveEachHeadItsKeysAndValues) {
  if (onCuda()) { // Its lowering keeps the linears apart.
    Attention fused{
        .cacheType = dtype, .out = {.type = dtype}, .linears = {.value = matrix({1}, 1, 1)}};
    EXPECT_THROW(device->prepare(fused, kLimits), Error);
    return;
  }
  // Prompts are expanded, the second chunk over two segments. Short later chunks stay folded.
  const std::vector<std::vector<std::pair<int, int>>> steps{
      {{0, 500}, {1, 3}}, {{1, 1}, {0, 210}}, {{1, 90}, {0, 2}}, {{0, 1}, {1, 1}}};
  constexpr int64_t kHeads = 4, kPagesEach = 45;
  // Sums of their products need so few bits that neither form rounds its keys, values or queries.
  auto coarse = [&](int64_t count, double divisor) {
    Values numbers = draw(count, dtype);
    for (double &number : numbers)
      number = std::round(number) / divisor;
    return numbers;
  };
  for (auto [latent, shared, own, valueSize] :
       {std::array<int64_t, 4>{96, 16, 16, 32}, {45, 0, 7, 9}}) {
    Values toKeys = coarse(kHeads * own * latent, 16), toQueries(toKeys.size());
    Values toValues = coarse(kHeads * valueSize * latent, 16);
    for (int64_t at = 0; at < std::ssize(toKeys); ++at)
      toQueries[(at / latent / own * latent + at % latent) * own + at / latent % own] = toKeys[at];
    Heads heads{kHeads, kHeads, 1, 0, own + shared, 0, 0, /*softCap=*/shared ? 0.0F : 3.0F};
    heads.valueSize = valueSize;
    Attention kernel{.key = {.width = latent + shared},
                     .headSize = latent + shared,
                     .groupSize = kHeads,
                     .scale = 0.7F / std::sqrt(static_cast<float>(heads.size)),
                     .cacheType = dtype,
                     .softCap = heads.softCap,
                     .valueSize = latent,
                     .isLatent = true,
                     .linears = {matrix(toQueries, latent, own, kHeads),
                                 matrix(toKeys, own, latent, kHeads),
                                 matrix(toValues, valueSize, latent, kHeads)}};
    Buffer cache(*device, dtype, 1, kernel.pageBytes() / sizeOf(dtype) * 2 * kPagesEach);
    kernel.cache = cache.view.data;
    std::array<History, 2> requests;
    for (int page = 2 * kPagesEach; page-- > 0;)
      requests.at(page % 2).pages.push_back(page);
    for (const auto &parts : steps) {
      StepBuilder step(kLimits);
      Values queries, sharedQueries, latents, want;
      for (auto [index, count] : parts) {
        History &request = requests.at(index);
        step.add(std::vector<int32_t>(count), static_cast<int32_t>(request.keys.size()),
                 request.pages);
        for (int token = 0; token < count; ++token) {
          Values query = coarse(kHeads * own, 1), sharedQuery = draw(kHeads * shared, dtype);
          Values cached = coarse(latent, 1), sharedKey = draw(shared, dtype);
          request.keys.push_back(joined(times(toKeys, cached), sharedKey, kHeads, 0));
          request.values.push_back(times(toValues, cached));
          append(want,
                 request.attend(heads, joined(query, sharedQuery, kHeads, shared), kernel.scale));
          append(queries, query);
          append(sharedQueries, sharedQuery);
          append(latents, joined(cached, sharedKey, 1, 0));
        }
      }
      int64_t rows = step.counts().rows, width = kHeads * valueSize;
      Buffer out(*device, activations, rows, width);
      kernel.query = filled(queries, rows, kHeads * own).view;
      kernel.linears.sharedQuery =
          shared ? filled(sharedQueries, rows, kHeads * shared).view : View();
      kernel.key = kernel.value = filled(latents, rows, latent + shared).view;
      kernel.out = out.view;
      run(kernel, step);
      Values got = out.read();
      for (int64_t at = 0; at < rows * width; at += width)
        ASSERT_TRUE(isClose({&got[at], &got[at] + width}, {&want[at], &want[at] + width}, dtype))
            << "row " << at / width << " of " << rows << ", with a latent of " << latent;
    }
    cache.read();
  }
}

TEST_P(AttentionTest, OnlySelectedKeysAreRead) {
  checkRaggedSteps({.queries = 3,
                    .kv = 1,
                    .groupSize = 3,
                    .size = 144,
                    .valueSize = 136,
                    .isLatent = true,
                    .selected = 150});
  checkRaggedSteps({.queries = 5,
                    .kv = 2,
                    .groupSize = 3,
                    .offset = 1,
                    .size = 24,
                    .pairs = 4,
                    .selected = 140});
  checkRaggedSteps(
      {.queries = 2, .kv = 1, .groupSize = 2, .size = 9, .valueSize = 5, .selected = 3});
}

TEST_P(AttentionTest, ARelativeBiasIsAddedByDistance) {
  checkRaggedSteps({.queries = 4, .kv = 2, .groupSize = 2, .size = 32, .reach = 70});
  checkRaggedSteps(
      {.queries = 3, .kv = 1, .groupSize = 3, .size = 10, .window = 9, .slope = 0.5, .reach = 9});
}

TEST_P(AttentionTest, EachContextShardGivesItsTermsOfTheAttention) {
  constexpr int32_t kContextShards = 3, kPages = 4;
  for (Heads heads :
       std::vector<Heads>{{4, 2, 2, 0, 16, 0, 0},
                          {3, 1, 3, 0, 10, 0, 2, 2},
                          {4, 2, 2, 0, 16, 0, 40, 0, true, 0.25, 3},
                          {.queries = 3, .kv = 1, .groupSize = 3, .size = 264, .isLatent = true}}) {
    int64_t width = heads.queries * heads.size, kvWidth = heads.kv * heads.size;
    Attention kernel{.key = {.width = kvWidth},
                     .value = {.width = kvWidth},
                     .headSize = heads.size,
                     .groupSize = heads.groupSize,
                     .window = heads.window,
                     .scale = 0.8F / std::sqrt(static_cast<float>(heads.size)),
                     .cacheType = dtype,
                     .softCap = heads.softCap,
                     .isChunked = heads.isChunked,
                     .slopes = heads.slope != 0 ? uploaded(heads.halving(heads.slope)) : nullptr,
                     .isLatent = heads.isLatent};
    Buffer caches(*device, dtype, kContextShards, kernel.pageBytes() / sizeOf(dtype) * kPages);
    StepLimits limits = kLimits;
    limits.pageTokens *= kContextShards;
    History request{{2, 0, 3, 1}};
    // At first, and always within a window of 2, some context shard has no key.
    for (int32_t rows : {1, 150, 1, 2}) {
      auto first = static_cast<int32_t>(request.keys.size());
      Values queries;
      std::array<Values, kContextShards> terms;
      for (int32_t row = 0; row < rows; ++row) {
        Values query = draw(width, productInputs());
        request.keys.push_back(draw(kvWidth, dtype));
        request.values.push_back(heads.isLatent ? request.keys.back() : draw(kvWidth, dtype));
        append(queries, query);
        for (int32_t contextShard = 0; contextShard < kContextShards; ++contextShard)
          append(terms.at(contextShard),
                 request.attend(heads, query, kernel.scale, {contextShard, kContextShards}));
      }
      StepBuilder step(limits);
      step.add(std::vector<int32_t>(rows), first, request.pages);
      Buffer expSums(*device, DType::F32, rows, heads.queries * kContextShards);
      std::vector<View> partials;
      for (int32_t contextShard = 0; contextShard < kContextShards; ++contextShard) {
        StepBuilder own(limits);
        Values keys, values;
        for (int32_t position = first; position < first + rows; ++position) {
          if (position % kContextShards != contextShard)
            continue;
          own.add(std::array{0}, position, request.pages);
          append(keys, request.keys[position]);
          append(values, request.values[position]);
        }
        kernel.contextShard = {contextShard, kContextShards};
        kernel.cache = caches.view.data + contextShard * caches.view.stride * sizeOf(dtype);
        kernel.key = filled(keys, own.counts().rows, kvWidth).view;
        kernel.value = filled(values, own.counts().rows, kvWidth).view;
        kernel.query = kernel.out = {kernel.key.data, 0, 0, activations};
        kernel.phase = Attention::Phase::Append;
        if (own.counts().rows > 0)
          run(kernel, own);
        kernel.query = filled(queries, rows, width).view;
        kernel.out = partials.emplace_back(Buffer(*device, activations, rows, width).view);
        kernel.logSumExps = expSums.view;
        kernel.logSumExps.data += contextShard * heads.queries * sizeOf(DType::F32);
        kernel.phase = Attention::Phase::Attend;
        run(kernel, step);
      }
      for (int32_t contextShard = 0; contextShard < kContextShards; ++contextShard) {
        Buffer out(*device, activations, rows, width);
        View sinks = heads.sink != 0 ? floatRows(heads.halving(heads.sink), 1) : View();
        sinks.stride = 0;
        run(AttentionMerge{partials[contextShard],
                           expSums.view,
                           heads.size,
                           {contextShard, kContextShards},
                           out.view,
                           sinks},
            step);
        Values got = out.read(), &want = terms.at(contextShard);
        for (int64_t at = 0; at < rows * width; at += width)
          ASSERT_TRUE(isClose({&got[at], &got[at] + width}, {&want[at], &want[at] + width}, dtype))
              << "context shard " << contextShard << ", position " << first + at / width;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest, ::testing::ValuesIn(allTargets()), label);

} // namespace
} // namespace kerf::runtime::testing
