#include "kerf/Pipelines/Choose.h"

#include "kerf/Analysis/Blocks.h"
#include "kerf/Analysis/Layers.h"
#include "kerf/Analysis/PerExpert.h"
#include "kerf/Analysis/Work.h"
#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Planning/Stages.h"
#include "kerf/Transforms/Passes.h"
#include "kerf/Verify/Batch.h"

#include "support/Units.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf {
namespace {

std::optional<std::vector<ModelWork>> findWorks(func::FuncOp function, const ShardingOptions &given,
                                                bool searches) {
  bool hasExperts =
      !function.getOps<DispatchOp>().empty() && !given.simpleShard && !given.reproducible;
  std::vector<ModelWork> works;
  for (int experts = 0; experts <= (searches && hasExperts && !given.expertParallel); ++experts) {
    for (int tokens = 0;
         tokens <= (searches && isLanguageModel(function) && !given.sequenceParallel); ++tokens) {
      ShardingOptions options = given;
      options.expertParallel |= experts == 1;
      options.sequenceParallel |= tokens == 1;
      std::optional<ModelWork> work = findWork(function, options);
      if (!work)
        return std::nullopt;
      works.push_back(std::move(*work));
    }
  }
  if (searches && hasExperts && !given.shardExperts && !given.shardWeights &&
      isLanguageModel(function) &&
      llvm::all_of(findMixtures(function), std::mem_fn(&Mixture::canMove)))
    for (size_t index : llvm::seq(works.size()))
      works.emplace_back(ModelWork(works[index])).shardExperts = true;
  return works;
}

std::vector<NarrowerModel> findNarrower(func::FuncOp original, const ShardingOptions &given,
                                        bool searches, bool isF32) {
  ScopedDiagnosticHandler quiet(original.getContext(), [](Diagnostic &) { return success(); });
  std::vector<NarrowerModel> models;
  for (std::string codes : {"", "fp8", "int4"}) {
    OwningOpRef<ModuleOp> module = ModuleOp::create(original.getLoc());
    func::FuncOp function = original.clone();
    module->push_back(function);
    PassManager passes(original.getContext());
    SmallVector<std::string> flags;
    if (isF32) {
      passes.addPass(createSetDTypePass({"bf16"}));
      flags.push_back("--dtype bf16");
    }
    if (!codes.empty()) {
      passes.addPass(createQuantizePass({codes}));
      flags.push_back("--quantize " + codes);
    }
    if (flags.empty() || failed(passes.run(*module)))
      continue;
    // Published FP8 checkpoints have a few more scales, and should fit too where FP8 is offered.
    for (WeightOp weight : function.getOps<WeightOp>()) {
      if (std::optional<Encoding> encoding = encodingOf(weight); encoding && codes == "fp8") {
        encoding->block[1] = 128;
        setEncoding(weight, *encoding);
      }
    }
    if (std::optional<std::vector<ModelWork>> works = findWorks(function, given, searches))
      models.push_back({llvm::join(flags, " "), std::move(*works)});
  }
  return models;
}

FailureOr<Workload> findWorkload(MLIRContext *context, const SearchOptions &search,
                                 const ModelWork &work, int devices) {
  std::string objective = lowercase(search.objective);
  if (!llvm::is_contained({"", "latency", "throughput"}, objective))
    return diagnose(context, "the objective is latency or throughput, not '", search.objective,
                    "'");
  for (int64_t count : {search.prompt, search.generate, search.batch})
    if (count < 0 || count > 1 << 24)
      return diagnose(context, "prompt, generate and batch must be from 1 to ", 1 << 24, ", not ",
                      count);
  int64_t longest = work.contextLength ? work.contextLength : INT32_MAX;
  Workload load{search.prompt, search.generate, search.batch,
                objective == "throughput" ? Objective::Throughput : Objective::Latency};
  if (!load.prompt)
    load.prompt = std::clamp<int64_t>(std::min(longest / 2, longest - load.generate), 1, 512);
  if (!load.generate)
    load.generate = std::clamp<int64_t>(longest - load.prompt, 1, 128);
  if (!load.batch)
    load.batch = load.objective == Objective::Latency ? 1 : 32 * devices;
  if (!work.isLanguageModel() && search.generate)
    return diagnose(context, "generate needs a language model, from token ids to logits");
  if (!work.isLanguageModel())
    load.generate = 0;
  if (load.prompt + load.generate - 1 > longest)
    return diagnose(context, "a prompt of ", load.prompt, " tokens and ", load.generate,
                    " new ones are past the model's context length of ", longest);
  return load;
}

/// The least mesh within the constraints.
Mesh leastOf(const Constraints &limits) {
  Mesh mesh = limits.mesh;
  for (int &size : mesh.sizes)
    size = std::max(size, 1);
  return mesh;
}

FailureOr<Constraints> findConstraints(MLIRContext *context, ShardingOptions given,
                                       const SearchOptions &search, bool searches) {
  Constraints limits{
      .wholeGroups = given.wholeGroups, .split = given.split, .stages = given.stages};
  for (MeshAxis axis : kMeshAxes) {
    int64_t size = given.ranksAlong(axis);
    size_t listed = axis == MeshAxis::Tp   ? given.split.size()
                    : axis == MeshAxis::Pp ? given.stages.size()
                                           : 0;
    bool isPinned = !searches || size != 1 || search.pinnedAxes[static_cast<size_t>(axis)];
    limits.mesh[axis] = static_cast<int>(isPinned ? size : listed);
    if (size < 1 || size > kMaxRanks)
      return diagnose(context, nameOf(axis), " must be from 1 to ", kMaxRanks, ", not ", size);
  }
  if (std::optional<std::string> problem = checkSplit(limits.split, limits.mesh[MeshAxis::Tp]))
    return diagnose(context, *problem);
  if (given.minLocalSize < 1 || given.minLocalSize > INT32_MAX)
    return diagnose(context, "min-local-size must be from 1 to ", INT32_MAX);
  if (Mesh mesh = leastOf(limits); !mesh.isValid())
    return diagnose(context, "the mesh ", mesh.str(), " has over ", kMaxRanks, " ranks");
  return limits;
}

LogicalResult check(MLIRContext *context, const Constraints &limits, const Problem &problem) {
  Mesh mesh = leastOf(limits);
  const ModelWork &work = problem.works.front();
  if (mesh.ranks() > problem.hardware.size())
    return diagnose(context, "the mesh ", mesh.str(), " has ", mesh.ranks(),
                    " ranks, but there are only ", problem.hardware.size(), " device(s)");
  if (!work.isLanguageModel() && mesh[MeshAxis::Cp] * mesh[MeshAxis::Pp] > 1)
    return diagnose(
        context, "the mesh ", mesh.str(),
        " needs a language model, from token ids to logits; shard this one along tp or dp");
  if (std::optional<std::string> problem =
          checkStages(limits.stages, mesh[MeshAxis::Pp], std::ssize(work.layers) - 2))
    return diagnose(context, *problem);
  return success();
}

/// Without a batch from the user, that for throughput is halved until it fits.
void shrinkBatch(CostModel &costs, const Constraints &limits, bool searches) {
  Search search(costs, limits);
  for (int64_t &batch = costs.problem.workload.batch; batch > 1 && !search.fits(searches);)
    batch /= 2;
}

std::optional<Choice> findChoice(func::FuncOp function, const ShardingOptions &given,
                                 const SearchOptions &search, Target target) {
  bool hasMesh = given.tp != 1 || given.cp != 1 || given.pp != 1 || given.dp != 1 ||
                 llvm::is_contained(search.pinnedAxes, true);
  MLIRContext *context = function.getContext();
  FailureOr<Constraints> stated =
      hasMesh ? findConstraints(context, given, search, false) : Constraints();
  if (failed(stated))
    return std::nullopt;
  Hardware hardware = findHardware({search.devices, search.nodes, search.hardware, search.memory},
                                   target == Target::Cuda, hasMesh ? leastOf(*stated).ranks() : 0);
  bool hasOwnHardware = !search.hardware.empty() || !search.memory.empty();
  bool searches = search.devices > 0 || (!hasMesh && (hasOwnHardware || search.nodes > 0));
  FailureOr<Constraints> found = findConstraints(context, given, search, searches);
  if (failed(found))
    return std::nullopt;
  const Constraints &limits = *found;
  std::optional<std::vector<ModelWork>> works = findWorks(function, given, searches);
  if (!works)
    return std::nullopt;
  FailureOr<Workload> workload = findWorkload(context, search, works->front(), hardware.size());
  if (failed(workload))
    return std::nullopt;
  bool isF32 = works->front().elementBytes == 4;
  CostModel costs({std::move(*works), hardware, *workload, given.minLocalSize, given.shardWeights,
                   given.overlap, [&] { return findNarrower(function, given, searches, isF32); }});
  if (failed(check(context, limits, costs.problem)))
    return std::nullopt;
  if (search.batch == 0)
    shrinkBatch(costs, limits, searches);
  Choice choice{given,
                searches ? PlanReport::search(costs, limits)
                         : PlanReport::forMesh(costs, limits, hasOwnHardware),
                !hardware.host};

  const Layout &layout = choice.planReport.entries.front().layout;
  ShardingOptions &chosen = choice.sharding;
  for (MeshAxis axis : kMeshAxes)
    chosen.ranksAlong(axis) = layout.mesh[axis];
  chosen.split = layout.split;
  chosen.stages = layout.stages;
  chosen.wholeGroups = layout.wholeGroups;
  chosen.sequenceParallel = choice.planReport.sequenceParallel;
  chosen.expertParallel = choice.planReport.expertParallel;
  chosen.shardExperts = choice.planReport.shardExperts;
  if (!given.tpPlan.empty()) {
    for (PlanReport::Entry &entry : choice.planReport.entries)
      entry.options += " --tp-plan " + quoteForShell(given.tpPlan);
    ShardingOptions own = chosen;
    own.tpPlan.clear();
    Problem problem = costs.problem;
    problem.works = findWorks(function, own, /*searches=*/false).value();
    CostModel ownCosts(std::move(problem));
    choice.planReport.compareWith(ownCosts, "Kerf's own plan");
  }
  for (PlanReport::Entry &entry : choice.planReport.entries)
    entry.options += cat(given.simpleShard ? " --simple-shard" : "",
                         given.reproducible ? " --reproducible" : "");
  return choice;
}

class ChoosePlanPass : public PassWrapper<ChoosePlanPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ChoosePlanPass)

  ChoosePlanPass(ShardingOptions given, SearchOptions search)
      : given(std::move(given)), search(std::move(search)) {}

  StringRef getArgument() const override { return "kerf-choose-plan"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<KerfDialect>();
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    std::optional<Choice> choice;
    auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
    llvm::erase_if(functions, [](func::FuncOp function) { return function.isExternal(); });
    if (functions.size() == 1 && isOriginal(functions[0]))
      choice = choosePlan(functions[0], given, search, Target::Cpu);
    else
      emitError(module.getLoc(), "choosing a plan needs a module with one unsharded function");
    OpPassManager passes(ModuleOp::getOperationName());
    if (choice) {
      emitRemark(UnknownLoc::get(&getContext()), choice->planReport.toText());
      buildAutoShardPipeline(passes, choice->sharding);
    }
    if (!choice || failed(runPipeline(passes, module)))
      signalPassFailure();
  }

