// Lists of indices, for the verifier. It has arithmetic of its own, so that a fault in the
// planner's cannot hide itself.
#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>
#include <optional>
#include <string>

namespace kerf::verifier {

/// Indices in any order, perhaps with repeats. A *set* is one that ascends.
class Indices {
public:
  /// [begin, end), never empty.
  struct Run {
    int64_t begin, end;
    bool operator==(const Run &) const = default;
  };

  Indices() = default;
  Indices(int64_t begin, int64_t end) { append(begin, end); }

  void append(int64_t begin, int64_t end);
  void append(const Indices &more, int64_t offset = 0);

  llvm::ArrayRef<Run> runs() const { return list; }
  int64_t size() const;
  bool empty() const { return list.empty(); }
  bool operator==(const Indices &) const = default;
  int64_t operator[](int64_t position) const;

  Indices shifted(int64_t offset) const;
  /// The members at `positions`.
  Indices at(const Indices &positions) const;
  /// Where each member stands in the set `outer`, if all are in it.
  std::optional<Indices> positionsIn(const Indices &outer) const;
  /// The members in ascending order, if none repeats.
  std::optional<Indices> asSet() const;
  /// Of two sets.
  Indices without(const Indices &other) const;
  Indices within(const Indices &other) const { return without(without(other)); }

  /// "3", "0..63", "{0..63, 128..191}" or "{}". Both ends count.
  std::string str() const;

private:
  llvm::SmallVector<Run, 1> list;
};

/// A part of a tensor: the indices of each dimension.
using Box = llvm::SmallVector<Indices, 3>;

/// The box of sizes `sizes` in a tensor of shape `to` that has, in row-major order, the same
/// elements as `box` in a tensor of shape `from`, if there is one.
std::optional<Box> reshapeBox(const Box &box, llvm::ArrayRef<int64_t> from,
                              llvm::ArrayRef<int64_t> to, llvm::ArrayRef<int64_t> sizes);

} // namespace kerf::verifier
