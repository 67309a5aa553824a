#include "capi/Guard.h"
#include "exec/Calibration.h"
#include "hal/Plugins.h"
#include "serve/Engine.h"

using namespace kerf;
using namespace kerf::runtime;
using namespace kerf::runtime::api;

// NOLINTBEGIN(readability-identifier-naming): the C API's names

struct kerf_engine : Engine {
  using Engine::Engine;
  Owner owner;
};

struct kerf_request {
  std::shared_ptr<Request> request;
  Owner owner;
};

struct kerf_watcher {
  std::shared_ptr<Watcher> watcher = std::make_shared<Watcher>();
  Owner owner;
};

namespace {

constexpr int32_t kMaxThreads = 4096;

TraceOptions convert(const kerf_trace_options &given) {
  require(given.folder && *given.folder, "a trace needs a folder");
  std::vector<const char *> ops = copyArray(given.ops, given.op_count);
  require(std::ranges::count(ops, nullptr) == 0, "an op to trace is NULL");
  return {given.folder,
          copyArray(given.ranks, given.rank_count),
          copyArray(given.steps, given.step_count),
          {ops.begin(), ops.end()},
          given.values};
}

std::vector<StoredTensor> readTensors(const kerf_engine_options &given) {
  std::vector<StoredTensor> tensors;
  for (const char *name : copyArray(given.tensor_names, given.tensor_count)) {
    kerf_tensor own = readStructAt(given.tensors, tensors.size());
    require(name && own.dtype >= KERF_F32 && own.dtype <= KERF_BOOL,
            "a tensor has no name, or an unknown dtype");
    auto type = static_cast<ScalarType>(own.dtype);
    Shape shape = copyArray(own.shape, own.dims);
    int64_t bytes = countElements({countElements(shape), sizeOf(type)});
    require(own.data || bytes == 0, "a tensor's data is NULL");
    tensors.push_back(
        {.name = name,
         .file = std::make_shared<File>("the tensors in memory", own.data, bytes),
         .typeName = std::string(storedNameOf(type)),
         .dtype = isFloat(type) ? std::optional(static_cast<DType>(type)) : std::nullopt,
         .shape = shape,
         .bytes = bytes});
  }
  require(tensors.empty() || !given.trace,
          "a trace reads its weights later, and so needs a folder");
  return tensors;
}

EngineOptions convert(const char *bundle, const kerf_engine_options &given) {
  require(given.launch >= KERF_LAUNCH_AUTO && given.launch <= KERF_LAUNCH_MPI, "launch is unknown");
  require(given.threads >= 0 && given.threads <= kMaxThreads, "threads must be from 0 to 4096");
  require(given.max_context >= 0 && given.max_batch >= 0 && given.step_tokens >= 0 &&
              given.kv_memory >= 0 && given.timeout_seconds >= 0 && given.max_requests >= 0,
          "a limit is negative; 0 means its default");
  for (kerf_choice choice : {given.prefix_cache, given.timed_chunks, given.speculation})
    require(choice >= KERF_DEFAULT && choice <= KERF_OFF, "a kerf_choice is unknown");
  require(!given.draft_bundle || given.speculation != KERF_OFF,
          "there is a draft model, but speculation is off");
  return {bundle,
          given.weights ? given.weights : "",
          given.random_weights,
          given.keep_logits,
          static_cast<Launch>(given.launch),
          given.threads,
          given.max_context,
          given.max_batch,
          given.step_tokens,
          given.kv_memory,
          copyArray(given.gpus, given.gpu_count),
          given.timeout_seconds,
          given.trace ? std::optional(convert(readStruct(given.trace))) : std::nullopt,
          given.max_requests,
          given.mpi_communicator,
          readTensors(given),
          static_cast<Choice>(given.prefix_cache),
          static_cast<Choice>(given.timed_chunks),
          static_cast<Choice>(given.speculation),
          given.draft_bundle ? given.draft_bundle : ""};
}

RequestOptions convert(const kerf_request_options &given) {
  std::vector<std::pair<int32_t, float>> biases;
  for (auto [token, bias] : copyArray(given.logit_bias, given.logit_bias_count))
    biases.emplace_back(token, bias);
  std::vector<LogitRule> rules;
  for (const kerf_logit_rule &rule : copyArray(given.logit_rules, given.logit_rule_count))
    rules.push_back(
        {rule.token, rule.bias, rule.first, rule.last, copyArray(rule.after, rule.after_length)});
  return {copyArray(given.prompt, given.prompt_length),
          given.max_new_tokens,
          given.temperature,
          given.top_k,
          given.top_p,
          given.seed,
          given.ignore_eos,
          given.keep_logits,
          copyArray(given.stop_tokens, given.stop_token_count),
          given.min_p,
          given.repetition_penalty,
          given.presence_penalty,
          given.frequency_penalty,
          std::move(biases),
          given.no_repeat_ngram_size,
          std::move(rules),
          given.logprobs,
          given.top_logprobs,
          given.score_from,
          given.constrained,
          given.cache_salt ? given.cache_salt : ""};
}

} // namespace

// NOLINTNEXTLINE(bugprone-throwing-*)
kerf_status api::noMemory{{ErrorCode::OutOfMemory, "out of host memory"}};

EngineOptions api::readOptions(const char *bundle, const kerf_engine_options *options) {
  return ::convert(bundle, options ? readStruct(options) : kerf_engine_options{});
}

const char *kerf_version(void) { return KERF_VERSION; }

kerf_status_code kerf_status_get_code(const kerf_status *status) {
  return status ? static_cast<kerf_status_code>(status->error.code) : KERF_OK;
}

const char *kerf_status_get_message(const kerf_status *status) {
  return status ? status->error.what() : "";
}

