// Limits on IR. MLIR parses, prints and walks nested things by recursion, with no limit.
#pragma once

#include "mlir/IR/MLIRContext.h"
#include "llvm/Support/MemoryBufferRef.h"

namespace kerf {

/// Reports an error if the text or bytecode in `buffer` is nested too deeply, also through aliases,
/// or if an alias stands for too much.
mlir::LogicalResult checkNesting(llvm::MemoryBufferRef buffer, mlir::MLIRContext *context);

} // namespace kerf
