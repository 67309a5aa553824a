#include "kerf/Analysis/AxisGraph.h"

#include "llvm/ADT/STLExtras.h"

#include <numeric>

namespace kerf {

using Node = AxisGraph::Node;

class AxisGraph::Unifier {
public:
  Unifier(AxisGraph &graph, Obstacle mismatch) : graph(graph), mismatch(mismatch) {}

  void unify(Node first, Node second) {
    first = graph.find(first);
    second = graph.find(second);
    if (first == second)
      return;
    if (graph.kind(first) > graph.kind(second))
      std::swap(first, second);
    if (--steps < 0)
      giveUp({first, second});
    else if (graph.kind(first) == Kind::Leaf)
      bind(first, second);
    else if (graph.kind(second) == Kind::Product)
      unifyProducts(first, second);
    else if (graph.kind(first) == Kind::Product)
      unifyProductWithConcat(first, second);
    else
      unifyConcats(first, second);
  }

private:
  void giveUp(llvm::ArrayRef<Node> nodes) {
    for (Node node : nodes)
      graph.block(node, mismatch);
  }

  void bind(Node leaf, Node node) {
    // With factors of size 1, a leaf can meet a tree that holds it.
    bool cyclic = false;
    graph.forEachLeaf(node, [&](Node inner) { cyclic |= inner == leaf; });
    if (cyclic)
      giveUp(node);
    else
      graph.nodes[leaf].parent = node;
  }

  void unifyProducts(Node first, Node second) {
    auto coarse = graph.parts(first), fine = graph.parts(second);
    if (graph.size(coarse[0]) > graph.size(fine[0]))
      std::swap(coarse, fine);
    int64_t few = graph.size(coarse[0]), many = graph.size(fine[0]);
    if (few == many) {
      unify(coarse[0], fine[0]);
      unify(coarse[1], fine[1]);
    } else if (many % few == 0) {
      Node middle = graph.leaf(many / few);
      unify(fine[0], graph.product(coarse[0], middle));
      unify(coarse[1], graph.product(middle, fine[1]));
    } else if (int64_t common = std::gcd(few, many); common > 1) {
      Node shared = graph.leaf(common);
      for (const auto &parts : {coarse, fine}) {
        Node rest = graph.leaf(graph.size(parts[0]) / common);
        unify(parts[0], graph.product(shared, rest));
        giveUp({rest, parts[1]});
      }
    } else {
      giveUp({first, second});
    }
  }

  void unifyProductWithConcat(Node product, Node concat) {
    auto factors = graph.parts(product), parts = graph.parts(concat);
    int64_t minor = graph.size(factors[1]);
    if (llvm::any_of(parts, [&](Node part) { return graph.size(part) % minor != 0; })) {
      giveUp({product, concat});
      return;
    }
    llvm::SmallVector<Node> majors;
    for (Node part : parts) {
      majors.push_back(graph.leaf(graph.size(part) / minor));
      unify(part, graph.product(majors.back(), factors[1]));
    }
    unify(factors[0], graph.concat(majors));
  }

  void unifyConcats(Node first, Node second) {
    auto longer = graph.parts(first), shorter = graph.parts(second);
    while (!longer.empty()) {
      if (graph.size(longer.back()) < graph.size(shorter.back()))
        std::swap(longer, shorter);
      Node outer = longer.pop_back_val(), inner = shorter.pop_back_val();
      if (int64_t rest = graph.size(outer) - graph.size(inner); rest > 0) {
        longer.push_back(graph.leaf(rest));
        inner = graph.concat({longer.back(), inner});
      }
      unify(outer, inner);
    }
  }

  AxisGraph &graph;
  Obstacle mismatch;
  /// Adding a vector to its own rotation would refine it down to single elements.
  int steps = 1024;
};

Node AxisGraph::add(Kind kind, int64_t size, llvm::ArrayRef<Node> parts) {
  auto node = static_cast<Node>(nodes.size());
  nodes.push_back({kind, size, llvm::SmallVector<Node, 2>(parts), node, std::nullopt});
  return node;
}

Node AxisGraph::leaf(int64_t size) { return add(Kind::Leaf, size, {}); }

Node AxisGraph::product(Node major, Node minor) {
  return add(Kind::Product, size(major) * size(minor), {major, minor});
}

Node AxisGraph::concat(llvm::ArrayRef<Node> parts) {
  int64_t total = 0;
  for (Node part : parts)
    total += size(part);
  return add(Kind::Concat, total, parts);
}

void AxisGraph::unify(Node first, Node second, Obstacle mismatch) {
  Unifier(*this, mismatch).unify(first, second);
}

void AxisGraph::finish() {
  for (const auto &[node, obstacle] : blocked)
    forEachLeaf(node, [&](Node leaf) {
      if (!nodes[leaf].obstacle)
        nodes[leaf].obstacle = obstacle;
      nodes[leaf].obstacle->costsCollective &= obstacle.costsCollective;
    });
}

Node AxisGraph::find(Node node) const {
  while (nodes[node].parent != node)
    node = nodes[node].parent = nodes[nodes[node].parent].parent;
  return node;
}

void AxisGraph::forEachLeaf(Node node, llvm::function_ref<void(Node)> visit) const {
  node = find(node);
  if (nodes[node].kind == Kind::Leaf)
    visit(node);
  for (Node part : nodes[node].parts)
    forEachLeaf(part, visit);
}

} // namespace kerf
