// A `kerf_rt.formula` under construction.
#pragma once

#include "kerf/Dialect/Runtime/Runtime.h"

#include "format/HostTensor.h"
#include "format/MapFunction.h"

namespace kerf {

/// Where an array has the element for each place of some shape.
struct Layout {
  int64_t offset = 0;
  llvm::SmallVector<int64_t> strides;

  /// Of a row-major array.
  static Layout dense(llvm::ArrayRef<int64_t> shape);
  /// Of a row-major array of the shape `own`, which is repeated to `rank` dimensions.
  static Layout repeated(llvm::ArrayRef<int64_t> own, size_t rank);

  /// As the ops of kerf_rt state it.
  mlir::Attribute toAttribute(mlir::Builder &builder, llvm::ArrayRef<int64_t> shape) const;
  bool operator==(const Layout &) const = default;
};

class Formula {
public:
  /// An input's number, or the complement of a step's.
  using Term = int;

  explicit Formula(llvm::ArrayRef<int64_t> shape) : shape(shape) {}

  /// Each returns its term, which is the formula's result until the next call.
  Term read(mlir::Value array, const Layout &layout);
  /// For a graph, whose layouts are made already. `array` is null for a number.
  Term readAs(mlir::Value array, mlir::Attribute layout);
  Term number(mlir::Attribute value);
  Term apply(MapFunction function, llvm::ArrayRef<Term> operands);
  /// Of a formula whose shape differs from this one's only by sizes of 1.
  Term include(const Formula &other);

  /// Whether one kernel can do it, and one more step with one more input.
  bool fits() const;
  mlir::Value emit(mlir::OpBuilder &builder, mlir::Location location, mlir::Type type) const;
  /// For one that reads only by `readAs`.
  mlir::Value emitAs(mlir::OpBuilder &builder, mlir::Location location, mlir::Type type,
                     mlir::Attribute resultLayout) const;

  bool isIntegral = false;

private:
  struct Input {
    mlir::Value array;
    /// With no stride for a size of 1.
    Layout layout;
    /// A number, or the layout of `readAs`.
    mlir::Attribute given;

    bool operator==(const Input &) const = default;
  };
  using Step = std::pair<MapFunction, llvm::SmallVector<Term, 3>>;

  mlir::Value create(mlir::OpBuilder &builder, mlir::Location location, mlir::Type type,
                     llvm::ArrayRef<mlir::Attribute> layouts) const;

  llvm::SmallVector<int64_t> shape;
  llvm::SmallVector<Input, 4> inputs;
  llvm::SmallVector<Step, 4> steps;
  Term result = 0;
};

/// As a formula takes it.
mlir::Attribute numberOf(ConstantOp op);

/// Adds the steps of a constant or an elementwise op, whose operands are `terms`.
Formula::Term applyOp(Formula &formula, mlir::Operation *op, llvm::ArrayRef<Formula::Term> terms);

} // namespace kerf
