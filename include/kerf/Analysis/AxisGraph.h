// Finds a graph's axes by unifying the structure of dimensions that hold the same indices.
#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace mlir {
class Operation;
} // namespace mlir

namespace kerf {

/// Why something cannot be split. `text` is followed by the op's name.
struct Obstacle {
  mlir::Operation *op = nullptr;
  const char *text = "";
  /// Whether one more collective gets round it.
  bool costsCollective = false;
};

/// Trees of products and concatenations over a union-find of leaves. Unification refines leaves:
/// a linear's 576 output features become 9 x 64 on meeting a reshape. The final leaves are the
/// axes.
class AxisGraph {
public:
  using Node = unsigned;
  enum class Kind : uint8_t { Leaf, Product, Concat };

  Node leaf(int64_t size);
  Node product(Node major, Node minor);
  Node concat(llvm::ArrayRef<Node> parts);

  /// States that two nodes of equal size index alike. Parts that do not line up get `mismatch`.
  void unify(Node first, Node second, Obstacle mismatch);

  /// Marks all leaves under `node`, those of later refinements too, as needed whole.
  void block(Node node, Obstacle obstacle) { blocked.emplace_back(node, obstacle); }

  /// Ends unification, and hands each obstacle down to its leaves.
  void finish();

  Node find(Node node) const;
  Kind kind(Node node) const { return nodes[find(node)].kind; }
  int64_t size(Node node) const { return nodes[node].size; }
  /// For a product, its major and minor part.
  llvm::SmallVector<Node, 2> parts(Node node) const { return nodes[find(node)].parts; }
  /// The first obstacle that a leaf met, which is a mere collective only if all are. Valid after
  /// `finish`.
  std::optional<Obstacle> obstacle(Node leaf) const { return nodes[find(leaf)].obstacle; }
  /// Whether no collective gets round its obstacle.
  bool isBlocked(Node leaf) const {
    std::optional<Obstacle> own = obstacle(leaf);
    return own && !own->costsCollective;
  }
  /// Major leaves first.
  void forEachLeaf(Node node, llvm::function_ref<void(Node)> visit) const;

private:
  struct Entry {
    Kind kind;
    int64_t size;
    llvm::SmallVector<Node, 2> parts;
    mutable Node parent;
    std::optional<Obstacle> obstacle;
  };
  class Unifier;

  Node add(Kind kind, int64_t size, llvm::ArrayRef<Node> parts);

  std::vector<Entry> nodes;
  std::vector<std::pair<Node, Obstacle>> blocked;
};

} // namespace kerf
