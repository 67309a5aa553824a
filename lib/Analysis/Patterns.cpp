#include "kerf/Analysis/Patterns.h"

#include "kerf/Analysis/FunctionAxes.h"
#include "kerf/Planning/Selection.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace kerf {
namespace {

using Node = AxisGraph::Node;
using Kind = AxisGraph::Kind;

/// The axes that would best split `node`: one in each part of a concatenation, and of a product's
/// parts the one that needs no all-reduced statistic, or else with more units. Empty if there is no
/// way.
SmallVector<Node> bestAxes(const AxisGraph &graph, Node node) {
  if (graph.kind(node) == Kind::Leaf)
    return graph.isBlocked(node) ? SmallVector<Node>() : SmallVector<Node>{graph.find(node)};
  auto merit = [&](ArrayRef<Node> axes) {
    bool isFree = !axes.empty();
    int64_t most = 0;
    for (Node axis : axes) {
      isFree &= !graph.obstacle(axis);
      most = std::max(most, graph.size(axis));
    }
    return std::pair(isFree, most);
  };
  SmallVector<Node> best;
  for (Node part : graph.parts(node)) {
    SmallVector<Node> axes = bestAxes(graph, part);
    if (graph.kind(node) == Kind::Concat && axes.empty())
      return {};
    if (graph.kind(node) == Kind::Concat)
      best.append(axes);
    else if (merit(axes) > merit(best))
      best = axes;
  }
  return best;
}

/// What stops the first part of `node` that has no axis to split.
Obstacle firstObstacle(const AxisGraph &graph, Node node) {
  for (Node part : graph.parts(node))
    if (bestAxes(graph, part).empty())
      return firstObstacle(graph, part);
  return graph.obstacle(node).value_or(Obstacle{});
}

/// An op's cuts, given the cut of each of its tensors, or null where it has none.
ArrayAttr completeCuts(const RuledOp &ruled, MutableArrayRef<Attribute> cuts, bool splitsSum) {
  MLIRContext *context = ruled.op->getContext();
  for (auto [index, cut] : llvm::enumerate(cuts)) {
    ArrayRef<TensorRule> operands = ruled.rule.operands;
    bool isTerm =
        index >= operands.size() || (operands[index].isParameter && !operands[index].isGate);
    if (!cut)
      cut = splitsSum && isTerm ? Attribute(PartialAttr::get(context))
                                : Attribute(ReplicatedAttr::get(context));
  }
  return ArrayAttr::get(context, cuts);
}

/// A block of one op, split along one of its own factors.
DetectedBlock splitAlone(const RuledOp &ruled, BlockKind kind, Strategy strategy, unsigned factor) {
  MLIRContext *context = ruled.op->getContext();
  SmallVector<Attribute> cuts(ruled.tensors.size());
  for (auto [cut, dims] : llvm::zip(cuts, ruled.tensors))
    if (const auto *dim = llvm::find(dims, ruled.factors[factor]); dim != dims.end())
      cut = CutAttr::get(context, dim - dims.begin(), {0}, {1});
  auto axis = AxisAttr::get(context, ruled.rule.factors[factor].size, 1, 0, 0, std::nullopt);
  ArrayAttr complete = completeCuts(ruled, cuts, factor == ruled.rule.contraction());
  return {kind, strategy, {axis}, {{ruled.op, complete}}, std::nullopt};
}

/// A candidate: the axes that must be split together with a first few, and the ops that they touch.
class Pattern {
public:
  Pattern(const FunctionAxes &function, ArrayRef<Node> seeds, Operation *source)
      : function(function), graph(function.graph) {
    axes.insert_range(seeds);
    // Axes are added on the way, which would invalidate an iterator.
    for (size_t next = 0; next != axes.size(); ++next)
      spreadFrom(axes[next]);
    if (!obstacle)
      describe(source);
  }

