// The original function, as the verifier reads it: its values' terms, and what follows from
// holding part of one.
#pragma once

#include "kerf/Verify/Holdings.h"

namespace kerf::verifier {

using HoldingList = llvm::SmallVector<Holding, 1>;

/// A term of one sum is a term of all that follow, and a sum of equal values could be any subset of
/// them. So a value's readings as a partial sum are kept to about this many runs of terms in all.
/// Where those do not suffice, a thorough search finds the others.
constexpr size_t kFewRuns = 64;

/// A tensor's sizes, with 1 for a dynamic one. Empty for a value of any other type.
llvm::SmallVector<int64_t> extentsOf(mlir::Value value);

/// Whether it has every element, in order, and every term.
bool isEverything(const Holding &holding);

class Original {
public:
  /// It adds the sums of squares to `holdings`.
  Original(mlir::func::FuncOp function, Holdings &holdings);

  /// The sums of the squares of so many groups of `value`, if a norm needs those. Else null.
  mlir::Value squaresOf(mlir::Value value, int64_t groups = 1) const {
    return squares.lookup({value, groups});
  }

  /// All terms of the elements `box`, or of all elements.
  Holding part(mlir::Value value, Box box) const;
  Holding everything(mlir::Value value) const;

  /// The terms that `op` makes of those of its operands. Nothing unless it is linear in them.
  std::optional<Indices> carryTerms(mlir::Operation *op,
                                    llvm::ArrayRef<const Holding *> operands) const;

  /// The value that is repeated along leading dimensions to give the last term of `value`: a
  /// linear's bias, or the smaller operand of an addition. Null if there is none.
  static mlir::Value repeatedTerm(mlir::Value value);

  /// Adds what `holdings` imply: a part of a value is part of the splits and slices that keep it,
  /// and its terms are terms of the sums that it goes into. Unless `thorough`, that stops at a sum
  /// which something else reads, and after about kFewRuns. Else a chain of additions, such as the
  /// residual stream, would cost the square of its length.
  void addImplied(HoldingList &holdings, bool thorough) const;

  /// "q_proj[:, 0..63]", or "a partial sum of o_proj".
  static std::string describe(const Holding &holding);
  /// Names the first of `terms`: "the bias of o_proj".
  std::string describeTerms(mlir::Value value, const Indices &terms) const;

  llvm::ArrayRef<mlir::Operation *> weightsNamed(mlir::StringAttr name) const;
  /// The ops that are no weights and take no operands.
  llvm::ArrayRef<mlir::Operation *> constants() const { return constantOps; }
  /// In order.
  llvm::ArrayRef<mlir::Operation *> opsWithEffects() const { return effectOps; }
  /// The op of the same kind and location as `local`, if there is just one. For messages only.
  mlir::Operation *namesake(mlir::Operation *local) const;

private:
  int64_t termCount(mlir::Value value) const { return termCounts.lookup_or(value, 1); }
  int64_t countTerms(mlir::Operation *op) const;
  int64_t countPassedOn(mlir::Value value) const;
  void addParts(const Holding &holding, mlir::Operation *user, HoldingList &to) const;

  mlir::Block &body;
  llvm::DenseMap<mlir::Value, int64_t> termCounts;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, mlir::Value> squares;
  llvm::DenseMap<mlir::StringAttr, llvm::SmallVector<mlir::Operation *, 1>> weights;
  /// Where each part ends. An unrolled loop leaves a split of thousands.
  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<int64_t>> splitEnds;
  llvm::SmallVector<mlir::Operation *> constantOps, effectOps;
};

Indices toIndices(RangesAttr ranges);

/// Appends `holding` unless `holdings` has it.
void addOnce(HoldingList &holdings, Holding holding);

} // namespace kerf::verifier
