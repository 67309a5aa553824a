#include "kerf/Verify/Batch.h"

#include "Alignment.h"

#include "support/Error.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// How a value depends on the batch.
struct Dependence {
  enum class Kind : uint8_t {
    None,
    /// Dimension `dim` has its rows.
    Rows,
    /// Dimension `dim` numbers its rows, which is good only to pick each out of a tensor.
    Numbers,
    /// One integer: its size.
    Size,
    /// One integer that follows from its size, which is good only for a requirement.
    Condition
  };
  /// Whether the dimension or the size has other factors after the batch, or before it.
  enum class Place : uint8_t { Alone, First, Last };

  Kind kind = Kind::None;
  int dim = -1;
  Place place = Place::Alone;

  Dependence at(int64_t other) const { return {kind, static_cast<int>(other), place}; }
  explicit operator bool() const { return kind != Kind::None; }
};

class BatchWalk {
public:
  using Kind = Dependence::Kind;
  using Place = Dependence::Place;
  /// Nothing if the op mixes rows, or is not known not to.
  using Outcome = std::optional<Dependence>;

  Dependence of(Value value) const { return found.lookup(value); }

  Outcome run(Operation *any) {
    if (isa<RequireOp>(any) ||
        llvm::none_of(any->getOperands(), [&](Value v) { return bool(of(v)); }))
      return Dependence();
    return TypeSwitch<Operation *, Outcome>(any)
        .Case<BroadcastOp, DimOp, FlattenOp, GatherOp, IotaOp, MapOp, UnflattenOp>(
            [&](auto op) { return follow(op); })
        .Case<ActivationOp, AddOp, ConcatOp, CumsumOp, HeadMatmulOp, LayerNormOp, MatmulOp, MulOp,
              ReduceOp, RmsNormOp, RotateOp, RouteOp, ScaleOp, ScatterOp, SdpaOp, SoftmaxOp,
              TakeAlongOp, TopKOp, TransposeOp>([&](auto) {
          return aligned(any, [&](size_t index) { return alignmentOf(any, index); });
        })
        .Case<CombineOp, DispatchOp, EmbeddingOp, GroupNormOp, HeadLinearOp, LinearOp, ReshapeOp,
              RotaryOp, SliceOp, SplitOp>([&](auto) {
          return aligned(any, [&](size_t index) { return byDynamicOrder(any, index); });
        })
        .Default(Outcome());
  }

  DenseMap<Value, Dependence> found;

private:
  /// For an op whose operands and results have the same dynamic dimensions, in the same order.
  static SmallVector<int> byDynamicOrder(Operation *op, size_t operand) {
    ArrayRef<int64_t> result = shapeOf(op->getResult(0));
    const int64_t *next = result.begin();
    return llvm::map_to_vector(shapeOf(op->getOperand(operand)), [&](int64_t size) {
      if (!ShapedType::isDynamic(size))
        return kNeededWhole;
      next = std::find(next, result.end(), size);
      return next == result.end() ? kNeededWhole : static_cast<int>(next++ - result.begin());
    });
  }

  /// Joins what `operand` says of the result, whose dimensions `targets` its own go into.
  bool merge(Dependence &result, Value operand, ArrayRef<int> targets) const {
    Dependence own = of(operand);
    if (!own)
      return true;
    if (own.dim < 0 || targets[own.dim] < 0)
      return false;
    own = own.at(targets[own.dim]);
    if (!result)
      result = own;
    if (result.dim != own.dim || (result.place == Place::Last) != (own.place == Place::Last))
      return false;
    result.place = std::max(result.place, own.place);
    return true;
  }

  /// An operand without the batch must be the same for all rows.
  bool isRepeated(Value operand, ArrayRef<int> targets, int dim) const {
    const int *own = llvm::find(targets, dim);
    return of(operand) || own == targets.end() || shapeOf(operand)[own - targets.begin()] == 1;
  }

  Outcome aligned(Operation *op, function_ref<SmallVector<int>(size_t)> targetsOf) const {
    Dependence result;
    bool onlyMoves = isa<BroadcastOp, ReshapeOp, TransposeOp>(op);
    size_t count = onlyMoves ? 1 : op->getNumOperands();
    for (size_t index : llvm::seq(count))
      if (Value operand = op->getOperand(index);
          (of(operand).kind == Kind::Numbers && !onlyMoves) ||
          !merge(result, operand, targetsOf(index)))
        return std::nullopt;
    for (size_t index : llvm::seq(count))
      if (!isRepeated(op->getOperand(index), targetsOf(index), result.dim))
        return std::nullopt;
    return result;
  }

  Outcome follow(DimOp op) const {
    Dependence input = of(op.getInput());
    return std::cmp_equal(input.dim, op.getDim()) ? Dependence{Kind::Size, -1, input.place}
                                                  : Dependence();
  }

  Outcome follow(MapOp op) const {
    if (!shapeOf(op).empty())
      return aligned(op, [&](size_t index) { return alignmentOf(op, index); });
    auto dependent = llvm::filter_to_vector(op.getInputs(), [&](Value v) { return bool(of(v)); });
    Dependence first = of(dependent.front());
    if (op.getFunction() == Function::Mul && dependent.size() == 1 && first.kind == Kind::Size &&
        first.place != Place::Last)
      return Dependence{Kind::Size, -1, Place::First};
    return Dependence{Kind::Condition};
  }

  Outcome follow(IotaOp op) const {
    Dependence size = of(op.getSizes()[0]);
    return size.kind == Kind::Size && size.place == Place::Alone ? Outcome({Kind::Numbers, 0})
                                                                 : std::nullopt;
  }

