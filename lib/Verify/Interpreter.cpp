#include "Interpreter.h"

#include "OtherDialects.h"
#include "SplitNorms.h"

#include "support/Error.h"

#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// Adding a partial sum to itself doubles its runs of terms. No model has nearly so many.
constexpr size_t kMaxRuns = 1 << 18;

Indices storedIndices(WeightOp weight, size_t dim) {
  ArrayAttr slice = weight.getSliceAttr();
  return slice ? toIndices(cast<RangesAttr>(slice[dim])) : Indices(0, shapeOf(weight)[dim]);
}

/// The ops of the same kind as `op` that have `whole` as their operand `index`.
SmallVector<Operation *> usersLike(Operation *op, Value whole, unsigned index = 0) {
  OperationName kind = isa<PartialAttentionOp>(op)
                           ? OperationName(AttentionOp::getOperationName(), op->getContext())
                           : op->getName();
  SmallVector<Operation *> users;
  for (OpOperand &use : whole.getUses())
    if (use.getOperandNumber() == index && use.getOwner()->getName() == kind &&
        use.getOwner()->getBlock() == whole.getParentBlock())
      users.push_back(use.getOwner());
  return users;
}

/// The ops that `op` may stand for if its first operand is a part of `first`. Where many read that
/// value, they are found from the second operand, or each would look at all the others.
SmallVector<Operation *> findCandidates(Operation *op, Value first, const Holdings &known) {
  constexpr unsigned kManyUses = 64;
  if (op->getNumOperands() < 2 || !first.hasNUsesOrMore(kManyUses))
    return usersLike(op, first);
  llvm::SmallSetVector<Operation *, 4> users;
  for (const Holding &second : known[op->getOperand(1)])
    for (Operation *user : usersLike(op, second.of, 1))
      if (user->getOperand(0) == first)
        users.insert(user);
  return llvm::to_vector(users);
}

/// Only a linear may leave out an operand, its bias.
bool takesOperandsOf(Operation *op, Operation *counterpart) {
  return isa<LinearOp>(op) ? op->getNumOperands() <= counterpart->getNumOperands()
                           : op->getNumOperands() == counterpart->getNumOperands();
}

} // namespace

void Interpreter::assign(Value local, HoldingList holdings) {
  original.addImplied(holdings, /*thorough=*/false);
  known.byValue.edit(local) = std::move(holdings);
}

void Interpreter::copy(Value from, Value to) {
  if (std::optional<size_t> cause = causeOf(from)) {
    poison(to, *cause);
    return;
  }
  HoldingList holdings(known[from]);
  known.byValue.edit(to) = std::move(holdings);
}

void Interpreter::deepen(ValueRange locals) {
  for (Value local : locals)
    original.addImplied(known.byValue.edit(local), /*thorough=*/true);
}

size_t Interpreter::note(Operation *op, size_t rank, const std::string &problem) {
  problems.push_back({op, cat("on rank ", rank, ": ", problem)});
  return problems.size() - 1;
}

void Interpreter::poison(ValueRange locals, size_t cause) {
  for (Value local : locals)
    poisoned[local] = cause;
}

std::optional<size_t> Interpreter::causeOf(ValueRange locals) const {
  std::optional<size_t> earliest;
  for (Value local : locals)
    if (auto found = poisoned.find(local); found != poisoned.end())
      earliest = std::min(earliest.value_or(SIZE_MAX), found->second);
  return earliest;
}

void Interpreter::blame(size_t cause) { known.fault = known.fault.value_or(problems[cause]); }

const Holding *Interpreter::find(Value local, Value whole) const {
  const Holding *best = nullptr;
  for (const Holding &holding : known[local])
    if (holding.of == whole && (!best || holding.hasAllTerms()))
      best = &holding;
  return best;
}

Outcome Interpreter::readWeight(WeightOp op) const {
  HoldingList holdings;
  for (Operation *candidate : original.weightsNamed(op.getNameAttr())) {
    auto whole = cast<WeightOp>(candidate);
    if (op.getAliasesAttr() != whole.getAliasesAttr() || op.getStacked() != whole.getStacked() ||
        op.getValuesAttr() != whole.getValuesAttr() ||
        op.getQuantizationAttr() != whole.getQuantizationAttr() ||
        op.getFullShape() != whole.getFullShape() ||
        op.getType().getElementType() != whole.getType().getElementType())
      continue;
    Box box;
    for (size_t dim : llvm::seq(shapeOf(op).size()))
      if (auto positions = storedIndices(op, dim).positionsIn(storedIndices(whole, dim)))
        box.push_back(*positions);
    if (box.size() == shapeOf(op).size())
      holdings.push_back(original.part(whole, box));
  }
  if (holdings.empty())
    return cat("the original reads no weight \"", op.getName().str(), "\" of this shape and type");
  return holdings;
}

