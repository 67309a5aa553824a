#include "Arithmetic.h"

#include "Alignment.h"

#include "support/Error.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

std::string counted(StringRef noun, const Indices &indices) {
  return cat(noun.str(), indices.size() == 1 ? " " : "s ", indices.str());
}

bool hasTypeOf(Value local, const Holding &holding) {
  auto isDynamic = [](Value value) {
    return llvm::map_range(shapeOf(value), ShapedType::isDynamic);
  };
  return getElementTypeOrSelf(local) == getElementTypeOrSelf(holding.of) &&
         llvm::equal(isDynamic(local), isDynamic(holding.of)) &&
         llvm::equal(extentsOf(local), holding.box,
                     [](int64_t size, const Indices &dim) { return size == dim.size(); });
}

/// One attempt to read a local op as a part of an original one.
class Application {
public:
  Application(const Original &original, Operation *counterpart, ArrayRef<const Holding *> operands)
      : original(original), counterpart(counterpart), operands(operands) {}

  Outcome run(Operation *local) const {
    const auto *partial = llvm::find_if_not(operands, std::mem_fn(&Holding::hasAllTerms));
    bool hasPartial = partial != operands.end();
    std::optional<Indices> terms =
        hasPartial ? original.carryTerms(counterpart, operands) : std::nullopt;
    if (hasPartial && !terms)
      return "reads " + describeMissingTerms(original, **partial);
    // The others have attributes that say where a rank's part lies.
    if (!isa<EmbeddingOp, AttentionOp, PartialAttentionOp, SdpaOp, HeadMatmulOp, LinearAttentionOp>(
            local) &&
        !local->getName().compareOpProperties(local->getPropertiesStorage(),
                                              counterpart->getPropertiesStorage()))
      return otherAttributes();
    Outcome outcome =
        TypeSwitch<Operation *, Outcome>(local)
            .Case<LinearOp, EmbeddingOp, RotaryOp, AttentionOp, SdpaOp, ReshapeOp, ConcatOp,
                  DispatchOp, CombineOp, PartialAttentionOp, CausalConvOp, LinearAttentionOp,
                  SelectiveScanOp, HeadLinearOp, HeadMatmulOp, GroupNormOp>(
                [&](auto op) { return apply(op); })
            .Case<RmsNormOp, LayerNormOp>([&](Operation *) {
              return isWhole(0, -1) ? aligned() : cut("normalises over", 0, -1, "feature");
            })
            .Default([&](Operation *) { return aligned(); });
    if (!outcome.holdings.empty() && !hasTypeOf(local->getResult(0), outcome.holdings.front()))
      return "has a result type that does not fit " + Original::describe(outcome.holdings.front());
    if (!outcome.holdings.empty() && terms)
      outcome.holdings.front().terms = *terms;
    return outcome;
  }

private:
  const Box &box(size_t operand) const { return operands[operand]->box; }
  /// `dim` counts from the end: -1 is the last.
  const Indices &indices(size_t operand, int dim) const { return box(operand).end()[dim]; }
  int64_t extent(size_t operand, int dim) const {
    return extentsOf(operands[operand]->of).end()[dim];
  }
  bool isWhole(size_t operand, int dim) const {
    return indices(operand, dim) == Indices(0, extent(operand, dim));
  }
  Holding result(Box held) const {
    return original.part(counterpart->getResult(0), std::move(held));
  }

  std::string otherAttributes() const {
    return "has other attributes than " + getDisplayName(counterpart) + " in the original";
  }

  Outcome cut(StringRef verb, size_t operand, int dim, StringRef noun) const {
    return cat(verb.str(), " ", counted(noun, indices(operand, dim)), " of ",
               getValueName(operands[operand]->of), ", but needs all ", extent(operand, dim),
               " in order");
  }

  Outcome unmatched(size_t first, size_t second) const {
    return cat("pairs ", Original::describe(*operands[first]), " with ",
               Original::describe(*operands[second]), ", which do not line up");
  }

