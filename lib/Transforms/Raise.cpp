#include "kerf/Raise/Raise.h"

#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

namespace kerf {

#define GEN_PASS_DEF_RAISEPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct RaisePass : impl::RaisePassBase<RaisePass> {
  using Base::Base;

  void runOnOperation() override { raiseIdioms(getOperation(), explain); }
};

} // namespace
} // namespace kerf
