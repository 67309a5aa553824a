// A plain interpreter of model IR in float64, written from the ops' descriptions. It shares no
// code with the lowering or the kernels, and is slow.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <map>
#include <string>
#include <vector>

namespace kerf::test::reference {

/// Dense and row-major. Integers and truth values are doubles too.
struct Tensor {
  llvm::SmallVector<int64_t> shape;
  std::vector<double> values;
};

/// By name, as they are stored. Each matrix of a stacked weight has its own name.
using Weights = std::map<std::string, std::vector<float>>;

/// The results of an unsharded function. It throws for an op that it does not know.
std::vector<Tensor> evaluate(mlir::func::FuncOp function, const std::vector<Tensor> &arguments,
                             const Weights &weights);

} // namespace kerf::test::reference
