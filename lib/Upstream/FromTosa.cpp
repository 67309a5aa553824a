// TOSA goes to linalg by upstream's own conversion.
#include "Translation.h"

#include "mlir/Conversion/TosaToArith/TosaToArith.h"
#include "mlir/Conversion/TosaToLinalg/TosaToLinalg.h"
#include "mlir/Conversion/TosaToTensor/TosaToTensor.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/Transforms/DialectConversion.h"

using namespace mlir;

namespace kerf::upstream {

LogicalResult convertTosa(func::FuncOp function) {
  TypeConverter types;
  types.addConversion([](Type type) { return type; });
  RewritePatternSet patterns(function.getContext());
  tosa::populateTosaToLinalgNamedConversionPatterns(types, &patterns, {});
  tosa::populateTosaToLinalgConversionPatterns(types, &patterns);
  tosa::populateTosaToTensorConversionPatterns(types, &patterns);
  tosa::populateTosaToArithConversionPatterns(&patterns);
  ConversionTarget target(*function.getContext());
  // Its patterns take ranks for granted.
  target.markUnknownOpDynamicallyLegal([](Operation *op) {
    bool stays = dialectOf(op) != "tosa" || isa<tosa::ConstShapeOp, tosa::ScatterOp>(op) ||
                 llvm::any_of(op->getOperandTypes(), llvm::IsaPred<UnrankedTensorType>) ||
                 llvm::any_of(op->getResultTypes(), llvm::IsaPred<UnrankedTensorType>);
    return stays ? std::optional(true) : std::nullopt;
  });
  DenseSet<Operation *> given;
  function.walk([&](scf::IfOp choice) { given.insert(choice); });
  // TOSA's folders abort on a constant that is a resource, as torch-mlir's weights are.
  ConversionConfig config;
  config.foldingMode = DialectConversionFoldingMode::Never;
  if (failed(applyPartialConversion(function, target, std::move(patterns), config)))
    return failure();
  // Each new choice repeats a dynamic size that turns out to be 1. Kerf requires equal sizes
  // instead.
  function.walk([&](scf::IfOp choice) {
    if (given.contains(choice) || isa<linalg::LinalgOp>(choice->getParentOp()) ||
        !llvm::hasSingleElement(*choice.elseBlock()))
      return;
    choice.replaceAllUsesWith(choice.elseYield().getOperands());
    choice.erase();
  });
  return success();
}

} // namespace kerf::upstream