  /// Dimensions that go into one of the result must agree, and those that go into none be whole.
  Outcome aligned() const {
    Holding held = original.everything(counterpart->getResult(0));
    SmallVector<std::optional<size_t>> sources(held.box.size());
    for (size_t operand : llvm::seq(operands.size())) {
      SmallVector<int> targets = alignmentOf(counterpart, operand);
      for (auto [dim, target] : llvm::enumerate(targets)) {
        int fromEnd = static_cast<int>(dim - targets.size());
        if (target == kNeededWhole && !isWhole(operand, fromEnd))
          return cut(cat("reads, in dimension ", dim, ","), operand, fromEnd, "element");
        if (target < 0)
          continue;
        if (sources[target] && held.box[target] != box(operand)[dim])
          return unmatched(*sources[target], operand);
        sources[target] = sources[target].value_or(operand);
        held.box[target] = box(operand)[dim];
      }
    }
    return held;
  }

  Outcome apply(LinearOp op) const {
    const Indices &in = box(1)[!op.getTransposed()], &out = box(1)[op.getTransposed()];
    if (indices(0, -1) != in)
      return unmatched(0, 1);
    if (op.getBias() && indices(2, -1) != out)
      return unmatched(1, 2);
    std::optional<Indices> terms = in.asSet();
    if (!terms)
      return cat("sums over input features ", in.str(), ", some of them twice");
    Holding held = result(box(0));
    held.box.back() = out;
    held.terms = *terms;
    if (op.getBias())
      held.terms.append(held.termCount - 1, held.termCount);
    return held;
  }

  Outcome apply(EmbeddingOp op) const {
    const Indices &rows = box(0)[0];
    if (!rows.empty()) {
      uint64_t first = cast<EmbeddingOp>(counterpart).getFirstRow() + rows[0];
      if (rows.runs().size() > 1)
        return cat("looks ids up in rows ", rows.str(), ", which are not consecutive");
      if (op.getFirstRow() != first)
        return cat("holds the rows of ids from ", first, " on, but its first_row is ",
                   op.getFirstRow());
    }
    Holding held = result(box(1));
    held.box.push_back(box(0)[1]);
    held.terms = rows;
    return held;
  }

  /// The operands are the input, the weights and the gates. `perExpert` is the input's or the
  /// result's box without its features.
  std::optional<Outcome> checkExperts(ArrayRef<Indices> perExpert, const Indices &in) const {
    if (indices(0, -1) != in)
      return unmatched(0, 1);
    if (indices(2, -1) != box(1)[0])
      return unmatched(1, 2);
    if (perExpert != ArrayRef(box(2)))
      return unmatched(0, 2);
    if (!in.asSet())
      return cat("sums over input features ", in.str(), ", some of them twice");
    return std::nullopt;
  }

  Outcome apply(DispatchOp op) const {
    const Indices &in = box(1)[op.getInDim()];
    Holding held = result(box(0));
    held.box.back() = box(1)[0];
    if (std::optional<Outcome> problem = checkExperts(held.box, in))
      return *problem;
    held.box.push_back(box(1)[op.getOutDim()]);
    held.terms = *in.asSet();
    return held;
  }

  Outcome apply(CombineOp op) const {
    const Indices &in = box(1)[op.getInDim()];
    if (std::optional<Outcome> problem = checkExperts(ArrayRef(box(0)).drop_back(), in))
      return *problem;
    std::optional<Indices> experts = box(1)[0].asSet();
    if (!experts)
      return cat("sums over experts ", box(1)[0].str(), ", some of them twice");
    Holding held = result(box(2));
    held.box.back() = box(1)[op.getOutDim()];
    held.terms = {};
    Indices features = *in.asSet();
    for (auto [begin, end] : experts->runs())
      for (int64_t expert = begin; expert < end; ++expert)
        held.terms.append(features, expert * extent(0, -1));
    return held;
  }

  Outcome apply(RotaryOp op) const {
    // A token's frequencies then depend on how many others its request has.
    for (int dim = -1; op.getLongAfter() && dim >= -std::ssize(box(1)); --dim)
      if (!isWhole(1, dim))
        return cut("rotates at", 1, dim, "position");
    if (!isWhole(0, -1))
      return cut("rotates", 0, -1, "head feature");
    if (ArrayRef(box(0)).drop_back(2) != ArrayRef(box(1)))
      return unmatched(0, 1);
    return result(box(0));
  }

