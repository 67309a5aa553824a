// Checks that the verifiers of several ops share. Each reports what fails.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include <cmath>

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

template <typename CausalAttention>
float scaleOf(CausalAttention op) {
  if (std::optional<llvm::APFloat> scale = op.getScale())
    return scale->convertToFloat();
  return static_cast<float>(1 / std::sqrt(static_cast<double>(op.getHeadSize())));
}

template <typename CausalAttention>
mlir::Operation *cacheOwnerOf(CausalAttention op) {
  mlir::Operation *owner = op;
  for (mlir::Operation *user : op.getValue().getUsers())
    if (auto other = mlir::dyn_cast<CausalAttention>(user);
        other && user->getBlock() == op->getBlock() && other.getKey() == op.getKey() &&
        other.getValue() == op.getValue() && other.getWindow() == op.getWindow() &&
        other.getPositions() == op.getPositions() && user->isBeforeInBlock(owner))
      owner = user;
  return owner;
}

template <typename CausalAttention>
SequenceState kvCacheOf(CausalAttention op) {
  int64_t headBytes = op.getHeadSize() * op.getKey().getType().getElementTypeBitWidth() / 8;
  return {.kind = SequenceState::Kind::Pages,
          .bytes = 2 * op.getKvHeads() * headBytes,
          .operand = op.getKeyMutable().getOperandNumber(),
          .flops = 4 * op.getHeads() * op.getHeadSize(),
          .window = static_cast<int64_t>(op.getWindow().value_or(0)),
          .isShared = cacheOwnerOf(op) != op};
}

template <typename CausalAttention>
mlir::LogicalResult verifyAttention(CausalAttention op) {
  if (failed(expectFeatures(op, "the query", op.getQuery(), 3, 2)) ||
      failed(expectFeatures(op, "the key", op.getKey(), 3, 2)))
    return mlir::failure();
  llvm::ArrayRef<int64_t> tokens = shapeOf(op.getQuery()).drop_back(2);
  if (failed(expectShape(op, "the key", op.getKey(),
                         join(tokens, {op.getKvHeads(), op.getHeadSize()}))) ||
      failed(expectShape(op, "the positions", op.getPositions(), tokens)))
    return mlir::failure();
  if (op.getHeadSize() == 0)
    return op.emitOpError("has heads of size 0");
  if (std::optional<llvm::APFloat> cap = op.getSoftCap();
      cap && (!cap->isNormal() || cap->isNegative()))
    return op.emitOpError("expects the soft cap to be finite and positive");
  if (op.getChunked() && !op.getWindow())
    return op.emitOpError("is chunked, and so needs a window");
  if (op.getPerHead().size() != size_t{op.getAlibi()} + op.getSinks())
    return op.emitOpError("expects one vector for each of 'alibi' and 'sinks' that is set");
  for (mlir::Value vector : op.getPerHead())
    if (failed(expectShape(op, "the slopes and sinks", vector, op.getHeads())))
      return mlir::failure();
  return verifyHeads(op);
}

} // namespace kerf