  llvm::SetVector<Node> axes;
  std::set<size_t> ops;
  std::optional<Obstacle> obstacle;
  DetectedBlock block;
  /// Its linears that are pinned to what it makes of them.
  int64_t pins = 0;
  /// Over the simple shard: collectives saved, elements moved less, and earliness.
  decltype(Candidate::gain) gain{};

  /// The ops that must leave the pattern if no sum is to be split: those that sum over its axes,
  /// and those that would hand one of them a value that cannot be gathered.
  DenseSet<Operation *> findSumming() const {
    DenseSet<Operation *> leaving;
    auto cannotBeGathered = [&](Attribute layout) {
      auto cut = dyn_cast<CutAttr>(layout);
      return cut && (cut.getAxes().size() > 1 || block.axes[cut.getAxes()[0]].getLeader());
    };
    for (auto [index, entry] : llvm::reverse(llvm::zip_equal(ops, block.ops))) {
      auto [op, cuts] = entry;
      const RuledOp &ruled = function.ops[index];
      bool leaves = splitFactor(ruled, FactorKind::Sum) || splitFactor(ruled, FactorKind::Pooled);
      for (OpResult result : op->getResults())
        leaves |= cannotBeGathered(cuts[op->getNumOperands() + result.getResultNumber()]) &&
                  llvm::any_of(result.getUsers(),
                               [&](Operation *user) { return leaving.contains(user); });
      if (leaves)
        leaving.insert(op);
    }
    return leaving;
  }

private:
  struct Segments {
    SmallVector<int64_t> axes, strides;
  };

  void reject(Obstacle cause) { obstacle = obstacle.value_or(cause); }

  bool touches(Node node) const {
    bool found = false;
    graph.forEachLeaf(node, [&](Node leaf) { found |= axes.contains(leaf); });
    return found;
  }

  void spreadFrom(Node axis) {
    if (std::optional<Obstacle> cause = graph.obstacle(axis); cause && !cause->costsCollective)
      reject(*cause);
    else
      extraCollective = extraCollective ? extraCollective : cause;
    axes.insert_range(function.tied.lookup(axis));
    for (size_t index : function.users.lookup(axis)) {
      if (splitFactor(function.ops[index], FactorKind::Whole)) {
        needingWhole.insert(function.ops[index].op);
        continue;
      }
      ops.insert(index);
      for (const auto &dims : function.ops[index].tensors)
        for (Node dim : dims)
          completeConcats(dim);
    }
  }

  /// Where one part of a concatenation is split, all are.
  void completeConcats(Node node) {
    if (!touches(node))
      return;
    for (Node part : graph.parts(node)) {
      if (touches(part) || graph.kind(node) == Kind::Product) {
        completeConcats(part);
        continue;
      }
      SmallVector<Node> more = bestAxes(graph, part);
      if (more.empty())
        reject(firstObstacle(graph, part));
      axes.insert_range(more);
    }
  }

  /// Flattens a touched node. Fails if it would be split in two ways at once.
  bool appendSegments(Node node, int64_t stride, Segments &segments) const {
    constexpr int64_t kMaxSegments = 4096;
    auto parts = graph.parts(node);
    if (parts.empty()) {
      segments.axes.push_back(indexOf(node));
      segments.strides.push_back(stride);
      return std::ssize(segments.axes) <= kMaxSegments;
    }
    if (graph.kind(node) == Kind::Concat)
      return llvm::all_of(parts, [&](Node part) { return appendSegments(part, stride, segments); });
    if (touches(parts[0]))
      return !touches(parts[1]) &&
             appendSegments(parts[0], stride * graph.size(parts[1]), segments);
    return llvm::all_of(llvm::seq(graph.size(parts[0])),
                        [&](int64_t) { return appendSegments(parts[1], stride, segments); });
  }

  int64_t indexOf(Node axis) const { return llvm::find(axes, graph.find(axis)) - axes.begin(); }

  Segments segmentsOf(Node node) const {
    Segments segments;
    if (touches(node))
      appendSegments(node, 1, segments);
    return segments;
  }

