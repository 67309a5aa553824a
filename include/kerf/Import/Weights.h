// What a function asks of a checkpoint.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Checkpoint.h"

namespace kerf {

inline WeightSpec specOf(WeightOp weight) {
  WeightSpec spec{weight.getNames(), weight.getFullShape(), weight.getStacked()};
  if (BlockScaledAttr blocks = weight.getQuantizationAttr())
    spec.scaling = {blocks.getRows(), blocks.getColumns(), blocks.getSuffix().str()};
  return spec;
}

/// Warns of the stored tensors that a language model does not read. Throws an Error if it would
/// give other results without one of them.
void checkUnread(mlir::func::FuncOp function, const Checkpoint &checkpoint);

} // namespace kerf
