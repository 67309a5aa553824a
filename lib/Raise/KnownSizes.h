// Writers compute one dynamic size in many ways. This gives it one value, so that sizes can be
// compared by identity.
#pragma once

#include "kerf/Analysis/Shapes.h"
#include "kerf/Dialect/Kerf/TensorBuilder.h"

namespace kerf::raising {

/// Whether it has a dynamic argument, and only ops whose shapes graph::Shapes can infer.
bool hasSizesToInfer(mlir::func::FuncOp function);

/// It knows what follows from the arguments' sizes, and nothing in a function with other dialects'
/// ops. Each value is built where `b` stands when it is first asked for.
class KnownSizes {
public:
  KnownSizes(mlir::func::FuncOp function, TensorBuilder &b);

  /// Builds the checks that sizes which now have one value are indeed equal.
  void requireEqualInputs();
  /// Of a value of the function as it was. Each is null if it is not known.
  mlir::Value valueOf(mlir::Value scalar);
  mlir::Value sizeOf(mlir::Value tensor, int64_t dim);
  /// A size that is no sum or product of others, such as a quotient, is `copy` from here on.
  void note(mlir::Value scalar, mlir::Value copy);
  /// Once it has checked that two sizes are equal, they have one value.
  void noteCheck(RequireOp check);

private:
  mlir::Value build(const graph::Count &count);

  mlir::func::FuncOp function;
  TensorBuilder &b;
  graph::SizeTable table;
  std::optional<graph::Shapes> shapes;
  std::map<graph::Count, mlir::Value> built;
};

} // namespace kerf::raising