  ArrayAttr cutsOf(const RuledOp &ruled, bool splitsSum) {
    SmallVector<Attribute> cuts(ruled.tensors.size());
    for (auto [cut, dims] : llvm::zip(cuts, ruled.tensors)) {
      for (auto [index, dim] : llvm::enumerate(dims)) {
        Segments segments;
        if (!touches(dim))
          continue;
        if (cut || !appendSegments(dim, 1, segments))
          reject({ruled.op, "would be split in two ways at once by"});
        cut = CutAttr::get(ruled.op->getContext(), index, segments.axes, segments.strides);
      }
    }
    return completeCuts(ruled, cuts, splitsSum);
  }

  /// The factor of this kind that the pattern splits, if any.
  std::optional<unsigned> splitFactor(const RuledOp &ruled, FactorKind kind) const {
    for (auto [index, factor] : llvm::enumerate(ruled.rule.factors))
      if (factor.kind == kind && touches(ruled.factors[index]))
        return index;
    return std::nullopt;
  }

  /// Counts a projection's gain, and the features in a unit of each axis that it cuts.
  void addProjection(const RuledOp &ruled, bool isRow) {
    int64_t width = 1;
    for (int64_t size : cast<ShapedType>(ruled.op->getResult(0).getType()).getShape())
      width *= ShapedType::isDynamic(size) ? 1 : size;
    // An all-reduce moves twice as much as the all-gather that it replaces.
    gain[0] += isRow ? 0 : 1;
    gain[1] += isRow ? -width : width;
    gain[2] -= ruled.depth;
    auto factor = isRow ? splitFactor(ruled, FactorKind::Sum) : ruled.rule.outputFeatures();
    if (ruled.rule.experts && block.kind == BlockKind::Mlp)
      block.kind = BlockKind::Moe;
    if (ruled.rule.experts && touches(ruled.factors[*ruled.rule.experts])) {
      block.strategy = Strategy::ExpertParallel;
      factor = ruled.rule.experts;
    }
    Segments segments = segmentsOf(ruled.factors[factor.value_or(0)]);
    for (auto [axis, stride] : llvm::zip(segments.axes, segments.strides)) {
      int64_t &unitSize = facts[axis].unitSize;
      unitSize = unitSize ? std::min(unitSize, stride) : stride;
      if (isRow && function.leaders.contains(axes[axis]))
        reject({ruled.op, "are key/value heads, which ranks may share, but are summed over by"});
    }
  }

  void addHeads(const RuledOp &ruled, HeadTie tie) {
    Segments queries = segmentsOf(ruled.factors[tie.queries]),
             keys = segmentsOf(ruled.factors[tie.keys]);
    for (auto [axis, stride] : llvm::zip(queries.axes, queries.strides)) {
      block.kind = BlockKind::Attention;
      facts[axis].heads = graph.size(axes[axis]) * stride;
      // Its gates have one feature for each head, which says nothing of a head's size.
      if (auto recurrent = dyn_cast<LinearAttentionOp>(ruled.op))
        facts[axis].unitSize = stride * shapeOf(recurrent).back();
    }
    if (auto attention = dyn_cast<AttentionOp>(ruled.op); attention && attention.isLatent())
      return; // Every rank has all of it.
    for (auto [axis, stride] : llvm::zip(keys.axes, keys.strides))
      facts[axis].kvHeads = graph.size(axes[axis]) * stride;
  }

  bool obeys(const RuledOp &ruled, Pin pin, bool isRow, ArrayAttr cuts) const {
    bool byExperts = ruled.rule.experts && touches(ruled.factors[*ruled.rule.experts]);
    if (pin == Pin::Whole || pin == Pin::Tokens)
      return llvm::none_of(llvm::zip(ruled.rule.operands, cuts), [](auto pair) {
        return std::get<0>(pair).isParameter && isa<CutAttr>(std::get<1>(pair));
      });
    return pin == (byExperts ? Pin::Experts : isRow ? Pin::Rows : Pin::Columns);
  }

