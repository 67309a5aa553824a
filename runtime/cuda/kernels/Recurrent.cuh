// What the kernels that keep a slot share.
#pragma once

#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {

/// A thread holds this many numbers of one column of a state.
constexpr int kFeaturesOfLane = 16;
using Features = Floats<kFeaturesOfLane>;

/// The operands of a recurrence may each have another type.
__device__ inline float elementOf(const View &view, int64_t row, int64_t column) {
  return Memory::load(view.data, static_cast<ScalarType>(view.type), row * view.stride + column);
}

__device__ inline void setElement(const View &view, int64_t row, int64_t column, float value) {
  Memory::store(view.data, static_cast<ScalarType>(view.type), row * view.stride + column, value);
}

/// The power of two of threads that hold a column, at `each` numbers apiece.
inline int lanesFor(const Recurrence &kernel, int each) {
  int lanes = 1;
  while (int64_t{lanes} * each < kernel.keySize)
    lanes *= 2;
  return lanes;
}

/// For the requests that have several tokens in the step.
void launchChunks(const Recurrence &kernel, const StepView &step, const Context &context);

} // namespace kerf::runtime::cuda
