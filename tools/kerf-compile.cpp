#include "Diagnostics.h"
#include "Progress.h"

#include "kerf/Pipelines/Compile.h"

#include "format/File.h"

using namespace kerf;

int main(int argc, char **argv) {
  Command command("kerf-compile", "Shards a model, prints the plan, and writes a bundle to run.",
                  "kerf-compile ./Qwen2.5-7B --mesh tp=8 --target cuda -o qwen.bundle");
  CompileOptions options;
  std::string model, bundle, weights, planFile, target = "cpu", dtype;
  command.add_option("MODEL", model, "A Hugging Face folder, a config (.json), or model IR")
      ->required();
  auto *output = command.add_option("-o", bundle, "Write the bundle to this folder");
  output->type_name("BUNDLE");
  command.add_flag("--pack", options.pack, "Put each rank's weights in the bundle")->needs(output);
  command.add_option("--weights", weights, "The checkpoint, if MODEL is a config or IR")
      ->type_name("DIR")
      ->needs(output);
  command
      .add_option_function<std::string>(
          "--mesh", [&](const std::string &mesh) { parseMesh(mesh, options.sharding); },
          "The ranks along the axes tp, pp, dp and cp; one left out is 1")
      ->type_name("tp=N,...");
  command.add_option("--target", target, "Where it will run (default: cpu)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  command.add_option("--dtype", dtype, "The weights' and cache's type (default: the model's)")
      ->check(CLI::IsMember({"f32", "bf16", "f16"}));
  command.add_option("--plan-json", planFile, "Write the plan as JSON")->type_name("FILE");
  command
      .add_option("--min-local-size", options.sharding.minLocalSize,
                  "The least that a busy rank holds of a split feature dimension")
      ->check(positive())
      ->type_name("N");
  command.add_flag("--simple-shard", options.sharding.simpleShard,
                   "Split every linear by columns and all-gather");
  command.add_flag("--expert-parallel", options.sharding.expertParallel,
                   "Deal whole experts, instead of splitting each one's width");
  command.add_flag("--sequence-parallel", options.sharding.sequenceParallel,
                   "Give norms and residuals a share of the tokens along tp");
  command.add_option("--stages", options.sharding.stages, "The layers of each stage along pp")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("N,N,...");
  command.add_flag("--shard-weights", options.sharding.shardWeights,
                   "Store each matrix once over the replicas along dp");
  command.add_flag("--overlap", options.sharding.overlap, "Run collectives beside other work");
  command.add_flag("!--no-verify", options.verify,
                   "Do not check that the sharding computes the model");

  return command.run(argc, argv, [&] {
    options.model = model;
    options.bundle = bundle;
    options.weights = weights;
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
    if (!planFile.empty())
      checkWritable(planFile);
    std::optional<CompileResult> result = compile(options, context);
    if (!result)
      return kExitRefused;
    if (!planFile.empty())
      writeFile(planFile, {result->planJson});
    std::cout << result->planTable
              << (options.verify ? "verified: the ranks compute the original function\n"
                                 : "NOT verified\n");
    return 0;
  });
}