  /// A partial one holds what it will be once merged, and nothing else can read it.
  template <typename CausalAttention>
  Outcome apply(CausalAttention op) const {
    constexpr size_t kPositions = 3;
    auto whole = cast<AttentionOp>(counterpart);
    for (size_t operand : llvm::seq(kPositions)) {
      if (!isWhole(operand, -1))
        return cut("attends with", operand, -1, "head feature");
      if (!isWhole(operand, -3))
        return cut("attends over", operand, -3, "token");
      if (ArrayRef(box(operand)).drop_back(2) != ArrayRef(box(kPositions)))
        return unmatched(operand, kPositions);
    }
    if (op.getEffectiveScale() != whole.getEffectiveScale() ||
        op.getWindow() != whole.getWindow() || op.getSoftCapAttr() != whole.getSoftCapAttr() ||
        op.getChunked() != whole.getChunked() || op.getAlibi() != whole.getAlibi() ||
        op.getSinks() != whole.getSinks() || op.getRelative() != whole.getRelative() ||
        op.getSparse() != whole.getSparse())
      return otherAttributes();
    for (size_t extra : llvm::seq(kPositions + 1, operands.size())) {
      bool isSelection = op.getSparse() && extra + 1 == operands.size();
      bool hasRows = isSelection || (op.getRelative() && extra + 1 == operands.size());
      if (hasRows && !isWhole(extra, -1))
        return cut("attends with", extra, -1, "element");
      ArrayRef<Indices> own = ArrayRef(box(extra)).drop_back(hasRows);
      if (own != ArrayRef(box(0)).drop_back(1 + isSelection).take_back(own.size()))
        return unmatched(0, extra);
    }
    Holding held = result(box(0));
    held.box.back() = {0, whole.getValueSize()};
    return withHeadsChecked(op, whole, held);
  }

  Outcome apply(HeadLinearOp) const {
    auto whole = cast<HeadLinearOp>(counterpart);
    for (size_t operand : {0, 1})
      if (!isWhole(operand, -1))
        return cut("multiplies", operand, -1, "feature");
    Indices rows;
    for (auto [begin, end] : indices(0, -2).runs())
      rows.append(begin * whole.getOwnedRows(), end * whole.getOwnedRows());
    if (box(1)[0] != rows)
      return unmatched(0, 1);
    Holding held = result(box(0));
    held.box.back() = {0, shapeOf(whole).back()};
    return held;
  }

  Outcome apply(GroupNormOp op) const {
    for (auto [begin, end] : indices(0, -1).runs())
      if (begin % op.getSize() != 0 || end % op.getSize() != 0)
        return cat("normalises over ", counted("feature", indices(0, -1)), " of ",
                   getValueName(operands[0]->of), ", which are no whole groups of ", op.getSize());
    return result(box(0));
  }

  /// For an op with a slot. Each of `splitDims` is the dimension of an operand that must be split
  /// as the first operand's second is, or kNeededWhole. All other dimensions must be whole.
  Outcome recurrent(ArrayRef<int> splitDims) const {
    for (auto [operand, own] : llvm::enumerate(splitDims.take_front(operands.size()))) {
      for (int rank = static_cast<int>(box(operand).size()); int dim : llvm::seq(rank)) {
        if (dim == own && box(operand)[dim] != box(0)[1])
          return unmatched(0, operand);
        if (dim != own && (dim != 1 || own != kCheckedElsewhere) && !isWhole(operand, dim - rank))
          return cut(cat("reads, in dimension ", dim, ","), operand, dim - rank, "element");
      }
    }
    return result(box(0));
  }

  Outcome apply(CausalConvOp) const { return recurrent({1, kNeededWhole, 0, 0}); }

  Outcome apply(SelectiveScanOp) const {
    return recurrent({1, 1, 0, kNeededWhole, kNeededWhole, kNeededWhole});
  }

  Outcome apply(LinearAttentionOp op) const {
    auto whole = cast<LinearAttentionOp>(counterpart);
    if (op.getDelta() != whole.getDelta())
      return otherAttributes();
    Outcome outcome = recurrent({1, kCheckedElsewhere, kCheckedElsewhere, 1, 1, kNeededWhole});
    return outcome.holdings.empty() ? outcome
                                    : withHeadsChecked(op, whole, outcome.holdings.front());
  }

  Outcome apply(SdpaOp op) const {
    auto whole = cast<SdpaOp>(counterpart);
    if (op.getScaleAttr() != whole.getScaleAttr() || op.getCausal() != whole.getCausal() ||
        op.getMaskedScoreAttr() != whole.getMaskedScoreAttr() ||
        op.getSoftCapAttr() != whole.getSoftCapAttr())
      return otherAttributes();
    // Causal attention knows a query by its place.
    if (!isWhole(0, -2))
      return cut("attends with", 0, -2, "token");
    Outcome outcome = aligned();
    return outcome.holdings.empty() ? outcome
                                    : withHeadsChecked(op, whole, outcome.holdings.front());
  }

