#include "kerf/Raise/Raise.h"

#include "Patterns.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace kerf {
namespace {

/// Makes a remark of each reason for a mismatch, once.
struct Explainer : RewriterBase::Listener {
  void notifyMatchFailure(Location location, function_ref<void(Diagnostic &)> explain) override {
    Diagnostic reason(location, DiagnosticSeverity::Remark);
    explain(reason);
    if (given.insert({location, StringAttr::get(location.getContext(), reason.str())}).second)
      emitRemark(location, reason.str());
  }

  DenseSet<std::pair<Location, StringAttr>> given;
};

} // namespace

void raiseIdioms(Operation *root, bool explains, bool isNormalized) {
  enum Stage : uint8_t { Shapes, Algebra, Idioms, Final };
  Explainer explainer;
  for (Stage stage : {Shapes, Algebra, Idioms, Final}) {
    RewritePatternSet patterns(root->getContext());
    raising::addShapePatterns(patterns);
    if (!isNormalized)
      raising::addFlatteningPatterns(patterns);
    raising::addWeightPatterns(patterns);
    if (stage == Algebra) {
      raising::addAlgebraPatterns(patterns);
      raising::addSoftmaxPatterns(patterns);
    }
    if (stage >= Idioms) {
      raising::addNormPatterns(patterns);
      raising::addRotationPatterns(patterns);
      raising::addLayerPatterns(patterns);
      raising::addAttentionPatterns(patterns);
      raising::addHeadPatterns(patterns);
    }
    if (stage == Final) {
      raising::addFinalPatterns(patterns);
      raising::addLatentPatterns(patterns);
    }
    FrozenRewritePatternSet frozen(std::move(patterns));
    auto config = GreedyRewriteConfig().setUseTopDownTraversal().enableConstantCSE(false);
    // Not converging would only leave some idioms as they are. The limit ends patterns that undo
    // each other, which the driver would otherwise run forever.
    int64_t ops = 0;
    root->walk([&](Operation *) { ++ops; });
    config.setMaxNumRewrites(64 * ops);
    (void)applyPatternsGreedily(root, frozen, config);
    // A mismatch along the way may match later, so the reasons come from a copy of the result.
    if (explains && stage >= Idioms)
      (void)applyPatternsGreedily(OwningOpRef<Operation *>(root->clone()).get(), frozen,
                                  config.setListener(&explainer));
    if (stage == Final)
      root->walk([&](func::FuncOp function) {
        for (auto step : {raising::joinLoopsOverHeads, raising::raiseHeadMatmuls,
                          raising::joinGroupsOfHeads, raising::unrollBatchesOfWeights})
          if (step(function))
            (void)applyPatternsGreedily(function, frozen, config.setListener(nullptr));
      });
    // The patterns recognise a value by its identity.
    IRRewriter rewriter(root->getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, root);
  }
}

} // namespace kerf
