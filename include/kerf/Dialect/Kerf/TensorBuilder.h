// Builds the dialect's primitive ops as one would write NumPy.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/IR/TypeUtilities.h"

namespace kerf {

/// The size of a dimension.
struct Size {
  Size(int64_t fixed) : fixed(fixed) {}
  /// A `tensor<i64>`.
  explicit Size(mlir::Value value) : fixed(mlir::ShapedType::kDynamic), value(value) {}

  int64_t fixed;
  /// Null unless it is dynamic.
  mlir::Value value;
};

/// The number, if `value` is a `kerf.constant` that a double holds exactly.
std::optional<double> getNumber(mlir::Value value);

inline int64_t rankOf(mlir::Value tensor) { return std::ssize(shapeOf(tensor)); }

inline mlir::Value beforeReshapes(mlir::Value value) {
  auto reshape = value.getDefiningOp<ReshapeOp>();
  return reshape ? beforeReshapes(reshape.getInput()) : value;
}

/// Whether `type` is a tensor that the dialect's ops take.
bool isKerfTensor(mlir::Type type);

/// An op that would change nothing is left out. Operands that do not fit throw an Error.
class TensorBuilder : public mlir::ImplicitLocOpBuilder {
public:
  explicit TensorBuilder(mlir::Operation *before)
      : ImplicitLocOpBuilder(before->getLoc(), before) {}

  mlir::Value real(double number);
  mlir::Value integer(int64_t number);
  mlir::Value truth(bool holds);

  /// By default, a comparison gives i1, and any other the type of its first value that is no
  /// constant.
  mlir::Value map(Function function, llvm::ArrayRef<mlir::Value> operands,
                  mlir::Type element = nullptr);
  mlir::Value add(mlir::Value x, mlir::Value y) { return map(Function::Add, {x, y}); }
  mlir::Value sub(mlir::Value x, mlir::Value y) { return map(Function::Sub, {x, y}); }
  mlir::Value mul(mlir::Value x, mlir::Value y) { return map(Function::Mul, {x, y}); }
  mlir::Value div(mlir::Value x, mlir::Value y) { return map(Function::Div, {x, y}); }
  mlir::Value both(mlir::Value x, mlir::Value y) { return map(Function::And, {x, y}); }
  mlir::Value isZero(mlir::Value x) { return map(Function::Eq, {x, integer(0)}); }
  mlir::Value select(mlir::Value holds, mlir::Value x, mlir::Value y) {
    return map(Function::Select, {holds, x, y});
  }
  mlir::Value clamp(mlir::Value x, mlir::Value least, mlir::Value most) {
    return map(Function::Min, {map(Function::Max, {x, least}), most});
  }
  mlir::Value convert(mlir::Value x, mlir::Type element);

  Size sizeOf(mlir::Value x, int64_t dim);
  llvm::SmallVector<Size> sizesOf(mlir::Value x);
  mlir::Value valueOf(Size size) { return size.value ? size.value : integer(size.fixed); }
  /// The indices of dimension `dim`, in a tensor of that rank whose other sizes are 1.
  mlir::Value iota(Size size, int64_t dim = 0, int64_t rank = 1);

  mlir::Value reshape(mlir::Value x, llvm::ArrayRef<int64_t> shape);
  /// Joins each so many consecutive dimensions. A count of 0 makes a dimension of size 1.
  mlir::Value merge(mlir::Value x, llvm::ArrayRef<int64_t> counts);
  mlir::Value transpose(mlir::Value x, llvm::ArrayRef<int64_t> permutation);
  /// Dimension `i` becomes `dims[i]` of `rank`, and the others have size 1. One of size 1 may be
  /// dropped with -1.
  mlir::Value place(mlir::Value x, llvm::ArrayRef<int64_t> dims, int64_t rank);
  mlir::Value withUnit(mlir::Value x, int64_t dim);
  mlir::Value withoutUnit(mlir::Value x, int64_t dim);
  mlir::Value broadcast(mlir::Value x, llvm::ArrayRef<Size> sizes);
  mlir::Value slice(mlir::Value x, int64_t dim, int64_t first, int64_t count, int64_t step = 1);
  mlir::Value concat(llvm::ArrayRef<mlir::Value> parts, int64_t dim);
  mlir::Value gather(mlir::Value x, llvm::ArrayRef<mlir::Value> indices, int64_t dim);

  mlir::Value reduce(Reduction kind, mlir::Value x, int64_t dim);
  mlir::Value matmul(mlir::Value lhs, mlir::Value rhs);
  /// The sum of `lhs * rhs` along `dims`, which keep a size of 1. Both have one rank, and all of
  /// those dimensions.
  mlir::Value contract(mlir::Value lhs, mlir::Value rhs, llvm::ArrayRef<int64_t> dims);
};

} // namespace kerf
