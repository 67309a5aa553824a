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
  ListOption<int64_t> split{*this, "split", llvm::cl::desc("The share of each rank along tp")};
  Option<bool> wholeGroups{*this, "whole-groups",
                           llvm::cl::desc("Let no rank read part of two groups of heads")};
  Option<std::string> tpPlan{*this, "tp-plan",
                             llvm::cl::desc("A file with a transformers tp_plan")};
  Option<int64_t> devices{*this, "devices", llvm::cl::desc("Choose the plan for so many devices")};
  Option<int64_t> nodes{*this, "nodes", llvm::cl::desc("The hosts that they are in")};
  Option<std::string> hardware{*this, "hardware", llvm::cl::desc("Presets, or a profile's file")};
  Option<std::string> memory{*this, "memory", llvm::cl::desc("Each device's memory")};
  Option<int64_t> prompt{*this, "prompt", llvm::cl::desc("Tokens in each prompt")};
  Option<int64_t> generate{*this, "generate", llvm::cl::desc("New tokens for each request")};
  Option<int64_t> batch{*this, "batch", llvm::cl::desc("Requests at once")};
  Option<std::string> objective{*this, "objective", llvm::cl::desc("latency or throughput")};

  ShardingOptions sharding() const {
    return {tp,
            minLocalSize,
            simpleShard,
            expertParallel,
            cp,
            pp,
            dp,
            {stages.begin(), stages.end()},
            sequenceParallel,
            shardWeights,
            overlap,
            {split.begin(), split.end()},
            wholeGroups,
            tpPlan};
  }

  SearchOptions search() const {
    return {devices, nodes,     hardware,
            memory,  prompt,    generate,
            batch,   objective, {tp.hasValue(), cp.hasValue(), pp.hasValue(), dp.hasValue()}};
  }
};

struct LoweringFlags : PassPipelineOptions<LoweringFlags> {
  Option<Target> target{*this, "target", llvm::cl::desc("Where the program will run"),
                        llvm::cl::init(Target::Cpu),
                        llvm::cl::values(clEnumValN(Target::Cpu, "cpu", "f32 activations"),
                                         clEnumValN(Target::Cuda, "cuda", "the model's type"))};
};

} // namespace

void buildAutoShardPipeline(OpPassManager &modulePasses, const ShardingOptions &options) {
  if (!options.tpPlan.empty())
    modulePasses.addPass(createReadTpPlanPass({options.tpPlan}));
  modulePasses.addPass(createDetectPatternsPass({options.simpleShard, options.expertParallel}));
  modulePasses.addPass(createPlanPass(
      {options.tp, options.minLocalSize, llvm::to_vector(options.split), options.wholeGroups}));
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
  modulePasses.addPass(createSplitSamplingPass());
  modulePasses.addNestedPass<func::FuncOp>(createPlanArenaPass());
}

void registerPassesAndPipelines() {
  registerKerfTransformsPasses();
  registerKerfConversionPasses();
  PassPipelineRegistration<AutoShardFlags>(
      "kerf-auto-shard", "Shard each function over the ranks, from its graph alone",
      [](OpPassManager &passes, const AutoShardFlags &flags) {
        if (flags.search().isEmpty())
          buildAutoShardPipeline(passes, flags.sharding());
        else
          passes.addPass(createChoosePlanPass(flags.sharding(), flags.search()));
      });
  PassPipelineRegistration<LoweringFlags>(
      "kerf-lower", "Lower rank functions to fused kernels on a planned arena",
      [](OpPassManager &passes, const LoweringFlags &flags) {
        buildLoweringPipeline(passes, flags.target);
      });
}

} // namespace kerf
