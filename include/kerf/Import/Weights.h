// What a function asks of a checkpoint.
#pragma once

#include "kerf/Dialect/Kerf/Quantization.h"

#include "format/Checkpoint.h"

namespace kerf {

inline WeightSpec specOf(WeightOp weight) {
  return {weight.getNames(), weight.getFullShape(), weight.getStacked(), encodingOf(weight)};
}

/// Gives the weights the quantisation that `model`, a folder or a config, says they have. Throws an
/// Error for one that Kerf does not read.
void markQuantized(mlir::func::FuncOp function, const std::filesystem::path &model,
                   const Checkpoint *checkpoint);

/// Warns of the stored tensors that a language model does not read. Throws an Error if it would
/// give other results without one of them.
void checkUnread(mlir::func::FuncOp function, const Checkpoint &checkpoint);

} // namespace kerf
