#include "cuda/Linears.h"

#include <chrono>
#include <sstream>
#include <utility>

namespace kerf::runtime::cuda {
namespace {

/// Below this many weights, a time would be that of the launches.
constexpr int64_t kFewestToTime = 1 << 20;
/// An algorithm is timed on several layers in turn, so that the weights come from memory.
constexpr size_t kTimedLayers = 8;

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
  if (context.experiments.timesGemms && !context.isReproducible && !kernel.weight.isQuantized() &&
      weightsOf(kernel) > 0 && rows > 0)
    for (int64_t count : {int64_t{1}, rows})
      if (std::vector<Linear> &own = alike[Gemm::keyOf(kernel, count)]; own.size() < kTimedLayers)
        own.push_back(kernel);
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

std::string Linears::timeAlgorithms() {
  std::ostringstream choices;
  for (const auto &[key, kernels] : std::exchange(alike, {})) {
    int64_t rows = key[0];
    size_t best = 0;
    auto least = std::chrono::steady_clock::duration::max();
    for (size_t index = 0, count = gemm.countAlgorithms(kernels[0], rows); index < count; ++index) {
      gemm.choose(key, index);
      auto time = timeOf(context.stream, [&] {
        for (const Linear &kernel : kernels)
          gemm.launch(kernel, rows, context.stream);
      });
      if (time < least) {
        least = time;
        best = index;
      }
    }
    for (int64_t number : key)
      choices << number << ' ';
    choices << best << '\n';
  }
  return choices.str();
}

/// What is replicated must have the same bits on all ranks, so the last rank that has a shape
/// decides.
void Linears::setAlgorithms(const std::vector<std::string> &all) {
  for (const std::string &text : all) {
    std::istringstream choices(text);
    for (Gemm::Key key; !(choices >> std::ws).eof();) {
      size_t index = 0;
      for (int64_t &number : key)
        choices >> number;
      choices >> index;
      gemm.choose(key, index);
    }
  }
}

void Linears::expect(const Matrix &weight) {
  // About what arrives during the small kernels between two linears. Many rows leave time enough.
  constexpr int64_t kMostBytes = 8 << 20, kMostRows = 64;
  if (context.experiments.prefetchesWeights && lastRows <= kMostRows &&
      std::exchange(expected, weight.data) != weight.data)
    launchPrefetch(weight.data, std::min(paddedRows(weight) * rowBytesOf(weight), kMostBytes),
                   context);
}

void Linears::launch(const Linear &kernel, const StepView &step) {
  int64_t rows = lastRows = kernel.out.rows(step);
  expected = nullptr;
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
