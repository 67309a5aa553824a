// The two halves of an RMS norm whose features are split.
#pragma once

#include "Interpreter.h"

namespace kerf::verifier {

/// Each feature that the rank holds gives one term of the original's sum of squares.
Outcome sumSquares(const Interpreter &interpreter, SumSquaresOp op);

/// Given all terms of that sum, any features can be scaled.
Outcome scaleByRms(const Interpreter &interpreter, RmsScaleOp op);

/// The same for a norm of groups, whose halves must know which features they have.
Outcome sumSquares(const Interpreter &interpreter, GroupSquaresOp op);
Outcome scaleByRms(const Interpreter &interpreter, GroupScaleOp op);

} // namespace kerf::verifier
