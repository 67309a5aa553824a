// Checks the backward pass that the attributes for training describe.
#pragma once

#include "kerf/Verify/Holdings.h"

namespace kerf::verifier {

/// `holdings` show that the ranks compute `original`. By the chain rule, the gradient of a weight
/// is then the sum of those of all ranks' copies, if each collective on the way has its adjoint.
/// A function without `kerf.trained` has no fault.
std::optional<Fault> checkGradients(mlir::func::FuncOp original, const Holdings &holdings);

} // namespace kerf::verifier
