#include "graph/GraphEngine.h"

#include "support/Numbers.h"

#include <cstring>

namespace kerf::runtime {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);

void checkInput(const HostTensor &input, const TensorSpec &spec) {
  auto fits = [](int64_t size, int64_t stated) {
    return stated < 0 ? size <= INT32_MAX : size == stated;
  };
  if (isFloat(input.type) != isFloat(spec.type) ||
      !std::ranges::equal(input.shape, spec.shape, fits))
    fail(ErrorCode::InvalidArgument, "input '", spec.name, "' is ", nameOf(input.type), " ",
         formatShape(input.shape), ", but the graph takes ", nameOf(spec.type), " ",
         formatShape(spec.shape));
}

/// A word that says that there are inputs, then for each its sizes and its bytes.
std::vector<int32_t> pack(const std::vector<HostTensor> &inputs) {
  std::vector<int32_t> words{1};
  for (const HostTensor &input : inputs) {
    words.insert(words.end(), input.shape.begin(), input.shape.end());
    size_t start = words.size();
    words.resize(start + ceilDiv(std::ssize(input.bytes), kWordBytes));
    std::ranges::copy(input.bytes, reinterpret_cast<std::byte *>(words.data() + start));
  }
  if (words.size() > INT32_MAX)
    fail(ErrorCode::InvalidArgument,
         "the inputs have more than 8 GiB; run them in smaller batches");
  return words;
}

std::vector<HostTensor> unpack(const std::vector<int32_t> &words,
                               const std::vector<TensorSpec> &specs) {
  std::vector<HostTensor> inputs;
  const int32_t *next = words.data() + 1;
  for (const TensorSpec &spec : specs) {
    Shape shape(next, next + spec.shape.size());
    const auto *bytes = reinterpret_cast<const std::byte *>(next + shape.size());
    int64_t size = countElements(shape) * sizeOf(spec.type);
    inputs.push_back({spec.type, shape, {bytes, bytes + size}});
    next += std::ssize(shape) + ceilDiv(size, kWordBytes);
  }
  return inputs;
}

} // namespace

GraphEngine::GraphEngine(const EngineOptions &options)
    : local(options, ModelKind::Graph), ranks(local.processGroups.size()), errors(ranks.size()) {
  if (options.trace)
    fail(ErrorCode::InvalidArgument, "only a language model can be traced");
  try {
    for (size_t index = 0; index < ranks.size(); ++index)
      threads.emplace_back(&GraphEngine::work, this, index);
    onEachRank([&](size_t index) {
      ranks[index] = std::make_unique<GraphRank>(*local.model, options, *local.processGroups[index],
                                                 local.threadsOf(index));
      if (index == 0)
        device = ranks[index]->device->describe();
    });
  } catch (...) {
    stop();
    throw;
  }
}

GraphEngine::~GraphEngine() {
  // Other processes wait for the next inputs.
  if (rank() == 0 && !failure && !local.processGroups[0]->sharesMemory) {
    try {
      onEachRank([&](size_t index) { takePart(index, {}); });
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): they have ended already.
    }
  }
  stop();
}

void GraphEngine::stop() {
  {
    std::scoped_lock lock(mutex);
    job = nullptr;
    ++jobsStarted;
  }
  changed.notify_all();
  for (std::thread &thread : threads)
    thread.join();
}

void GraphEngine::work(size_t index) {
  std::unique_lock lock(mutex);
  for (int64_t done = 0;; ++done) {
    changed.wait(lock, [&] { return jobsStarted > done; });
    if (!job)
      break;
    lock.unlock();
    try {
      (*job)(index);
    } catch (...) {
      errors[index] = std::current_exception();
    }
    lock.lock();
    if (--busy == 0)
      changed.notify_all();
  }
  lock.unlock();
  ranks[index].reset();
}

void GraphEngine::onEachRank(const std::function<void(size_t)> &next) {
  std::unique_lock lock(mutex);
  std::ranges::fill(errors, nullptr);
  job = &next;
  busy = ranks.size();
  ++jobsStarted;
  changed.notify_all();
  changed.wait(lock, [&] { return busy == 0; });
  for (const std::exception_ptr &error : errors)
    if (error)
      std::rethrow_exception(error);
}

std::optional<std::vector<HostTensor>> GraphEngine::takePart(size_t index,
                                                             std::vector<int32_t> words) {
  ProcessGroup &group = *local.processGroups[index];
  try {
    group.state->timeout = 0;
    group.broadcast(words);
    group.state->timeout = local.timeoutSeconds;
    if (words.empty())
      return std::nullopt;
    return ranks[index]->run(unpack(words, manifest().inputs));
  } catch (const InputRefused &) {
    if (group.rank == 0)
      throw;
    return std::vector<HostTensor>();
  } catch (const std::exception &) {
    Error error = abandon(group);
    std::scoped_lock lock(mutex);
    failure = failure.value_or(error);
    throw Error(*failure);
  }
}

std::vector<HostTensor> GraphEngine::run(std::vector<HostTensor> inputs) {
  const std::vector<TensorSpec> &specs = manifest().inputs;
  if (rank() != 0)
    fail(ErrorCode::InvalidArgument, "only rank 0 takes inputs, and this is rank ", rank());
  if (inputs.size() != specs.size())
    fail(ErrorCode::InvalidArgument, "the graph takes ", specs.size(), " input(s), not ",
         inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    checkInput(inputs[index], specs[index]);
    inputs[index] = inputs[index].convertedTo(specs[index].type);
  }
  std::vector<int32_t> words = pack(inputs);
  std::vector<HostTensor> outputs;
  std::scoped_lock lock(running);
  if (failure)
    throw Error(*failure);
  onEachRank([&](size_t index) {
    if (index == 0)
      outputs = takePart(index, std::move(words)).value();
    else
      takePart(index, {});
  });
  for (size_t index = 0; index < outputs.size(); ++index) {
    ScalarType type = manifest().outputs[index].type;
    expectIntact(isFloat(type) == isFloat(outputs[index].type));
    outputs[index] = outputs[index].convertedTo(type);
  }
  return outputs;
}

void GraphEngine::serve() {
  if (rank() == 0)
    fail(ErrorCode::InvalidArgument, "rank 0 runs the graph; only the other processes serve");
  std::scoped_lock lock(running);
  onEachRank([&](size_t index) {
    while (takePart(index, {})) {
    }
  });
}

} // namespace kerf::runtime
