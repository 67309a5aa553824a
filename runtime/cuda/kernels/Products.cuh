// Matmuls that cuBLASLt cannot do: with rows that the device itself has grouped by expert.
#pragma once

#include "cuda/kernels/Common.cuh"

namespace kerf::runtime::cuda {

/// For each matrix of the experts, the *assignments* that it multiplies: row * slots + slot.
struct Groups {
  /// Null if each matrix takes all `capacity` rows, in the slot of its own number.
  const int32_t *counts = nullptr;
  /// `capacity` apart.
  const int32_t *assignments = nullptr;
  int capacity = 0, slots = 1;
};

/// One side of a matmul. A slot's columns start `slotStride` after those of the one before.
struct Slotted {
  View view;
  int64_t slotStride = 0;
};

/// `out` has the type of `in`, or f32.
void launchGrouped(const Slotted &in, const Matrix &stack, const Groups &groups, const Slotted &out,
                   const Context &context);

} // namespace kerf::runtime::cuda
