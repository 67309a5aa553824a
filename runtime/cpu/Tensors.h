// The CPU's tensor kernels.
#pragma once

#include "cpu/Kernels.h"
#include "hal/Matmul.h"
#include "hal/Portable.h"

namespace kerf::runtime::cpu {

/// All floats are f32 here.
struct Memory {
  static float load(const std::byte *data, ScalarType, int64_t offset) {
    return reinterpret_cast<const float *>(data)[offset];
  }
  static void store(std::byte *data, ScalarType, int64_t offset, float value) {
    reinterpret_cast<float *>(data)[offset] = value;
  }
};

void run(const TensorKernel &kernel, Context &context);
/// `width` places from `place` on, along the last dimension.
void evaluate(const Formula &kernel, const portable::Place &place, int64_t width);
float sumFloats(const float *values, int64_t count);
/// All three tensors are f32.
void multiply(const Matmul &kernel, ThreadPool &pool);
void attend(const DenseAttention &kernel, Context &context);

} // namespace kerf::runtime::cpu
