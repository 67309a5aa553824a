#include "cpu/Tensors.h"

#include "support/Numbers.h"

#include <cstring>

namespace kerf::runtime::cpu {
namespace {

/// Calls `body(place, count)` for runs along the last dimension, which is cut where it is long.
template <typename Body>
void forEachRun(const Extents &extents, int64_t costOfPlace, ThreadPool &pool, const Body &body) {
  int64_t width = extents.width(), longest = roundUp(1 + (1 << 14) / (costOfPlace + 1), 16);
  int64_t runs = ceilDiv(width, longest);
  pool.forEachRow(extents.count() / width * runs, std::min(width, longest) * costOfPlace,
                  [&](int64_t run) {
                    int64_t first = run % runs * longest;
                    body(portable::Place(extents, run / runs * width + first),
                         std::min(longest, width - first));
                  });
}

template <typename AnyKernel>
void runPortably(const AnyKernel &kernel, int64_t costOfPlace, ThreadPool &pool) {
  forEachRun(kernel.extents, costOfPlace, pool, [&](const portable::Place &place, int64_t count) {
    portable::run<Memory>(kernel, place, count);
  });
}

void start(const Map &kernel, ThreadPool &pool) { runPortably(kernel, 4, pool); }
void start(const Check &kernel, ThreadPool &pool) { runPortably(kernel, 1, pool); }

void start(const Formula &kernel, ThreadPool &pool) {
  forEachRun(kernel.extents, 1, pool,
             [&](const portable::Place &place, int64_t count) { evaluate(kernel, place, count); });
}

void start(const Gather &kernel, ThreadPool &pool) {
  const Gather::Index &index = kernel.indices[0];
  int last = kernel.extents.dims - 1;
  bool copiesRows = kernel.count == 1 && kernel.in.data && index.values.strides[last] == 0 &&
                    kernel.in.type == kernel.out.type && kernel.in.strides[last] == 1 &&
                    kernel.out.strides[last] == 1;
  int64_t size = sizeOf(kernel.in.type);
  forEachRun(
      kernel.extents, copiesRows ? 1 : 8, pool, [&](const portable::Place &place, int64_t width) {
        int64_t row =
            copiesRows ? portable::read<int64_t, Memory>(index.values, place.offsetIn(index.values))
                       : -1;
        if (row < 0 || row >= index.size)
          portable::run<Memory>(kernel, place, width);
        else
          std::memcpy(kernel.out.data + place.offsetIn(kernel.out) * size,
                      kernel.in.data + (place.offsetIn(kernel.in) + row * index.stride) * size,
                      width * size);
      });
}

void start(const Scan &kernel, ThreadPool &pool) {
  // A longer sum would lose bits in f32.
  constexpr int64_t kLongest = 1 << 14;
  if (kernel.kind > Scan::Kind::Mean || kernel.inStep != 1 || !kernel.in.data ||
      kernel.in.type != ScalarType::F32 || kernel.length > kLongest) {
    runPortably(kernel, kernel.length, pool);
    return;
  }
  auto divisor = static_cast<float>(kernel.kind == Scan::Kind::Mean ? kernel.length : 1);
  pool.forEachRow(kernel.extents.count(), kernel.length, [&](int64_t number) {
    portable::Place place(kernel.extents, number);
    const auto *first = reinterpret_cast<const float *>(kernel.in.data) + place.offsetIn(kernel.in);
    portable::write<Memory>(kernel.out, place.offsetIn(kernel.out),
                            sumFloats(first, kernel.length) / divisor);
  });
}

void start(const TopK &kernel, ThreadPool &pool) {
  runPortably(kernel, kernel.length * kernel.count, pool);
}
void start(const Scatter &kernel, ThreadPool &pool) { runPortably(kernel, kernel.length, pool); }

void start(const Dot &kernel, ThreadPool &pool) {
  auto isF32 = [](const Strided &own) { return own.type == ScalarType::F32; };
  if (std::optional<Matmul> matmul = Matmul::of(kernel);
      matmul && isF32(kernel.left) && isF32(kernel.right) && isF32(kernel.out))
    multiply(*matmul, pool);
  else
    runPortably(kernel, kernel.depth, pool);
}

} // namespace

void run(const TensorKernel &kernel, Context &context) {
  std::visit(
      [&]<typename Kind>(const Kind &any) {
        if constexpr (std::is_same_v<Kind, DenseAttention>)
          attend(any, context);
        else
          start(any, context.pool);
      },
      kernel);
}

} // namespace kerf::runtime::cpu
