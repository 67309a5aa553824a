#include "Diagnostics.h"
#include "Progress.h"

#include "kerf/Pipelines/Compile.h"

#include "format/Output.h"

#include <malloc.h>

using namespace kerf;

namespace {

void addPlanningOptions(Command &command, CompileOptions &all) {
  ShardingOptions &options = all.sharding;
  command.option_defaults()->group("The plan");
  auto list = [&](const char *name, std::vector<int64_t> &values, const char *help) {
    command.add_option(name, values, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->type_name("N,N,...");
  };
  command
      .add_option_function<std::string>(
          "--mesh",
          [&](const std::string &mesh) { all.search.pinnedAxes = parseMesh(mesh, options); },
          "The ranks along the axes tp, pp, dp and cp; one left out is 1")
      ->type_name("tp=N,...");
  list("--split", options.split, "The share of each rank along tp");
  list("--stages", options.stages, "The layers of each stage along pp");
  command
      .add_option("--min-local-size", options.minLocalSize,
                  "The least that a busy rank holds of a split feature dimension")
      ->check(positive())
      ->type_name("N");
  command.add_flag("--whole-groups", options.wholeGroups,
                   "Let no rank read part of two key/value heads' groups");
  command.add_flag("--simple-shard", options.simpleShard,
                   "Split every linear by columns and all-gather");
  command.add_flag("--expert-parallel", options.expertParallel,
                   "Deal whole experts, instead of splitting each one's width");
  command.add_flag("--sequence-parallel", options.sequenceParallel,
                   "Give norms and residuals a share of the tokens along tp");
  command.add_flag("--shard-weights", options.shardWeights,
                   "Store each matrix once over the replicas along dp");
  command.add_flag("--overlap", options.overlap, "Run collectives beside other work");
  command.add_option("--tp-plan", options.tpPlan, "Pin weights as a transformers tp_plan does")
      ->type_name("FILE");
}

void addSearchOptions(Command &command, SearchOptions &options) {
  command.option_defaults()->group("Choosing the plan");
  auto count = [&](const char *name, int64_t &value, const char *help) {
    command.add_option(name, value, help)->check(positive())->type_name("N");
  };
  count("--devices", options.devices,
        "Search the axes that --mesh leaves out, for so many devices");
  command
      .add_option("--hardware", options.hardware,
                  "A preset such as h100, a list such as 2xrtx4090,rtx3060, or a profile "
                  "(default: this machine)")
      ->type_name("NAME|FILE");
  command.add_option("--memory", options.memory, "Each device's, such as 24G,8G or 7x24G,12G")
      ->type_name("SIZES");
  count("--nodes", options.nodes, "The hosts that the devices are in");
  command.add_option("--objective", options.objective, "What to choose for (default: latency)")
      ->transform(oneOf({"latency", "throughput"}));
  count("--prompt", options.prompt, "Tokens in each prompt (default: 512)");
  count("--generate", options.generate, "New tokens for each request (default: 128)");
  count("--batch", options.batch, "Requests at once (default: 1; for throughput, 32 a device)");
}

} // namespace

int main(int argc, char **argv) {
#ifdef M_TOP_PAD
  // Threads' heaps would grow a page at a time, each with a system call that stalls the others, and
  // each large buffer would be new pages.
  ::mallopt(M_TOP_PAD, 64 << 20);
  ::mallopt(M_MMAP_THRESHOLD, 16 << 20);
#endif
  Command command("kerf-compile", "Shards a model, prints the plan, and writes a bundle to run.",
                  "kerf-compile ./Qwen2.5-7B --mesh tp=8 --target cuda -o qwen.bundle\n"
                  "  kerf-compile ./Qwen2.5-7B --devices 3 --hardware rtx4090");
  CompileOptions options;
  std::string model, bundle, weights, target = "cpu", dtype;
  command.add_option("MODEL", model, "A Hugging Face folder, a config (.json), or model IR")
      ->required();
  auto *output = command.add_option("-o", bundle, "Write the bundle to this folder");
  output->type_name("BUNDLE");
  command.add_flag("--pack", options.pack, "Put each rank's weights in the bundle")->needs(output);
  command.add_option("--weights", weights, "The checkpoint, if MODEL is a config or IR")
      ->type_name("DIR")
      ->needs(output);
  command.add_option("--target", target, "Where it will run (default: cpu)")
      ->transform(oneOf({"cpu", "cuda"}));
  command.add_option("--dtype", dtype, "The weights' and cache's type (default: the model's)")
      ->check(anyDType());
  command.add_flag("!--no-verify", options.verify,
                   "Do not check that the sharding computes the model");
  std::string planFile, choiceFile, reportFile;
  command.add_option("--plan-json", planFile, "Write the plan as JSON")->type_name("FILE");
  command.add_option("--choice-json", choiceFile, "Write the predictions as JSON")
      ->type_name("FILE");
  command.add_option("--report", reportFile, "Write the plan as a web page")->type_name("FILE");
  addPlanningOptions(command, options);
  addSearchOptions(command, options.search);

  return command.run(argc, argv, [&] {
    options.model = model;
    options.bundle = bundle;
    options.weights = weights;
    options.predicts = !choiceFile.empty() || !reportFile.empty();
    options.progress = ProgressMeter("packing");
    options.target = parseTarget(target).value_or(Target::Cpu);
    options.dtype = parseDType(dtype);
    mlir::DialectRegistry registry;
    registerDialects(registry);
    mlir::MLIRContext context(registry);
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler([&](mlir::Diagnostic &diagnostic) {
      // For an output head, the simple shard is the split by vocabulary, and needs no remark.
      if (diagnostic.getSeverity() != mlir::DiagnosticSeverity::Remark ||
          !diagnostic.str().ends_with("'func.return'"))
        report(command, diagnostic);
    });
    std::array files{std::pair(planFile, &CompileResult::planJson),
                     std::pair(choiceFile, &CompileResult::choiceJson),
                     std::pair(reportFile, &CompileResult::report)};
    for (const auto &[file, content] : files)
      if (!file.empty())
        checkWritable(file);
    std::optional<CompileResult> result = compile(options, context);
    if (!result)
      return kExitRefused;
    for (const auto &[file, content] : files)
      if (!file.empty())
        writeFile(file, {(*result).*content});
    std::cout << result->choiceText << (result->choiceText.empty() ? "" : "\n") << result->planTable
              << (options.verify ? "verified: the ranks compute the original function\n"
                                 : "NOT verified\n");
    return 0;
  });
}
