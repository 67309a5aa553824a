#include "cpu/Tensors.h"

#include <cstring>

namespace kerf::runtime::cpu {
namespace {

/// Calls `body(place)` at the start of each row.
template <typename Body>
void forEachRow(const Extents &extents, int64_t costOfPlace, ThreadPool &pool, const Body &body) {
  int64_t width = extents.width();
  pool.forEachRow(extents.count() / width, width * costOfPlace,
                  [&](int64_t row) { body(portable::Place(extents, row * width)); });
}

template <typename AnyKernel>
void runPortably(const AnyKernel &kernel, int64_t costOfPlace, ThreadPool &pool) {
  forEachRow(kernel.extents, costOfPlace, pool, [&](const portable::Place &place) {
    portable::run<Memory>(kernel, place, kernel.extents.width());
  });
}

void start(const Map &kernel, ThreadPool &pool) {
  const Strided &in = kernel.in[0], &out = kernel.out;
  int last = kernel.extents.dims - 1;
  if (kernel.function != MapFunction::Convert || kernel.givesTruth || !in.data ||
      in.type != out.type || in.strides[last] != 1 || out.strides[last] != 1) {
    runPortably(kernel, 4, pool);
    return;
  }
  int64_t size = sizeOf(in.type);
  forEachRow(kernel.extents, 1, pool, [&](const portable::Place &place) {
    std::memcpy(out.data + place.offsetIn(out) * size, in.data + place.offsetIn(in) * size,
                kernel.extents.width() * size);
  });
}

void start(const Formula &kernel, ThreadPool &pool) {
  forEachRow(kernel.extents, 1, pool,
             [&](const portable::Place &place) { evaluate(kernel, place); });
}

void start(const Gather &kernel, ThreadPool &pool) {
  const Gather::Index &index = kernel.indices[0];
  int last = kernel.extents.dims - 1;
  bool copiesRows = kernel.count == 1 && !kernel.isLookup && kernel.in.data &&
                    index.values.strides[last] == 0 && kernel.in.type == kernel.out.type &&
                    kernel.in.strides[last] == 1 && kernel.out.strides[last] == 1;
  int64_t size = sizeOf(kernel.in.type), width = kernel.extents.width();
  forEachRow(kernel.extents, copiesRows ? 1 : 8, pool, [&](const portable::Place &place) {
    int64_t row = copiesRows
                      ? portable::read<int64_t, Memory>(index.values, place.offsetIn(index.values))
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
void start(const Dot &kernel, ThreadPool &pool) { runPortably(kernel, kernel.depth, pool); }
void start(const DenseAttention &kernel, ThreadPool &pool) { attend(kernel, pool); }

} // namespace

void run(const TensorKernel &kernel, ThreadPool &pool) {
  std::visit([&](const auto &any) { start(any, pool); }, kernel);
}

} // namespace kerf::runtime::cpu
