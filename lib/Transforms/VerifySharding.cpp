#include "kerf/Transforms/Passes.h"
#include "kerf/Verify/Gradients.h"
#include "kerf/Verify/Order.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_VERIFYSHARDINGPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

LogicalResult verifySharding(ModuleOp module, AnalysisManager analyses) {
  SymbolTable symbols(module);
  llvm::SetVector<func::FuncOp> originals;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (!getRank(function))
      continue;
    auto name = function->getAttrOfType<FlatSymbolRefAttr>(attr::kOriginal);
    auto original = symbols.lookup<func::FuncOp>(name.getAttr());
    if (!original || !isOriginal(original))
      return emitError(function.getLoc())
             << "@" << function.getName() << " cannot be verified without its original, " << name;
    originals.insert(original);
  }
  if (originals.empty())
    return emitError(module.getLoc())
           << "there are no rank functions to verify; run --kerf-auto-shard first";
  for (func::FuncOp original : originals) {
    const auto &holdings = analyses.getChildAnalysis<verifier::HoldingsAnalysis>(original).holdings;
    std::optional<verifier::Fault> fault =
        holdings.fault ? holdings.fault : verifier::checkGradients(original, holdings);
    if (fault = fault ? fault : verifier::checkOrder(original, holdings); fault) {
      Location place = fault->op->getLoc();
      auto named = place->findInstanceOf<NameLoc>();
      return emitError(place) << "'" << fault->op->getName() << "' "
                              << (named ? "(" + named.getName().str() + ") " : "")
                              << fault->message;
    }
  }
  return success();
}

struct VerifyShardingPass : impl::VerifyShardingPassBase<VerifyShardingPass> {
  void runOnOperation() override {
    if (failed(verifySharding(getOperation(), getAnalysisManager())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace kerf
