// Sizes that follow from a graph's inputs, and the table from which a program computes them.
#pragma once

#include "format/MapFunction.h"
#include "format/SizeKind.h"

#include "mlir/IR/Builders.h"

#include <map>

namespace kerf::graph {

/// A polynomial in the entries of a SizeTable. Equal polynomials are equal in every run.
class Count {
public:
  Count(int64_t number = 0);
  static Count ofEntry(int entry);

  std::optional<int64_t> number() const;
  /// If it is one entry and nothing more.
  std::optional<int> entry() const;
  bool isProduct() const { return terms.size() <= 1; }
  /// Nothing unless `divisor` is a product that each term has.
  std::optional<Count> dividedBy(const Count &divisor) const;

  friend Count operator+(Count first, const Count &second);
  friend Count operator*(const Count &first, const Count &second);
  auto operator<=>(const Count &) const = default;

  /// From each sorted list of factors to its coefficient, which is not 0.
  std::map<std::vector<int>, int64_t> terms;
};

using Counts = llvm::SmallVector<Count, 0>;

Count productOf(llvm::ArrayRef<Count> counts);

class SizeTable {
public:
  /// Whether a division by a size of 0 may give anything, as in upstream's dialects.
  bool cancelsSizes = false;

  Count ofInput(int64_t argument, int64_t dim);
  /// The argument and the dimension, if the entry is the size of one.
  std::optional<std::pair<int64_t, int64_t>> inputOf(int entry) const;
  /// A new entry, which the program reads from the device.
  Count measured();
  Count apply(MapFunction function, llvm::ArrayRef<Count> operands);
  Count ceilDiv(const Count &count, int64_t divisor);

  int entryOf(const Count &count);
  /// As layouts state it: a number that is not negative, or the complement of an entry.
  int64_t termOf(const Count &count);
  /// A sum becomes one entry, so that the sizes of tensors are all products.
  Count asProduct(const Count &count);
  /// The opposite: with those sums in place of their entries.
  Count expanded(const Count &count) const;

  /// The program refuses inputs for which they differ. From here on, `ofInput` gives the same for
  /// two sizes of inputs that must be equal.
  void requireEqual(const Count &first, const Count &second, const std::string &message,
                    bool showsSizes = false);

  /// Sets `kerf_rt.sizes` and `kerf_rt.requirements`.
  void attachTo(mlir::Operation *function) const;

private:
  /// The kind, the function, and three operands.
  using Entry = std::array<int64_t, 5>;
  struct Requirement {
    int first, second;
    std::string message;
    bool showsSizes;
  };

  int add(SizeKind kind, MapFunction function, llvm::ArrayRef<int64_t> operands);
  int representativeOf(int entry) const;
  bool isNeverNegative(const Count &count) const;
  std::optional<Count> decide(MapFunction function, llvm::ArrayRef<Count> x) const;

  std::vector<Entry> entries;
  std::map<Entry, int> known;
  std::map<int, int> aliases;
  std::map<int, Count> sums;
  std::vector<Requirement> requirements;
  llvm::DenseSet<std::pair<int, int>> required;
};

} // namespace kerf::graph
