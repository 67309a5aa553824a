// A program's instructions on strided operands, as tensor kernels whose first dimension is the
// step's rows.
#pragma once

#include "exec/Sizes.h"
#include "weights/Parameters.h"

namespace kerf::fb {
struct Along;
struct Check;
struct DenseAttention;
struct Formula;
struct View;
} // namespace kerf::fb

namespace kerf::runtime {

struct StridedWork {
  TensorKernel kernel;
  /// Says which rows it has. Null if the kernel covers all of its operands as it is.
  View rows;
  /// If present, the first input of a Map is this array of the step.
  const int32_t *StepView::*ids = nullptr;
  /// Unless it is empty, the kernel can raise its fault flag, and this is why.
  std::string fault;
  /// Unless it is empty, the integer at fault and this follow.
  std::string faultSuffix;

  void launch(Device &device, const StepView &step);
};

/// What the operands of a stored instruction refer to.
struct OperandSource {
  const std::string &name;
  std::function<View(const fb::View *)> view;
  const Parameters &parameters;
  const Sizes &sizes;
  const Device &device;
  FaultFlag fault;
};

/// Each checks that every operand stays inside its buffer.
StridedWork bindStrided(const fb::Formula &stored, const OperandSource &source);
StridedWork bindStrided(const fb::Along &stored, const OperandSource &source);
StridedWork bindStrided(const fb::DenseAttention &stored, const OperandSource &source);
StridedWork bindStrided(const fb::Check &stored, const OperandSource &source);

} // namespace kerf::runtime
