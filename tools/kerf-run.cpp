#include "Running.h"

#include "format/Safetensors.h"

using namespace kerf;

namespace {

/// Prints a line for each request, an empty one if it failed. Returns the exit status.
int printResults(const Command &command, const std::vector<RequestHandle> &requests,
                 const kerf_engine_info &info, const std::string &logitsFile) {
  int status = 0;
  std::string lines;
  std::vector<FloatTensor> logits;
  for (size_t index = 0; index < requests.size(); ++index) {
    try {
      kerf_request_state state = finish(requests[index]);
      lines += CLI::detail::join(std::vector(state.tokens, state.tokens + state.token_count));
      logits.push_back({cat("logits.", index),
                        {static_cast<int64_t>(state.logit_rows), info.vocab_size},
                        {state.logits, state.logit_rows * info.vocab_size}});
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

} // namespace

int main(int argc, char **argv) {
  Command command("kerf-run", "Runs a bundle on token ids, and prints the ids that it generates.",
                  "kerf-run model.bundle --tokens 1,2,3 --tokens 4,5 --generate 16\n"
                  "  mpirun -n 3 kerf-run model.bundle --tokens 1,2,3 --generate 16");
  EngineFlags flags(command);
  kerf_request_options request{.struct_size = sizeof(kerf_request_options), .max_new_tokens = 16};
  std::vector<std::vector<int32_t>> prompts;
  std::string logitsFile;
  command.add_option("--tokens", "A request's prompt; repeat it for a batch")
      ->required()
      ->take_all()
      ->type_name("IDS")
      ->each([&](const std::string &text) { prompts.push_back(parseIds("--tokens", text)); });
  command.add_option("--generate", request.max_new_tokens, "New tokens, at most (default: 16)")
      ->check(positive())
      ->type_name("N");
  command.add_flag("--ignore-eos", request.ignore_eos, "Always generate the full count");
  auto *temperature =
      command.add_option("--temperature", request.temperature, "Sample (default: 0, greedy)");
  command.add_option("--top-k", request.top_k, "Sample from the K likeliest tokens")
      ->needs(temperature);
  command.add_option("--top-p", request.top_p, "Sample from the likeliest that add up to P")
      ->check(CLI::Range(1e-9, 1.0).description(""))
      ->needs(temperature);
  command.add_option("--seed", request.seed, "Request i samples with this plus i (default: 0)");
  command.add_option("--logits", logitsFile, "Write the logits of every token fed, as safetensors")
      ->type_name("FILE");

  return command.run(argc, argv, [&] {
    flags.options.keep_logits = request.keep_logits = !logitsFile.empty();
    EngineHandle engine = flags.start();
    if (!engine)
      return 0;
    if (!logitsFile.empty())
      checkWritable(logitsFile);
    return printResults(command, submit(engine, request, prompts), flags.info, logitsFile);
  });
}
