// Gives an op of the host's a sharding rule, and shards a module that has it: own_op MODEL.mlir
#include <kerf/Dialect/Kerf/Kerf.h>
#include <kerf/Pipelines/Pipelines.h>
#include <kerf/Transforms/Passes.h>

#include <mlir/Dialect/Tosa/IR/TosaOps.h>
#include <mlir/Parser/Parser.h>

namespace {

/// tosa.reverse stands for the host's op. It needs its axis whole, and no other dimension.
struct ReverseRule : kerf::ShardableOpInterface::ExternalModel<ReverseRule, mlir::tosa::ReverseOp> {
  static kerf::ShardingRule getShardingRule(mlir::Operation *op) {
    kerf::ShardingRule rule;
    kerf::TensorRule tensor;
    for (auto [dim, size] : llvm::enumerate(kerf::shapeOf(op->getResult(0))))
      tensor.dims.push_back(rule.add(size, dim == mlir::cast<mlir::tosa::ReverseOp>(op).getAxis()
                                               ? kerf::FactorKind::Whole
                                               : kerf::FactorKind::Parallel));
    rule.operands = rule.results = {tensor};
    return rule;
  }
};

} // namespace

int main(int argc, char **argv) {
  if (argc != 2)
    return 2;
  mlir::DialectRegistry registry;
  kerf::registerDialects(registry);
  registry.addExtension(+[](mlir::MLIRContext *context, mlir::tosa::TosaDialect *) {
    mlir::tosa::ReverseOp::attachInterface<ReverseRule>(*context);
  });
  mlir::MLIRContext context(registry);

  auto module = mlir::parseSourceFile<mlir::ModuleOp>(argv[1], &context);
  mlir::PassManager passes(&context);
  kerf::buildAutoShardPipeline(passes, {.tp = 3});
  passes.addPass(kerf::createVerifyShardingPass());
  if (!module || failed(passes.run(*module)))
    return 1;
  module->print(llvm::outs());
  return 0;
}
