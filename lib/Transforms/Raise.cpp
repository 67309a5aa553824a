#include "kerf/Raise/Raise.h"

#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"
#include "kerf/Upstream/Upstream.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"

namespace kerf {

#define GEN_PASS_DEF_RAISEPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct RaisePass : impl::RaisePassBase<RaisePass> {
  using Base::Base;

  void getDependentDialects(mlir::DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registerUpstreamDialects(registry);
  }

  void runOnOperation() override {
    auto translated = translateToKerf(getOperation());
    if (failed(translated)) {
      signalPassFailure();
      return;
    }
    for (mlir::func::FuncOp function : *translated) {
      // Layers that share a weight each repeat its views, and would hide that it is one.
      mlir::IRRewriter rewriter(&getContext());
      mlir::DominanceInfo dominance;
      mlir::eliminateCommonSubExpressions(rewriter, dominance, function);
      normalizeLayouts(function);
    }
    if (translated->empty())
      raiseIdioms(getOperation(), explain);
    else
      for (auto function : getOperation().getOps<mlir::func::FuncOp>())
        raiseIdioms(function, explain, llvm::is_contained(*translated, function));
  }
};

} // namespace
} // namespace kerf