  /// Each split result that is returned, or summed up for that, costs an all-gather, which only
  /// attention is worth. Only floats can be gathered.
  void gatherReturned() {
    for (auto [op, cuts] : block.ops) {
      for (OpResult result : op->getResults()) {
        auto cut = dyn_cast<CutAttr>(cuts[op->getNumOperands() + result.getResultNumber()]);
        auto end = llvm::find_if(result.getUsers(), [&](Operation *user) {
          return isa<func::ReturnOp>(user) || needingWhole.contains(user);
        });
        if (cut && end != result.user_end() &&
            (block.kind != BlockKind::Attention || cut.getAxes().size() > 1 || !hasFloats(result)))
          reject({*end, needingWhole.contains(*end) ? "are needed whole by"
                                                    : "leave the function through"});
        gain[0] -= cut && end != result.user_end();
      }
    }
  }

  void describe(Operation *source) {
    block.kind = BlockKind::Mlp;
    block.strategy = Strategy::ColumnRow;
    std::set<Pin> kinds;
    facts.resize(axes.size());
    bool hasRow = false;
    for (size_t index : ops) {
      const RuledOp &ruled = function.ops[index];
      bool isRow = splitFactor(ruled, FactorKind::Sum).has_value();
      hasRow |= isRow;
      gain[0] -= splitFactor(ruled, FactorKind::Pooled).has_value();
      block.ops.emplace_back(ruled.op, cutsOf(ruled, isRow));
      if (std::optional<Pin> pin = getPin(ruled.op)) {
        pins += ruled.isProjection();
        kinds.insert(*pin);
        if (!obeys(ruled, *pin, isRow, block.ops.back().second))
          reject({ruled.op, "reach an op that is pinned to another split,"});
      }
      if (obstacle)
        return;
      if (ruled.rule.contraction())
        addProjection(ruled, isRow);
      if (ruled.rule.heads)
        addHeads(ruled, *ruled.rule.heads);
    }
    gatherReturned();
    if (!hasRow)
      reject(extraCollective.value_or(Obstacle{source, "are contracted by no linear after"}));
    // Pins at both its ends outweigh any saving. One end is also obeyed without a pattern.
    if (kinds.contains(Pin::Experts) || (kinds.contains(Pin::Columns) && kinds.contains(Pin::Rows)))
      gain[0] += pins << 20;
    // Without its pattern, an attention and its cache would be whole on every rank.
    if (extraCollective && block.kind == BlockKind::Attention)
      gain[0] = std::max<int64_t>(gain[0], 1);
    if (extraCollective && gain[0] <= 0)
      reject(*extraCollective);
    if (block.kind != BlockKind::Attention &&
        llvm::all_of(axes, [&](Node axis) { return graph.size(axis) == 1; }))
      reject({source, "are needed in one piece after"});

    for (auto [axis, known] : llvm::zip(axes, facts)) {
      std::optional<unsigned> leader;
      if (const auto *found = function.leaders.find(axis); found != function.leaders.end())
        leader = indexOf(found->second);
      block.axes.push_back(AxisAttr::get(source->getContext(), graph.size(axis),
                                         std::max<int64_t>(known.unitSize, 1), known.heads,
                                         known.kvHeads, leader));
    }
  }

  struct AxisFacts {
    int64_t unitSize = 0, heads = 0, kvHeads = 0;
  };

  const FunctionAxes &function;
  const AxisGraph &graph;
  SmallVector<AxisFacts> facts;
  std::optional<Obstacle> extraCollective;
  /// The ops that need an axis whole, and so stay outside.
  DenseSet<Operation *> needingWhole;
};

/// The patterns that start at the function's projections, and which of them are taken.
class PatternSearch {
public:
  PatternSearch(const FunctionAxes &function, bool expertParallel) : function(function) {
    bool hasPinnedExperts = llvm::any_of(
        function.ops, [](const RuledOp &ruled) { return getPin(ruled.op) == Pin::Experts; });
    for (auto [index, ruled] : llvm::enumerate(function.ops)) {
      bool assignsExperts = (expertParallel || hasPinnedExperts) && ruled.rule.experts &&
                            !ruled.rule.flowsIn(*ruled.rule.experts) &&
                            startAt(index, ruled.factors[*ruled.rule.experts], !expertParallel);
      if (ruled.isProjection() && !assignsExperts)
        startAt(index, outputsOf(index));
    }
    select();
  }

