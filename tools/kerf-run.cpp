#include "RunGraph.h"

#include "format/Safetensors.h"

using namespace kerf;

namespace {

/// Prints a line for each request, an empty one if it failed. Returns the exit status.
int printResults(const Command &command, const std::vector<RequestHandle> &requests,
                 const kerf_engine_info &info, const std::string &logitsFile) {
  int status = 0;
  std::string lines;
  std::vector<NamedTensor> logits;
  for (size_t index = 0; index < requests.size(); ++index) {
    try {
      kerf_request_state state = finish(requests[index]);
      lines += CLI::detail::join(std::vector(state.tokens, state.tokens + state.token_count));
      logits.push_back(
          {cat("logits.", index),
           {static_cast<int64_t>(state.logit_rows), info.vocab_size},
           std::as_bytes(std::span(state.logits, state.logit_rows * info.vocab_size))});
      if (state.finish == KERF_FINISH_CONTEXT)
        command.report("warning", cat("request ", index, " stopped after ", state.token_count,
                                      " tokens, at the context length of ", info.max_context));
    } catch (const Error &error) {
      if (error.code != ErrorCode::NotFinite)
        throw;
      command.report("error", cat("request ", index, ": ", error.what()));
      status = kExitRefused;
    }
    lines += "\n";
  }
  if (!logitsFile.empty() && status == 0)
    writeSafetensors(logitsFile, logits);
  if (!logits.empty())
    std::cout << lines;
  return status;
}

/// Parses "13=2.5,50=-inf".
std::vector<kerf_logit_bias> parseBiases(const std::string &text) {
  std::vector<kerf_logit_bias> biases;
  for (const std::string &entry : CLI::detail::split(text, ',')) {
    std::vector<std::string> sides = CLI::detail::split(entry, '=');
    float bias = 0;
    if (sides.size() != 2 || sides[1].empty() || !CLI::detail::lexical_cast(sides[1], bias))
      fail(ErrorCode::InvalidArgument, "--logit-bias takes a list of ID=BIAS, such as ",
           "13=2.5,50=-inf; '", entry, "' is not one");
    biases.push_back({parseIds("--logit-bias", sides[0]).front(), bias});
  }
  return biases;
}

/// Fills in `request`, whose lists it owns.
class SamplingFlags {
public:
  SamplingFlags(Command &command, kerf_request_options &request) {
    auto parsed = [&](const char *name, const char *type, const char *help, auto parse) {
      command.add_option_function<std::string>(name, parse, help)->type_name(type);
    };
    parsed("--stop", "IDS", "End a request with the first of these tokens",
           [&](const std::string &text) {
             stops = parseIds("--stop", text);
             request.stop_tokens = stops.data();
             request.stop_token_count = stops.size();
           });
    auto *temperature =
        command.add_option("--temperature", request.temperature, "Sample (default: 0, greedy)");
    command.add_option("--top-k", request.top_k, "Sample from the K likeliest tokens")
        ->needs(temperature);
    command.add_option("--top-p", request.top_p, "Sample from the likeliest that add up to P")
        ->check(CLI::Range(1e-9, 1.0).description(""))
        ->needs(temperature);
    command.add_option("--min-p", request.min_p, "Drop tokens under P times the likeliest")
        ->needs(temperature);
    command.add_option("--seed", request.seed, "Request i samples with this plus i (default: 0)");
    command
        .add_option("--repetition-penalty", request.repetition_penalty,
                    "Divide the logits of the tokens so far (default: 1)")
        ->check(CLI::Range(1e-9, 1e9).description(""));
    command.add_option("--presence-penalty", request.presence_penalty,
                       "Take this off a generated token's logit");
    command.add_option("--frequency-penalty", request.frequency_penalty,
                       "The same, for each time that it was generated");
    command
        .add_option("--no-repeat-ngram-size", request.no_repeat_ngram_size,
                    "Let no run of N tokens repeat")
        ->type_name("N");
    parsed("--logit-bias", "ID=BIAS,...", "Add to these tokens' logits; -inf bans one",
           [&](const std::string &text) {
             biases = parseBiases(text);
             request.logit_bias = biases.data();
             request.logit_bias_count = biases.size();
           });
  }

private:
  std::vector<int32_t> stops;
  std::vector<kerf_logit_bias> biases;
};

class TraceFlags {
public:
  explicit TraceFlags(Command &command) {
    auto *trace = command.add_option("--trace", folder, "Record each op's tensors, for kerf-diff");
    trace->type_name("DIR");
    auto numbers = [&](const char *name, std::vector<int32_t> &to, const char *help) {
      auto parse = [name, &to](const std::string &text) { to = parseIds(name, text); };
      command.add_option_function<std::string>(name, parse, help)->type_name("LIST")->needs(trace);
    };
    numbers("--trace-ranks", ranks, "Only these ranks, such as 0,2");
    numbers("--trace-steps", steps, "Only these steps; 0 is the first");
    command.add_option("--trace-ops", ops, "Only these ops or modules, such as '*.layers.3'")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->type_name("LIST")
        ->needs(trace);
    command.add_flag("--trace-values", options.values, "Keep all elements of inputs and outputs")
        ->needs(trace);
    given = trace;
  }

