// A program's instructions on strided operands, as tensor kernels whose first dimension is the
// rows.
#pragma once

#include "weights/Parameters.h"

namespace kerf::fb {
struct Along;
struct Formula;
struct View;
} // namespace kerf::fb

namespace kerf::runtime {

struct StridedWork {
  TensorKernel kernel;
  /// Says which rows it has. Null if the result is a parameter, which is computed once.
  View rows;
  /// If present, the first input of a Map is this array of the step.
  const int32_t *StepView::*ids = nullptr;
  /// Whether it can meet a bad index or divisor.
  bool mayFault = false;

  void launch(Device &device, const StepView &step);
};

/// What the operands of a stored instruction refer to.
struct OperandSource {
  std::function<View(const fb::View *)> view;
  const Parameters &parameters;
  const Device &device;
  FaultFlag fault;
};

/// Each checks that every operand stays inside its buffer.
StridedWork bindStrided(const fb::Formula &stored, const OperandSource &source);
StridedWork bindStrided(const fb::Along &stored, const OperandSource &source);

} // namespace kerf::runtime
