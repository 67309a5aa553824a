// Uses the compiler in process, in both ways: shard MODEL BUNDLE
#include <kerf/Import/HuggingFace.h>
#include <kerf/Pipelines/Compile.h>

#include <mlir/Pass/PassRegistry.h>
#include <mlir/Transforms/Passes.h>

int main(int argc, char **argv) {
  if (argc != 3)
    return 2;
  mlir::DialectRegistry registry;
  kerf::registerDialects(registry);
  mlir::MLIRContext context(registry);

  // All of kerf-compile.
  auto result =
      kerf::compile({.model = argv[1], .bundle = argv[2], .sharding = {.tp = 2}}, context);
  if (!result)
    return 1;
  llvm::outs() << result->planTable;

  // Kerf's passes among the host's own.
  kerf::registerPassesAndPipelines();
  mlir::OwningOpRef<mlir::ModuleOp> module = kerf::importHuggingFace(argv[1], {}, &context);
  mlir::PassManager passes(&context);
  passes.addPass(mlir::createCSEPass());
  if (!module || failed(parsePassPipeline("kerf-auto-shard{tp=3},kerf-verify-sharding", passes)) ||
      failed(passes.run(*module)))
    return 1;
  module->print(llvm::outs());
  return 0;
}
