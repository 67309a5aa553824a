// Whether the ranks of a reproducible function take every sum in the original's order.
#pragma once

#include "kerf/Verify/Holdings.h"

namespace kerf::verifier {

/// For `holdings` that have no fault.
std::optional<Fault> checkOrder(mlir::func::FuncOp original, const Holdings &holdings);

} // namespace kerf::verifier
