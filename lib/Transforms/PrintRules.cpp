#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_PRINTRULESPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct PrintRulesPass : impl::PrintRulesPassBase<PrintRulesPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      std::optional<ShardingRule> rule = findShardingRule(op);
      if (!rule)
        return;
      std::string text;
      llvm::raw_string_ostream out(text);
      rule->print(out);
      emitRemark(op->getLoc(), text);
    });
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace kerf
