// Between MLIR's element types and the runtime's.
#pragma once

#include "format/DType.h"

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/TypeUtilities.h"

namespace kerf {

inline mlir::FloatType toElementType(DType dtype, mlir::MLIRContext *context) {
  if (dtype == DType::F32)
    return mlir::Float32Type::get(context);
  if (dtype == DType::BF16)
    return mlir::BFloat16Type::get(context);
  return mlir::Float16Type::get(context);
}

/// `type` is f32, bf16 or f16, or a tensor of one.
inline DType toDType(mlir::Type type) {
  type = mlir::getElementTypeOrSelf(type);
  if (type.isF32())
    return DType::F32;
  return type.isBF16() ? DType::BF16 : DType::F16;
}

} // namespace kerf
