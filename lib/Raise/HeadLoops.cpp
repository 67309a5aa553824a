// A writer may compute one head after another and concatenate them. Those ops become one for all
// heads, with the heads as a new first dimension, so that ranks can share them out.
#include "KnownSizes.h"
#include "Patterns.h"

#include "kerf/Analysis/FunctionAxes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

using namespace mlir;

namespace kerf::raising {
namespace {

/// A value for each head, all of one type.
using Heads = SmallVector<Value>;

/// How far a head's ops are followed, and how many dimensions their values may have.
constexpr int kMostDepth = 48, kMostRank = 6;

/// What the axes and the shapes of a function say of its ops.
struct Features {
  explicit Features(func::FuncOp function) {
    if (hasSizesToInfer(function))
      shapes.emplace(function, sizes);
    FunctionAxes axes(function);
    DenseSet<AxisGraph::Node> outputs;
    for (const RuledOp &ruled : axes.ops)
      if (std::optional<unsigned> own = ruled.rule.outputFeatures(); own && ruled.isProjection())
        axes.graph.forEachLeaf(ruled.factors[*own], [&](AxisGraph::Node leaf) {
          if (axes.graph.size(leaf) > 1)
            outputs.insert(leaf);
        });
    for (const RuledOp &ruled : axes.ops) {
      projected.insert(ruled.op);
      if (isa<SdpaOp, MatmulOp>(ruled.op))
        for (AxisGraph::Node dim : ArrayRef(ruled.tensors.back()).drop_back(2))
          axes.graph.forEachLeaf(dim, [&](AxisGraph::Node leaf) {
            if (outputs.contains(leaf))
              withHeads.insert(ruled.op);
          });
    }
  }

  /// Values of one type may still differ in their dynamic sizes.
  bool haveOneShape(const Heads &heads) const {
    return ShapedType::isStaticShape(shapeOf(heads[0])) || llvm::all_of(heads, [&](Value x) {
             return shapes && shapes->of(x) == shapes->of(heads[0]);
           });
  }

  graph::SizeTable sizes;
  std::optional<graph::Shapes> shapes;
  /// The projections, and the ops that follow from one.
  DenseSet<Operation *> projected;
  /// The attentions and matmuls that have a dimension of heads already.
  DenseSet<Operation *> withHeads;
};

/// A run of indices that a slice or a split takes.
struct Piece {
  Value source;
  int64_t dim = 0, first = 0;

  static Piece of(Value value) {
    if (auto slice = value.getDefiningOp<SliceOp>();
        slice && slice.getRanges().getRanges().size() == 1)
      return {slice.getInput(), slice.getDimAttr().getInt(),
              slice.getRanges().getRanges()[0].begin};
    auto split = value.getDefiningOp<SplitOp>();
    if (!split)
      return {};
    Piece piece{split.getInput(), split.getDimAttr().getInt()};
    for (Value part : split.getParts().take_front(cast<OpResult>(value).getResultNumber()))
      piece.first += shapeOf(part)[piece.dim];
    return piece;
  }
};

Heads operandsOf(const Heads &heads, unsigned index) {
  return llvm::map_to_vector<6>(heads,
                                [&](Value x) { return x.getDefiningOp()->getOperand(index); });
}

bool areAlike(const Heads &heads) {
  Operation *first = heads[0].getDefiningOp();
  return first && llvm::all_of(heads, [&](Value own) {
           Operation *op = own.getDefiningOp();
           return op && op->getName() == first->getName() &&
                  op->getAttrDictionary() == first->getAttrDictionary() &&
                  llvm::equal(op->getOperandTypes(), first->getOperandTypes()) &&
                  llvm::equal(op->getResultTypes(), first->getResultTypes()) &&
                  cast<OpResult>(own).getResultNumber() ==
                      cast<OpResult>(heads[0]).getResultNumber();
         });
}

/// Its functions give the heads' values along a new first dimension, or null if they cannot.
class Joiner {
public:
  Joiner(ConcatOp root, const Features &features) : b(root), features(features) {}

  /// What the root gives. `inner` are the root and the concatenations between it and the heads.
  Value concatenate(const Heads &heads, int64_t dim, ArrayRef<Operation *> inner) {
    Value all = join(heads);
    auto isReplaced = [&](Operation *op) {
      return replaced.contains(op) || llvm::is_contained(inner, op);
    };
    // An op that something else reads too would be computed twice.
    if (!all || !hasAttention || !llvm::all_of(replaced, [&](Operation *op) {
          return llvm::all_of(op->getUsers(), isReplaced);
        }))
      return nullptr;
    return b.reshape(move(all, 0, dim), shapeOf(inner[0]->getResult(0)));
  }

private:
  Value join(const Heads &heads) {
    auto key = llvm::map_to_vector(heads, [](Value x) { return x.getAsOpaquePointer(); });
    if (auto known = joined.find(key); known != joined.end())
      return known->second;
    if (depth == kMostDepth || !isKerfTensor(heads[0].getType()) || rankOf(heads[0]) > kMostRank)
      return nullptr;
    ++depth;
    Value all = joinAnew(heads);
    --depth;
    return joined[key] = all;
  }

