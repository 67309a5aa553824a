// Model IR from a Hugging Face checkpoint or config.
#pragma once

#include "format/DType.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <filesystem>

namespace kerf {

struct ImportOptions {
  /// By default the checkpoint's.
  std::optional<DType> dtype;
  /// Whether a folder's weights must be readable and fit the model. If not, a fault is a warning.
  bool checkWeights = true;
};

/// Imports a folder, or a config file alone. Returns null after reporting an error.
mlir::OwningOpRef<mlir::ModuleOp> importHuggingFace(const std::filesystem::path &model,
                                                    const ImportOptions &options,
                                                    mlir::MLIRContext *context);

} // namespace kerf
