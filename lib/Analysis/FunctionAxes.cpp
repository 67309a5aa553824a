#include "kerf/Analysis/FunctionAxes.h"

using namespace mlir;

namespace kerf {
namespace {

bool hasEmptyTensor(Operation *op) {
  auto isEmpty = [](Type type) {
    return isa<ShapedType>(type) && llvm::is_contained(cast<ShapedType>(type).getShape(), 0);
  };
  return llvm::any_of(op->getOperandTypes(), isEmpty) ||
         llvm::any_of(op->getResultTypes(), isEmpty);
}

bool isRepeatedAlong(const RuledOp &ruled, size_t dim) {
  return isa<BroadcastOp>(ruled.op) &&
         !ruled.rule.operands[0].uses(ruled.rule.results[0].dims[dim].factor);
}

bool isReadByLinear(Operation *op) {
  return llvm::any_of(op->getUsers(), [](Operation *user) {
    return isa<LinearOp>(user) ||
           (isa<TransposeOp>(user) && llvm::any_of(user->getUsers(), llvm::IsaPred<LinearOp>));
  });
}

/// A layer's normalised input is whole for its linears, so any other use can take its slice.
bool isLayerInput(Operation *op) {
  return isa<LayerNormOp, RmsNormOp>(op) && !op->hasOneUse() && isReadByLinear(op);
}

/// The ops whose results become the weights of linears, with no other linear on the way.
DenseSet<Operation *> findMakersOfWeights(func::FuncOp function) {
  DenseSet<Operation *> makers;
  auto goesIntoWeight = [&](OpOperand &use) {
    return isa<LinearOp>(use.getOwner()) ? use.getOperandNumber() == 1
                                         : makers.contains(use.getOwner());
  };
  for (Block &block : function)
    for (Operation &op : llvm::reverse(block))
      if (llvm::any_of(op.getUses(), goesIntoWeight))
        makers.insert(&op);
  return makers;
}

/// The ops whose results reach a linear or experts.
DenseSet<Operation *> findAncestorsOfLinears(func::FuncOp function) {
  DenseSet<Operation *> ancestors;
  for (Block &block : function)
    for (Operation &op : llvm::reverse(block))
      if (isa<LinearOp, HeadLinearOp, DispatchOp, CombineOp>(op) ||
          llvm::any_of(op.getUsers(), [&](Operation *user) { return ancestors.contains(user); }))
        ancestors.insert(&op);
  return ancestors;
}

Obstacle neededWholeBy(Operation *op) {
  if (isa<func::ReturnOp>(op))
    return {op, "leave the function through", /*costsCollective=*/true};
  if (!findShardingRule(op))
    return {op, "reach an op with no sharding rule,"};
  return {op, "are needed whole by"};
}

} // namespace

bool RuledOp::isProjection() const {
  std::optional<unsigned> contraction = rule.contraction();
  return contraction && rule.flowsIn(*contraction);
}

FunctionAxes::FunctionAxes(func::FuncOp function) {
  DenseSet<Operation *> makers = findMakersOfWeights(function);
  DenseSet<Operation *> ancestors = findAncestorsOfLinears(function);
  for (Operation &op : function.getOps())
    addOp(&op, makers.contains(&op), ancestors.contains(&op));
  for (const RuledOp &producer : ops)
    if (!producer.isLookup())
      joinUses(producer);
  tieHeads();
  graph.finish();
  for (auto [index, ruled] : llvm::enumerate(ops))
    for (Node factor : ruled.factors)
      graph.forEachLeaf(factor, [&](Node leaf) {
        if (auto &list = users[leaf]; list.empty() || list.back() != index)
          list.push_back(index);
      });
}

void FunctionAxes::addOp(Operation *op, bool makesWeight, bool reachesLinear) {
  std::optional<ShardingRule> rule = findShardingRule(op);
  auto followsProjection = [&](Value operand) {
    return projected.contains(operand.getDefiningOp());
  };
  if (llvm::any_of(op->getOperands(), followsProjection))
    projected.insert(op);
  else if (makesWeight && isa<LinearOp>(op))
    return; // It is arithmetic on weights, as where a low-rank adapter is merged.
  if (!rule || hasEmptyTensor(op))
    return;
  RuledOp ruled{op, std::move(*rule), {}, {}};
  if (ruled.isProjection())
    projected.insert(op);
  // Masks, positions and arithmetic on weights stay whole, and each use takes its slice. Else they
  // would join all the places that share them.
  if (!ruled.rule.contraction() && !projected.contains(op))
    return;

  for (const Factor &factor : ruled.rule.factors) {
    ruled.factors.push_back(graph.leaf(factor.size));
    // A lookup is split by its rows, so no pattern may claim its other factors.
    if ((factor.kind == FactorKind::Whole && (reachesLinear || !isa<ReduceOp>(op))) ||
        ShapedType::isDynamic(factor.size) || ruled.isLookup())
      graph.block(ruled.factors.back(), neededWholeBy(op));
    // A summary that is only returned, as the mean of the heads' weights is, can follow a gather.
    else if (factor.kind == FactorKind::Pooled || factor.kind == FactorKind::Whole)
      graph.block(ruled.factors.back(), {op, neededWholeBy(op).text, /*costsCollective=*/true});
  }
  for (const TensorRule &tensor :
       llvm::concat<const TensorRule>(ruled.rule.operands, ruled.rule.results)) {
    auto &dims = ruled.tensors.emplace_back();
    for (const Term &dim : tensor.dims)
      dims.push_back(addTerm(dim, ruled.factors));
  }
  for (Value operand : op->getOperands())
    if (auto producer = indices.find(operand.getDefiningOp()); producer != indices.end())
      ruled.depth = std::max(ruled.depth, ops[producer->second].depth + 1);
  indices[op] = ops.size();
  ops.push_back(std::move(ruled));
}

FunctionAxes::Node FunctionAxes::addTerm(const Term &term, ArrayRef<Node> factors) {
  if (term.kind == Term::Kind::Factor)
    return factors[term.factor];
  auto parts =
      llvm::map_to_vector(term.parts, [&](const Term &part) { return addTerm(part, factors); });
  if (term.kind == Term::Kind::Concat)
    return graph.concat(parts);
  Node node = parts.pop_back_val();
  for (Node major : llvm::reverse(parts))
    node = graph.product(major, node);
  return node;
}

void FunctionAxes::joinUses(const RuledOp &producer) {
  bool isWhole = isLayerInput(producer.op);
  for (OpResult result : producer.op->getResults()) {
    const auto &dims = producer.tensors[producer.op->getNumOperands() + result.getResultNumber()];
    for (OpOperand &use : result.getUses()) {
      auto found = indices.find(use.getOwner());
      const RuledOp *user = found == indices.end() ? nullptr : &ops[found->second];
      bool joins = user && !user->rule.operands[use.getOperandNumber()].isParameter;
      if (joins && isWhole && !user->isProjection())
        continue;
      for (auto [index, dim] : llvm::enumerate(dims)) {
        // A rank takes its slice of the copies, as of a key's part that all heads share.
        if (joins && isa<ConcatOp>(user->op) && isRepeatedAlong(producer, index))
          continue;
        if (joins)
          graph.unify(dim, user->tensors[use.getOperandNumber()][index],
                      {user->op, "are divided in two ways that do not line up at"});
        else
          graph.block(dim, neededWholeBy(use.getOwner()));
      }
    }
  }
}

/// A rank holds one run of heads, so of all the leaves in `heads` only the major one may be split.
std::optional<FunctionAxes::Node> FunctionAxes::keepMajorLeaf(Node heads, Obstacle obstacle) {
  while (graph.kind(heads) == AxisGraph::Kind::Product) {
    auto parts = graph.parts(heads);
    bool skipMajor = graph.size(parts[0]) == 1 && graph.size(parts[1]) > 1;
    graph.block(parts[!skipMajor], obstacle);
    heads = parts[skipMajor];
  }
  return graph.kind(heads) == AxisGraph::Kind::Leaf ? std::optional(heads) : std::nullopt;
}

void FunctionAxes::tieHeads() {
  struct Tie {
    Node queries, keys;
    Obstacle obstacle;
  };
  std::vector<Tie> ties;
  for (const RuledOp &ruled : ops) {
    // Where each query head has its own key/value head, any assignment will do.
    if (!ruled.rule.heads || ruled.rule.heads->queries == ruled.rule.heads->keys)
      continue;
    Obstacle obstacle{ruled.op, "cannot be assigned as one run of heads for each rank of"};
    Node allQueries = ruled.factors[ruled.rule.heads->queries];
    Node allKeys = ruled.factors[ruled.rule.heads->keys];
    auto queries = keepMajorLeaf(allQueries, obstacle), keys = keepMajorLeaf(allKeys, obstacle);
    if (!queries || !keys || graph.size(*queries) % graph.size(*keys) != 0) {
      graph.block(allQueries, obstacle);
      graph.block(allKeys, obstacle);
    } else if (graph.size(*queries) == graph.size(*keys)) {
      graph.unify(*queries, *keys, obstacle);
    } else {
      ties.push_back({*queries, *keys, obstacle});
    }
  }

  // Attentions that share keys must assign their queries alike.
  DenseMap<Node, Node> firstReader;
  for (const Tie &tie : ties) {
    Node reader = firstReader.try_emplace(graph.find(tie.keys), tie.queries).first->second;
    if (graph.size(reader) == graph.size(tie.queries))
      graph.unify(reader, tie.queries, tie.obstacle);
    else
      graph.block(tie.keys, tie.obstacle);
  }
  for (const Tie &tie : ties) {
    Node queries = graph.find(tie.queries), keys = graph.find(tie.keys);
    leaders.try_emplace(keys, queries);
    tied[keys].push_back(queries);
    tied[queries].push_back(keys);
  }
  // A follower's shares overlap, so it cannot lead in turn.
  for (const Tie &tie : ties)
    if (leaders.contains(graph.find(tie.queries)))
      graph.block(tie.keys, tie.obstacle);
}

} // namespace kerf
