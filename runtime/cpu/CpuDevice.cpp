#include "cpu/CpuDevice.h"

#include "cpu/Host.h"
#include "cpu/Kernels.h"
#include "cpu/Tensors.h"

#include <hwy/targets.h>

#include <list>
#include <utility>

namespace kerf::runtime {
namespace {

/// Kernels may read two vectors past the end of what they need.
constexpr int64_t kSlack = 128;
constexpr int64_t kSlabBytes = 64 << 20;

bool hasOwnCores(const Team &team, int threads) {
  int sharers = !team.sharesMemory && isBoundToCores() ? 1 : team.localSize;
  return threads * sharers <= availableCores();
}

class CpuDevice final : public Device {
public:
  CpuDevice(Team &team, const DeviceOptions &options)
      : team(team), pool(options.threads, hasOwnCores(team, options.threads)) {
    context.shared = allocateFloats(cpu::kBlockRows * cpu::kBlockDepth);
  }

  std::string describe() const override {
    int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
    return cat(processorName(), " (", hwy::TargetName(targets & -targets), ")");
  }

  MemoryInfo memory() const override { return {availableMemory(), team.localSize}; }

  std::byte *allocate(int64_t bytes) override {
    bytes = roundUp(bytes + kSlack, 64);
    return bytes > kSlabBytes / 256 ? blocks.emplace_back(bytes).data() : carve(bytes);
  }

  Matrix loadMatrix(int64_t rows, int64_t columns, DType type, const RowReader &read) override {
    constexpr int64_t kRun = 4 * cpu::kPanelRows;
    int64_t rowBytes = columns * sizeOf(type);
    Matrix matrix{carve(roundUp(rows, cpu::kPanelRows) * rowBytes + kSlack), rows, columns, type};
    std::vector<std::vector<std::byte>> buffers(pool.size());
    std::vector<std::exception_ptr> errors(pool.size());
    pool.forEach(columns ? ceilDiv(rows, kRun) : 0, [&](int64_t run, int thread) {
      try {
        int64_t first = run * kRun, count = std::min(kRun, rows - first);
        std::vector<std::byte> &dense = buffers[thread];
        dense.resize(kRun * rowBytes);
        read(first, count, dense.data(), columns);
        std::fill(dense.begin() + count * rowBytes, dense.end(), std::byte{0});
        for (int64_t row = 0; row < count; row += cpu::kPanelRows)
          cpu::packPanel(&dense[row * rowBytes], columns, type,
                         matrix.data + (first + row) * rowBytes);
      } catch (...) {
        errors[thread] = std::current_exception();
      }
    });
    for (const std::exception_ptr &error : errors)
      if (error)
        std::rethrow_exception(error);
    return matrix;
  }

  void upload(std::byte *to, const void *from, int64_t bytes) override {
    std::copy_n(static_cast<const std::byte *>(from), bytes, to);
  }

  void download(void *to, const std::byte *from, int64_t bytes) override {
    std::copy_n(from, bytes, static_cast<std::byte *>(to));
  }

  void prepare(const Kernel &kernel, const StepLimits &) override {
    int64_t floats = 0;
    if (const auto *attention = std::get_if<Attention>(&kernel))
      floats = cpu::kTileQueries * (cpu::kBlockKeys + roundUp(attention->headSize, 32));
    else if (const auto *rotary = std::get_if<Rotary>(&kernel))
      floats = rotary->headSize;
    else if (const auto *sample = std::get_if<Sample>(&kernel))
      floats = sample->logits.width;
    std::visit([](const auto &any) { requireF32(any); }, kernel);
    if (floats > context.perThreadFloats) {
      context.perThreadFloats = roundUp(floats, 16);
      context.perThread = allocateFloats(context.perThreadFloats * pool.size());
    }
  }

  void launch(const Kernel &kernel, const StepView &step) override {
    std::visit([&](const auto &any) { cpu::run(any, step, context); }, kernel);
  }

  void launch(const TensorKernel &kernel) override { cpu::run(kernel, pool); }

  Communicator &connect() override { return team; }

private:
  template <typename AnyKernel>
  static void requireF32(const AnyKernel &kernel) {
    if constexpr (requires { kernel.out; })
      if (kernel.out.type != DType::F32)
        fail(ErrorCode::InvalidFile,
             "the program has 16-bit activations, so it is not for the CPU");
  }

  float *allocateFloats(int64_t count) {
    return reinterpret_cast<float *>(allocate(count * sizeOf(DType::F32)));
  }

  /// Memory that will all be used comes from slabs of huge pages.
  std::byte *carve(int64_t bytes) {
    bytes = roundUp(bytes, 64);
    if (bytes > slab.size()) {
      HostPages &pages = blocks.emplace_back(std::max(bytes, kSlabBytes));
      pages.preferHugePages();
      slab = {pages.data(), pages.data() + std::max(bytes, kSlabBytes)};
    }
    return std::exchange(slab.next, slab.next + bytes);
  }

  struct Slab {
    std::byte *next = nullptr, *end = nullptr;

    int64_t size() const { return end - next; }
  };

  Team &team;
  ThreadPool pool;
  cpu::Context context{pool};
  std::list<HostPages> blocks;
  Slab slab;
};

} // namespace

std::unique_ptr<Device> createCpuDevice(Team &team, const DeviceOptions &options) {
  return std::make_unique<CpuDevice>(team, options);
}

} // namespace kerf::runtime
