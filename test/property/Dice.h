// Seeded choices that are the same with every standard library.
#pragma once

#include "support/Random.h"

#include <initializer_list>
#include <iterator>

namespace kerf::test {

class Dice {
public:
  explicit Dice(uint64_t seed) : seed(seed) {}

  /// Both ends included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(runtime::randomAt(seed, draws++) % (most - least + 1));
  }
  float uniform() { return runtime::uniformAt(seed, draws++); }
  bool chance(float probability) { return uniform() < probability; }

  template <typename List>
  auto pick(const List &list) {
    return *std::next(std::begin(list), between(0, std::ssize(list) - 1));
  }
  template <typename T>
  T pick(std::initializer_list<T> list) {
    return pick<std::initializer_list<T>>(list);
  }

private:
  uint64_t seed, draws = 0;
};

} // namespace kerf::test