void kerf_status_free(kerf_status *status) {
  if (status != &noMemory)
    delete status;
}

kerf_status *kerf_engine_create(const char *bundle, const kerf_engine_options *options,
                                kerf_engine **engine) {
  return guard([&] {
    require(bundle && engine, "bundle or engine is NULL");
    *engine = nullptr;
    *engine = new kerf_engine(readOptions(bundle, options));
  });
}

void kerf_engine_destroy(kerf_engine *engine) {
  if (engine && engine->owner.isThisProcess())
    delete engine;
}

kerf_status *kerf_engine_get_info(const kerf_engine *engine, kerf_engine_info *info) {
  return guard([&] {
    require(engine, "engine is NULL");
    const Engine::Info &facts = engine->info();
    const SchedulerLimits &limits = facts.limits;
    writeStruct(info, {0, facts.rank, facts.ranks, facts.threads, limits.vocabSize,
                       limits.maxContext, static_cast<int32_t>(limits.step.requests),
                       static_cast<int32_t>(limits.step.rows), limits.cachedTokens * facts.replicas,
                       facts.device.c_str(), facts.replicas, facts.maxRequests});
  });
}

kerf_status *kerf_engine_get_stats(kerf_engine *engine, kerf_engine_stats *stats) {
  return guard([&] {
    require(engine, "engine is NULL");
    engine->owner.check();
    Statistics now = engine->statistics();
    writeStruct(stats, {0, now.waitingRequests, now.runningRequests, now.heldTokens, now.keptTokens,
                        now.steps, now.promptTokens, now.cachedPromptTokens, now.generatedTokens,
                        now.preemptions, now.draftTokens, now.acceptedDraftTokens});
  });
}

kerf_status *kerf_engine_serve(kerf_engine *engine) {
  return guard([&] {
    require(engine, "engine is NULL");
    engine->owner.check();
    engine->serve();
  });
}

kerf_status *kerf_count_gpus(int32_t *count) {
  return guard([&] {
    require(count, "count is NULL");
    *count = 0;
    *count = loadCudaPlugin().countGpus();
  });
}

kerf_status *kerf_calibrate(bool gpus, char **profile) {
  return guard([&] {
    require(profile, "profile is NULL");
    *profile = nullptr;
    *profile = ::strdup(calibrate(gpus ? Target::Cuda : Target::Cpu).c_str());
    if (!*profile)
      throw std::bad_alloc();
  });
}

kerf_status *kerf_engine_submit(kerf_engine *engine, const kerf_request_options *options,
                                size_t count, kerf_request **requests) {
  return guard([&] {
    require(engine && (requests || count == 0), "engine or requests is NULL");
    std::fill_n(requests, count, nullptr);
    engine->owner.check();
    std::vector<RequestOptions> batch;
    std::vector<std::unique_ptr<kerf_request>> handles;
    for (size_t index = 0; index < count; ++index) {
      batch.push_back(convert(readStructAt(options, index)));
      handles.push_back(std::make_unique<kerf_request>());
    }
    std::vector<std::shared_ptr<Request>> queued = engine->submit(std::move(batch));
    for (size_t index = 0; index < count; ++index) {
      handles[index]->request = queued[index];
      requests[index] = handles[index].release();
    }
  });
}

kerf_status *kerf_request_wait(kerf_request *request, size_t token_count, double timeout_seconds,
                               kerf_request_state *state) {
  return guard([&] {
    require(request, "request is NULL");
    request->owner.check();
    sizeOfStruct(state);
    Request::State now = request->request->wait(token_count, timeout_seconds);
    writeStruct(
        state,
        {0, static_cast<kerf_finish>(now.finish), now.generated.data(), now.generated.size(),
         now.logits.data(), now.logits.size() / request->request->vocabSize, now.firstTokenSeconds,
         now.lastTokenSeconds, reinterpret_cast<const kerf_logprob *>(now.logprobs.data()),
         now.logprobs.size() / (1 + request->request->options.topLogprobs), now.cachedTokens});
    if (now.error)
      throw Error(*now.error);
  });
}

kerf_status *kerf_request_allow(kerf_request *request, const uint32_t *mask, size_t word_count) {
  return guard([&] {
    require(request && mask, "request or mask is NULL");
    request->owner.check();
    request->request->allow({mask, word_count});
  });
}

kerf_status *kerf_watcher_create(kerf_watcher **watcher, int32_t *descriptor) {
  return guard([&] {
    require(watcher && descriptor, "watcher or descriptor is NULL");
    *watcher = nullptr;
    *watcher = new kerf_watcher;
    *descriptor = (*watcher)->watcher->descriptor;
  });
}

void kerf_watcher_destroy(kerf_watcher *watcher) {
  if (watcher && watcher->owner.isThisProcess())
    delete watcher;
}

kerf_status *kerf_request_watch(kerf_request *request, size_t token_count, kerf_watcher *watcher,
                                uint64_t tag) {
  return guard([&] {
    require(request && watcher, "request or watcher is NULL");
    request->owner.check();
    request->request->watch(token_count, watcher->watcher, tag);
  });
}

size_t kerf_watcher_take(kerf_watcher *watcher, uint64_t *tags, size_t capacity) {
  return watcher && tags && watcher->owner.isThisProcess()
             ? watcher->watcher->take({tags, capacity})
             : 0;
}

void kerf_request_cancel(kerf_request *request) {
  if (request && request->owner.isThisProcess())
    request->request->cancel();
}

void kerf_request_release(kerf_request *request) {
  kerf_request_cancel(request);
  if (request && request->owner.isThisProcess())
    delete request;
}

// NOLINTEND(readability-identifier-naming)
