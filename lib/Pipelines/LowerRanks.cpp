#include "LowerRanks.h"

#include "Running.h"

#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Pipelines/Pipelines.h"
#include "kerf/Target/Program.h"
#include "kerf/Verify/Holdings.h"

using namespace mlir;

namespace kerf {
namespace {

/// What the bundle needs to know of a lowered rank, from one walk over its ops.
struct RankSurvey {
  int64_t collectivesOfAllTokens = 0;
  bool awaits = false, gathers = false;

  LogicalResult add(Operation &op) {
    // Most ops are probes, which nothing of the model's can make invalid.
    if (isa<rt::ProbeOp>(op))
      return success();
    if (failed(op.getName().verifyInvariants(&op)))
      return failure();
    auto rows = dyn_cast<rt::GatherRowsOp>(op);
    awaits |= isa<rt::AwaitOp>(op);
    gathers |= isa<rt::GatherWeightOp>(op) ||
               (rows && rows.getResult().getType().getShare() == rt::Share::AllReplicas);
    collectivesOfAllTokens +=
        rt::isCollective(&op) && !cast<rt::BufferType>(op.getResultTypes()[0]).getOutputs();
    return success();
  }
};

/// Lowering computes only the wanted rows after a rank's last op that needs all tokens. In IR that
/// was sharded by hand, that op may lie between other collectives on each rank.
LogicalResult checkRowsAgree(ArrayRef<func::FuncOp> ranks, ArrayRef<RankSurvey> surveys,
                             const Mesh &mesh) {
  for (auto [rank, function] : llvm::enumerate(ranks))
    if (size_t first = rank - rank % mesh.stride(MeshAxis::Pp);
        surveys[rank].collectivesOfAllTokens != surveys[first].collectivesOfAllTokens)
      return emitError(function->getLoc())
             << "for a bundle, ranks " << first << " and " << rank << " must have their last "
             << "op that needs all tokens between the same two collectives";
  return success();
}

} // namespace

void eraseAlikeReplicas(func::FuncOp entry, AnalysisManager moduleAnalyses) {
  auto &holdings = moduleAnalyses.getChildAnalysis<verifier::HoldingsAnalysis>(entry).holdings;
  if (!std::exchange(holdings.skipsReplicas, false))
    return;
  SmallVector<func::FuncOp> ranks = getRankFunctions(entry);
  int inOne = getMesh(ranks.front()).value_or(Mesh()).stride(MeshAxis::Dp);
  for (func::FuncOp rank : llvm::drop_begin(ranks, inOne))
    rank.erase();
}

FailureOr<std::vector<Bundle::Program>> lowerRanks(func::FuncOp entry, Manifest &manifest) {
  auto module = entry->getParentOfType<ModuleOp>();
  for (auto function : llvm::make_early_inc_range(module.getOps<func::FuncOp>()))
    if (getRank(function) && function->getAttr(attr::kOriginal) != SymbolRefAttr::get(entry))
      function.erase();
  SmallVector<func::FuncOp> ranks = getRankFunctions(entry);
  llvm::erase(ranks, nullptr);
  manifest.mesh = getMesh(ranks.front()).value_or(Mesh());

  std::vector<Bundle::Program> programs(ranks.size());
  std::vector<RankSurvey> surveys(ranks.size());
  // As the last pass on a rank, this finds its ops still in the cache.
  auto serialize = [&](func::FuncOp function, AnalysisManager) {
    std::optional<int64_t> rank = getRank(function);
    if (!rank)
      return success();
    for (Operation &op : function.getOps())
      if (failed(surveys[*rank].add(op)))
        return failure();
    FailureOr<std::string> program = serializeProgram(function);
    if (failed(program))
      return failure();
    programs[*rank] = Bundle::Program(std::move(*program));
    function.eraseBody();
    return success();
  };
  auto lower = [&](PassManager &passes) {
    buildLoweringPipeline(passes, manifest.target);
    passes.addNestedPass<func::FuncOp>(std::make_unique<Callback<func::FuncOp>>(serialize));
  };
  bool isGraph = !isLanguageModel(entry);
  if (failed(runUnchecked(module, lower)) ||
      failed(isGraph ? describeGraph(entry, manifest) : describeModel(entry, manifest)) ||
      (!isGraph && failed(checkRowsAgree(ranks, surveys, manifest.mesh))))
    return failure();
  // Two halves of a prefill would each gather the weights, and replicas halve different steps.
  manifest.overlaps = !isGraph && llvm::any_of(surveys, std::mem_fn(&RankSurvey::awaits)) &&
                      llvm::none_of(surveys, std::mem_fn(&RankSurvey::gathers));
  return programs;
}

} // namespace kerf
