#include "kerf/Planning/Assigner.h"

#include <gtest/gtest.h>

#include <numeric>

namespace kerf {
namespace {

using Sizes = std::vector<int64_t>;

BlockShape attention(int64_t heads, int64_t kvHeads) {
  return {{{heads, 64, true}, {kvHeads, 64, false, 0}}};
}

/// Each rank's units of one axis, over so many blocks.
Sizes totals(const AssignmentOptions &options, const BlockShape &block, int blocks,
             size_t axis = 0) {
  Assigner assigner(options);
  Sizes sums(options.ranks);
  while (blocks-- > 0)
    for (size_t rank = 0; Range run : Assignment(assigner.assign(block)[axis]))
      sums[rank++] += run.size();
  return sums;
}

TEST(Assigner, RemaindersRotate) {
  EXPECT_EQ(totals({2}, attention(9, 3), 1), (Sizes{5, 4}));
  EXPECT_EQ(totals({2}, attention(9, 3), 30), Sizes(2, 135));
  EXPECT_EQ(totals({8}, attention(28, 4), 28), Sizes(8, 98));
  EXPECT_EQ(totals({3}, {{{256}}, /*dealsExperts=*/true}, 3), Sizes(3, 256));
}

TEST(Assigner, CachesEvenOutToo) {
  EXPECT_EQ(totals({3}, attention(12, 2), 1, 1), (Sizes{1, 2, 1}));
  EXPECT_EQ(totals({3}, attention(12, 2), 3, 1), Sizes(3, 4));
}

TEST(Assigner, BlocksThatShareAWeightStayPut) {
  EXPECT_EQ(totals({2}, {{{7}}, false, /*rotates=*/false}, 4), (Sizes{16, 12}));
}

TEST(Assigner, SharesHoldOverTheLayers) {
  EXPECT_EQ(totals({2, 1, {3, 1}}, attention(32, 8), 1), (Sizes{24, 8}));
  EXPECT_EQ(totals({3, 1, {5, 2, 1}}, attention(9, 3), 8), (Sizes{45, 18, 9}));
  EXPECT_EQ(totals({2, 1, {3, 1}}, {{{11008}}}, 1), (Sizes{8256, 2752}));
}

/// Every head is assigned once and, with whole groups, no two ranks share one of several that they
/// read.
void checkAssignments(const AssignmentOptions &options, int64_t groups, int64_t members) {
  Assigner assigner(options);
  for (int layer = 0; layer < 4; ++layer) {
    std::vector<Assignment> assignments = assigner.assign(attention(groups * members, groups));
    Sizes holders(groups * members);
    for (int rank = 0; rank < options.ranks; ++rank) {
      Range heads = assignments[0][rank], kv = assignments[1][rank];
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        ++holders[head];
        ASSERT_TRUE(kv.begin <= head / members && head / members < kv.end);
      }
      ASSERT_TRUE(!options.wholeGroups || kv.size() <= 1 || heads.size() == kv.size() * members);
    }
    ASSERT_EQ(holders, Sizes(groups * members, 1));
  }
}

TEST(Assigner, EveryAssignmentCoversTheHeads) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    Sizes rising(ranks);
    std::iota(rising.begin(), rising.end(), 1);
    for (int64_t shape = 0; shape < 35; ++shape)
      for (const Sizes &split : {Sizes(), rising})
        for (bool wholeGroups : {false, true})
          checkAssignments({ranks, 1, split, wholeGroups}, 1 + shape / 7, 1 + shape % 7);
  }
}

} // namespace
} // namespace kerf