  /// Null without --trace.
  const kerf_trace_options *get() {
    for (const std::string &op : ops)
      names.push_back(op.c_str());
    options = {sizeof(options), folder.c_str(), ranks.data(), ranks.size(),  steps.data(),
               steps.size(),    names.data(),   names.size(), options.values};
    return given->empty() ? nullptr : &options;
  }

private:
  CLI::Option *given;
  kerf_trace_options options{};
  std::string folder;
  std::vector<int32_t> ranks, steps;
  std::vector<std::string> ops;
  std::vector<const char *> names;
};

} // namespace

int main(int argc, char **argv) {
  Command command("kerf-run", "Runs a bundle on token ids, and prints the ids that it generates.",
                  "kerf-run model.bundle --tokens 1,2,3 --tokens 4,5 --generate 16\n"
                  "  mpirun -n 3 kerf-run model.bundle --tokens 1,2,3 --generate 16\n"
                  "  kerf-run graph.bundle --inputs in.safetensors --outputs out.safetensors");
  EngineFlags flags(command);
  kerf_request_options request{.struct_size = sizeof(kerf_request_options), .max_new_tokens = 16};
  std::vector<std::vector<int32_t>> prompts;
  std::string logitsFile;
  command.add_option("--tokens", "A request's prompt; repeat it for a batch")
      ->take_all()
      ->type_name("IDS")
      ->each([&](const std::string &text) { prompts.push_back(parseIds("--tokens", text)); });
  command.add_option("--generate", request.max_new_tokens, "New tokens, at most (default: 16)")
      ->check(positive())
      ->type_name("N");
  command.add_flag("--ignore-eos", request.ignore_eos, "Always generate the full count");
  SamplingFlags sampling(command, request);
  command.add_option("--logits", logitsFile, "Write the logits of every token fed, as safetensors")
      ->type_name("FILE");
  TraceFlags trace(command);
  std::string inputs, outputs;
  auto *input =
      command.add_option("--inputs", inputs, "For a graph that is no language model: safetensors");
  auto *output = command.add_option("--outputs", outputs, "Where its results go, as safetensors");
  input->type_name("FILE")->needs(output);
  output->type_name("FILE")->needs(input);
  for (const char *other :
       {"--tokens", "--generate", "--ignore-eos", "--stop", "--temperature", "--logits", "--trace"})
    input->excludes(other);
  command.callback([&] {
    if (input->empty() && prompts.empty())
      throw CLI::RequiredError("--tokens, or --inputs for a graph,");
  });

  return command.run(argc, argv, [&] {
    if (!input->empty())
      return runGraph(flags, inputs, outputs);
    flags.options.trace = trace.get();
    flags.options.keep_logits = request.keep_logits = !logitsFile.empty();
    EngineHandle engine = flags.start();
    if (!engine)
      return 0;
    if (!logitsFile.empty())
      checkWritable(logitsFile);
    return printResults(command, submit(engine, request, prompts), flags.info, logitsFile);
  });
}
