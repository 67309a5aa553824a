// What kerf-run and kerf-bench share: the engine's options, and owning handles for the C API.
#pragma once

#include "Command.h"

#include "kerf/runtime.h"
#include "support/Units.h"

#include <charconv>
#include <memory>

namespace kerf {

inline void check(kerf_status *status) {
  std::unique_ptr<kerf_status, void (*)(kerf_status *)> owned(status, kerf_status_free);
  if (status)
    fail(static_cast<ErrorCode>(kerf_status_get_code(status)), kerf_status_get_message(status));
}

/// Parses "1,2,3". The runtime says whether the values are in range.
inline std::vector<int32_t> parseIds(const char *option, const std::string &text) {
  std::vector<int32_t> ids;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');) {
    CLI::detail::trim(item);
    const char *end = item.data() + item.size();
    auto [stop, error] = std::from_chars(item.data(), end, ids.emplace_back());
    if (error == std::errc::result_out_of_range)
      fail(ErrorCode::InvalidArgument, option, ": ", item, " is outside the range of ids");
    if (error != std::errc() || stop != end)
      fail(ErrorCode::InvalidArgument, option,
           " takes whole numbers with commas between them, such ", "as 0,1,2; '", item,
           "' is not one");
  }
  return ids;
}

using EngineHandle = std::unique_ptr<kerf_engine, void (*)(kerf_engine *)>;
using RequestHandle = std::unique_ptr<kerf_request, void (*)(kerf_request *)>;

class EngineFlags {
public:
  /// `shortcuts` is the default of the prefix cache, of speculation and of timed chunks.
  explicit EngineFlags(Command &command, kerf_choice shortcuts = KERF_DEFAULT) {
    options.prefix_cache = options.speculation = options.timed_chunks = shortcuts;
    command.add_option("BUNDLE", bundle, "A folder that kerf-compile wrote")->required();
    auto *folder = command.add_option("--weights", weights, "Read the weights from this folder");
    folder->type_name("DIR");
    command.add_flag("--random-weights", options.random_weights, "Make the weights up")
        ->excludes(folder);
    auto limit = [&](const char *name, int32_t &value, const char *help) {
      command.add_option(name, value, help)->check(positive())->type_name("N");
    };
    limit("--threads", options.threads, "Compute threads in this process (default: its cores)");
    limit("--max-context", options.max_context, "Tokens in a request (default: what fits)");
    limit("--max-batch", options.max_batch, "Requests that a replica runs at once (default: 64)");
    limit("--step-tokens", options.step_tokens, "Tokens in a step (default: 512; CUDA: 2048)");
    auto parsed = [&](const char *name, const char *type, const char *help, auto parse) {
      command.add_option_function<std::string>(name, parse, help)->type_name(type);
    };
    parsed("--kv-memory", "SIZE", "KV cache on each rank, such as 2G (default: what fits)",
           [this](const std::string &text) { options.kv_memory = parseSize(text); });
    parsed("--gpus", "IDS", "The GPU of each rank on this host; 0,0 shares one",
           [this](const std::string &text) { gpus = parseIds("--gpus", text); });
    auto choice = [&](const char *names, kerf_choice &value, const char *help) {
      command.add_flag_function(
          names, [&value](int64_t count) { value = count > 0 ? KERF_ON : KERF_OFF; }, help);
    };
    choice("--prefix-cache,!--no-prefix-cache", options.prefix_cache,
           "Share the pages of requests that begin alike");
    choice("--timed-chunks,!--no-timed-chunks", options.timed_chunks,
           "Size prefill chunks by time, beside decodes");
    parsed("--speculate", "ngram|BUNDLE|off", "Draft from the text itself, or with a small model",
           [this](const std::string &text) {
             options.speculation = text == "off" ? KERF_OFF : KERF_ON;
             draft = text == "off" || text == "ngram" ? "" : text;
           });
    command
        .add_option("--timeout", options.timeout_seconds,
                    "How long a rank waits for another in a step (default: 1200; CUDA: 120)")
        ->check(CLI::PositiveNumber.description(""))
        ->type_name("SECONDS");
  }

  /// Starts the engine. In an MPI process other than the first, it serves that one's requests to
  /// the end, and returns null.
  EngineHandle start() {
    kerf_engine *created = nullptr;
    check(kerf_engine_create(bundle.c_str(), complete(), &created));
    EngineHandle engine(created, kerf_engine_destroy);
    check(kerf_engine_get_info(created, &info));
    if (info.rank != 0) {
      check(kerf_engine_serve(created));
      engine.reset();
    }
    return engine;
  }

  const kerf_engine_options *complete() {
    options.weights = weights.empty() ? nullptr : weights.c_str();
    options.draft_bundle = draft.empty() ? nullptr : draft.c_str();
    options.gpus = gpus.data();
    options.gpu_count = gpus.size();
    return &options;
  }

  std::string bundle;
  kerf_engine_options options{sizeof(kerf_engine_options)};
  kerf_engine_info info{sizeof(kerf_engine_info)};

private:
  std::string weights, draft;
  std::vector<int32_t> gpus;
};

/// Submits `prompts` as one batch. Request i has the seed of `options`, plus i.
inline std::vector<RequestHandle> submit(const EngineHandle &engine, kerf_request_options options,
                                         const std::vector<std::vector<int32_t>> &prompts) {
  std::vector<kerf_request_options> batch;
  for (const std::vector<int32_t> &prompt : prompts) {
    options.prompt = prompt.data();
    options.prompt_length = prompt.size();
    batch.push_back(options);
    ++options.seed;
  }
  std::vector<kerf_request *> created(batch.size());
  check(kerf_engine_submit(engine.get(), batch.data(), batch.size(), created.data()));
  std::vector<RequestHandle> requests;
  requests.reserve(created.size());
  for (kerf_request *request : created)
    requests.emplace_back(request, kerf_request_release);
  return requests;
}

inline kerf_request_state finish(const RequestHandle &request) {
  kerf_request_state state{sizeof(kerf_request_state)};
  check(kerf_request_wait(request.get(), SIZE_MAX, -1, &state));
  return state;
}

} // namespace kerf
