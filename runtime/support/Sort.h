// The stable sort of libstdc++ 12 uses a deprecated function, which clang warns about.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace kerf {

/// By `key`. Items with equal keys keep their order.
template <typename Item, typename Compare, typename Key>
void sortStably(std::vector<Item> &items, Compare precedes, Key key) {
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](size_t one, size_t other) {
    auto first = key(items[one]), second = key(items[other]);
    return first == second ? one < other : precedes(first, second);
  });
  std::vector<Item> sorted;
  sorted.reserve(items.size());
  for (size_t index : order)
    sorted.push_back(std::move(items[index]));
  items = std::move(sorted);
}

} // namespace kerf
