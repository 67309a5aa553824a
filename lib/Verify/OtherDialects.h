// What an op of another dialect gives on parts of its operands.
#pragma once

#include "Original.h"

namespace kerf::verifier {

/// A holding for each result of `counterpart`, if it may run on these parts of its operands, and
/// `local` has their shapes. The caller checks that the two ops do the same.
std::optional<HoldingList> applyAlongLoops(const Original &original, mlir::Operation *local,
                                           mlir::Operation *counterpart,
                                           llvm::ArrayRef<const Holding *> operands);

} // namespace kerf::verifier
