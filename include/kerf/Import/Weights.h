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

} // namespace kerf
