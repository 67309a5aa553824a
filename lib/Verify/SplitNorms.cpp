#include "SplitNorms.h"

#include "support/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// Gathers what `attempt` makes of each holding of `input` that an RMS norm reads.
template <typename NormOp>
Outcome forEachNormed(const Interpreter &interpreter, Value input,
                      function_ref<Outcome(const Holding &, NormOp)> attempt) {
  Outcome outcome("the original has no RMS norm of " +
                  Original::describe(interpreter.known[input].front()));
  for (const Holding &features : interpreter.known[input]) {
    for (Operation *user : features.of.getUsers()) {
      auto norm = dyn_cast<NormOp>(user);
      if (!norm || norm.getInput() != features.of ||
          norm->getBlock() != Value(features.of).getParentBlock())
        continue;
      Outcome next = features.hasAllTerms()
                         ? attempt(features, norm)
                         : "reads " + describeMissingTerms(interpreter.original, features);
      for (Holding &holding : next.holdings)
        addOnce(outcome.holdings, std::move(holding));
      outcome.problem = std::move(next.problem);
    }
  }
  return outcome;
}

template <typename GroupOp>
Outcome forEachGrouped(const Interpreter &interpreter, GroupOp op,
                       function_ref<Outcome(const Holding &, GroupNormOp)> attempt) {
  return forEachNormed<GroupNormOp>(
      interpreter, op.getInput(), [&](const Holding &features, GroupNormOp norm) -> Outcome {
        if (op.getSize() != norm.getSize())
          return "has other attributes than " + getDisplayName(norm) + " in the original";
        if (Indices stated = toIndices(op.getFeatures()); stated != features.box.back())
          return cat("takes ", Original::describe(features), " for features ", stated.str());
        return attempt(features, norm);
      });
}

Holding squaresOfGroups(const Original &original, const Holding &features, GroupNormOp norm) {
  int64_t groups = shapeOf(norm).back() / norm.getSizeAttr().getInt();
  Holding held = original.part(original.squaresOf(features.of, groups), features.box);
  held.box.back() = {0, groups};
  return held;
}

/// That part of `norm`, if each local value of `wanted` is the given part of an original one.
Outcome scaled(const Interpreter &interpreter, const Holding &features, Value norm,
               ArrayRef<std::tuple<Value, Value, Box>> wanted) {
  const Original &original = interpreter.original;
  for (const auto &[local, whole, box] : wanted) {
    const Holding *held = interpreter.find(local, whole);
    if (held && !held->hasAllTerms())
      return "reads " + describeMissingTerms(original, *held);
    if (!held || held->box != box)
      return cat("pairs ", Original::describe(features), " with ",
                 Original::describe(held ? *held : interpreter.known[local].front()),
                 ", but needs ", Original::describe(original.part(whole, box)));
  }
  return original.part(norm, features.box);
}

} // namespace

Outcome sumSquares(const Interpreter &interpreter, SumSquaresOp op) {
  const Original &original = interpreter.original;
  return forEachNormed<RmsNormOp>(
      interpreter, op.getInput(), [&](const Holding &features, RmsNormOp) -> Outcome {
        std::optional<Indices> terms = features.box.back().asSet();
        if (!terms)
          return cat("squares features ", features.box.back().str(), ", some of them twice");
        Holding held = original.part(original.squaresOf(features.of), features.box);
        held.box.back() = {0, 1};
        held.terms = *terms;
        return held;
      });
}

Outcome scaleByRms(const Interpreter &interpreter, RmsScaleOp op) {
  const Original &original = interpreter.original;
  return forEachNormed<RmsNormOp>(
      interpreter, op.getInput(), [&](const Holding &features, RmsNormOp norm) -> Outcome {
        if (std::cmp_not_equal(op.getSize(), shapeOf(norm).back()) ||
            op.getEpsilonAttr() != norm.getEpsilonAttr() || op.getPlusOne() != norm.getPlusOne() ||
            op.getAffine().size() != norm.getAffine().size())
          return "has other attributes than " + getDisplayName(norm) + " in the original";
        SmallVector<std::tuple<Value, Value, Box>> wanted{
            {op.getSquares(), original.squaresOf(features.of), features.box}};
        std::get<Box>(wanted.front()).back() = {0, 1};
        for (auto [local, whole] : llvm::zip(op.getAffine(), norm.getAffine()))
          wanted.emplace_back(local, whole, Box{features.box.back()});
        return scaled(interpreter, features, norm, wanted);
      });
}

Outcome sumSquares(const Interpreter &interpreter, GroupSquaresOp op) {
  return forEachGrouped(interpreter, op, [&](const Holding &features, GroupNormOp norm) -> Outcome {
    Holding held = squaresOfGroups(interpreter.original, features, norm);
    if (shapeOf(op).back() != held.box.back().size())
      return "has another number of groups than " + getDisplayName(norm) + " in the original";
    held.terms = features.box.back();
    return held;
  });
}

Outcome scaleByRms(const Interpreter &interpreter, GroupScaleOp op) {
  return forEachGrouped(interpreter, op, [&](const Holding &features, GroupNormOp norm) -> Outcome {
    if (op.getEpsilonAttr() != norm.getEpsilonAttr())
      return "has other attributes than " + getDisplayName(norm) + " in the original";
    Holding squares = squaresOfGroups(interpreter.original, features, norm);
    return scaled(interpreter, features, norm, {{op.getSquares(), squares.of, squares.box}});
  });
}

} // namespace kerf::verifier
