#include "Diagnostics.h"
#include "Progress.h"

#include "kerf/Pipelines/Compile.h"
#include "kerf/Upstream/Upstream.h"

#include "support/Output.h"

#include "mlir/Support/DebugStringHelper.h"
#include "llvm/ADT/StringExtras.h"

#include <malloc.h>
#include <set>

using namespace kerf;

namespace {

template <typename T>
void addOption(Command &command, T &value, const std::string &flag, const char *metavar,
               const char *help) {
  if constexpr (std::is_same_v<T, bool>) {
    command.add_flag("--" + flag, value, help);
  } else if (!parseMeshAxis(flag)) {
    CLI::Option *option = command.add_option("--" + flag, value, help)->type_name(metavar);
    if (std::is_same_v<T, int64_t>)
      option->check(positive());
    if (std::is_same_v<T, std::vector<int64_t>>)
      option->delimiter(',')->allow_extra_args(false);
  }
}

#define KERF_OPTION(type, member, initial, ...) addOption(command, options.member, __VA_ARGS__);

void addPlanningOptions(Command &command, CompileOptions &all) {
  ShardingOptions &options = all.sharding;
  command.option_defaults()->group("The plan");
  command
      .add_option_function<std::string>(
          "--mesh",
          [&](const std::string &mesh) { all.search.pinnedAxes = parseMesh(mesh, options); },
          "The tensor, pipeline, data and context-parallel sizes: tp, pp, dp and cp (default: 1)")
      ->type_name("tp=N,...");
#include "kerf/Pipelines/ShardingOptions.def"
}

void addSearchOptions(Command &command, SearchOptions &options) {
  command.option_defaults()->group("Choosing the plan");
#include "kerf/Pipelines/SearchOptions.def"
  command.get_option("--objective")->transform(oneOf({"latency", "throughput"}));
}

#undef KERF_OPTION

/// Its text and its place, without the numbers in a module's path.
std::string inAnyLayer(mlir::Diagnostic &diagnostic) {
  auto named = diagnostic.getLocation()->findInstanceOf<mlir::NameLoc>();
  std::string place = named ? named.getName().str() : mlir::debugString(diagnostic.getLocation());
  std::erase_if(place, [&](char letter) { return named && llvm::isDigit(letter); });
  return place + diagnostic.str();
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
  std::string model, bundle, weights, exportedFrom, target = "cpu", dtype;
  command.add_option("MODEL", model, "A Hugging Face folder, a config (.json), or model IR")
      ->required();
  auto *output = command.add_option("-o", bundle, "Write the bundle to this folder");
  output->type_name("BUNDLE");
  command.add_flag("--pack", options.pack, "Put each rank's weights in the bundle")->needs(output);
  command.add_option("--exported-from", exportedFrom, "For --pack of IR: its folder or config")
      ->type_name("PATH")
      ->check(CLI::ExistingPath);
  command.add_option("--weights", weights, "The checkpoint, if MODEL is a config or IR")
      ->type_name("DIR")
      ->needs(output);
  command.add_option("--target", target, "Where it will run (default: cpu)")
      ->transform(oneOf({"cpu", "cuda"}));
  command.add_option("--dtype", dtype, "The weights' and cache's type (default: the model's)")
      ->check(anyDType());
  command.add_option("--quantize", options.quantize, "Quantise the weights as they load or pack")
      ->transform(oneOf({"int4", "fp8"}));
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
    options.exportedFrom = exportedFrom;
    options.predicts = !choiceFile.empty() || !reportFile.empty();
    if (!choiceFile.empty())
      options.onRefusal = [&](const std::string &json) { writeFile(choiceFile, {json}); };
    options.progress = ProgressMeter("packing");
    options.target = parseTarget(target).value_or(Target::Cpu);
    options.dtype = parseDType(dtype);
    mlir::DialectRegistry registry;
    registerDialects(registry);
    registerStandInDialects(registry);
    mlir::MLIRContext context(registry);
    context.printOpOnDiagnostic(false);
    std::set<std::string> remarks;
    int64_t repeats = 0;
    context.getDiagEngine().registerHandler([&](mlir::Diagnostic &diagnostic) {
      bool isRemark = diagnostic.getSeverity() == mlir::DiagnosticSeverity::Remark;
      // For an output head, the simple shard is the split by vocabulary, and needs no remark.
      if (isRemark && diagnostic.str().ends_with("'func.return'"))
        return;
      if (isRemark && !remarks.insert(inAnyLayer(diagnostic)).second)
        ++repeats;
      else
        report(command, diagnostic);
    });
    std::array files{std::pair(planFile, &CompileResult::planJson),
                     std::pair(choiceFile, &CompileResult::choiceJson),
                     std::pair(reportFile, &CompileResult::report)};
    for (const auto &[file, content] : files)
      if (!file.empty())
        checkWritable(file);
    std::optional<CompileResult> result = compile(options, context);
    if (repeats > 0)
      command.report("remark", cat("the same holds ", repeats, " more time(s), in other layers"));
    if (!result)
      return kExitRefused;
    for (const auto &[file, content] : files)
      if (!file.empty())
        writeFile(file, {(*result).*content});
    std::cout << result->choiceText << (result->choiceText.empty() ? "" : "\n") << result->planTable
              << (result->isUpgrade ? "upgraded, with the same plan\n"
                  : options.verify  ? "verified: the ranks compute the original function\n"
                                    : "NOT verified\n");
    return 0;
  });
}
