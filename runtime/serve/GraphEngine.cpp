#include "serve/GraphEngine.h"

#include "support/Numbers.h"

#include <cstring>

namespace kerf::runtime {
namespace {

/// The first word of a message. That of a refusal goes on with its text, a character to a word.
enum Message : int32_t { kStop, kIdle, kTensors, kRefusal }; // NOLINT(performance-enum-size)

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

ProcessGroup::Words messageOf(const Tensors &tensors) {
  ProcessGroup::Words words{kTensors};
  appendTensors(tensors, words);
  if (words.size() > INT32_MAX)
    throw InputRefused("the outputs have more than 8 GiB; run them in smaller batches");
  return words;
}

Sizes::Given sizesOf(const Tensors &inputs) {
  Sizes::Given given;
  for (const HostTensor &input : inputs)
    given.inputs.push_back(input.shape);
  return given;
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
        device = ranks[index]->describeDevice();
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
      onEachRank([&](size_t) {
        ProcessGroup::Words last{kStop};
        local.processGroups[0]->broadcast(last);
      });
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

template <typename Work>
auto GraphEngine::orAbandon(size_t index, const Work &work) {
  try {
    return work(*local.processGroups[index]);
  } catch (const InputRefused &) {
    throw;
  } catch (const std::exception &) {
    Error error = abandon(*local.processGroups[index]);
    std::scoped_lock lock(mutex);
    failure = failure.value_or(error);
    throw Error(*failure);
  }
}

bool GraphEngine::follow(size_t index) {
  return orAbandon(index, [&](ProcessGroup &group) {
    ProcessGroup::Words words;
    group.state->timeout = 0;
    group.take(0, words);
    group.state->timeout = local.timeoutSeconds;
    if (words[0] != kTensors)
      return words[0] != kStop;
    try {
      words =
          messageOf(ranks[index]->run(readTensors(std::span(words).subspan(1), manifest().inputs)));
    } catch (const InputRefused &refusal) {
      std::string_view text = refusal.what();
      words = {kRefusal};
      words.insert(words.end(), text.begin(), text.end());
    }
    if (manifest().mesh.indexOf(group.rank, MeshAxis::Tp) == 0) {
      group.post(0, words);
      group.flush();
    }
    return true;
  });
}

Tensors GraphEngine::lead(const std::vector<Tensors> &shares) {
  int each = manifest().mesh[MeshAxis::Tp];
  std::vector<ProcessGroup::Words> messages(manifest().mesh[MeshAxis::Dp], {kIdle});
  return orAbandon(0, [&](ProcessGroup &group) {
    for (size_t replica = each > 1 ? 0 : 1; replica < shares.size(); ++replica)
      messages[replica] = messageOf(shares[replica]);
    group.state->timeout = local.timeoutSeconds;
    for (int peer = 1; peer < group.size; ++peer)
      group.post(peer, messages[peer / each]);
    group.flush();
    std::vector<Tensors> outputs;
    std::optional<std::string> refusal;
    try {
      outputs.push_back(ranks[0]->run(shares[0]));
    } catch (const InputRefused &own) {
      refusal = own.what();
    }
    for (int replica = 1; replica < std::ssize(shares); ++replica) {
      ProcessGroup::Words &words = messages[replica];
      group.take(replica * each, words);
      if (words[0] == kTensors)
        outputs.push_back(readTensors(std::span(words).subspan(1), manifest().outputs));
      else
        refusal = refusal.value_or(std::string(words.begin() + 1, words.end()));
    }
    if (refusal)
      throw InputRefused(*refusal);
    return joinBatch(std::move(outputs), manifest().outputs);
  });
}

/// A graph may refuse the sizes of a share that it takes for the whole, so fewer are tried then.
std::vector<Tensors> GraphEngine::shareOut(Tensors inputs) const {
  const std::vector<TensorSpec> &specs = manifest().inputs;
  Sizes whole(ranks[0]->program(), sizesOf(inputs));
  int64_t batch = batchOf(inputs, specs).value_or(0);
  for (int64_t count = std::min<int64_t>(batch, manifest().mesh[MeshAxis::Dp]); count > 1;
       --count) {
    try {
      std::vector<Tensors> shares;
      for (int64_t index = 0; index < count; ++index) {
        shares.push_back(
            rowsOfBatch(inputs, specs, batch * index / count, batch * (index + 1) / count));
        Sizes own(ranks[0]->program(), sizesOf(shares.back()));
      }
      return shares;
    } catch (const InputRefused &) {
      continue;
    }
  }
  std::vector<Tensors> one;
  one.push_back(std::move(inputs));
  return one;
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
  int64_t bytes = 0;
  for (const HostTensor &input : inputs)
    bytes += std::ssize(input.bytes) + std::ssize(input.shape) * 8 + 4;
  if (bytes / 4 >= INT32_MAX)
    fail(ErrorCode::InvalidArgument,
         "the inputs have more than 8 GiB; run them in smaller batches");
  std::vector<Tensors> shares = shareOut(std::move(inputs));
  Tensors outputs;
  std::scoped_lock lock(running);
  if (failure)
    throw Error(*failure);
  onEachRank([&](size_t index) {
    if (index == 0)
      outputs = lead(shares);
    else
      follow(index);
  });
  return outputs;
}

void GraphEngine::serve() {
  if (rank() == 0)
    fail(ErrorCode::InvalidArgument, "rank 0 runs the graph; only the other processes serve");
  std::scoped_lock lock(running);
  onEachRank([&](size_t index) {
    while (follow(index)) {
    }
  });
}

} // namespace kerf::runtime
