// Chooses among candidate patterns that exclude each other.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

namespace kerf {

struct Candidate {
  /// What taking it saves. An earlier entry outweighs all later ones.
  std::array<int64_t, 3> gain{};
  /// The candidates that cannot be taken with it. The relation is symmetric.
  std::set<size_t> conflicts;
};

/// A set without conflicts and of greatest total gain, as one flag for each candidate. It is exact
/// unless the conflicts have too many cycles to search, and then still free of conflicts.
std::vector<bool> selectCompatible(const std::vector<Candidate> &candidates);

} // namespace kerf
