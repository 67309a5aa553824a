// The dialect's elementwise functions on scalars, in arith and math.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::upstream {

/// As `kerf.map convert` does.
mlir::Value convertScalar(mlir::ImplicitLocOpBuilder &b, mlir::Value x, mlir::Type to);

/// As `kerf.map` does, for a result of the type `to`.
mlir::Value applyToScalars(mlir::ImplicitLocOpBuilder &b, Function function,
                           mlir::ValueRange operands, mlir::Type to);

} // namespace kerf::upstream
