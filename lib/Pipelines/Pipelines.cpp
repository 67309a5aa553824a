#include "kerf/Pipelines/Pipelines.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;

namespace kerf {
namespace {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and members
struct AutoShardFlags : PassPipelineOptions<AutoShardFlags> {
  template <typename T>
  using Flag =
      std::conditional_t<std::is_same_v<T, std::vector<int64_t>>, ListOption<int64_t>, Option<T>>;

#define KERF_OPTION(type, member, initial, flag, metavar, help)                                    \
  Flag<type> member{*this, flag, llvm::cl::desc(help)};
#include "kerf/Pipelines/SearchOptions.def"
#include "kerf/Pipelines/ShardingOptions.def"
#undef KERF_OPTION

  static void read(const ListOption<int64_t> &flag, std::vector<int64_t> &values) {
    values.assign(flag.begin(), flag.end());
  }
  template <typename T>
  static void read(const Option<T> &flag, T &value) {
    if (flag.hasValue())
      value = flag.getValue();
  }

#define KERF_OPTION(type, member, ...) read(member, options.member);
  ShardingOptions sharding() const {
    ShardingOptions options;
#include "kerf/Pipelines/ShardingOptions.def"
    return options;
  }

  SearchOptions search() const {
    SearchOptions options{
        .pinnedAxes = {tp.hasValue(), cp.hasValue(), pp.hasValue(), dp.hasValue()}};
#include "kerf/Pipelines/SearchOptions.def"
    return options;
  }
#undef KERF_OPTION
};
// NOLINTEND(bugprone-macro-parentheses)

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
  modulePasses.addPass(createDetectPatternsPass(
      {options.simpleShard, options.expertParallel, options.reproducible}));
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
  if (options.dp != 1 || options.pp != 1 || options.shardWeights || options.shardExperts)
    modulePasses.addPass(
        createReplicatePass({options.dp, options.shardWeights, options.shardExperts}));
  if (options.overlap)
    modulePasses.addPass(createOverlapPass());
}

void buildLoweringPipeline(OpPassManager &modulePasses, Target target) {
  modulePasses.addPass(createLowerGraphPass({std::string(nameOf(target))}));
  OpPassManager &passes = modulePasses.nest<func::FuncOp>();
  passes.addPass(createLowerToRuntimePass({std::string(nameOf(target))}));
  passes.addPass(createSelectOutputsPass());
  passes.addPass(createMergeLinearsPass());
  passes.addPass(createFuseKernelsPass({std::string(nameOf(target))}));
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
