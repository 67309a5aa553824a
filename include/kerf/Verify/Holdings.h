// What each value of the rank functions holds of the original function's values, worked out from
// the ops alone. docs/verifier.md explains the method.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Verify/Indices.h"

#include <deque>

namespace kerf::verifier {

/// A true statement about a local value: it is the sum of the terms `terms` of the elements `box`
/// of the original value `of`. A dynamic dimension counts as one index, also in a share of the
/// tokens.
struct Holding {
  mlir::Value of;
  Box box;
  /// A set. The terms of a linear are its products and then its bias, those of an embedding its
  /// rows, and those of an addition or a concatenation its operands' terms in order. A scale,
  /// reshape or transpose has those of its input, and a product those of its first factor that is a
  /// sum of the result's type. A dispatch has its products, a combine those of each expert, and a
  /// sum of squares its features. Any other value is one term.
  Indices terms;
  int64_t termCount = 1;

  bool hasAllTerms() const { return terms.size() == termCount; }
  bool operator==(const Holding &) const = default;
};

/// The first thing wrong with a sharding.
struct Fault {
  mlir::Operation *op;
  std::string message;
};

/// The holdings of each local value. It has several where the original computes it twice or adds it
/// to something, and none where it is nothing that the original computes.
class HoldingTable {
public:
  llvm::SmallVector<Holding, 1> &edit(mlir::Value local) {
    auto [entry, isNew] = places.try_emplace(local, lists.size());
    return isNew ? lists.emplace_back() : lists[entry->second];
  }

  llvm::ArrayRef<Holding> operator[](mlir::Value local) const {
    auto found = places.find(local);
    return found == places.end() ? llvm::ArrayRef<Holding>() : lists[found->second];
  }

private:
  // A list is large, so a hash table of them would be mostly empty memory.
  llvm::DenseMap<mlir::Value, size_t> places;
  std::deque<llvm::SmallVector<Holding, 1>> lists;
};

struct Holdings {
  HoldingTable byValue;
  /// Without one, each rank returns exactly what the original does.
  std::optional<Fault> fault;
  /// Whether the ranks' collectives fail to match, at `fault` or after it.
  bool wouldDeadlock = false;
  /// Whether `byValue` leaves out replicas that are like the first.
  bool skipsReplicas = false;
  /// Its arguments stand for what the original computes only inside its norms: the sums of squares.
  std::shared_ptr<mlir::Block> statistics = std::make_shared<mlir::Block>();
  /// For each of those, the value that is squared.
  llvm::SmallVector<mlir::Value> squared;

  llvm::ArrayRef<Holding> operator[](mlir::Value local) const { return byValue[local]; }
};

/// Which to follow. The fault is the same either way.
enum class Replicas : uint8_t { All, Distinct };

/// Follows the rank functions of `original` side by side, from collective to collective.
Holdings deriveHoldings(mlir::func::FuncOp original, Replicas replicas = Replicas::All);

/// Of an original function, so that the passes of one pipeline derive them once.
struct HoldingsAnalysis {
  explicit HoldingsAnalysis(mlir::Operation *original)
      : holdings(deriveHoldings(mlir::cast<mlir::func::FuncOp>(original), Replicas::Distinct)) {}

  Holdings holdings;
};

/// The op's name in the model, with the result's number if it has several; a weight's own name.
std::string getValueName(mlir::Value original);

} // namespace kerf::verifier
