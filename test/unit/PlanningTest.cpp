#include "kerf/Planning/Assignment.h"
#include "kerf/Planning/Selection.h"
#include "kerf/Planning/Stages.h"

#include "support/Numbers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace kerf {
namespace {

std::vector<int64_t> sizesOf(const Assignment &assignment) {
  std::vector<int64_t> sizes;
  int64_t end = 0;
  for (Range run : assignment) {
    EXPECT_EQ(run.begin, end);
    end += sizes.emplace_back(run.size());
  }
  return sizes;
}

using Sizes = std::vector<int64_t>;

TEST(Assignment, ReplicatesGroupsInTheKnownCases) {
  EXPECT_EQ(sizesOf(assignQueryHeads(32, 4, 16)), Sizes(16, 2));
  EXPECT_EQ(sizesOf(assignQueryHeads(28, 7, 8)), (Sizes{4, 3, 4, 3, 4, 3, 4, 3}));
  EXPECT_EQ(sizesOf(assignQueryHeads(4, 4, 6)), (Sizes{1, 1, 1, 1, 0, 0}));
  EXPECT_EQ(followQueryHeads(assignQueryHeads(12, 6, 3), 6, 2),
            (Assignment{{0, 1}, {0, 2}, {1, 2}}));
}

/// Tries every assignment.
int64_t fewestKvHeads(int64_t heads, int64_t group, int ranks) {
  std::vector<int64_t> best(heads + 1, INT64_MAX);
  best[0] = 0;
  for (int rank = 0; rank < ranks; ++rank)
    for (int64_t end = heads; end > 0; --end)
      for (int64_t begin = std::max(end - ceilDiv(heads, ranks), 0L); begin < end; ++begin)
        best[end] = std::min(best[end], std::max(best[begin], ceilDiv(end, group) - begin / group));
  return best[heads];
}

TEST(Assignment, IsOptimalForEverySmallProblem) {
  for (int64_t kvHeads = 1; kvHeads <= 10; ++kvHeads) {
    for (int64_t group = 1; group <= 12; ++group) {
      for (int ranks = 1; ranks <= 24; ++ranks) {
        int64_t heads = kvHeads * group;
        Assignment queries = assignQueryHeads(heads, group, ranks);
        Assignment keys = followQueryHeads(queries, group, kvHeads);
        ASSERT_EQ(queries.back().end, heads);
        ASSERT_EQ(std::ranges::max(sizesOf(queries)), ceilDiv(heads, ranks));
        ASSERT_EQ(std::ranges::max(keys, {}, &Range::size).size(),
                  fewestKvHeads(heads, group, ranks))
            << heads << "/" << kvHeads << " on " << ranks;
      }
    }
  }
}

TEST(Assignment, ARaisedMinimumHoldsAndKeepsEveryReadHead) {
  for (int ranks = 1; ranks <= 16; ++ranks) {
    for (int64_t least = 1; least <= 30; ++least) {
      Assignment queries = assignQueryHeads(28, 4, ranks, least);
      Assignment keys = followQueryHeads(queries, 4, 7, least);
      ASSERT_EQ(queries.back().end, 28);
      for (int rank = 0; rank < ranks; ++rank) {
        Range own = queries[rank], read = keys[rank];
        ASSERT_EQ(own.empty(), read.empty());
        ASSERT_TRUE(own.empty() ||
                    (own.size() >= std::min(least, 28L) && read.size() >= std::min(least, 7L) &&
                     read.begin >= 0 && read.begin <= own.begin / 4 &&
                     read.end > (own.end - 1) / 4 && read.end <= 7));
      }
    }
  }
}

TEST(Assignment, CutsLargeDimensionsAtAlignedPlaces) {
  EXPECT_EQ(sizesOf(assignAligned(50257, 1, 3)), (Sizes{16768, 16768, 16721}));
  EXPECT_EQ(sizesOf(assignAligned(203, 1, 2)), (Sizes{104, 99}));
  EXPECT_EQ(sizesOf(assignAligned(10, 1, 4)), (Sizes{3, 3, 2, 2}));
  EXPECT_EQ(sizesOf(assignAligned(203, 1, 3, 100)), (Sizes{102, 101, 0}));
}

TEST(Ranges, ComposeAndUnite) {
  EXPECT_EQ(compose(Ranges{{10, 14}, {20, 24}}, Ranges{{1, 2}, {3, 6}}),
            (Ranges{{11, 12}, {13, 14}, {20, 22}}));
  EXPECT_EQ(unite(Ranges{{0, 4}, {9, 10}}, Ranges{{2, 3}, {4, 6}}), (Ranges{{0, 6}, {9, 10}}));
}

/// -1 if the set has a conflict.
int64_t gainOf(const std::vector<Candidate> &candidates, unsigned set) {
  int64_t total = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if ((set >> i & 1) == 0)
      continue;
    if (std::ranges::any_of(candidates[i].conflicts, [&](size_t j) { return set >> j & 1; }))
      return -1;
    total += candidates[i].gain[0] * 1000 + candidates[i].gain[1];
  }
  return total;
}