  /// The taken pattern that holds an op, if any.
  const Pattern *patternOf(size_t op) const {
    auto found = taken.find(op);
    return found == taken.end() ? nullptr : &patterns[found->second];
  }

  /// Why no taken pattern starts at a projection.
  Obstacle obstacleOf(size_t op) const {
    auto found = started.find(op);
    if (found == started.end())
      return firstObstacle(function.graph, outputsOf(op));
    const Pattern &pattern = patterns[found->second];
    if (pattern.obstacle)
      return *pattern.obstacle;
    if (Operation *rival = firstLost[found->second])
      return {rival, "reach an op that a better pattern splits another way,"};
    return {function.ops[op].op, "save no communication after"};
  }

private:
  Node outputsOf(size_t op) const {
    const RuledOp &ruled = function.ops[op];
    return ruled.factors[ruled.rule.outputFeatures().value_or(0)];
  }

  /// Returns whether splitting `outputs` makes a pattern.
  bool startAt(size_t op, Node outputs, bool needsPin = false) {
    SmallVector<Node> seeds = bestAxes(function.graph, outputs);
    if (seeds.empty())
      return false;
    if (!byAxis.contains(seeds.front())) {
      for (Node axis : patterns.emplace_back(function, seeds, function.ops[op].op).axes)
        byAxis.try_emplace(axis, patterns.size() - 1);
    }
    started[op] = byAxis[seeds.front()];
    Pattern &pattern = patterns[started[op]];
    if (needsPin && pattern.pins == 0)
      pattern.obstacle = {function.ops[op].op, "are not pinned to whole experts at"};
    return !pattern.obstacle;
  }

  void select() {
    std::vector<Candidate> candidates(patterns.size());
    std::vector<SmallVector<size_t, 2>> claims(function.ops.size());
    for (auto [index, pattern] : llvm::enumerate(patterns)) {
      if (pattern.obstacle)
        continue;
      candidates[index].gain = pattern.gain;
      for (size_t op : pattern.ops) {
        for (size_t rival : claims[op]) {
          candidates[index].conflicts.insert(rival);
          candidates[rival].conflicts.insert(index);
        }
        claims[op].push_back(index);
      }
    }
    std::vector<bool> chosen = selectCompatible(candidates);
    for (auto [index, pattern] : llvm::enumerate(patterns))
      if (chosen[index])
        for (size_t op : pattern.ops)
          taken[op] = index;
    // Once for each pattern: that of the residual stream starts at a linear of every layer.
    for (const Pattern &pattern : patterns) {
      auto lost = llvm::find_if(pattern.ops, [&](size_t op) { return taken.contains(op); });
      firstLost.push_back(lost == pattern.ops.end() ? nullptr : function.ops[*lost].op);
    }
  }

  const FunctionAxes &function;
  std::vector<Pattern> patterns;
  // Indices into `patterns`: by axis, by the op that it starts at, and by any op of a taken one.
  DenseMap<Node, size_t> byAxis;
  DenseMap<size_t, size_t> started, taken;
  /// For each pattern, its first op that a taken one holds, or null.
  std::vector<Operation *> firstLost;
};

/// Which linears and tables outside patterns cost less whole than with a collective of their own.
class TinyWeights {
public:
  TinyWeights(func::FuncOp function, const FunctionAxes &axes) : function(function) {
    double elements = 0, layers = 0;
    for (const RuledOp &ruled : axes.ops) {
      elements += ruled.rule.contraction() ? sizeOfWeight(ruled) : 0;
      layers += isa<HeadMatmulOp>(ruled.op) ? 0.5 : isa<SdpaOp, SequenceOpInterface>(ruled.op);
    }
    limit = layers > 0 ? kShareOfLayer * elements / layers : 0;
    for (const RuledOp &ruled : axes.ops)
      head = ruled.isProjection() ? ruled.op : head;
  }

