// The axes of one function: its ops' rules, joined along data flow.
#pragma once

#include "kerf/Analysis/AxisGraph.h"
#include "kerf/Dialect/Kerf/Kerf.h"

#include "llvm/ADT/MapVector.h"

namespace kerf {

/// An op that may be split, with its rule's factors and dimensions as nodes of the graph.
struct RuledOp {
  mlir::Operation *op;
  ShardingRule rule;
  llvm::SmallVector<AxisGraph::Node> factors;
  /// The dimensions of each operand, then of each result.
  std::vector<llvm::SmallVector<AxisGraph::Node>> tensors;
  /// The length of the longest chain of ruled ops that leads here.
  int64_t depth = 0;

  /// Whether it contracts an activation with a weight, as a linear does.
  bool isProjection() const;
  /// Whether it contracts over its weight alone, as an embedding does.
  bool isLookup() const { return rule.contraction() && !isProjection(); }
};

class FunctionAxes {
public:
  using Node = AxisGraph::Node;

  explicit FunctionAxes(mlir::func::FuncOp function);

  AxisGraph graph;
  /// In program order.
  std::vector<RuledOp> ops;
  /// For each axis, the indices of the ops that have it.
  llvm::DenseMap<Node, llvm::SmallVector<size_t>> users;
  /// For each axis of key/value heads, the larger axis of the query heads that read them.
  llvm::MapVector<Node, Node> leaders;
  /// The same ties, seen from either end.
  llvm::DenseMap<Node, llvm::SmallVector<Node, 1>> tied;

private:
  void addOp(mlir::Operation *op, bool makesWeight, bool reachesLinear);
  Node addTerm(const Term &term, llvm::ArrayRef<Node> factors);
  void joinUses(const RuledOp &producer);
  std::optional<Node> keepMajorLeaf(Node heads, Obstacle obstacle);
  void tieHeads();

  llvm::DenseMap<mlir::Operation *, size_t> indices;
  /// The projections, and the ops that depend on one.
  llvm::DenseSet<mlir::Operation *> projected;
};

} // namespace kerf
