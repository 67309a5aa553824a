// The rewrite patterns of --kerf-raise, and what they match with. A pattern that finds the heart of
// its idiom and still cannot match says why, through notifyMatchFailure.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

namespace kerf::raising {

/// The dialect's own clean-ups.
void addShapePatterns(mlir::RewritePatternSet &patterns);
/// Keep heads apart from the batch.
void addFlatteningPatterns(mlir::RewritePatternSet &patterns);
/// Let each matmul read a stored tensor as it is.
void addWeightPatterns(mlir::RewritePatternSet &patterns);
/// Bring other spellings of means, softmax and activations to the one that the others match.
void addAlgebraPatterns(mlir::RewritePatternSet &patterns);
void addSoftmaxPatterns(mlir::RewritePatternSet &patterns);
/// Find norms, rotations and linears among `kerf.map` and its like.
void addNormPatterns(mlir::RewritePatternSet &patterns);
void addRotationPatterns(mlir::RewritePatternSet &patterns);
void addLayerPatterns(mlir::RewritePatternSet &patterns);
void addAttentionPatterns(mlir::RewritePatternSet &patterns);
void addHeadPatterns(mlir::RewritePatternSet &patterns);
void addLatentPatterns(mlir::RewritePatternSet &patterns);
/// Make splits, additions and products of what is left. The others would not match after these.
void addFinalPatterns(mlir::RewritePatternSet &patterns);

/// Returns whether any heads that were computed one by one are now computed together.
bool joinLoopsOverHeads(mlir::func::FuncOp function);
/// For the matmuls of two activations that no attention has taken. Returns whether there were any.
bool raiseHeadMatmuls(mlir::func::FuncOp function);
/// Returns whether any op saw the query heads in groups, and now sees them whole.
bool joinGroupsOfHeads(mlir::func::FuncOp function);
/// Returns whether any batched matmul with weights has become linears.
bool unrollBatchesOfWeights(mlir::func::FuncOp function);

/// The op that gives `value`, if it is a map of this function.
inline MapOp mapOf(mlir::Value value, Function function) {
  auto map = value ? value.getDefiningOp<MapOp>() : nullptr;
  return map && map.getFunction() == function ? map : nullptr;
}

/// Both orders of the operands of a map of this function; none for any other value.
inline llvm::SmallVector<std::pair<mlir::Value, mlir::Value>, 2> operandOrders(mlir::Value value,
                                                                               Function function) {
  MapOp map = mapOf(value, function);
  if (!map)
    return {};
  return {{map.getOperand(0), map.getOperand(1)}, {map.getOperand(1), map.getOperand(0)}};
}

inline std::optional<float> constantOf(mlir::Value value) { return getNumber(value); }

/// A tensor of i1, and the value at which it keeps an element.
using Mask = std::pair<mlir::Value, bool>;

/// What a select keeps, if it puts `fill` in the other places.
inline std::pair<mlir::Value, Mask> maskedBy(mlir::Value value, float fill) {
  MapOp select = mapOf(value, Function::Select);
  for (unsigned kept : {1, 2})
    if (select && constantOf(select.getOperand(3 - kept)) == fill &&
        shapeOf(select.getOperand(kept)) == shapeOf(value))
      return {select.getOperand(kept), {select.getOperand(0), kept == 1}};
  return {};
}

/// v, if `value` is v to this power.
mlir::Value baseOf(mlir::Value value, float exponent);

inline ReduceOp reductionOf(mlir::Value value, Reduction kind) {
  auto op = value ? value.getDefiningOp<ReduceOp>() : nullptr;
  return op && op.getKind() == kind ? op : nullptr;
}

/// The ways to read `value` as a dividend and a divisor.
inline llvm::SmallVector<std::pair<mlir::Value, mlir::Value>, 2> quotientsOf(mlir::Value value) {
  llvm::SmallVector<std::pair<mlir::Value, mlir::Value>, 2> found;
  if (MapOp quotient = mapOf(value, Function::Div))
    found.emplace_back(quotient.getOperand(0), quotient.getOperand(1));
  for (auto [x, factor] : operandOrders(value, Function::Mul))
    if (mlir::Value divisor = baseOf(factor, -1))
      found.emplace_back(x, divisor);
  return found;
}

/// `value` before any conversions between floats.
inline mlir::Value beforeConversions(mlir::Value value) {
  MapOp convert = mapOf(value, Function::Convert);
  return convert && hasFloats(value) && hasFloats(convert.getOperand(0))
             ? beforeConversions(convert.getOperand(0))
             : value;
}

inline mlir::RankedTensorType withShape(mlir::Value value, llvm::ArrayRef<int64_t> shape) {
  return mlir::cast<mlir::RankedTensorType>(value.getType()).clone(shape);
}

/// Of floats. A weight is read in the new type instead.
mlir::Value convert(mlir::OpBuilder &builder, mlir::Value value, mlir::Type element);
mlir::Value reshape(mlir::OpBuilder &builder, mlir::Value value, llvm::ArrayRef<int64_t> shape);
mlir::Value transpose(mlir::OpBuilder &builder, mlir::Value value,
                      llvm::ArrayRef<int64_t> permutation);

/// `shape`, with `sizes` in place of its `count` dimensions from `dim` on.
llvm::SmallVector<int64_t> spliced(llvm::ArrayRef<int64_t> shape, size_t dim, size_t count,
                                   llvm::ArrayRef<int64_t> sizes);

} // namespace kerf::raising