TEST(Selection, MatchesExhaustiveSearch) {
  constexpr size_t kCount = 10;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::vector<Candidate> candidates(kCount);
    for (size_t i = 0; i < kCount; ++i) {
      candidates[i].gain = {static_cast<int64_t>(random() % 3),
                            static_cast<int64_t>(random() % 21) - 10};
      for (size_t j = 0; j < i; ++j) {
        if (random() % 10 < seed % 6) {
          candidates[i].conflicts.insert(j);
          candidates[j].conflicts.insert(i);
        }
      }
    }
    std::vector<bool> flags = selectCompatible(candidates);
    unsigned chosen = 0;
    for (size_t i = 0; i < kCount; ++i)
      chosen |= static_cast<unsigned>(flags[i]) << i;
    int64_t best = 0;
    for (unsigned set = 0; set < 1U << kCount; ++set)
      best = std::max(best, gainOf(candidates, set));
    ASSERT_EQ(gainOf(candidates, chosen), best) << "seed " << seed;
  }
}

/// The least that the most loaded stage can have, with at least one layer in each.
double bestLoad(std::span<const int64_t> costs, std::span<const double> capacities, int64_t extra) {
  if (capacities.size() == 1)
    return static_cast<double>(std::reduce(costs.begin(), costs.end(), extra)) / capacities[0];
  double best = INFINITY;
  for (size_t layers = 1; layers + capacities.size() <= costs.size(); ++layers) {
    extra += costs[layers - 1];
    best = std::min(best, std::max(static_cast<double>(extra) / capacities[0],
                                   bestLoad(costs.subspan(layers), capacities.subspan(1), 0)));
  }
  return best;
}

TEST(Stages, TheMostLoadedIsAsLightAsInAnExhaustiveSearch) {
  std::mt19937 random(3); // NOLINT(bugprone-random-generator-seed): a failure can be replayed
  for (int round = 0; round < 2000; ++round) {
    std::vector<double> capacities(1 + random() % 4);
    std::vector<int64_t> costs(2 + capacities.size() + random() % 6);
    std::ranges::generate(capacities, [&] { return 1 + round % 2 * (random() % 3); });
    std::ranges::generate(costs, [&] { return 10 + round % 3 * (random() % 9); });
    std::vector<int64_t> assignment = assignLayers(costs, capacities);
    ASSERT_EQ(std::reduce(assignment.begin(), assignment.end()), std::ssize(costs) - 2);
    ASSERT_GE(std::ranges::min(assignment), 1);
    ++assignment.front();
    ++assignment.back();
    double most = 0;
    auto next = costs.begin();
    for (size_t stage = 0; stage < assignment.size(); ++stage) {
      most = std::max(most, std::reduce(next, next + assignment[stage], 0.0) / capacities[stage]);
      next += assignment[stage];
    }
    ASSERT_DOUBLE_EQ(most, bestLoad(std::span(costs).subspan(1), capacities, costs[0])) << round;
  }
}

TEST(Stages, TooFewLayersGoToTheLastOnes) {
  EXPECT_EQ(assignLayers(std::vector<int64_t>(4, 1), std::vector<double>(4, 1)),
            (std::vector<int64_t>{0, 0, 1, 1}));
}

} // namespace
} // namespace kerf
