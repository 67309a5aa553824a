// runtime/cuda/ptx/Ptx.cuh for the host, with the register layouts of the PTX manual.
#pragma once

#include "support/Half.h"

#include <cuda_runtime.h>

namespace emulation {

void awaitPredecessor();
void *dynamicShared();
/// It only checks the address.
void prefetch(const void *address);
/// The copy happens only when the thread awaits its group.
void queueCopy(void *to, const void *from);
void commitCopies();
void awaitCopies(int pending);
void loadMatrices(uint32_t (&out)[4], const void *row, bool transposed);
void multiplyAdd(float (&c)[4], const Offer &operands, bool isBf16);

} // namespace emulation

namespace kerf::runtime::cuda::ptx {

using emulation::awaitPredecessor;
using emulation::commitCopies;
using emulation::dynamicShared;
using emulation::prefetch;
using kerf::f16ToFloat;

inline uint32_t packF16(float low, float high) {
  return floatToF16(low) | uint32_t{floatToF16(high)} << 16;
}

inline uint32_t packBf16(float low, float high) {
  return floatToBf16(low) | uint32_t{floatToBf16(high)} << 16;
}

/// It rounds once wherever f32 holds the exact result.
template <bool IsBf16>
uint32_t multiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  auto half = [&](int shift) {
    auto widen = IsBf16 ? bf16ToFloat : f16ToFloat;
    return std::fma(widen(a >> shift), widen(b >> shift), widen(c >> shift));
  };
  return (IsBf16 ? packBf16 : packF16)(half(0), half(16));
}

inline float exp2(float x) { return std::exp2(x); }

inline void copyAsync(void *to, const void *from, bool valid) {
  emulation::queueCopy(to, valid ? from : nullptr);
}

template <int Pending>
void awaitCopies() {
  emulation::awaitCopies(Pending);
}

template <bool Transposed>
void loadMatrices(uint32_t (&out)[4], const void *row) {
  emulation::loadMatrices(out, row, Transposed);
}

template <bool IsBf16>
void multiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::multiplyAdd(c, {{a[0], a[1], a[2], a[3], b0, b1}}, IsBf16);
}

} // namespace kerf::runtime::cuda::ptx
