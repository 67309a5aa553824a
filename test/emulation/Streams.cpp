// Streams, events and graphs. Queued work forms a graph of dependencies, and a piece runs only when
// a host waits for something that depends on it: so a missing event gives a wrong answer every
// time.
#include "Emulation.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

struct emulation::Task {
  std::function<void()> work;
  std::vector<std::shared_ptr<Task>> after;
  int device = 0;
  bool started = false, done = false;
};

namespace {

using emulation::Task;
using Tasks = std::vector<std::shared_ptr<Task>>;
using Tokens = std::vector<std::shared_ptr<void>>;

struct Capture {
  int64_t number = 0;
  Tokens tokens;
  /// In the order of capture, which respects their dependencies.
  Tasks tasks;
  std::set<cudaStream_t> streams;
  bool open = true;
};

/// A place in a stream: what has to finish before it is reached.
struct Place {
  Tasks frontier;
  std::shared_ptr<Capture> capture;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
struct CUstream_st {
  int device;
  Place end;
  Tasks beforeCapture;
};

struct CUevent_st {
  int device;
  Place place;
};

struct CUgraph_st {
  Tasks tasks;
  Tokens tokens;
};

struct CUgraphExec_st {
  Tasks tasks;
  Tokens tokens;
};
// NOLINTEND(readability-identifier-naming)

namespace emulation {
namespace {

std::set<cudaStream_t> liveStreams;
std::map<int, std::string> deviceFaults;
thread_local bool capturing = false;

void run(Tasks pending) {
  while (!pending.empty()) {
    std::shared_ptr<Task> task = pending.back();
    std::erase_if(task->after, [](const auto &earlier) { return earlier->done; });
    if (!task->after.empty()) {
      pending.push_back(task->after.back());
      continue;
    }
    if (task->started && !task->done) { // A collective, on another thread.
      globalLock().unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(30));
      globalLock().lock();
      continue;
    }
    pending.pop_back();
    task->started = true;
    std::function<void()> work = std::move(task->work);
    task->work = nullptr;
    try {
      if (work && !deviceFaults.contains(task->device))
        work();
    } catch (const Fault &fault) {
      deviceFaults.emplace(task->device, fault.what());
    }
    task->done = true;
  }
}

cudaError_t await(const Place &place, int device) {
  std::scoped_lock lock(globalLock());
  ++counters.waits;
  if (place.capture || capturing)
    return refuse(cudaErrorStreamCaptureUnsupported, "a wait during a capture");
  run(place.frontier);
  auto fault = deviceFaults.find(device);
  return fault == deviceFaults.end() ? cudaSuccess : refuse(cudaErrorIllegalAddress, fault->second);
}

void joinCapture(cudaStream_t stream, const std::shared_ptr<Capture> &capture) {
  stream->beforeCapture = std::move(stream->end.frontier);
  stream->end = {{}, capture};
  capture->streams.insert(stream);
}

size_t countAncestors(Tasks pending) {
  std::set<Task *> seen;
  while (!pending.empty()) {
    std::shared_ptr<Task> task = pending.back();
    pending.pop_back();
    if (seen.insert(task.get()).second)
      pending.insert(pending.end(), task->after.begin(), task->after.end());
  }
  return seen.size();
}

/// Last first, so that freeing a long chain does not recurse.
void release(Tasks &tasks) {
  while (!tasks.empty())
    tasks.pop_back();
}

template <typename Handle>
cudaError_t destroy(Handle *handle) {
  std::scoped_lock lock(globalLock());
  if constexpr (requires { handle->tasks; })
    release(handle->tasks);
  delete handle;
  return cudaSuccess;
}

} // namespace

bool isCapturing() { return capturing; }

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  if (!stream || stream->device != currentDevice())
    return refuse(cudaErrorInvalidResourceHandle, "the stream is not of the current device");
  auto task = std::make_shared<Task>(
      Task{std::move(work), std::move(stream->end.frontier), stream->device});
  stream->end.frontier = {task};
  if (stream->end.capture)
    stream->end.capture->tasks.push_back(task);
  return cudaSuccess;
}

std::shared_ptr<Task> lastQueued(cudaStream_t stream) { return stream->end.frontier.back(); }

bool isDone(const Task &task) { return task.done; }

void finish(const std::shared_ptr<Task> &task) { run({task}); }

int64_t captureOf(cudaStream_t stream) {
  return stream->end.capture ? stream->end.capture->number : 0;
}

void keepWithGraphs(cudaStream_t stream, std::shared_ptr<void> token) {
  stream->end.capture->tokens.push_back(std::move(token));
}

void drainDevice() {
  Tasks all;
  for (cudaStream_t stream : liveStreams)
    if (stream->device == currentDevice() && !stream->end.capture)
      all.insert(all.end(), stream->end.frontier.begin(), stream->end.frontier.end());
  run(all);
}

} // namespace emulation

