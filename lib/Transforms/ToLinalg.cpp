#include "kerf/Transforms/Passes.h"
#include "kerf/Upstream/Upstream.h"

namespace kerf {

#define GEN_PASS_DEF_TOLINALGPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct ToLinalgPass : impl::ToLinalgPassBase<ToLinalgPass> {
  void getDependentDialects(mlir::DialectRegistry &registry) const override {
    registerUpstreamDialects(registry);
  }

  void runOnOperation() override {
    if (failed(convertToLinalg(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace kerf