  Value joinAnew(const Heads &heads) {
    if (llvm::all_equal(heads))
      return repeat(b.withUnit(heads[0], 0), std::ssize(heads));
    if (heads[0] == heads[1])
      return joinGroups(heads);
    if (Value source = Piece::of(heads[0]).source; source && source == Piece::of(heads[1]).source)
      return joinPieces(heads);
    // Such as masks, of which each rank takes its slice.
    if (llvm::none_of(heads,
                      [&](Value x) { return features.projected.contains(x.getDefiningOp()); }))
      return stack(heads);
    if (!areAlike(heads))
      return nullptr;
    for (Value own : heads)
      replaced.insert(own.getDefiningOp());
    return TypeSwitch<Operation *, Value>(heads[0].getDefiningOp())
        .Case<LinearOp, SdpaOp, MatmulOp, TransposeOp, BroadcastOp, ConcatOp, SplitOp, RotateOp>(
            [&](auto op) { return joinOp(op, heads); })
        .Case([&](MapOp op) { return joinMap(op.getFunction(), heads); })
        .Case([&](AddOp) { return joinMap(Function::Add, heads); })
        .Case([&](MulOp) { return joinMap(Function::Mul, heads); })
        .Case<LayerNormOp, RmsNormOp>([&](auto op) { return joinNorm(op, heads); })
        .Case<ActivationOp, CumsumOp, FlattenOp, GatherOp, ReduceOp, ReshapeOp, ScaleOp, SliceOp,
              SoftmaxOp, TopKOp, UnflattenOp>([&](Operation *) { return joinFirstOperand(heads); })
        .Default([](Operation *) { return Value(); });
  }

  Value stack(const Heads &heads) {
    if (!features.haveOneShape(heads))
      return nullptr;
    return b.concat(llvm::map_to_vector(heads, [&](Value x) { return b.withUnit(x, 0); }), 0);
  }

  Value move(Value x, int64_t from, int64_t to) {
    auto order = llvm::to_vector(llvm::seq(rankOf(x)));
    order.erase(order.begin() + from);
    order.insert(order.begin() + to, from);
    return b.transpose(x, order);
  }

  /// Each index of the first dimension so many times in a row.
  Value repeat(Value x, int64_t count) {
    Value wider = b.withUnit(x, 1);
    return b.reshape(BroadcastOp::create(b, resized(wider, 1, count), wider, ValueRange()),
                     spliced(shapeOf(x), 0, 1, shapeOf(x)[0] * count));
  }

  /// Where neighbours share a value, as the query heads of a group share their keys.
  Value joinGroups(const Heads &heads) {
    size_t count = llvm::count(heads, heads[0]);
    Heads distinct;
    for (auto [index, own] : llvm::enumerate(heads)) {
      if (index % count == 0)
        distinct.push_back(own);
      if (own != distinct.back() || heads.size() % count != 0)
        return nullptr;
    }
    Value all = join(distinct);
    return all ? repeat(all, static_cast<int64_t>(count)) : nullptr;
  }

  /// Pieces at equal distances, which may have others between them.
  Value joinPieces(const Heads &heads) {
    auto [source, dim, first] = Piece::of(heads[0]);
    int64_t count = std::ssize(heads), size = shapeOf(heads[0])[dim];
    int64_t stride = Piece::of(heads[1]).first - first;
    for (auto [index, own] : llvm::zip(llvm::seq(count), heads))
      if (Piece piece = Piece::of(own);
          piece.source != source || piece.dim != dim || piece.first != first + index * stride)
        return nullptr;
    if (size == 0 || stride < size)
      return nullptr;
    int64_t within = stride == size ? 0 : first % stride, start = first - within;
    if (within + size > stride || start + count * stride > shapeOf(source)[dim])
      return nullptr;
    Value &groups = grouped[{source, dim, start, count, stride}];
    if (!groups)
      groups = b.reshape(b.slice(source, dim, start, count * stride),
                         spliced(shapeOf(source), dim, 1, {count, stride}));
    return move(b.slice(groups, dim + 1, within, size), dim, 0);
  }

  /// Operand `index`, such that it broadcasts to the heads and `rank` more dimensions.
  Value joinAligned(const Heads &heads, unsigned index, int64_t rank) {
    Heads given = operandsOf(heads, index);
    Value all = llvm::all_equal(given) ? b.withUnit(given[0], 0) : join(given);
    SmallVector<int64_t> units(rank - rankOf(given[0]), 1);
    return all ? b.reshape(all, spliced(shapeOf(all), 1, 0, units)) : nullptr;
  }

