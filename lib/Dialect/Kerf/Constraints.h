// Checks that the verifiers of several ops share. Each reports what fails.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

inline llvm::SmallVector<int64_t> join(llvm::ArrayRef<int64_t> leading,
                                       llvm::ArrayRef<int64_t> trailing) {
  llvm::SmallVector<int64_t> shape(leading);
  llvm::append_range(shape, trailing);
  return shape;
}

mlir::LogicalResult expectShape(mlir::Operation *op, llvm::StringRef what, mlir::Value value,
                                llvm::ArrayRef<int64_t> shape);

mlir::LogicalResult expectDim(mlir::Operation *op, mlir::Value value, uint64_t dim);

/// Checks that `value` has at least `rank` dimensions, of which the last `features` are static.
mlir::LogicalResult expectFeatures(mlir::Operation *op, llvm::StringRef what, mlir::Value value,
                                   size_t rank, size_t features);

/// Checks that each query head has a key/value head to read.
template <typename AnyAttention>
mlir::LogicalResult verifyHeads(AnyAttention op) {
  int64_t heads = op.getHeads(), kvHeads = op.getKvHeads();
  if (heads == 0)
    return mlir::success();
  if (!op.getGroupSize() && (kvHeads == 0 || heads % kvHeads != 0))
    return op.emitOpError() << "has " << heads << " query heads, which is no multiple of its "
                            << kvHeads << " key/value heads";
  uint64_t last = (heads - 1 + op.getHeadOffset()) / op.getEffectiveGroupSize();
  if (last >= static_cast<uint64_t>(kvHeads))
    return op.emitOpError() << "reads key/value head " << last << ", but has only " << kvHeads;
  return mlir::success();
}

/// Checks that `value` has the op's tokens, and then `features` static dimensions.
mlir::LogicalResult expectTokensOf(SequenceOpInterface op, llvm::StringRef what, mlir::Value value,
                                   size_t features);

mlir::LogicalResult expectMatrix(mlir::Operation *op, llvm::StringRef what, mlir::Value value);

mlir::LogicalResult expectPerToken(mlir::Operation *op, mlir::Value value);

template <typename AnyAttention>
mlir::LogicalResult verifySoftCap(AnyAttention op) {
  if (auto cap = op.getSoftCap(); cap && (!cap->isNormal() || cap->isNegative()))
    return op.emitOpError("expects the soft cap to be finite and positive");
  return mlir::success();
}

} // namespace kerf