using namespace emulation;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  std::scoped_lock lock(globalLock());
  *stream = *liveStreams.insert(new CUstream_st{currentDevice(), {}, {}}).first;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  liveStreams.erase(stream);
  int device = stream->device;
  delete stream;
  // A test that planted a fault leaves a working device to the next one.
  if (std::ranges::none_of(liveStreams, [&](cudaStream_t live) { return live->device == device; }))
    deviceFaults.erase(device);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return await(stream->end, stream->device);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  std::scoped_lock lock(globalLock());
  const Place &place = event->place;
  if (place.capture && place.capture->open && !stream->end.capture)
    joinCapture(stream, place.capture);
  if (place.capture != stream->end.capture)
    return refuse(cudaErrorStreamCaptureIsolation, "a dependency across the edge of a capture");
  for (const auto &task : place.frontier)
    if (!task->done && std::ranges::count(stream->end.frontier, task) == 0)
      stream->end.frontier.push_back(task);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  *event = new CUevent_st{currentDevice(), {}};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  if (event->device != stream->device)
    return refuse(cudaErrorInvalidResourceHandle, "the event and the stream are of two devices");
  event->place = stream->end;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await(event->place, event->device); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::scoped_lock lock(globalLock());
  if (stream->end.capture)
    return refuse(cudaErrorStreamCaptureUnsupported, "the stream is already capturing");
  static int64_t captures = 0;
  joinCapture(stream, std::make_shared<Capture>(Capture{++captures}));
  capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  std::scoped_lock lock(globalLock());
  std::shared_ptr<Capture> capture = stream->end.capture;
  if (!capture)
    return refuse(cudaErrorInvalidValue, "the stream is not capturing");
  bool joined = countAncestors(stream->end.frontier) == capture->tasks.size();
  for (cudaStream_t member : capture->streams)
    member->end = {std::move(member->beforeCapture), nullptr};
  capturing = capture->open = false;
  Tokens tokens = std::move(capture->tokens);
  *graph = joined ? new CUgraph_st{std::move(capture->tasks), std::move(tokens)} : nullptr;
  return joined ? cudaSuccess
                : refuse(cudaErrorStreamCaptureUnjoined, "a stream did not rejoin its capture");
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long) {
  std::scoped_lock lock(globalLock());
  ++counters.allocations;
  *runnable = new CUgraphExec_st{graph->tasks, graph->tokens};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return destroy(runnable); }

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  std::scoped_lock lock(globalLock());
  ++counters.graphLaunches;
  std::map<Task *, std::shared_ptr<Task>> copies;
  Tasks all;
  for (const auto &task : runnable->tasks) {
    Tasks after = stream->end.frontier;
    for (const auto &earlier : task->after)
      after.push_back(copies.at(earlier.get()));
    all.push_back(copies[task.get()] =
                      std::make_shared<Task>(Task{task->work, std::move(after), task->device}));
  }
  stream->end.frontier.insert(stream->end.frontier.end(), all.begin(), all.end());
  return cudaSuccess;
}
