// The compiler reports every error as an MLIR diagnostic, and returns a failure.
#pragma once

#include "support/Error.h"

#include "mlir/IR/Diagnostics.h"

namespace kerf {

/// Emits an error that belongs to no op, such as one about an option or a file.
template <typename... Parts>
mlir::InFlightDiagnostic diagnose(mlir::MLIRContext *context, const Parts &...parts) {
  return mlir::emitError(mlir::UnknownLoc::get(context), cat(parts...));
}

/// For calls into code that knows no MLIR, and so throws: the readers and writers of files, and
/// lib/Planning. No exception may pass through MLIR's own code, which is built without them.
inline mlir::LogicalResult diagnoseExceptions(mlir::MLIRContext *context,
                                              llvm::function_ref<void()> work) {
  try {
    work();
    return mlir::success();
  } catch (const std::exception &error) {
    return diagnose(context, error.what());
  }
}

} // namespace kerf
