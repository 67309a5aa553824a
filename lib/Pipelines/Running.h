// Running passes from the compiler's driver.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace kerf {

/// Verifying the IR after each pass would double the time for a large model, so callers do that.
inline mlir::LogicalResult runUnchecked(mlir::ModuleOp module,
                                        llvm::function_ref<void(mlir::PassManager &)> add) {
  mlir::PassManager passes(module.getContext());
  add(passes);
  passes.enableVerifier(false);
  return passes.run(module);
}

/// The driver's own work, as a step of a pipeline. It must leave all analyses valid.
template <typename Op>
class Callback : public mlir::PassWrapper<Callback<Op>, mlir::OperationPass<Op>> {
public:
  using Work = std::function<mlir::LogicalResult(Op, mlir::AnalysisManager)>;

  explicit Callback(Work work) : work(std::move(work)) {}

  void runOnOperation() override {
    if (mlir::failed(work(this->getOperation(), this->getAnalysisManager())))
      this->signalPassFailure();
    this->markAllAnalysesPreserved();
  }

private:
  Work work;
};

} // namespace kerf
