#include "Harness.h"

#include <numeric>

namespace kerf::runtime::testing {
namespace {

struct Indexer {
  int64_t heads, size, wanted, groupSize;

  int64_t places() const { return (wanted + 1) * groupSize - 1; }

  std::vector<int64_t> select(const std::vector<Values> &keys, const Values &query,
                              const Values &weights) const {
    int64_t length = std::ssize(keys), groups = length / groupSize;
    std::vector<std::pair<double, int64_t>> order;
    for (int64_t group = 0; group < groups; ++group) {
      const Values &key = keys[(group + 1) * groupSize - 1];
      double score = 0;
      for (int64_t head = 0; head < heads; ++head)
        score +=
            weights[head] *
            std::max(std::inner_product(key.begin(), key.end(), &query[head * size], 0.0), 0.0);
      order.emplace_back(-score, group);
    }
    std::ranges::sort(order);
    order.resize(std::min(groups, wanted));
    std::vector<int64_t> positions;
    for (int64_t position = 0; position < length; ++position)
      if (position / groupSize == groups ||
          std::ranges::count(order, position / groupSize, [](auto entry) { return entry.second; }))
        positions.push_back(position);
    positions.resize(places(), -1);
    return positions;
  }
};

TEST_P(KernelTest, TheIndexerPicksTheBestKeysAndTheFirstOfEqualOnes) {
  constexpr int kPagesEach = 20;
  // Whole numbers keep every sum exact, and make ties common.
  auto drawWhole = [&](int64_t count) {
    Values numbers = draw(count, DType::F32, 1.5);
    std::ranges::transform(numbers, numbers.begin(), [](double x) { return std::round(x); });
    return numbers;
  };
  const std::vector<std::vector<std::pair<int, int>>> steps{
      {{1, 1}, {0, 37}}, {{1, 1}, {0, 240}}, {{0, 1}, {1, 1}}, {{0, 1}}};
  for (Indexer indexer :
       std::vector<Indexer>{{10, 128, 200, 1}, {3, 40, 9, 1}, {2, 16, 5, 4}, {1, 5, 1, 3}}) {
    SCOPED_TRACE(cat(indexer.heads, " heads of ", indexer.size));
    SelectKeys kernel{.key = {.width = indexer.size},
                      .groupSize = static_cast<int32_t>(indexer.groupSize),
                      .cacheType = dtype};
    Buffer cache(*device, dtype, 1, kernel.pageBytes() / sizeOf(dtype) * 2 * kPagesEach);
    kernel.cache = cache.view.data;
    std::array<std::vector<int32_t>, 2> pages;
    std::array<std::vector<Values>, 2> history;
    for (int page = 2 * kPagesEach; page-- > 0;)
      pages.at(page % 2).push_back(page);
    for (const auto &parts : steps) {
      StepBuilder step(kLimits);
      Values queries, keys, weights;
      std::vector<std::vector<int64_t>> want;
      for (auto [index, count] : parts) {
        step.add(std::vector<int32_t>(count), static_cast<int32_t>(history.at(index).size()),
                 pages.at(index));
        for (int token = 0; token < count; ++token) {
          Values query = drawWhole(indexer.heads * indexer.size), own = drawWhole(indexer.heads);
          std::ranges::copy(history.at(index).emplace_back(drawWhole(indexer.size)),
                            std::back_inserter(keys));
          std::ranges::copy(query, std::back_inserter(queries));
          std::ranges::copy(own, std::back_inserter(weights));
          want.push_back(indexer.select(history.at(index), query, own));
        }
      }
      int64_t rows = step.counts().rows;
      Buffer out(*device, DType::F32, rows, 2 * indexer.places()),
          factors(*device, DType::F32, rows, indexer.heads);
      factors.write(weights);
      kernel.query = filled(queries, rows, indexer.heads * indexer.size).view;
      kernel.key = filled(keys, rows, indexer.size).view;
      kernel.weights = factors.view;
      kernel.out = out.view;
      run(kernel, step);
      out.read();
      std::vector<int64_t> got(indexer.places());
      for (int64_t row = 0; row < rows; ++row) {
        device->download(got.data(), out.view.data + row * out.view.stride * sizeOf(DType::F32),
                         8 * indexer.places());
        ASSERT_EQ(got, want[row]) << "row " << row << " of " << rows;
      }
    }
    cache.read();
  }
}

} // namespace
} // namespace kerf::runtime::testing