/// Adds terms of one sum, in any order and grouping.
Outcome Interpreter::add(AddOp op) const {
  bool repeats = op.getRhs().getType() != op.getType();
  // Whole operands of one of the original's additions need no search among partial sums.
  Outcome direct = matchCounterparts(op, /*explains=*/false);
  llvm::SmallDenseMap<Value, SmallVector<const Holding *, 2>> rights;
  for (const Holding &right : known[op.getRhs()])
    rights[right.of].push_back(&right);
  HoldingList sums;
  size_t runs = 0;
  std::string problem;
  for (const Holding &left : known[op.getLhs()]) {
    for (const Holding *other :
         rights.lookup(repeats ? Original::repeatedTerm(left.of) : left.of)) {
      Holding right = *other;
      if (repeats) {
        if (!right.hasAllTerms() ||
            ArrayRef(left.box).take_back(right.box.size()) != ArrayRef(right.box))
          continue;
        right = {left.of, left.box, {left.termCount - 1, left.termCount}, left.termCount};
      }
      std::optional<Holding> sum = addTerms(left, right);
      if (!sum) {
        if (left.box == right.box && problem.empty())
          problem = cat("adds ", original.describeTerms(left.of, left.terms.within(right.terms)),
                        " twice");
        continue;
      }
      size_t own = std::max<size_t>(sum->terms.runs().size(), 1);
      if (sum->hasAllTerms() || runs + own <= kFewRuns ||
          (sums.empty() && direct.holdings.empty() && own <= kMaxRuns)) {
        runs += own;
        addOnce(sums, *sum);
      }
    }
  }
  for (const Holding &holding : direct.holdings)
    addOnce(sums, holding);
  if (!sums.empty())
    return sums;
  return problem.empty() ? matchCounterparts(op) : problem;
}

Outcome Interpreter::matchCounterparts(Operation *op, bool explains) const {
  Outcome outcome(HoldingList{});
  for (const Holding &first : known[op->getOperand(0)]) {
    if (!explains && !first.hasAllTerms())
      continue;
    for (Operation *counterpart : findCandidates(op, first.of, known)) {
      if (!takesOperandsOf(op, counterpart))
        continue;
      SmallVector<const Holding *, 4> operands{&first};
      for (size_t index : llvm::seq<size_t>(1, op->getNumOperands()))
        operands.push_back(find(op->getOperand(index), counterpart->getOperand(index)));
      if (llvm::is_contained(operands, nullptr) || (!explains && !operands.back()->hasAllTerms()))
        continue;
      Outcome attempt = applyToParts(original, op, counterpart, operands);
      for (Holding &holding : attempt.holdings)
        addOnce(outcome.holdings, std::move(holding));
      if (outcome.problem.empty() || counterpart->getLoc() == op->getLoc())
        outcome.problem = std::move(attempt.problem);
    }
  }
  if (explains && outcome.holdings.empty() && outcome.problem.empty())
    outcome.problem = explainUnmatched(op, original.namesake(op));
  return outcome;
}

std::string Interpreter::explainUnmatched(Operation *op, Operation *counterpart) const {
  SmallVector<std::string> held;
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    held.push_back(Original::describe(known[operand].front()));
    if (counterpart && index < counterpart->getNumOperands() &&
        !find(operand, counterpart->getOperand(index)))
      return cat("operand ", index, " holds ", held.back(), ", but should hold ",
                 getValueName(counterpart->getOperand(index)));
  }
  return "the original has no such op" + (held.empty() ? "" : " of " + llvm::join(held, " and "));
}

HoldingList Interpreter::select(Value local, uint64_t dim, const Indices &positions) const {
  HoldingList holdings(known[local]);
  for (Holding &holding : holdings)
    holding.box[dim] = holding.box[dim].at(positions);
  return holdings;
}

std::optional<HoldingList> Interpreter::runAs(Operation *op, Operation *counterpart) const {
  DenseMap<Value, Value> inner;
  auto isSame = [&](Value local, Value whole) {
    const Holding *holding = find(local, whole);
    return success(holding ? isEverything(*holding) : inner.lookup(local) == whole);
  };
  auto pair = [&](Value local, Value whole) { inner[local] = whole; };
  constexpr auto kFlags = OperationEquivalence::IgnoreLocations;
  if (OperationEquivalence::isEquivalentTo(op, counterpart, isSame, pair, kFlags))
    return llvm::map_to_vector<1>(counterpart->getResults(),
                                  [&](Value result) { return original.everything(result); });
  if (op->getName() != counterpart->getName() || !isMemoryEffectFree(op) ||
      op->getAttrDictionary() != counterpart->getAttrDictionary() ||
      !op->getName().compareOpProperties(op->getPropertiesStorage(),
                                         counterpart->getPropertiesStorage()) ||
      op->getNumOperands() != counterpart->getNumOperands() ||
      op->getNumResults() != counterpart->getNumResults() ||
      !llvm::equal(op->getRegions(), counterpart->getRegions(), [&](Region &own, Region &whole) {
        return OperationEquivalence::isRegionEquivalentTo(&own, &whole, isSame, pair, kFlags);
      }))
    return std::nullopt;
  SmallVector<const Holding *> operands;
  for (auto [local, whole] : llvm::zip(op->getOperands(), counterpart->getOperands()))
    operands.push_back(find(local, whole));
  if (llvm::is_contained(operands, nullptr))
    return std::nullopt;
  return applyAlongLoops(original, op, counterpart, operands);
}

