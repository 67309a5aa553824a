// The verifier's arithmetic on runs, against the same on single indices.
#include "kerf/Verify/Indices.h"

#include "../property/Dice.h"

#include "llvm/ADT/STLExtras.h"

#include <gtest/gtest.h>

namespace kerf::verifier {
namespace {

using List = std::vector<int64_t>;

List expand(const Indices &indices) {
  List list;
  for (auto [begin, end] : indices.runs())
    for (int64_t index = begin; index < end; ++index)
      list.push_back(index);
  return list;
}

List elementsOf(const Box &box, const List &shape) {
  List elements{0};
  for (auto [dim, size] : llvm::zip(box, shape)) {
    List next;
    for (int64_t outer : elements)
      for (int64_t index : expand(dim))
        next.push_back(outer * size + index);
    elements = next;
  }
  return elements;
}

Indices randomSet(test::Dice &dice, int64_t size) {
  Indices set;
  float density = dice.pick({0.5F, 1.0F});
  for (int64_t index = 0; index < size; ++index)
    set.append(index, index + dice.chance(density));
  return set;
}

TEST(Indices, SetsAndPositions) {
  test::Dice dice(0);
  for (int round = 0; round < 2000; ++round) {
    Indices first = randomSet(dice, 12), second = randomSet(dice, 12), both = first;
    List apart;
    std::ranges::set_difference(expand(first), expand(second), std::back_inserter(apart));
    EXPECT_EQ(expand(first.without(second)), apart);
    std::optional<Indices> positions = first.positionsIn(second);
    ASSERT_EQ(positions.has_value(), apart.empty());
    EXPECT_TRUE(!positions || second.at(*positions) == first);
    both.append(second);
    EXPECT_EQ(both.asSet().has_value(), std::ssize(apart) == first.size());
  }
}

TEST(Indices, AReshapedBoxIsFoundExactlyWhenThereIsOne) {
  const std::vector<List> shapes{{24}, {2, 12}, {4, 6}, {6, 4}, {2, 3, 4}, {3, 1, 8}, {4, 2, 3}};
  test::Dice dice(0);
  int found = 0;
  for (int round = 0; round < 5000; ++round) {
    List from = dice.pick(shapes), to = dice.pick(shapes), sizes;
    Box box, spanned(to.size());
    for (int64_t size : from)
      box.push_back(randomSet(dice, size));
    List elements = elementsOf(box, from);
    // The smallest box of the other shape that has all the elements.
    for (int64_t dim = 0, stride = 24; dim < std::ssize(to); ++dim) {
      stride /= to[dim];
      for (int64_t index = 0; index < to[dim]; ++index)
        spanned[dim].append(index, index + llvm::any_of(elements, [&](int64_t element) {
                                     return element / stride % to[dim] == index;
                                   }));
      sizes.push_back(spanned[dim].size());
    }
    std::optional<Box> reshaped = reshapeBox(box, from, to, sizes);
    ASSERT_EQ(reshaped.has_value(), elementsOf(spanned, to) == elements) << round;
    EXPECT_TRUE(!reshaped || elementsOf(*reshaped, to) == elements) << round;
    found += reshaped.has_value();
  }
  EXPECT_GT(found, 1000);
}

} // namespace
} // namespace kerf::verifier
