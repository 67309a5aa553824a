// The values between a dispatch and a combine, which are `[tokens, experts, ...]`.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

constexpr uint64_t kExpertDim = 1;

/// All that follows from the dispatches by `gates`, if no op but a combine by the same gates tells
/// one expert from another. Else nothing.
llvm::SetVector<mlir::Value> findPerExpert(mlir::Value gates);

} // namespace kerf
