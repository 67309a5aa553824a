// Runs a rank's ops on holdings in place of numbers.
#pragma once

#include "Arithmetic.h"
#include "Tokens.h"

namespace kerf::verifier {

/// An op that computes nothing of the original is no fault by itself: dead code that a collective
/// keeps alive is harmless. Its results are *poisoned*, and it is blamed once one of them matters.
class Interpreter {
public:
  Interpreter(const Original &original, Holdings &holdings, const Mesh &mesh)
      : original(original), known(holdings), tokens(mesh) {}

  /// Runs an op that is no collective. `effects` counts the rank's ops with side effects so far.
  void run(mlir::Operation *op, size_t rank, size_t &effects);
  /// Checks a rank's terminator, whose operands are not poisoned, against the original's.
  void finish(mlir::Operation *op, mlir::Operation *counterpart, size_t rank, size_t effects);

  /// Gives `to` all that is known of `from`, but for its tokens.
  void copy(mlir::Value from, mlir::Value to);
  void assign(mlir::Value local, HoldingList holdings);
  /// Derives more about `locals`, for a second attempt at adding them.
  void deepen(mlir::ValueRange locals);
  /// Records a problem, and returns its number for `poison`.
  size_t note(mlir::Operation *op, size_t rank, const std::string &problem);
  void poison(mlir::ValueRange locals, size_t cause);
  /// The earliest problem that poisoned any of `locals`.
  std::optional<size_t> causeOf(mlir::ValueRange locals) const;
  /// Makes a problem the sharding's fault, unless it has one.
  void blame(size_t cause);

  /// What `local` holds of `whole`: with all terms if it has that. Null if nothing.
  const Holding *find(mlir::Value local, mlir::Value whole) const;

  const Original &original;
  Holdings &known;
  Tokens tokens;

private:
  Outcome readWeight(WeightOp op) const;
  Outcome add(AddOp op) const;
  /// Unless it `explains`, it reads only operands with all their terms, and may give no problem.
  Outcome matchCounterparts(mlir::Operation *op, bool explains = true) const;
  std::string explainUnmatched(mlir::Operation *op, mlir::Operation *counterpart) const;
  HoldingList select(mlir::Value local, uint64_t dim, const Indices &positions) const;
  /// What each result holds, if an op that the verifier has no case for stands for `counterpart`.
  std::optional<HoldingList> runAs(mlir::Operation *op, mlir::Operation *counterpart) const;
  void runForeign(mlir::Operation *op, size_t rank, size_t &effects);

  std::vector<Fault> problems;
  llvm::DenseMap<mlir::Value, size_t> poisoned;
};

} // namespace kerf::verifier
