// What each of the dialect's computing ops gives when it runs on parts of its operands.
#pragma once

#include "Original.h"

namespace kerf::verifier {

/// Holdings, or why there are none.
struct Outcome {
  Outcome(HoldingList holdings) : holdings(std::move(holdings)) {}
  Outcome(Holding holding) : holdings{std::move(holding)} {}
  Outcome(std::string problem) : problem(std::move(problem)) {}

  HoldingList holdings;
  std::string problem;
};

/// Whether `applyToParts` knows the op.
bool isArithmetic(mlir::Operation *op);

/// What `local` gives if it stands for `counterpart`, an op of the same kind in the original, and
/// `operands[i]` is what its operand i holds of that op's operand i.
Outcome applyToParts(const Original &original, mlir::Operation *local, mlir::Operation *counterpart,
                     llvm::ArrayRef<const Holding *> operands);

/// The sum of two local values, if they hold the same elements of one value and no term twice.
std::optional<Holding> addTerms(const Holding &first, const Holding &second);

/// Says what a partial sum lacks.
std::string describeMissingTerms(const Original &original, const Holding &holding);

} // namespace kerf::verifier
