#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Pipelines/Pipelines.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/Extensions/InlinerExtension.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace kerf {

void registerDialects(DialectRegistry &registry) {
  registry.insert<KerfDialect, rt::RuntimeDialect, arith::ArithDialect, func::FuncDialect,
                  math::MathDialect, scf::SCFDialect, tensor::TensorDialect>();
  func::registerInlinerExtension(registry);
}

} // namespace kerf
