// The ops at which the ranks meet.
#pragma once

#include "Interpreter.h"

namespace kerf::verifier {

/// A collective, a send or a receive.
bool meetsOthers(mlir::Operation *op);

/// One rank's side of a meeting.
struct Call {
  size_t rank;
  mlir::Operation *op;
};

/// "issues all_reduce of tensor<?x8xf32> (o_proj)", "returns" and so on.
std::string describeCall(mlir::Operation *op);

/// Checks that the calls of a group can meet. If not, the ranks would wait for ever or exchange
/// unlike data.
std::optional<Fault> checkMeeting(const Tokens &tokens, llvm::ArrayRef<Call> calls);

/// Runs each rank's side of one collective, or a send and its receive.
void runMeeting(Interpreter &interpreter, llvm::ArrayRef<Call> calls);

} // namespace kerf::verifier
