// What the translations into the kerf dialect share. Each throws an Error that says why it cannot
// translate an op, and the ops that it has built by then are dropped.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "support/Error.h"

namespace kerf::upstream {

using Values = llvm::SmallVector<mlir::Value, 2>;

inline void expect(bool holds, const char *otherwise) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, otherwise);
}

inline void expectFit(bool holds) {
  expect(holds, "its operands, attributes and results do not fit each other");
}

/// The element type that stands for that of a tensor or scalar. An index is an i64.
mlir::Type elementFor(mlir::Type type);

inline llvm::StringRef dialectOf(mlir::Operation *op) {
  return op->getName().getDialectNamespace();
}

inline bool isConversion(mlir::Value value) {
  auto map = value.getDefiningOp<MapOp>();
  return map && map.getFunction() == Function::Convert;
}

/// The constant that fills `value`, if one does.
inline std::optional<double> uniformNumberIn(mlir::Value value) {
  while (mlir::isa_and_present<BroadcastOp, ReshapeOp>(value.getDefiningOp()) ||
         isConversion(value))
    value = value.getDefiningOp()->getOperand(0);
  return getNumber(value);
}

/// One function's translation, at one of its ops.
class Translation : public TensorBuilder {
public:
  using TensorBuilder::TensorBuilder;

  /// A tensor as it is, or a scalar as a tensor of no dimensions.
  mlir::Value tensorOf(mlir::Value value);
  Size sizeOf(mlir::OpFoldResult size);
  using TensorBuilder::sizeOf;
  /// No type depends on an offset, so it is fixed whenever it follows from constants.
  Size offsetOf(mlir::OpFoldResult offset);

  /// The values of a constant, in this element type.
  mlir::Value constant(mlir::Attribute value, mlir::Type element);

private:
  llvm::DenseMap<mlir::Value, mlir::Value> scalars;
  int depth = 0;
};

/// The value of a constant op of any of the dialects, or null.
mlir::Attribute constantIn(mlir::Value value);
/// The elements of such a value, or null if they cannot be read.
mlir::DenseElementsAttr findDense(mlir::Attribute value);

/// Makes f32 of the f64 values inside a function, if it takes and gives none. torch-mlir writes
/// Python's numbers and each variance in f64.
void narrowDoubles(mlir::func::FuncOp function);

/// An op that upstream cannot convert stays.
mlir::LogicalResult convertTosa(mlir::func::FuncOp function);
/// Makes i32 of the 8-bit integers inside a function, if they are only moved, compared and
/// converted.
void widenBytes(mlir::func::FuncOp function);
/// Replaces the shape dialect's ops by arithmetic on the sizes.
void spellOutShapes(mlir::func::FuncOp function);
void dropShardingHints(mlir::ModuleOp module);
void splitComplexNumbers(mlir::func::FuncOp function);
void splitComplexNumbersOfLinalg(mlir::func::FuncOp function);

/// Gives each layer a constant of its own, where it reads its part of stacked ones.
void unstackConstants(mlir::func::FuncOp function);

/// An elementwise op of arith, math, StableHLO or CHLO. `read` gives the tensor for an operand.
/// Null for any other op.
mlir::Value translateElementwise(Translation &b, mlir::Operation *op,
                                 llvm::function_ref<mlir::Value(mlir::Value)> read);

/// `init`, combined by the op `combiner` with all of `x` along `dims`. With a `factor`, the
/// elements are the products of the two.
mlir::Value translateReduction(Translation &b, mlir::Operation *combiner, mlir::Value init,
                               mlir::Value x, llvm::ArrayRef<int64_t> dims,
                               mlir::Value factor = nullptr);

/// `read` gives the values of its dimensions and symbols.
mlir::Value evaluateAffine(TensorBuilder &b, mlir::AffineExpr expression,
                           llvm::function_ref<mlir::Value(mlir::AffineExpr)> read);

/// Where a tensor is read along one dimension, for each place of some loops.
struct Index {
  /// Unless there are `values`, it is `first + step * i`, for the index `i` of `loop`, or `first`
  /// if that is -1. A dynamic dimension can only be read whole in this way.
  int64_t loop = -1, first = 0, step = 1;
  /// With a dimension for each loop, or none.
  mlir::Value values;
};

/// The elements, with a dimension for each loop. Those that they do not depend on have size 1.
mlir::Value readAt(TensorBuilder &b, mlir::Value source, llvm::ArrayRef<Index> indices,
                   llvm::ArrayRef<Size> loops);

/// One integer of a vector, as an i64.
mlir::Value entryOf(TensorBuilder &b, mlir::Value vector, int64_t index);

/// The same for a vector that is not translated yet, and may be of `index`.
mlir::Value statedSize(Translation &b, mlir::Value shape, int64_t dim);

/// A gather, unless all is static. One that turns out to take everything is dropped later.
mlir::Value sliceAlong(TensorBuilder &b, mlir::Value x, int64_t dim, Size first, Size count,
                       Size step);

/// The vector `stated` has the sizes of `to`. It may be null if they are static.
mlir::Value reshapeTo(Translation &b, mlir::Value x, llvm::ArrayRef<int64_t> to,
                      mlir::Value stated);

/// With one more index in `dim`, so that it can be read even if a dynamic size is 0.
mlir::Value withOneMore(TensorBuilder &b, mlir::Value x, int64_t dim, int64_t filler = 0);
/// Where a window of `count` elements starts, once it is moved to lie inside `size`.
Size placeOfWindow(Translation &b, mlir::Value wanted, Size size, Size count);
/// `x` with `part` in place of its elements from `starts` on. A dynamic part that starts at the
/// constant 0 must fill its dimension.
mlir::Value overwrite(TensorBuilder &b, mlir::Value x, mlir::Value part,
                      llvm::ArrayRef<Size> starts);
/// Gives a gather back the dimensions that torch-mlir flattens for TOSA, which would hide heads.
void unflattenGathers(mlir::func::FuncOp function);
/// Makes one of the nested concatenations that several of those leave.
void flattenConcats(mlir::func::FuncOp function);

/// `x` with so many copies of `filler` before and after each dimension. A negative count cuts.
mlir::Value pad(TensorBuilder &b, mlir::Value x, mlir::Value filler, llvm::ArrayRef<int64_t> before,
                llvm::ArrayRef<int64_t> after);

// Each gives a value for each result that is used.
Values translateLinalgOp(Translation &b, mlir::Operation *op);
Values translateTensorOp(Translation &b, mlir::Operation *op);
Values translateStableHloOp(Translation &b, mlir::Operation *op);
mlir::Value translateScatter(Translation &b, mlir::Operation *op);
Values translateSort(Translation &b, mlir::Operation *op);
Values translateTopK(Translation &b, mlir::Operation *op);
/// For a reduction of several tensors.
Values translateStableHloArgmax(Translation &b, mlir::Operation *op);
/// Nothing unless it is a generic that reduces a value and its index.
Values translateLinalgArgmax(Translation &b, mlir::Operation *op);

/// CHLO's op, or the composite that stands for it.
bool isTopK(mlir::Operation *op);

/// As it is printed. A host may have StableHLO's own attributes, and Kerf has only their text.
std::string textOf(mlir::Attribute attribute);
/// Of a StableHLO or CHLO comparison, in lower case, as "lt".
std::string directionOf(mlir::Operation *op);

} // namespace kerf::upstream