  Outcome follow(BroadcastOp op) const {
    SmallVector<int> kept = alignmentOf(op, 0);
    Outcome result = of(op.getInput()) ? aligned(op, [&](size_t) { return kept; }) : Dependence();
    ValueRange::iterator next = ValueRange(op.getSizes()).begin();
    for (int dim : llvm::seq(static_cast<int>(shapeOf(op).size()))) {
      if (!ShapedType::isDynamic(shapeOf(op)[dim]) || llvm::is_contained(kept, dim))
        continue;
      Dependence size = of(*next++);
      if (size && (size.kind != Kind::Size || !result || *result))
        return std::nullopt;
      result = size ? Dependence{Kind::Rows, dim, size.place} : result;
    }
    return result;
  }

  Outcome follow(FlattenOp op) const {
    Dependence input = of(op.getInput());
    auto first = static_cast<int>(op.getDim()),
         last = first + static_cast<int>(op.getFactors().size()) - 1;
    if (input.dim < first || input.dim > last)
      return input.at(input.dim < first ? input.dim : input.dim - (last - first));
    auto areOnes = [](ArrayRef<int64_t> sizes) {
      return llvm::all_of(sizes, [](int64_t n) { return n == 1; });
    };
    bool isFirst =
        input.place != Place::Last && areOnes(op.getFactors().take_front(input.dim - first));
    bool isLast =
        input.place != Place::First && areOnes(op.getFactors().take_back(last - input.dim));
    if (!(isFirst && isLast) && (input.kind != Kind::Rows || isFirst == isLast))
      return std::nullopt;
    return Dependence{input.kind, first,
                      !isLast    ? Place::First
                      : !isFirst ? Place::Last
                                 : Place::Alone};
  }

  Outcome follow(UnflattenOp op) const {
    Dependence input = of(op.getInput());
    ArrayRef<int64_t> factors = op.getFactors();
    auto first = static_cast<int>(op.getDim()), added = static_cast<int>(factors.size()) - 1;
    auto dependent = llvm::count_if(op.getSizes(), [&](Value v) { return bool(of(v)); });
    if (input.dim != first)
      return dependent > 0 ? std::nullopt
                           : Outcome(input.at(input.dim + (input.dim > first ? added : 0)));
    if (input.kind != Kind::Rows)
      return std::nullopt;
    if (input.place != Place::Last)
      return dependent == 0 && ShapedType::isDynamic(factors.front()) ? Outcome(input)
                                                                      : std::nullopt;
    // The batch is the last factor again: by its size, or as the only one that is dynamic.
    if (!ShapedType::isDynamic(factors.back()))
      return std::nullopt;
    if (op.getSizes().empty())
      return input.at(first + added);
    Dependence size = of(op.getSizes().back());
    return dependent == 1 && size.kind == Kind::Size && size.place == Place::Alone
               ? Outcome({Kind::Rows, first + added})
               : std::nullopt;
  }

  Outcome follow(GatherOp op) const {
    Dependence input = of(op.getInput());
    int first = static_cast<int>(op.getDim()), count = static_cast<int>(op.getIndices().size());
    int end = first + count + static_cast<int>(shapeOf(op).size() - shapeOf(op.getInput()).size());
    auto targetsOf = [&](Value index) {
      return llvm::to_vector(llvm::seq(end - static_cast<int>(shapeOf(index).size()), end));
    };
    bool isIndexed = input.dim >= first && input.dim < first + count;
    Dependence result;
    if (input && (input.kind != Kind::Rows || (isIndexed && input.place != Place::Alone) ||
                  (!isIndexed && !merge(result, op.getInput(), alignmentOf(op, 0)))))
      return std::nullopt;
    for (int dim = first; Value index : op.getIndices())
      if ((of(index).kind == Kind::Numbers) != (dim++ == input.dim) ||
          !merge(result, index, targetsOf(index)))
        return std::nullopt;
    for (Value index : op.getIndices())
      if (!isRepeated(index, targetsOf(index), result.dim))
        return std::nullopt;
    return Dependence{Kind::Rows, result.dim, result.place};
  }
};

} // namespace

Batch findBatch(func::FuncOp original) {
  using Kind = Dependence::Kind;
  BatchWalk walk;
  Batch batch;
  for (Value argument : original.getArguments()) {
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    batch.dims.push_back(type && type.getRank() > 0 && type.isDynamicDim(0) ? 0 : -1);
    if (batch.dims.back() == 0)
      walk.found[argument] = {Kind::Rows, 0};
  }
  if (walk.found.empty() || !original.getBody().hasOneBlock())
    return {{}, "needs a batch to share out: an input whose first dimension is dynamic"};
  const char *need = "needs each op to treat the rows of the batch, which is the inputs' first "
                     "dimension, one by one, and ";
  for (Operation &op : original.front().without_terminator()) {
    BatchWalk::Outcome outcome = op.getNumRegions() == 0 ? walk.run(&op) : std::nullopt;
    if (!outcome)
      return {
          {},
          cat(need, getDisplayName(&op), " ('", op.getName().getStringRef().str(), "') does not")};
    for (Value result : op.getResults())
      walk.found[result] = *outcome;
  }
  for (auto [index, result] : llvm::enumerate(original.front().getTerminator()->getOperands())) {
    Dependence own = walk.of(result);
    if (own && (own.kind != Kind::Rows || own.place == Dependence::Place::Last))
      return {{}, cat(need, "result ", index, " is not made of them")};
    batch.dims.push_back(own.dim);
  }
  return batch;
}

} // namespace kerf::verifier