  Outcome apply(HeadMatmulOp op) const {
    Outcome outcome = aligned();
    return outcome.holdings.empty()
               ? outcome
               : withHeadsChecked(op, cast<HeadMatmulOp>(counterpart), outcome.holdings.front());
  }

  template <typename AnyAttention, typename WholeAttention>
  Outcome withHeadsChecked(AnyAttention op, WholeAttention whole, const Holding &held) const {
    constexpr int kDim = AnyAttention::kHeadDim;
    if (operands.size() > 2 && indices(1, kDim) != indices(2, kDim))
      return unmatched(1, 2);

    auto kvHeadOf = [](auto attention, int64_t head) -> int64_t {
      return (head + attention.getHeadOffset()) / attention.getEffectiveGroupSize();
    };
    Indices strays;
    std::pair<int64_t, int64_t> readAndRight;
    for (int64_t position : llvm::seq(op.getHeads())) {
      int64_t head = indices(0, kDim)[position];
      std::pair heads(indices(1, kDim)[kvHeadOf(op, position)], kvHeadOf(whole, head));
      if (heads.first != heads.second && (strays.empty() || heads == readAndRight)) {
        strays.append(head, head + 1);
        readAndRight = heads;
      }
    }
    if (strays.empty())
      return held;
    const char *ending = strays.size() == 1 ? "s" : "";
    return cat(counted("query head", strays), " read", ending, " key/value head ",
               readAndRight.first, ", but belong", ending, " to head ", readAndRight.second);
  }

  Outcome apply(ReshapeOp op) const {
    Value whole = counterpart->getResult(0);
    if (auto held = reshapeBox(box(0), extentsOf(operands[0]->of), extentsOf(whole), extentsOf(op)))
      return result(*held);
    return cat("reshapes ", Original::describe(*operands[0]), " to something that is no part of ",
               getValueName(whole));
  }

  Outcome apply(ConcatOp op) const {
    if (op.getType().isDynamicDim(op.getDim()))
      return aligned();
    Box joined = box(0);
    joined[op.getDim()] = {};
    int64_t start = 0;
    for (auto [index, operand] : llvm::enumerate(operands)) {
      for (size_t dim : llvm::seq(joined.size()))
        if (dim != op.getDim() && operand->box[dim] != joined[dim])
          return unmatched(0, index);
      joined[op.getDim()].append(operand->box[op.getDim()], start);
      start += shapeOf(operand->of)[op.getDim()];
    }
    return result(joined);
  }

  const Original &original;
  Operation *counterpart;
  ArrayRef<const Holding *> operands;
};

} // namespace

bool isArithmetic(Operation *op) {
  if (auto foreign = dyn_cast<ForeignOp>(op))
    return foreign.getElementwise();
  return isa<LinearOp, EmbeddingOp, RmsNormOp, LayerNormOp, RotaryOp, AttentionOp, AddOp, MulOp,
             ActivationOp, ScaleOp, ReshapeOp, ConcatOp, MapOp, ReduceOp, CumsumOp, SoftmaxOp,
             MatmulOp, HeadMatmulOp, RotateOp, SdpaOp, TransposeOp, BroadcastOp, FlattenOp,
             UnflattenOp, GatherOp, RouteOp, DispatchOp, CombineOp, PartialAttentionOp, TopKOp,
             ScatterOp, TakeAlongOp, CausalConvOp, LinearAttentionOp, SelectiveScanOp, HeadLinearOp,
             GroupNormOp, SelectKeysOp>(op);
}

Outcome applyToParts(const Original &original, Operation *local, Operation *counterpart,
                     ArrayRef<const Holding *> operands) {
  return Application(original, counterpart, operands).run(local);
}

std::optional<Holding> addTerms(const Holding &first, const Holding &second) {
  if (first.of != second.of || first.box != second.box)
    return std::nullopt;
  Indices both = first.terms;
  both.append(second.terms);
  std::optional<Indices> terms = both.asSet();
  if (!terms)
    return std::nullopt;
  return Holding{first.of, first.box, *terms, first.termCount};
}

std::string describeMissingTerms(const Original &original, const Holding &holding) {
  return Original::describe(holding) + " that lacks " +
         original.describeTerms(holding.of, Indices(0, holding.termCount).without(holding.terms));
}

} // namespace kerf::verifier