  /// A copy of the first head's op for all heads, with the first operands replaced.
  Operation *copy(const Heads &heads, ArrayRef<Value> operands) {
    if (llvm::is_contained(operands, nullptr))
      return nullptr;
    Operation *op = b.clone(*heads[0].getDefiningOp());
    op->setOperands(0, operands.size(), operands);
    for (Value result : op->getResults())
      result.setType(withShape(result, spliced(shapeOf(result), 0, 0, std::ssize(heads))));
    if (auto dim = op->getAttrOfType<IntegerAttr>("dim"))
      op->setAttr("dim", b.getI64IntegerAttr(dim.getInt() + 1));
    return op;
  }

  static Value resultOf(Operation *op) { return op ? op->getResult(0) : Value(); }

  static bool sharesAllButFirstOperand(const Heads &heads) {
    return llvm::all_of(llvm::seq(1U, heads[0].getDefiningOp()->getNumOperands()),
                        [&](unsigned index) { return llvm::all_equal(operandsOf(heads, index)); });
  }

  Value joinFirstOperand(const Heads &heads) {
    return sharesAllButFirstOperand(heads) ? resultOf(copy(heads, join(operandsOf(heads, 0))))
                                           : nullptr;
  }

  Value joinMap(Function function, const Heads &heads) {
    SmallVector<Value> operands;
    for (unsigned index : llvm::seq(heads[0].getDefiningOp()->getNumOperands())) {
      Heads given = operandsOf(heads, index);
      operands.push_back(llvm::all_equal(given) ? given[0]
                                                : joinAligned(heads, index, rankOf(heads[0])));
    }
    if (llvm::is_contained(operands, nullptr))
      return nullptr;
    Value all = b.map(function, operands, getElementTypeOrSelf(heads[0]));
    return rankOf(all) > rankOf(heads[0]) ? all : nullptr;
  }

  /// Weights that differ by head are applied after the norm.
  template <typename NormOp>
  Value joinNorm(NormOp op, const Heads &heads) {
    if (sharesAllButFirstOperand(heads))
      return joinFirstOperand(heads);
    Operation *bare = copy(heads, join(operandsOf(heads, 0)));
    if (!bare)
      return nullptr;
    bare->eraseOperands(1, op.getAffine().size());
    cast<NormOp>(bare).setPlusOne(false);
    Value all = resultOf(bare);
    for (unsigned index : llvm::seq(1U, op->getNumOperands())) {
      Value own = all ? joinAligned(heads, index, rankOf(op)) : nullptr;
      if (own && index == 1 && op.getPlusOne())
        own = b.add(own, b.real(1));
      all = own ? b.map(index == 1 ? Function::Mul : Function::Add, {all, own}) : nullptr;
    }
    return all;
  }

  Value joinOp(RotateOp op, const Heads &heads) {
    return resultOf(copy(heads, {join(operandsOf(heads, 0)), joinAligned(heads, 1, rankOf(op)),
                                 joinAligned(heads, 2, rankOf(op))}));
  }

  Value joinOp(TransposeOp op, const Heads &heads) {
    SmallVector<int64_t> order{0};
    for (int64_t dim : op.getPermutation())
      order.push_back(dim + 1);
    Value all = join(operandsOf(heads, 0));
    return all ? b.transpose(all, order) : nullptr;
  }

  Value joinOp(BroadcastOp op, const Heads &heads) {
    return sharesAllButFirstOperand(heads)
               ? resultOf(copy(heads, joinAligned(heads, 0, rankOf(op))))
               : nullptr;
  }

  Value joinOp(ConcatOp op, const Heads &heads) {
    auto parts = llvm::map_to_vector(llvm::seq(op->getNumOperands()), [&](unsigned index) {
      return join(operandsOf(heads, index));
    });
    return resultOf(copy(heads, parts));
  }

  Value joinOp(SplitOp op, const Heads &heads) {
    Operation *all = copy(heads, join(operandsOf(heads, 0)));
    if (!all)
      return nullptr;
    for (OpResult part : op.getParts())
      joined[llvm::map_to_vector(heads, [&](Value x) {
        return x.getDefiningOp()->getResult(part.getResultNumber()).getAsOpaquePointer();
      })] = all->getResult(part.getResultNumber());
    return all->getResult(cast<OpResult>(heads[0]).getResultNumber());
  }

