#include "cuda/Linears.h"

#include <chrono>

namespace kerf::runtime::cuda {
namespace {

/// Below this many weights, a time would be that of the launches.
constexpr int64_t kFewestToTime = 1 << 20;

/// Many rows multiply a quantised matrix through cuBLASLt, a decoded slab at a time. This is the
/// first slab, which is small enough to stay in the second-level cache.
Matrix firstSlab(const Matrix &weight) {
  constexpr int64_t kSlabBytes = 32 << 20, kGranule = 256;
  Matrix slab{nullptr, 0, weight.columns, weight.type};
  int64_t fitting = kSlabBytes / std::max<int64_t>(rowBytesOf(slab), 1);
  slab.rows = std::min(weight.rows, std::max(fitting / kGranule * kGranule, kGranule));
  return slab;
}

int64_t weightsOf(const Linear &kernel) { return kernel.weight.rows * kernel.weight.columns; }

/// The least of a few runs. The first also loads the kernel and makes cuBLASLt's plan.
template <typename Work>
auto timeOf(cudaStream_t stream, const Work &work) {
  auto least = std::chrono::steady_clock::duration::max();
  for (int run = 0; run < 4; ++run) {
    auto start = std::chrono::steady_clock::now();
    work();
    check(cudaStreamSynchronize(stream), "timing a linear");
    least = std::min(least, std::chrono::steady_clock::now() - start);
  }
  return least;
}

} // namespace

int64_t Linears::prepare(const Linear &kernel, int64_t rows) {
  if (!kernel.weight.isQuantized() || context.isReproducible)
    return 0;
  if (weightsOf(kernel) >= kFewestToTime &&
      std::pair(rows, weightsOf(kernel)) > std::pair(rowsOfLargest, weightsOf(largest))) {
    largest = kernel;
    rowsOfLargest = rows;
  }
  Matrix slab = firstSlab(kernel.weight);
  return paddedRows(slab) * rowBytesOf(slab);
}

std::optional<int64_t> Linears::measureFewRows() {
  if (rowsOfLargest == 0)
    return std::nullopt;
  // The steps are wide, so that noise seldom changes the choice.
  int64_t rows = fewRowsFor(largest.weight) / 2;
  while (rows < rowsOfLargest) {
    int64_t more = std::min(2 * rows, rowsOfLargest);
    if (timeOf(context.stream, [&] { launchFewRows(largest, more, context); }) >
        timeOf(context.stream, [&] { launchInSlabs(largest, more); }))
      break;
    rows = more;
  }
  return rows;
}

void Linears::launch(const Linear &kernel, const StepView &step) {
  int64_t rows = kernel.out.rows(step);
  if (kernel.in.width == 0)
    launchEmptyLinear(kernel, step, context);
  else if (!kernel.weight.isQuantized() && !context.isReproducible)
    gemm.launch(kernel, rows, context.stream);
  else if (context.isReproducible || rows <= fewRows.value_or(fewRowsFor(kernel.weight)))
    launchFewRows(kernel, rows, context);
  else
    launchInSlabs(kernel, rows);
}

void Linears::launchInSlabs(const Linear &kernel, int64_t rows) {
  Linear part{kernel.in, firstSlab(kernel.weight), nullptr, kernel.out};
  part.weight.data = reinterpret_cast<std::byte *>(context.scratch);
  for (int64_t first = 0; first < kernel.weight.rows; first += part.weight.rows) {
    part.out.width = part.weight.rows = std::min(part.weight.rows, kernel.weight.rows - first);
    part.out.data = kernel.out.data + first * sizeOf(kernel.out.type);
    part.bias = kernel.bias ? kernel.bias + first * sizeOf(kernel.out.type) : nullptr;
    launchDecode(kernel.weight, first, part.weight, context);
    gemm.launch(part, rows, context.stream);
  }
}

} // namespace kerf::runtime::cuda
