#include "serve/Engine.h"

#include "serve/Checks.h"

#include <utility>

namespace kerf::runtime {
namespace {

constexpr int32_t kDefaultRequests = 1 << 16;

} // namespace

Engine::Engine(EngineOptions given)
    : options(std::move(given)), local(options, ModelKind::LanguageModel),
      facts{local.processGroups[0]->rank, local.processGroups[0]->size, local.threads} {
  facts.replicas = local.model->bundle.manifest().mesh[MeshAxis::Dp];
  facts.maxRequests = options.maxRequests ? options.maxRequests : kDefaultRequests;
  try {
    for (size_t index = 0; index < local.processGroups.size(); ++index)
      threads.emplace_back(&Engine::runRank, this, std::ref(*local.processGroups[index]),
                           local.threadsOf(index));
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return readyRanks == local.processGroups.size() || failure; });
    if (failure)
      throw Error(*failure);
  } catch (const std::system_error &error) {
    Error cause(ErrorCode::OutOfMemory, cat("cannot start a thread for each rank: ", error.what()));
    local.processGroups[0]->abandon(cause);
    stop();
    throw Error(cause);
  } catch (const Error &) {
    stop();
    throw;
  }
}

Engine::~Engine() { stop(); }

void Engine::stop() {
  {
    std::scoped_lock lock(mutex);
    stopping = true;
  }
  changed.notify_all();
  for (std::thread &thread : threads)
    thread.join();
}

void Engine::runRank(ProcessGroup &group, int threadCount) {
  std::unique_ptr<Rank> rank;
  try {
    // It loads first, since the model's cache takes the memory that is left.
    together(group, [&] {
      if (group.rank == 0 && !options.draftBundle.empty())
        draftModel = std::make_unique<DraftModel>(
            options, static_cast<int32_t>(local.model->bundle.manifest().vocabSize));
    });
    rank = std::make_unique<Rank>(local, options, group, threadCount);
    {
      std::scoped_lock lock(mutex);
      if (group.rank == facts.rank) {
        facts.device = rank->device->describe();
        facts.limits = rank->limits;
      }
      ++readyRanks;
    }
    changed.notify_all();
    if (group.rank == 0)
      lead(group, *rank);
    else
      rank->follow();
  } catch (const std::exception &) {
    // An error in loading is known to all ranks already.
    Error error = rank ? abandon(group) : currentError();
    std::scoped_lock lock(mutex);
    failure = failure.value_or(error);
    for (const std::shared_ptr<Request> &request : std::exchange(arrived, {}))
      request->finish(Finish::Failed, failure);
  }
  rank.reset();
  std::scoped_lock lock(mutex);
  ++endedRanks;
  changed.notify_all();
}

/// Unless it `hasWork`, it waits for some. False if the engine is stopping.
bool Engine::takeRequests(ProcessGroup &group, Replicas &replicas, bool hasWork) {
  using namespace std::chrono_literals;
  constexpr auto kCheckEvery = 200ms, kMaskTime = 2ms;
  std::unique_lock lock(mutex);
  latest = replicas.statistics();
  auto hasNews = [&] { return stopping || !arrived.empty() || desk->hasNews; };
  // Without a moment for its mask, a constrained request would miss every other step.
  if (replicas.expectsMask())
    changed.wait_for(lock, kMaskTime, [&] { return !replicas.expectsMask(); });
  if (!hasWork && !hasNews()) {
    lock.unlock();
    replicas.rest();
    lock.lock();
    while (!changed.wait_for(lock, kCheckEvery, hasNews))
      group.checkAbandoned();
  }
  desk->hasNews = false;
  if (!arrived.empty()) {
    replicas.add(std::exchange(arrived, {}));
    latest = replicas.statistics();
  }
  return !stopping;
}

void Engine::lead(ProcessGroup &group, Rank &rank) {
  Replicas replicas(rank, group, /*usesOne=*/options.trace.has_value(), draftModel.get());
  try {
    for (bool hasWork = false; takeRequests(group, replicas, hasWork);)
      hasWork = replicas.advance();
    replicas.finishAll(std::nullopt);
    replicas.stop();
  } catch (const std::exception &) {
    replicas.finishAll(abandon(group));
    throw;
  }
}

Statistics Engine::statistics() {
  std::scoped_lock lock(mutex);
  if (failure)
    throw Error(*failure);
  Statistics now = latest;
  now.waitingRequests += std::ssize(arrived);
  return now;
}

std::vector<std::shared_ptr<Request>> Engine::submit(std::vector<RequestOptions> batch) {
  if (facts.rank != 0)
    fail(ErrorCode::InvalidArgument, "only rank 0 takes requests, and this is rank ", facts.rank);
  if (std::ssize(batch) > facts.maxRequests)
    fail(ErrorCode::InvalidArgument, batch.size(), " requests came at once, and max_requests is ",
         facts.maxRequests);
  std::vector<std::shared_ptr<Request>> requests;
  for (RequestOptions &request : batch) {
    try {
      requests.push_back(makeRequest(std::move(request), facts.limits));
    } catch (const Error &error) {
      fail(error.code, batch.size() > 1 ? cat("request ", requests.size(), ": ") : "",
           error.what());
    }
  }
  std::scoped_lock lock(mutex);
  if (failure)
    throw Error(*failure);
  if (desk->open + std::ssize(requests) > facts.maxRequests)
    fail(ErrorCode::QueueFull, "the queue is full: ", desk->open.load(), " request(s) are open, ",
         requests.size(), " more came, and max_requests is ", facts.maxRequests);
  desk->open += std::ssize(requests);
  for (const std::shared_ptr<Request> &request : requests)
    request->desk = desk;
  arrived.insert(arrived.end(), requests.begin(), requests.end());
  changed.notify_all();
  return requests;
}

void Engine::serve() {
  if (facts.rank == 0)
    fail(ErrorCode::InvalidArgument, "rank 0 submits requests; only the other processes serve");
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return endedRanks == local.processGroups.size(); });
  if (failure)
    throw Error(*failure);
}

} // namespace kerf::runtime