void Interpreter::runForeign(Operation *op, size_t rank, size_t &effects) {
  llvm::SetVector<Value> inputs(llvm::from_range, op->getOperands());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  bool isPure = isMemoryEffectFree(op);
  SmallVector<Operation *> candidates;
  if (!isPure && effects < original.opsWithEffects().size())
    candidates.push_back(original.opsWithEffects()[effects++]);
  if (isPure && op->getNumOperands() == 0)
    llvm::append_range(candidates, original.constants());
  if (isPure && op->getNumOperands() > 0)
    for (const Holding &first : known[op->getOperand(0)])
      candidates.append(usersLike(op, first.of));
  SmallVector<HoldingList> readings;
  for (Operation *candidate : candidates)
    if (std::optional<HoldingList> results = runAs(op, candidate))
      readings.push_back(std::move(*results));

  if (!readings.empty()) {
    for (OpResult result : op->getResults()) {
      HoldingList holdings;
      for (const HoldingList &reading : readings)
        addOnce(holdings, reading[result.getResultNumber()]);
      assign(result, holdings);
    }
    return;
  }
  std::optional<size_t> cause = causeOf(inputs.getArrayRef());
  const auto *sharded =
      llvm::find_if(inputs, [&](Value input) { return llvm::none_of(known[input], isEverything); });
  bool isSharded = !cause && sharded != inputs.end();
  if (isSharded)
    cause = note(op, rank,
                 "the verifier does not know this op, so it must run whole on replicated operands, "
                 "but it reads " +
                     Original::describe(known[*sharded].front()));
  if (!cause)
    cause = note(op, rank,
                 isPure ? explainUnmatched(op, original.namesake(op))
                        : "has side effects, and is not the original's next op that has");
  poison(op->getResults(), *cause);
  if (isSharded || !isPure)
    blame(*cause);
}

void Interpreter::run(Operation *op, size_t rank, size_t &effects) {
  if (std::string problem = tokens.run(op); !problem.empty()) {
    std::optional<size_t> cause = causeOf(op->getOperands());
    poison(op->getResults(), cause ? *cause : cause.emplace(note(op, rank, problem)));
    // Even if nothing reads the result: its operands may have unlike rows.
    blame(*cause);
  } else if (isa<ShareOp, AwaitOp>(op)) {
    copy(op->getOperand(0), op->getResult(0));
  } else if (!isArithmetic(op) && !isa<WeightOp, SliceOp, SplitOp, SumSquaresOp, RmsScaleOp,
                                       GroupSquaresOp, GroupScaleOp>(op)) {
    runForeign(op, rank, effects);
  } else if (std::optional<size_t> cause = causeOf(op->getOperands())) {
    poison(op->getResults(), *cause);
  } else if (auto slice = dyn_cast<SliceOp>(op)) {
    assign(slice, select(slice.getInput(), slice.getDim(), toIndices(slice.getRanges())));
  } else if (auto split = dyn_cast<SplitOp>(op)) {
    int64_t end = 0;
    for (Value part : split.getParts()) {
      int64_t begin = std::exchange(end, end + shapeOf(part)[split.getDim()]);
      assign(part, select(split.getInput(), split.getDim(), {begin, end}));
    }
  } else {
    Outcome outcome =
        TypeSwitch<Operation *, Outcome>(op)
            .Case([&](WeightOp weight) { return readWeight(weight); })
            .Case([&](AddOp sum) { return add(sum); })
            .Case<SumSquaresOp, GroupSquaresOp>(
                [&](auto squares) { return sumSquares(*this, squares); })
            .Case<RmsScaleOp, GroupScaleOp>([&](auto scale) { return scaleByRms(*this, scale); })
            .Default([&](Operation *) { return matchCounterparts(op); });
    if (outcome.holdings.empty() && isa<AddOp>(op)) {
      deepen(op->getOperands());
      outcome = add(cast<AddOp>(op));
    }
    if (outcome.holdings.empty())
      poison(op->getResults(), note(op, rank, outcome.problem));
    else
      assign(op->getResult(0), std::move(outcome.holdings));
  }
}

void Interpreter::finish(Operation *op, Operation *counterpart, size_t rank, size_t effects) {
  for (auto [local, whole] : llvm::zip(op->getOperands(), counterpart->getOperands())) {
    const Holding *holding = find(local, whole);
    // The runtime collects the replicas' results.
    if ((tokens.of(local) & ~Tokens::only(MeshAxis::Dp)).any())
      blame(note(op, rank, "returns only " + Tokens::describe(tokens.of(local))));
    else if (holding && !holding->hasAllTerms())
      blame(note(op, rank, "returns " + describeMissingTerms(original, *holding)));
    else if (!holding || !isEverything(*holding))
      blame(note(op, rank,
                 cat("returns ", Original::describe(holding ? *holding : known[local].front()),
                     ", but should return all of ", getValueName(whole))));
  }
  if (effects < original.opsWithEffects().size())
    blame(note(op, rank,
               cat("returns without running ", getDisplayName(original.opsWithEffects()[effects]),
                   ", which has side effects")));
}

} // namespace kerf::verifier
