#include "cpu/CpuDevice.h"

#include "cpu/Background.h"
#include "cpu/Host.h"
#include "cpu/Kernels.h"
#include "cpu/Tensors.h"
#include "support/Machine.h"

#include <hwy/targets.h>

#include <cstdlib>
#include <list>
#include <utility>

namespace kerf::runtime {
namespace {

/// Kernels may read two vectors past the end of what they need.
constexpr int64_t kSlack = 128;
constexpr int64_t kSlabBytes = 64 << 20;

bool hasOwnCores(const ProcessGroup &group, int threads) {
  int sharers = !group.sharesMemory && isBoundToCores() ? 1 : group.localSize;
  return threads * sharers <= availableCores();
}

/// Only on AMD's processors are the bf16 products of AVX-512 faster than those of f32.
bool hasFastBf16() {
#if defined(__x86_64__)
  const char *setting = std::getenv("KERF_CPU_BF16");
  return !(setting && std::string_view(setting) == "0") &&
         (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3) && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

class CpuDevice final : public Device {
public:
  CpuDevice(ProcessGroup &group, const DeviceOptions &options)
      : group(group), pool(options.threads, hasOwnCores(group, options.threads)) {
    context.shared = allocateFloats(cpu::kPackedFloats);
  }

  std::string describe() const override { return cat(processorName(), " (", instructions(), ")"); }

  std::string makeReproducible() override {
    context.isReproducible = true;
    return instructions();
  }

  bool roundsToBf16() const override { return context.roundsInputs; }
  bool computesIn(DType type) const override { return type == DType::F32; }
  MemoryInfo memory() const override { return {availableMemory(), group.localSize}; }

  std::byte *allocate(int64_t bytes) override {
    bytes = roundUp(bytes + kSlack, 64);
    return bytes > kSlabBytes / 256 ? blocks.emplace_back(bytes).data() : carve(bytes);
  }

  void release(std::byte *memory) override {
    blocks.remove_if([&](const HostPages &pages) { return pages.data() == memory; });
  }

  Matrix loadMatrix(Matrix matrix, const RowReader &read) override {
    matrix.data = carve(bytesOf(matrix) + kSlack);
    if (bytesOf(matrix) > 0)
      loadPanels(matrix, read);
    return matrix;
  }

  int64_t bytesOf(const Matrix &matrix) const override {
    return matrix.count * cpu::matrixBytes(matrix);
  }

  void upload(std::byte *to, const void *from, int64_t bytes) override {
    std::copy_n(static_cast<const std::byte *>(from), bytes, to);
  }

  void download(void *to, const std::byte *from, int64_t bytes) override {
    std::copy_n(from, bytes, static_cast<std::byte *>(to));
  }

  void prepare(const Kernel &kernel, const StepLimits &limits) override {
    int64_t floats = 0;
    if (const auto *attention = std::get_if<Attention>(&kernel))
      floats = prepareAttention(*attention, limits);
    else if (const auto *selection = std::get_if<SelectKeys>(&kernel))
      floats = prepareSelection(*selection, limits);
    else if (const auto *recurrence = std::get_if<Recurrence>(&kernel))
      floats = cpu::kChunkArrays * paddedState(recurrence->keySize);
    else if (const auto *sample = std::get_if<Sample>(&kernel))
      floats = 2 * sample->logits.width;
    else if (const auto *experts = std::get_if<Experts>(&kernel))
      cpu::prepare(*experts, limits.rows, context);
    std::visit(
        [&]<typename AnyKernel>(const AnyKernel &any) {
          requireF32(any);
          if constexpr (requires { any.rotation; })
            context.angles.reserve(any.rotation, limits.rows);
          if constexpr (requires { any.weight.coding; })
            floats = any.weight.isQuantized() ? cpu::kDecodedFloats : 0;
        },
        kernel);
    if (floats > context.perThreadFloats) {
      context.perThreadFloats = roundUp(floats, 16);
      context.perThread = allocateFloats(context.perThreadFloats * pool.size());
    }
  }

  void launch(const Kernel &kernel, const StepView &step) override {
    std::visit([&](const auto &any) { cpu::run(any, step, context); }, kernel);
  }

  bool launchFused(const Kernel &first, const Linear &linear, const StepView &step) override {
    return cpu::runFused(first, linear, step, context);
  }

  void launch(const TensorKernel &kernel) override { cpu::run(kernel, context); }

  void expect(const Matrix &weight) override {
    if (pool.size() == 1)
      group.state->prefetch = {weight.data, bytesOf(weight)};
  }

  Communicator &connect(ProcessGroup &ranks, bool) override { return ranks; }
  int64_t detach(const std::function<void()> &issue) override { return background.add(issue); }
  void join(int64_t ticket) override { background.await(ticket); }

private:
  std::string instructions() const {
    int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
    return cat(hwy::TargetName(targets & -targets), context.roundsInputs ? " with bf16" : "");
  }

  template <typename AnyKernel>
  static void requireF32(const AnyKernel &kernel) {
    bool isF32 = true;
    if constexpr (requires { kernel.out; })
      isF32 &= kernel.out.type == DType::F32;
    if constexpr (requires { kernel.in; })
      isF32 &= kernel.in.type == DType::F32;
    if constexpr (requires { kernel.logits; })
      isF32 &= kernel.logits.type == DType::F32;
    if (!isF32)
      fail(ErrorCode::InvalidFile, "the program has 16-bit activations, so it is not for the CPU");
  }

  // The next two return the scratch memory that a thread needs besides.

  int64_t prepareAttention(const Attention &kernel, const StepLimits &limits) {
    if (!kernel.linears)
      return cpu::scratchFloats(kernel);
    if (int64_t floats = cpu::foldedFloats(kernel, limits.rows); floats > context.foldedFloats) {
      context.folded = allocateFloats(floats);
      context.foldedFloats = floats;
    }
    context.foldedRows.reserve(limits.rows);
    return cpu::scratchFloats(kernel, limits.rows);
  }

  int64_t prepareSelection(const SelectKeys &kernel, const StepLimits &limits) {
    if (int64_t keys = roundUp(limits.requestPages * kPageTokens, cpu::kMostBlockKeys);
        keys > context.mostScores) {
      context.scores = allocateFloats(2 * keys * pool.size());
      context.mostScores = keys;
    }
    return kernel.weights.width * (cpu::kMostBlockKeys + roundUp(kernel.key.width, 32));
  }

  void loadPanels(const Matrix &matrix, const RowReader &read) {
    bool isCoded = matrix.isQuantized();
    int64_t stride = isCoded ? matrix.coding.recordBytes() : cpu::paddedColumns(matrix);
    int64_t rowBytes = stride * (isCoded ? 1 : sizeOf(matrix.type));
    // A panel at a time, so that its rows are still in the cache when they are reordered. A file
    // may have codes by inputs, though, and then takes a read for each.
    int64_t height = cpu::kPanelRows * (isCoded ? 32 : 1), tasks = ceilDiv(matrix.rows, height);
    std::vector<std::vector<std::byte>> buffers(pool.size());
    std::vector<std::exception_ptr> errors(pool.size());
    pool.forEach(matrix.count * tasks, [&](int64_t task, int thread) {
      try {
        int64_t index = task / tasks, first = task % tasks * height;
        int64_t count = std::min(height, matrix.rows - first);
        std::vector<std::byte> &dense = buffers[thread];
        dense.resize(roundUp(count, cpu::kPanelRows) * rowBytes);
        read(index * matrix.rows + first, count, dense.data(), stride);
        std::fill(dense.begin() + count * rowBytes, dense.end(), std::byte{0});
        for (int64_t row = 0; row < count; row += cpu::kPanelRows)
          cpu::packPanel(matrix, dense.data() + row * rowBytes,
                         matrix.data + index * cpu::matrixBytes(matrix) +
                             (first + row) / cpu::kPanelRows * cpu::panelBytes(matrix));
      } catch (...) {
        errors[thread] = std::current_exception();
      }
    });
    for (const std::exception_ptr &error : errors)
      if (error)
        std::rethrow_exception(error);
  }

  float *allocateFloats(int64_t count) {
    return reinterpret_cast<float *>(allocate(count * sizeOf(DType::F32)));
  }

  /// Memory that will all be used comes from slabs of huge pages.
  std::byte *carve(int64_t bytes) {
    bytes = roundUp(bytes, 64);
    if (bytes > slab.size()) {
      HostPages &pages = slabs.emplace_back(std::max(bytes, kSlabBytes));
      pages.preferHugePages();
      slab = {pages.data(), pages.data() + std::max(bytes, kSlabBytes)};
    }
    return std::exchange(slab.next, slab.next + bytes);
  }

  struct Slab {
    std::byte *next = nullptr, *end = nullptr;

    int64_t size() const { return end - next; }
  };

  ProcessGroup &group;
  ThreadPool pool;
  cpu::Context context{pool, hasFastBf16()};
  std::list<HostPages> blocks, slabs;
  Slab slab;
  Background background{group};
};

} // namespace

std::unique_ptr<Device> createCpuDevice(ProcessGroup &group, const DeviceOptions &options) {
  return std::make_unique<CpuDevice>(group, options);
}

} // namespace kerf::runtime
