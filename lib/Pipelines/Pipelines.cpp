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
  Option<int64_t> cp{*this, "cp", llvm::cl::desc("The number of stripes of the context"),
                     llvm::cl::init(1)};
  Option<int64_t> pp{*this, "pp", llvm::cl::desc("The number of pipeline stages"),
                     llvm::cl::init(1)};
  Option<int64_t> dp{*this, "dp", llvm::cl::desc("The number of replicas"), llvm::cl::init(1)};
  ListOption<int64_t> stages{*this, "stages", llvm::cl::desc("The layers of each stage")};
  Option<bool> sequenceParallel{*this, "sequence-parallel",
                                llvm::cl::desc("Give norms and residuals a share of the tokens")};
  Option<bool> shardWeights{*this, "shard-weights",
                            llvm::cl::desc("Store each matrix once over all replicas")};
  Option<bool> overlap{*this, "overlap", llvm::cl::desc("Run collectives beside other work")};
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
  if (options.pp != 1 || options.shardWeights)
    modulePasses.addPass(createFindLayersPass());
  modulePasses.addPass(createInsertCollectivesPass({options.sequenceParallel}));
  modulePasses.addPass(createPartitionPass());
  if (options.cp != 1)
    modulePasses.addPass(createSplitContextPass({options.cp}));
  if (options.pp != 1 || !options.stages.empty())
    modulePasses.addPass(createSplitStagesPass({options.pp, llvm::to_vector(options.stages)}));
  if (options.dp != 1 || options.pp != 1 || options.shardWeights)
    modulePasses.addPass(createReplicatePass({options.dp, options.shardWeights}));
  if (options.overlap)
    modulePasses.addPass(createOverlapPass());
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
        buildAutoShardPipeline(passes, {flags.tp,
                                        flags.minLocalSize,
                                        flags.simpleShard,
                                        flags.expertParallel,
                                        flags.cp,
                                        flags.pp,
                                        flags.dp,
                                        {flags.stages.begin(), flags.stages.end()},
                                        flags.sequenceParallel,
                                        flags.shardWeights,
                                        flags.overlap});
      });
  PassPipelineRegistration<LoweringFlags>(
      "kerf-lower", "Lower rank functions to fused kernels on a planned arena",
      [](OpPassManager &passes, const LoweringFlags &flags) {
        buildLoweringPipeline(passes, flags.target);
      });
}

} // namespace kerf
