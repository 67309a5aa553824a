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

void start(const Gather &kernel, ThreadPool &pool) { runPortably(kernel, 8, pool); }
void start(const Scan &kernel, ThreadPool &pool) { runPortably(kernel, kernel.length, pool); }
void start(const Dot &kernel, ThreadPool &pool) { runPortably(kernel, kernel.depth, pool); }
void start(const DenseAttention &kernel, ThreadPool &pool) { attend(kernel, pool); }

} // namespace

void run(const TensorKernel &kernel, ThreadPool &pool) {
  std::visit([&](const auto &any) { start(any, pool); }, kernel);
}

} // namespace kerf::runtime::cpu