  /// Null if it is to be split.
  const char *whyWhole(const RuledOp &ruled) const {
    if (isRouter(ruled.op))
      return "every rank needs all of a router's scores";
    bool isEnd =
        isLanguageModel(function) &&
        (ruled.op == head ||
         (ruled.isLookup() && llvm::is_contained(ruled.op->getOperands(), firstArgument())));
    return !isEnd && sizeOfWeight(ruled) < limit ? "its weight is under 1/32 of a layer's"
                                                 : nullptr;
  }

private:
  static constexpr double kShareOfLayer = 1.0 / 32;

  Value firstArgument() const { return function->getRegion(0).getArgument(0); }

  static double sizeOfWeight(const RuledOp &ruled) {
    auto weight = llvm::find_if(ruled.rule.operands, std::mem_fn(&TensorRule::isParameter));
    if (weight == ruled.rule.operands.end())
      return 0;
    double elements = 1;
    for (auto [index, factor] : llvm::enumerate(ruled.rule.factors))
      elements *= weight->uses(index) ? static_cast<double>(factor.size) : 1;
    return elements;
  }

  static bool isRouter(Operation *linear) {
    return !linear->use_empty() && llvm::all_of(linear->getUsers(), [](Operation *user) {
      auto shardable = dyn_cast<ShardableOpInterface>(user);
      return shardable && shardable.getShardingRule().chooses;
    });
  }

  func::FuncOp function;
  Operation *head = nullptr;
  double limit = 0;
};

/// The block of an op that is in no pattern, if it has a contraction and may be split.
std::optional<DetectedBlock> blockAlone(const RuledOp &ruled) {
  std::optional<unsigned> sum = ruled.rule.contraction(), outputs = ruled.rule.outputFeatures();
  std::optional<Pin> pin = getPin(ruled.op);
  BlockKind kind = ruled.isLookup() ? BlockKind::Embedding : BlockKind::Linear;
  if (!sum || pin == Pin::Whole || pin == Pin::Tokens)
    return std::nullopt;
  if (pin ? pin == Pin::Rows || pin == Pin::Sliced : ruled.isLookup())
    return splitAlone(ruled, kind, ruled.isLookup() ? Strategy::Vocabulary : Strategy::Row, *sum);
  if (outputs)
    return splitAlone(ruled, kind, Strategy::Simple, *outputs);
  return std::nullopt;
}

} // namespace

Detection detectBlocks(func::FuncOp function, DetectionOptions options) {
  FunctionAxes axes(function);
  std::optional<PatternSearch> search;
  if (!options.simpleShard)
    search.emplace(axes, options.expertParallel && !options.reproducible);
  TinyWeights tiny(function, axes);
  Detection found;
  auto &[blocks, whole] = found;
  DenseSet<Operation *> leaving;
  for (auto [index, ruled] : llvm::enumerate(axes.ops)) {
    const Pattern *pattern = search ? search->patternOf(index) : nullptr;
    if (pattern && index == *pattern->ops.begin()) {
      if (options.reproducible)
        leaving.insert_range(pattern->findSumming());
      std::erase_if(blocks.emplace_back(pattern->block).ops,
                    [&](const auto &entry) { return leaving.contains(entry.first); });
      if (blocks.back().ops.empty())
        blocks.pop_back();
    }
    if (pattern && !leaving.contains(ruled.op))
      continue;
    if (std::optional<DetectedBlock> block = blockAlone(ruled)) {
      if (const char *reason = search && !getPin(ruled.op) ? tiny.whyWhole(ruled) : nullptr) {
        whole.emplace_back(ruled.op, reason);
        continue;
      }
      if (search && !pattern && ruled.isProjection() && block->strategy == Strategy::Simple &&
          getPin(ruled.op) != Pin::Gathered)
        block->obstacle = search->obstacleOf(index);
      blocks.push_back(*block);
    }
  }
  return found;
}

} // namespace kerf