private:
  ShardingOptions given;
  SearchOptions search;
};

} // namespace

std::string quoteForShell(StringRef word) {
  if (llvm::all_of(word,
                   [](char any) { return llvm::isAlnum(any) || StringRef("+-./_").contains(any); }))
    return word.str();
  return "'" + llvm::join(llvm::split(word, '\''), R"('\'')") + "'";
}

/// Runs the first passes on a copy. Where collectives go does not depend on the number of ranks.
std::optional<ModelWork> findWork(func::FuncOp original, const ShardingOptions &options) {
  MLIRContext *context = original.getContext();
  ScopedDiagnosticHandler withoutRemarks(context, [](Diagnostic &diagnostic) {
    return success(diagnostic.getSeverity() == DiagnosticSeverity::Remark);
  });
  OwningOpRef<ModuleOp> module = ModuleOp::create(original.getLoc());
  func::FuncOp function = original.clone();
  module->push_back(function);
  PassManager detect(context), insert(context);
  if (!options.tpPlan.empty())
    detect.addPass(createReadTpPlanPass({options.tpPlan}));
  detect.addPass(createDetectPatternsPass(
      {options.simpleShard, options.expertParallel, options.reproducible}));
  insert.addPass(createPlanPass({2}));
  insert.addPass(createFindLayersPass());
  insert.addPass(createInsertCollectivesPass({options.sequenceParallel}));
  detect.enableVerifier(false);
  insert.enableVerifier(false);
  if (failed(detect.run(*module)))
    return std::nullopt;
  std::vector<BlockShape> blocks = findBlockShapes(function);
  keepCuts(function);
  if (failed(insert.run(*module)))
    return std::nullopt;
  ModelWork work = readWork(cast<func::FuncOp>(function->getNextNode()), std::move(blocks));
  work.sequenceParallel = options.sequenceParallel;
  work.expertParallel = options.expertParallel;
  work.shardExperts = options.shardExperts;
  work.isReproducible = options.reproducible;
  if (isLanguageModel(original))
    work.stageCosts = Layers(original).costs;
  else
    work.allowsReplicas = verifier::findBatch(original).problem.empty();
  if (auto length = original->getAttrOfType<IntegerAttr>(attr::kContextLength))
    work.contextLength = length.getInt();
  return work;
}

std::optional<Choice> choosePlan(func::FuncOp function, const ShardingOptions &given,
                                 const SearchOptions &search, Target target,
                                 const RefusalHandler &onRefusal) {
  std::optional<Choice> choice;
  (void)diagnoseExceptions(function.getContext(), [&] {
    try {
      choice = findChoice(function, given, search, target);
    } catch (const NoPlanFits &refusal) {
      if (onRefusal)
        onRefusal(refusal.json);
      throw;
    }
  });
  return choice;
}

std::unique_ptr<Pass> createChoosePlanPass(const ShardingOptions &given,
                                           const SearchOptions &search) {
  return std::make_unique<ChoosePlanPass>(given, search);
}

} // namespace kerf
