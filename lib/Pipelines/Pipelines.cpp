#include "kerf/Pipelines/Pipelines.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;

namespace kerf {
namespace {

struct AutoShardFlags : PassPipelineOptions<AutoShardFlags> {
  Option<int64_t> tp{*this, "tp", llvm::cl::desc("The number of tensor-parallel ranks"),
                     llvm::cl::init(1)};
  Option<int64_t> minLocalSize{
      *this, "min-local-size",
      llvm::cl::desc("The least that a busy rank holds of a split feature dimension"),
      llvm::cl::init(1)};
  Option<bool> simpleShard{*this, "simple-shard",
                           llvm::cl::desc("Split every linear by columns and all-gather")};
  Option<bool> expertParallel{
      *this, "expert-parallel",
      llvm::cl::desc("Deal whole experts, instead of splitting each one's width")};
};

struct LoweringFlags : PassPipelineOptions<LoweringFlags> {
  Option<Target> target{*this, "target", llvm::cl::desc("Where the program will run"),
                        llvm::cl::init(Target::Cpu),
                        llvm::cl::values(clEnumValN(Target::Cpu, "cpu", "f32 activations"),
                                         clEnumValN(Target::Cuda, "cuda", "the model's type"))};
};

} // namespace

void buildAutoShardPipeline(OpPassManager &modulePasses, const ShardingOptions &options) {
  modulePasses.addPass(createDetectPatternsPass({options.simpleShard, options.expertParallel}));
  modulePasses.addPass(createPlanPass({options.tp, options.minLocalSize}));
  modulePasses.addPass(createInsertCollectivesPass());
  modulePasses.addPass(createPartitionPass());
}

void buildLoweringPipeline(OpPassManager &modulePasses, Target target) {
  OpPassManager &passes = modulePasses.nest<func::FuncOp>();
  passes.addPass(createLowerToRuntimePass({std::string(nameOf(target))}));
  passes.addPass(createSelectOutputsPass());
  passes.addPass(createMergeLinearsPass());
  passes.addPass(createFuseKernelsPass());
  passes.addPass(createPlanArenaPass());
}

void registerPassesAndPipelines() {
  registerKerfTransformsPasses();
  registerKerfConversionPasses();
  PassPipelineRegistration<AutoShardFlags>(
      "kerf-auto-shard", "Shard each function over the ranks, from its graph alone",
      [](OpPassManager &passes, const AutoShardFlags &flags) {
        buildAutoShardPipeline(
            passes, {flags.tp, flags.minLocalSize, flags.simpleShard, flags.expertParallel});
      });
  PassPipelineRegistration<LoweringFlags>(
      "kerf-lower", "Lower rank functions to fused kernels on a planned arena",
      [](OpPassManager &passes, const LoweringFlags &flags) {
        buildLoweringPipeline(passes, flags.target);
      });
}

} // namespace kerf
