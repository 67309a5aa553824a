// Between a weight's quantisation in the IR and the runtime's Encoding.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Encoding.h"

namespace kerf {

std::optional<Encoding> encodingOf(WeightOp weight);
void setEncoding(WeightOp weight, const Encoding &encoding);

/// Whether a matmul that takes `weight` in this way can read its codes. If the groups run along its
/// outputs instead, the weight is decoded at load.
bool keepsCodes(WeightOp weight, bool isTransposed);

/// Whether a matmul takes it as [inputs, outputs].
bool isUsedTransposed(mlir::Value weight);

/// The matrices that quantisers take: those of linears and experts, but not the embedding's, the
/// output head's or the routers'.
llvm::SmallVector<WeightOp> findLayerMatrices(mlir::func::FuncOp function);

} // namespace kerf