  /// Either the heads share the weights, or they share the input.
  Value joinOp(LinearOp op, const Heads &heads) {
    if (!llvm::all_equal(operandsOf(heads, 0)))
      return joinFirstOperand(heads);
    Value weight = b.concat(operandsOf(heads, 1), op.getTransposed());
    Value bias = op.getBias() ? b.concat(operandsOf(heads, 2), 0) : nullptr;
    Value all = LinearOp::create(b, op.getLoc(), op.getInput(), weight, bias, op.getTransposed());
    int64_t last = rankOf(op) - 1;
    return move(b.reshape(all, spliced(shapeOf(op), last, 0, std::ssize(heads))), last, 0);
  }

  /// The operands, with the heads where attention has them. Empty if there are heads already.
  SmallVector<Value> joinAsAttention(const Heads &heads) {
    Operation *op = heads[0].getDefiningOp();
    int64_t rank = rankOf(heads[0]);
    // Copies of one query could not be split.
    if (Heads queries = operandsOf(heads, 0);
        features.withHeads.contains(op) || queries[0] == queries[1])
      return {};
    SmallVector<Value> operands;
    for (unsigned index : llvm::seq(op->getNumOperands())) {
      Value all = joinAligned(heads, index, rank);
      if (!all)
        return {};
      operands.push_back(move(all, 0, rank - 2));
    }
    hasAttention = true;
    return operands;
  }

  Value joinOp(MatmulOp op, const Heads &heads) {
    SmallVector<Value> operands = joinAsAttention(heads);
    return operands.empty() ? nullptr : move(b.matmul(operands[0], operands[1]), rankOf(op) - 2, 0);
  }

  Value joinOp(SdpaOp op, const Heads &heads) {
    if (shapeOf(op.getQuery()).drop_back(2) != shapeOf(op.getKey()).drop_back(2) ||
        op.getGroupSize() || op.getHeadOffset() != 0)
      return nullptr;
    SmallVector<Value> operands = joinAsAttention(heads);
    if (operands.empty() || shapeOf(operands[1]).end()[-3] != shapeOf(operands[2]).end()[-3])
      return nullptr;
    Operation *all = b.clone(*op);
    all->setOperands(operands);
    all->getResult(0).setType(
        withShape(op, spliced(shapeOf(op), rankOf(op) - 2, 0, std::ssize(heads))));
    return move(all->getResult(0), rankOf(op) - 2, 0);
  }

  TensorBuilder b;
  const Features &features;
  std::map<SmallVector<void *>, Value> joined;
  /// By a tensor, a dimension, and the start, count and size of equal parts of that.
  DenseMap<std::tuple<Value, int64_t, int64_t, int64_t, int64_t>, Value> grouped;
  DenseSet<Operation *> replaced;
  bool hasAttention = false;
  int depth = 0;
};

/// JAX concatenates many parts in several steps.
void collectParts(ConcatOp op, Heads &parts, SmallVectorImpl<Operation *> &concats) {
  concats.push_back(op);
  for (Value part : op.getParts()) {
    auto inner = part.getDefiningOp<ConcatOp>();
    if (inner && inner.getDim() == op.getDim() && inner->hasOneUse() && concats.size() < 256)
      collectParts(inner, parts, concats);
    else
      parts.push_back(part);
  }
}

bool followsAttention(Value value, int reach = 8) {
  Operation *op = value.getDefiningOp();
  return isa_and_present<SdpaOp, MatmulOp>(op) ||
         (op && reach > 0 && !isa<LinearOp, ConcatOp>(op) &&
          llvm::any_of(op->getOperands(), [&](Value x) { return followsAttention(x, reach - 1); }));
}

} // namespace

bool joinLoopsOverHeads(func::FuncOp function) {
  if (!isInferenceGraph(function) || !function.getBody().hasOneBlock())
    return false;
  std::optional<Features> features;
  DenseSet<Operation *> taken;
  // The last come first, so that a concatenation in several steps is seen whole.
  auto roots = llvm::to_vector(function.getOps<ConcatOp>());
  for (ConcatOp root : llvm::reverse(roots)) {
    Heads heads;
    SmallVector<Operation *> concats;
    collectParts(root, heads, concats);
    auto dim = static_cast<int64_t>(root.getDim());
    if (taken.contains(root) || heads.size() < 2 ||
        !llvm::all_equal(ValueRange(heads).getTypes()) || shapeOf(heads[0])[dim] <= 0 ||
        !followsAttention(heads[0]))
      continue;
    const Features &known = features ? *features : features.emplace(function);
    Operation *last = root->getPrevNode();
    if (Value all = Joiner(root, known).concatenate(heads, dim, concats)) {
      root.replaceAllUsesWith(all);
      taken.insert_range(concats);
      continue;
    }
    while (root->getPrevNode() != last)
      root->getPrevNode()->erase();
  }
  return !taken.empty();
}

} // namespace kerf::raising
