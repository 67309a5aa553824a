#include "Patterns.h"

#include "kerf/Transforms/Passes.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_RAISEPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct RaisePass : impl::RaisePassBase<RaisePass> {
  void runOnOperation() override {
    enum Stage : uint8_t { Shapes, Idioms, Final };
    for (Stage stage : {Shapes, Idioms, Final}) {
      RewritePatternSet patterns(&getContext());
      raising::addShapePatterns(patterns);
      if (stage >= Idioms) {
        raising::addLayerPatterns(patterns);
        raising::addAttentionPatterns(patterns);
      }
      if (stage == Final)
        raising::addFinalPatterns(patterns);
      // Not converging would only leave some idioms as they are.
      (void)applyPatternsGreedily(
          getOperation(), std::move(patterns),
          GreedyRewriteConfig().setUseTopDownTraversal().enableFolding(false));
      // The patterns recognise a value by its identity.
      IRRewriter rewriter(&getContext());
      DominanceInfo dominance;
      eliminateCommonSubExpressions(rewriter, dominance, getOperation());
    }
  }
};

} // namespace
} // namespace kerf
