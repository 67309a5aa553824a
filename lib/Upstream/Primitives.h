// The primitive ops and collectives in linalg, tensor and calls.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

namespace kerf::upstream {

/// Null for an op that is no primitive.
mlir::Value lowerPrimitive(TensorBuilder &b, mlir::Operation *op);

/// A call of a function of kerf/collectives.h, which it declares. Null for any other op.
mlir::Value lowerCollective(TensorBuilder &b, mlir::Operation *op);

/// The element of a tensor of no dimensions.
mlir::Value elementIn(TensorBuilder &b, mlir::Value tensor, mlir::Type type);

} // namespace kerf::upstream
