// What the kernels share: element types, 16-byte accesses, reductions and launching.
#pragma once

#include "cuda/Launch.h"

#include "Ptx.cuh"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace kerf::runtime::cuda {

constexpr int kWarp = 32;
/// Of the second-level cache.
constexpr int kLineBytes = 128;
constexpr unsigned kAllLanes = 0xffffffff;

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

__device__ inline int threadIndex() { return static_cast<int>(threadIdx.x); }
__device__ inline int threadCount() { return static_cast<int>(blockDim.x); }

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Bf16 value) {
  return __uint_as_float(static_cast<uint32_t>(value) << 16);
}
__device__ inline float widen(F16 value) { return ptx::f16ToFloat(static_cast<uint16_t>(value)); }

template <typename T>
__device__ inline uint32_t packPair(float low, float high) {
  return std::is_same_v<T, Bf16> ? ptx::packBf16(low, high) : ptx::packF16(low, high);
}

template <typename T>
__device__ inline T narrow(float value) {
  if constexpr (std::is_same_v<T, float>)
    return value;
  else
    return static_cast<T>(packPair<T>(value, 0) & 0xffff);
}

/// For floats whose type is known only at run time.
struct Memory {
  __device__ static float load(const std::byte *data, ScalarType type, int64_t offset) {
    if (type == ScalarType::F32)
      return reinterpret_cast<const float *>(data)[offset];
    uint16_t bits = reinterpret_cast<const uint16_t *>(data)[offset];
    return type == ScalarType::BF16 ? widen(static_cast<Bf16>(bits))
                                    : widen(static_cast<F16>(bits));
  }

  __device__ static void store(std::byte *data, ScalarType type, int64_t offset, float value) {
    if (type == ScalarType::F32)
      reinterpret_cast<float *>(data)[offset] = value;
    else if (type == ScalarType::BF16)
      reinterpret_cast<Bf16 *>(data)[offset] = narrow<Bf16>(value);
    else
      reinterpret_cast<F16 *>(data)[offset] = narrow<F16>(value);
  }
};

/// `V` elements in registers. `V` is 1, or as many as fill 16 bytes.
template <int V>
struct Floats {
  float at[V];
};

template <int V, typename T>
__device__ inline Floats<V> load(const T *from) {
  if constexpr (V == 1) {
    return {widen(*from)};
  } else {
    uint4 raw = *reinterpret_cast<const uint4 *>(from);
    uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
    Floats<V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (V == 4)
        values.at[i] = __uint_as_float(words[i]);
      else
        values.at[i] = widen(static_cast<T>(words[i / 2] >> (i % 2 * 16) & 0xffff));
    }
    return values;
  }
}

template <int V, typename T>
__device__ inline void store(const Floats<V> &values, T *to) {
  if constexpr (V == 1) {
    *to = narrow<T>(values.at[0]);
  } else {
    uint32_t words[4];
#pragma unroll
    for (size_t i = 0; i < 4; ++i) {
      if constexpr (V == 4)
        words[i] = __float_as_uint(values.at[i]);
      else
        words[i] = packPair<T>(values.at[2 * i], values.at[2 * i + 1]);
    }
    *reinterpret_cast<uint4 *>(to) = make_uint4(words[0], words[1], words[2], words[3]);
  }
}

template <typename T>
__device__ inline T *rowOf(const View &view, int64_t row) {
  return reinterpret_cast<T *>(view.data) + row * view.stride;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

/// Over each aligned group of `Lanes` lanes. All of them get the result.
template <int Lanes = kWarp, typename T, typename Combine>
__device__ inline T reduceWarp(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

/// All threads get the same bits. `T{}` must be neutral.
template <typename T, typename Combine>
__device__ inline T reduceBlock(T value, Combine combine) {
  __shared__ T perWarp[kWarp];
  int lane = threadIndex() % kWarp;
  value = reduceWarp(value, combine);
  __syncthreads(); // An earlier reduction may still be reading.
  if (lane == 0)
    perWarp[threadIndex() / kWarp] = value;
  __syncthreads();
  return reduceWarp(lane < threadCount() / kWarp ? perWarp[lane] : T{}, combine);
}

/// Whole warps for `items`, up to `most` threads.
inline unsigned threadsFor(int64_t items, int64_t most) {
  return static_cast<unsigned>(std::clamp<int64_t>(roundUp(items, kWarp), kWarp, most));
}

inline dim3 gridOf(int64_t x, int64_t y = 1, int64_t z = 1) {
  return {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
}

template <typename... Parameters, typename... Arguments>
void start(void (*kernel)(Parameters...), dim3 grid, unsigned threads, size_t sharedBytes,
           const Context &context, const Arguments &...arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = sharedBytes;
  config.stream = context.stream;
  config.attrs = &overlap;
  config.numAttrs = context.overlapsLaunches ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
}

template <typename Entry>
void allowSharedMemory(Entry kernel, size_t bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "cudaFuncSetAttribute");
}

/// Whether all of `views`, and all `sizes` in elements, allow 16-byte accesses.
inline bool isAligned(DType type, std::initializer_list<View> views,
                      std::initializer_list<int64_t> sizes = {}) {
  int64_t bits = 0;
  for (const View &view : views)
    bits |= reinterpret_cast<intptr_t>(view.data) | (view.stride | view.width) * sizeOf(type);
  for (int64_t size : sizes)
    bits |= size * sizeOf(type);
  return bits % 16 == 0;
}

/// Calls `body` with a value of the element type, and the number of them in an access.
template <typename Body>
void dispatch(DType type, bool aligned, const Body &body) {
  auto withType = [&](auto element) {
    if (aligned)
      body(element, std::integral_constant<int, 16 / sizeof(element)>());
    else
      body(element, std::integral_constant<int, 1>());
  };
  if (type == DType::F32)
    withType(float()); // NOLINT(bugprone-branch-clone): the types differ
  else if (type == DType::BF16)
    withType(Bf16());
  else
    withType(F16());
}

} // namespace kerf::runtime::cuda
