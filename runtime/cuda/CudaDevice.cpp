#include "cuda/CudaDevice.h"

#include "cuda/Linears.h"
#include "cuda/Link.h"
#include "cuda/Staging.h"

#include <nvtx3/nvToolsExt.h>

#include <cstring>

namespace kerf::runtime::cuda {
namespace {

cudaDeviceProp select(int gpu) {
  cudaDeviceProp properties{};
  check(cudaSetDevice(gpu), "cudaSetDevice");
  check(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
  if (properties.major < 8)
    fail(ErrorCode::Unavailable, "GPU ", gpu, " (", properties.name, ") has compute capability ",
         properties.major, ".", properties.minor, ", and Kerf needs 8.0 or more");
  return properties;
}

/// The compiler gives a CUDA program one element type, but for the logits.
bool hasOneType(const Kernel &kernel) {
  if (const auto *embed = std::get_if<Embed>(&kernel))
    return embed->table.type == embed->out.type;
  if (const auto *linear = std::get_if<Linear>(&kernel))
    return linear->weight.type == linear->in.type;
  if (const auto *experts = std::get_if<Experts>(&kernel))
    return experts->weight.type == experts->in.type;
  if (const auto *selection = std::get_if<SelectKeys>(&kernel))
    return selection->cacheType == selection->key.type;
  const auto *attention = std::get_if<Attention>(&kernel);
  return !attention || attention->cacheType == attention->out.type;
}

class CudaDevice final : public Device {
public:
  CudaDevice(ProcessGroup &group, Placement placement, double startSeconds)
      : group(group), placement(placement), startSeconds(startSeconds),
        properties(select(placement.gpu)),
        context{stream.get(), properties.multiProcessorCount, kernelsAwaitPredecessors()} {}

  std::string describe() const override {
    return cat("GPU ", placement.gpu, " (", properties.name, ")");
  }

  std::string makeReproducible() override {
    context.isReproducible = true;
    return cat("compute capability ", properties.major, ".", properties.minor);
  }

  MemoryInfo memory() const override {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return {static_cast<int64_t>(free), placement.sharers};
  }

  std::byte *allocate(int64_t bytes) override {
    return allocations.emplace_back(allocateOnGpu(bytes)).get();
  }

  void release(std::byte *memory) override {
    std::erase_if(allocations, [&](const DeviceMemory &own) { return own.get() == memory; });
  }

  Matrix loadMatrix(Matrix matrix, const RowReader &read) override {
    matrix.data = loadRows(matrix, read);
    return matrix;
  }

  int64_t bytesOf(const Matrix &matrix) const override {
    return matrix.count * paddedRows(matrix) * rowBytesOf(matrix);
  }

  void upload(std::byte *to, const void *from, int64_t bytes) override {
    if (links)
      links->begin();
    for (int64_t start = 0; start < bytes; start += Staging::kHalfBytes) {
      int64_t size = std::min(bytes - start, Staging::kHalfBytes);
      std::byte *pinned = staging.take(size);
      std::memcpy(pinned, static_cast<const std::byte *>(from) + start, size);
      copy(to + start, pinned, size, cudaMemcpyHostToDevice);
    }
  }

  void download(void *to, const std::byte *from, int64_t bytes) override {
    if (bytes == 0)
      wait();
    for (int64_t start = 0; start < bytes; start += Staging::kHalfBytes) {
      int64_t size = std::min(bytes - start, Staging::kHalfBytes);
      std::byte *pinned = staging.take(size);
      copy(pinned, from + start, size, cudaMemcpyDeviceToHost);
      wait();
      std::memcpy(static_cast<std::byte *>(to) + start, pinned, size);
    }
  }

  void prepare(const Kernel &kernel, const StepLimits &limits) override {
    if (!hasOneType(kernel))
      fail(ErrorCode::InvalidFile, "the program mixes element types, so it is not for CUDA");
    int64_t bytes = 0;
    if (const auto *attention = std::get_if<Attention>(&kernel)) {
      if (attention->linears)
        fail(ErrorCode::InvalidFile, "the program's latent attention was lowered for the CPU");
      bytes = prepareAttention(*attention, limits, context);
    } else if (const auto *selection = std::get_if<SelectKeys>(&kernel)) {
      bytes = scratchFor(*selection, limits, context);
    } else if (const auto *recurrence = std::get_if<Recurrence>(&kernel)) {
      checkRecurrence(*recurrence);
    } else if (const auto *experts = std::get_if<Experts>(&kernel)) {
      bytes = scratchFor(*experts, limits.rows);
    } else if (const auto *sample = std::get_if<Sample>(&kernel)) {
      bytes = scratchFor(*sample, limits.requests);
    } else if (const auto *linear = std::get_if<Linear>(&kernel)) {
      bytes = linears.prepare(*linear, linear->out.outputs ? limits.outputs : limits.rows);
    }
    if (bytes > scratchBytes) {
      context.scratch = reinterpret_cast<float *>(allocate(bytes));
      scratchBytes = bytes;
    }
  }

  void tune() override {
    std::optional<int64_t> own;
    std::string choices;
    together(group, [&] {
      NamedRange range(*this, kStartUpRange);
      own = linears.measureFewRows();
      choices = linears.timeAlgorithms();
    });
    linears.setAlgorithms(group.exchange(choices));
    // The two ways round differently, and what is replicated must have the same bits on all ranks.
    if (int64_t rows = std::ranges::min(exchangeNumbers(group, own.value_or(INT64_MAX)));
        rows != INT64_MAX)
      linears.setFewRows(rows);
  }

  void expect(const Matrix &weight) override { linears.expect(weight); }

  void enterRange(const char *name) override { nvtxRangePushA(name); }
  void leaveRange() override { nvtxRangePop(); }

  void launch(const Kernel &kernel, const StepView &step) override {
    std::visit([&](const auto &any) { run(any, step); }, kernel);
  }

  void launch(const TensorKernel &kernel) override { cuda::launch(kernel, context); }

  Communicator &connect(ProcessGroup &ranks, bool relays) override {
    together(ranks, [&] {
      wait(); // The weights' last copies do not count against any limit.
      if (!links)
        links = placement.usesCopies ? createCopyLinks(context, placement.gpu)
                                     : createNcclLinks(group, context, placement.gpu, startSeconds);
    });
    Communicator &link = links->connect(ranks);
    NamedRange range(*this, kStartUpRange);
    checkLink(ranks, link, relays);
    return link;
  }

  int64_t detach(const std::function<void()> &issue) override { return links->detach(issue); }
  void join(int64_t ticket) override { links->join(ticket); }

  std::function<void()> capture(const std::function<void()> &work) override {
    if (placement.usesCopies)
      return {};
    // NCCL may connect on first use, and that waits for the other ranks even in a capture.
    if (links)
      links->begin();
    // Thread-local, since the other ranks' threads may be making calls that a capture forbids.
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    cudaError_t status = cudaStreamEndCapture(stream.get(), &captured);
    Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
    if (error)
      std::rethrow_exception(error);
    check(status, "cudaStreamEndCapture");
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiate(&graph, captured, 0), "cudaGraphInstantiate");
    std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>> kept(graph, cudaGraphExecDestroy);
    check(cudaGraphUpload(graph, stream.get()), "cudaGraphUpload");
    wait(); // Each capture has the time limit to itself.
    return [this, kept] { check(cudaGraphLaunch(kept.get(), stream.get()), "cudaGraphLaunch"); };
  }

private:
  template <typename AnyKernel>
  void run(const AnyKernel &kernel, const StepView &step) {
    cuda::launch(kernel, step, context);
  }

  void run(const Linear &kernel, const StepView &step) { linears.launch(kernel, step); }

  std::byte *loadRows(const Matrix &matrix, const RowReader &read) {
    int64_t rowBytes = rowBytesOf(matrix), padded = paddedRows(matrix);
    std::byte *data = allocate(bytesOf(matrix));
    if (rowBytes > Staging::kHalfBytes)
      fail(ErrorCode::InvalidArgument, "a weight with ", matrix.columns,
           " columns is too wide for CUDA");
    for (int64_t at = 0, count = 0; at < matrix.count * padded && rowBytes > 0; at += count) {
      int64_t first = at % padded;
      count = std::min(Staging::kHalfBytes / rowBytes, padded - first);
      int64_t real = std::clamp<int64_t>(matrix.rows - first, 0, count);
      std::byte *pinned = staging.take(count * rowBytes);
      read(at / padded * matrix.rows + first, real, pinned, strideOf(matrix));
      std::memset(pinned + real * rowBytes, 0, (count - real) * rowBytes);
      copy(data + at * rowBytes, pinned, count * rowBytes, cudaMemcpyHostToDevice);
    }
    return data;
  }

  void copy(void *to, const void *from, int64_t bytes, cudaMemcpyKind kind) {
    check(cudaMemcpyAsync(to, from, bytes, kind, stream.get()), "cudaMemcpyAsync");
  }

  void wait() {
    Waiting waiting(group);
    cudaError_t status = cudaStreamSynchronize(stream.get());
    staging.reset();
    if (links)
      links->end(status == cudaSuccess);
    check(status, "a kernel or copy");
  }

  /// Broken peer access shows as a hang or as wrong numbers, so both are tried on known values:
  /// in a small message and a large one, which NCCL sends by different means.
  void checkLink(ProcessGroup &subgroup, Communicator &link, bool relays) {
    constexpr int64_t kCount = 1 << 18, kBytes = kCount * sizeOf(DType::F32);
    const char *advice = ". Peer access or shared memory may be broken: try NCCL_P2P_DISABLE=1, "
                         "turn off PCIe ACS or the IOMMU, or give a container more /dev/shm";
    std::vector<float> values(kCount);
    std::byte *in = nullptr;
    together(subgroup, [&] { in = allocate(2 * kBytes); });
    for (int64_t count : {int64_t{256}, kCount}) {
      for (int64_t i = 0; i < count; ++i)
        values[i] = static_cast<float>(subgroup.rank + i % 251);
      together(subgroup, [&] {
        try {
          upload(in, values.data(), kBytes);
          link.allReduce(in, in + kBytes, count, DType::F32);
          // The sum goes down the line too, since NCCL connects a pair at its first message.
          if (relays && subgroup.rank > 0)
            link.receive(in + kBytes, count, DType::F32);
          if (relays && subgroup.rank + 1 < subgroup.size)
            link.send(in + kBytes, count, DType::F32);
          download(values.data(), in + kBytes, count * sizeOf(DType::F32));
        } catch (const Error &error) {
          fail(error.code, "the all-reduce that checks the GPUs failed: ", error.what(), advice);
        }
        for (int64_t i = 0, ranks = subgroup.size; i < count; ++i)
          if (int64_t sum = ranks * (ranks - 1) / 2 + ranks * (i % 251);
              values[i] != static_cast<float>(sum))
            fail(ErrorCode::RankFailure, "the all-reduce that checks the GPUs gave ", values[i],
                 " for ", sum, advice);
      });
    }
  }

  ProcessGroup &group;
  Placement placement;
  double startSeconds;
  cudaDeviceProp properties;
  Stream stream = createStream();
  Context context;
  Staging staging{stream.get()};
  Linears linears{context};
  std::vector<DeviceMemory> allocations;
  int64_t scratchBytes = 0;
  // It is destroyed first, since freeing memory waits for NCCL's kernels.
  std::unique_ptr<Links> links;
};

} // namespace

std::unique_ptr<Device> createCudaDevice(ProcessGroup &group, Placement placement,
                                         double startSeconds) {
  return std::make_unique<CudaDevice>(group, placement, startSeconds);
}

} // namespace kerf::runtime::cuda
