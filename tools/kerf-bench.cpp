#include "Running.h"

#include "format/Json.h"
#include "support/Numbers.h"
#include "support/Output.h"

#include <iomanip>
#include <random>

using namespace kerf;

namespace {

struct Workload {
  int32_t prompt = 128, generate = 32, batch = 1, repeat = 5;
};

class Rates {
public:
  void add(double tokens, double seconds) {
    values.insert(std::ranges::lower_bound(values, tokens / seconds), tokens / seconds);
  }
  double median() const {
    return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
  }
  std::array<double, 2> range() const { return {values.front(), values.back()}; }

private:
  std::vector<double> values;
};

struct Measurement {
  Rates prefill, decode, overall;
};

/// Prefill lasts until every request has its first token. Decode is all that follows.
void measure(const EngineHandle &engine, const std::vector<std::vector<int32_t>> &prompts,
             const Workload &work, Measurement &result) {
  std::vector<RequestHandle> requests = submit(engine,
                                               {.struct_size = sizeof(kerf_request_options),
                                                .max_new_tokens = work.generate + 1,
                                                .ignore_eos = true},
                                               prompts);
  std::vector<kerf_request_state> early(requests.size(), {sizeof(kerf_request_state)});
  double prefilled = 0, ended = 0, batch = work.batch, decoded = batch * work.generate;
  // Stages and replicas let some requests decode before the last has its first token.
  for (int round = 0; round < 2 && work.batch > 1; ++round)
    for (size_t index = 0; index < requests.size(); ++index)
      check(kerf_request_wait(requests[index].get(), 1, -1, &early[index]));
  for (const RequestHandle &request : requests) {
    kerf_request_state state = finish(request);
    prefilled = std::max(prefilled, state.first_token_seconds);
    ended = std::max(ended, state.last_token_seconds);
  }
  for (const kerf_request_state &state : early)
    if (state.token_count > 1)
      decoded -= static_cast<double>(state.token_count - 1) *
                 std::min((prefilled - state.first_token_seconds) /
                              (state.last_token_seconds - state.first_token_seconds),
                          1.0);
  result.prefill.add(batch * work.prompt, prefilled);
  result.decode.add(decoded, ended - prefilled);
  result.overall.add(batch * (work.prompt + work.generate), ended);
}

void print(const Measurement &result, const Workload &work, const kerf_engine_info &info,
           bool asJson) {
  if (asJson) {
    std::cout << nlohmann::ordered_json{{"version", 1},
                                        {"prefill_tokens_per_s", result.prefill.median()},
                                        {"decode_tokens_per_s", result.decode.median()},
                                        {"tokens_per_s", result.overall.median()},
                                        {"prefill_range", result.prefill.range()},
                                        {"decode_range", result.decode.range()},
                                        {"prompt", work.prompt},
                                        {"generate", work.generate},
                                        {"batch", work.batch},
                                        {"repeat", work.repeat},
                                        {"ranks", info.ranks},
                                        {"threads", info.threads},
                                        {"device", info.device}}
              << "\n";
    return;
  }
  std::cout << info.device << ": " << info.ranks << " rank(s), " << info.threads
            << " thread(s), batch " << work.batch << ", median of " << work.repeat << "\n"
            << std::fixed << std::setprecision(1);
  auto line = [](const char *name, int32_t tokens, const Rates &rates) {
    std::cout << name << std::setw(6) << tokens << " tokens" << std::setw(10) << rates.median()
              << " tokens/s  (" << rates.range()[0] << " to " << rates.range()[1] << ")\n";
  };
  line("prefill", work.prompt, result.prefill);
  line("decode ", work.generate, result.decode);
}

void writeProfile(bool ofGpus, const std::string &file) {
  if (!file.empty())
    checkWritable(file);
  char *text = nullptr;
  check(kerf_calibrate(ofGpus, &text));
  std::unique_ptr<char, void (*)(void *)> owned(text, std::free);
  if (file.empty())
    std::cout << text;
  else if (*text)
    writeFile(file, {text});
}

} // namespace

int main(int argc, char **argv) {
  Command command("kerf-bench", "Times a bundle's prefill and decode.",
                  "kerf-bench model.bundle --prompt 128 --generate 32 --random-weights --json\n"
                  "  kerf-bench --calibrate -o profile.json");
  EngineFlags flags(command, KERF_OFF);
  Workload work;
  bool asJson = false;
  auto count = [&](const char *name, int32_t &value, const char *help) {
    command.add_option(name, value, cat(help, " (default: ", value, ")"))
        ->check(CLI::Range(1, 1 << 24).description(""))
        ->type_name("N");
  };
  count("--prompt", work.prompt, "Tokens in each prompt");
  count("--generate", work.generate, "Decode steps after the first token");
  count("--batch", work.batch, "Requests at once");
  count("--repeat", work.repeat, "Timed runs, after one that warms up");
  command.add_flag("--json", asJson, "Print one JSON object");
  std::string target = "cpu", profileFile;
  auto *calibrate = command.add_flag("--calibrate")
                        ->description("Instead, measure this machine for kerf-compile --hardware");
  command.add_option("--target", target, "What to calibrate (default: cpu)")
      ->transform(oneOf({"cpu", "cuda"}))
      ->needs(calibrate);
  command.add_option("-o", profileFile, "Write the profile here, not to standard output")
      ->type_name("FILE")
      ->needs(calibrate);
  auto *bundle = command.get_option("BUNDLE")->required(false)->excludes(calibrate);
  command.callback([&] {
    if (!*bundle && !*calibrate)
      throw CLI::RequiredError("BUNDLE");
  });

  return command.run(argc, argv, [&] {
    if (*calibrate) {
      writeProfile(target == "cuda", profileFile);
      return 0;
    }
    if (flags.options.max_batch == 0)
      flags.options.max_batch = work.batch;
    // If prefill took several steps, the first requests would decode in them, untimed.
    int64_t promptTokens = int64_t{work.batch} * work.prompt;
    if (flags.options.step_tokens == 0 && work.batch > 1)
      flags.options.step_tokens = static_cast<int32_t>(std::min<int64_t>(promptTokens, INT32_MAX));
    EngineHandle engine = flags.start();
    if (!engine)
      return 0;
    const kerf_engine_info &info = flags.info;
    if (work.batch > info.max_batch ||
        (work.batch > 1 &&
         (promptTokens > info.step_tokens ||
          work.batch * roundUp(work.prompt + work.generate, 16) > info.kv_tokens)))
      fail(ErrorCode::InvalidArgument, "a batch of ", work.batch, " would not run at once: a step ",
           "takes ", info.max_batch, " requests and ", info.step_tokens, " tokens, and the cache ",
           info.kv_tokens, " tokens");
    std::minstd_rand random; // NOLINT(bugprone-random-generator-seed): the same prompts each time
    std::vector prompts(work.batch, std::vector<int32_t>(work.prompt));
    for (std::vector<int32_t> &prompt : prompts)
      std::ranges::generate(prompt, [&] { return random() % info.vocab_size; });
    Measurement warmUp, result;
    for (int run = 0; run <= work.repeat; ++run)
      measure(engine, prompts, work, run == 0 ? warmUp : result);
    print(result, work, info, asJson);
    return 0;
  });
}
