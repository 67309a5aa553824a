// The ops at which the ranks meet.
#pragma once

#include "Interpreter.h"

namespace kerf::verifier {

bool isCollective(mlir::Operation *op);

/// Checks that `ops`, each rank's next collective or its terminator, can meet. If not, the ranks
/// would wait for ever or exchange unlike data.
std::optional<Fault> checkMeeting(llvm::ArrayRef<mlir::Operation *> ops);

/// Runs each rank's side of one collective.
void runCollective(Interpreter &interpreter, llvm::ArrayRef<mlir::Operation *> ops);

} // namespace kerf::verifier
