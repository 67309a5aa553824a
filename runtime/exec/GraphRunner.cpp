#include "exec/GraphRunner.h"

namespace kerf::runtime {
namespace {

constexpr size_t kMostBindings = 64;

ScalarType typeIn(const Port &port, bool isOfFloats) {
  return isOfFloats ? static_cast<ScalarType>(port.buffer.type) : ScalarType::I64;
}

void requireRoom(const Port &port, const Shape &shape, ScalarType type) {
  const View &buffer = port.buffer;
  requireIntact(countElements(shape) <=
                    buffer.count * buffer.stride * sizeOf(buffer.type) / sizeOf(type),
                "an input or an output does not fit its buffer");
}

} // namespace

GraphRunner::GraphRunner(const fb::Program &program, const Surroundings &where,
                         ProcessGroup &replica, Executor &executor)
    : program(program), where(where), replica(replica), executor(executor),
      step({}, where.mesh, where.rank, {}, where.device) {}

void GraphRunner::refuseTogether(const std::function<void()> &work) {
  try {
    together(replica, work);
  } catch (const Error &error) {
    if (error.code == ErrorCode::InvalidArgument)
      throw InputRefused(error.what());
    throw;
  }
}

void GraphRunner::reserve(int64_t bytes) {
  Device &device = where.device;
  // With some to spare, so that inputs which grow seldom need a new block.
  int64_t spare = bytes / 4;
  if (bytes > (1 << 26)) {
    MemoryInfo info = device.memory();
    int64_t free = info.free / info.sharers + capacity;
    if (bytes > free)
      throw InputRefused(cat("the activations of these inputs need ", formatBytes(bytes),
                             " of memory, and ", device.describe(), " has ", formatBytes(free),
                             " free; run them in smaller batches"));
    spare = std::min(spare, (free - bytes) / 2);
  }
  device.release(std::exchange(memory, nullptr));
  capacity = -1;
  memory = device.allocate(bytes + spare);
  capacity = bytes + spare;
}

/// All ranks keep the same bindings, so that they capture and replay their collectives together.
GraphRunner::Binding &GraphRunner::bind(const Sizes::Given &given) {
  if (auto known = bindings.find(given); known != bindings.end())
    return known->second;
  std::optional<Sizes> sizes;
  std::optional<Arenas> arenas;
  refuseTogether([&] { arenas.emplace(program, sizes.emplace(program, given)); });
  bool grows = arenas.value().bytes() > capacity;
  if (std::ranges::max(exchangeNumbers(replica, grows)) || bindings.size() == kMostBindings)
    bindings.clear();
  Binding binding;
  refuseTogether([&] {
    if (grows)
      reserve(arenas->bytes());
    arenas->place(memory);
    binding.program = bindProgram(program, where, *arenas, *sizes);
    executor.prepare(binding.program);
  });
  return bindings[given] = std::move(binding);
}

void GraphRunner::issue(Binding &binding) {
  auto work = [&] {
    Executor::Pass pass{&binding.program, &step};
    executor.issue({&pass, 1});
  };
  // The first run loads the kernels, and sizes that come only once are not worth a capture.
  if (++binding.runs == 2)
    binding.replay = where.device.capture(work);
  if (binding.replay)
    binding.replay();
  else
    work();
}

void GraphRunner::upload(const HostTensor &input, const Port &port) {
  HostTensor held = input.convertedTo(typeIn(port, isFloat(input.type)));
  requireRoom(port, held.shape, held.type);
  where.device.upload(port.buffer.data, held.bytes.data(), std::ssize(held.bytes));
}

HostTensor GraphRunner::download(const Port &port, bool isOfFloats) {
  HostTensor host{typeIn(port, isOfFloats), port.shape};
  requireRoom(port, host.shape, host.type);
  host.bytes.resize(countElements(host.shape) * sizeOf(host.type));
  where.device.download(host.bytes.data(), port.buffer.data, std::ssize(host.bytes));
  return host;
}

std::vector<HostTensor> GraphRunner::run(const std::vector<HostTensor> &inputs,
                                         const std::vector<TensorSpec> &specs) {
  Sizes::Given given;
  for (const HostTensor &input : inputs)
    given.inputs.push_back(input.shape);
  // A size that only the device knows ends a run, and the next one starts over with it.
  while (true) {
    Binding &binding = bind(given);
    const BoundProgram &bound = binding.program;
    requireIntact(bound.inputs.size() == inputs.size() &&
                      (bound.measures || bound.outputs.size() == specs.size()),
                  "its inputs and outputs are not those of its manifest");
    for (size_t index = 0; index < inputs.size(); ++index)
      upload(inputs[index], bound.inputs[index]);
    issue(binding);
    where.device.download(nullptr, nullptr, 0);
    refuseTogether([&] { executor.checkFault(bound); });
    if (!bound.measures) {
      std::vector<HostTensor> outputs;
      for (size_t index = 0; index < specs.size() && replica.rank == 0; ++index)
        outputs.push_back(download(bound.outputs[index], isFloat(specs[index].type))
                              .convertedTo(specs[index].type));
      return outputs;
    }
    HostTensor size = download(bound.outputs.front(), /*isOfFloats=*/false);
    requireIntact(
        given.measured.emplace(*bound.measures, *reinterpret_cast<int64_t *>(size.bytes.data()))
            .second,
        "a size is measured twice");
  }
}

} // namespace kerf::runtime
