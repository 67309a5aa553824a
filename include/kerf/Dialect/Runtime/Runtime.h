// The kerf_rt dialect.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf::rt {
template <typename Op>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): MLIR's form of a trait
struct RowWise : mlir::OpTrait::TraitBase<Op, RowWise> {};
} // namespace kerf::rt

#include "kerf/Dialect/Runtime/RuntimeDialect.h.inc"
#include "kerf/Dialect/Runtime/RuntimeEnums.h.inc"

#define GET_TYPEDEF_CLASSES
#include "kerf/Dialect/Runtime/RuntimeTypes.h.inc"

#define GET_OP_CLASSES
#include "kerf/Dialect/Runtime/RuntimeOps.h.inc"

namespace kerf::rt {

/// On an op: where each result starts in its arena, in bytes for each row.
constexpr llvm::StringLiteral kOffsets = "kerf_rt.offsets";
/// On an op: only a traced run needs it.
constexpr llvm::StringLiteral kTraced = "kerf_rt.traced";
/// On an op: "greedy" or "logits", the only steps that need it.
constexpr llvm::StringLiteral kOnly = "kerf_rt.only";
/// On a function: the sizes of the arenas for tokens and for outputs, in bytes for each row; then
/// the same for a traced run. Those of a graph follow, each as its rows and that size.
constexpr llvm::StringLiteral kArenas = "kerf_rt.arenas";
/// On a graph's function: the `sizes` and the `requirements` of Program.fbs.
constexpr llvm::StringLiteral kSizes = "kerf_rt.sizes";
constexpr llvm::StringLiteral kRequirements = "kerf_rt.requirements";

/// Whether `function` is one block without arguments that returns one buffer or nothing, as
/// `--kerf-lower-to-runtime` and `--kerf-lower-graph` leave it.
bool isLowered(mlir::func::FuncOp function);

/// Whether `op` is a collective of buffers.
bool isCollective(mlir::Operation *op);

/// Whether exactly one use of `value` is no probe.
bool hasOneReader(mlir::Value value);

/// The pure ops of a lowered function whose results reach nothing but probes.
llvm::DenseSet<mlir::Operation *> findProbeFeeders(mlir::func::FuncOp function);

/// Erases the pure ops of a lowered function whose results nothing reads.
void eraseDeadOps(mlir::func::FuncOp function);

/// The bytes from one row of a buffer to the next, if it is no view.
int64_t getRowBytes(BufferType type);

/// A buffer in which each rank's `counts` columns of `type` can start aligned.
BufferType getStagingType(BufferType type, llvm::ArrayRef<int64_t> counts);

/// Puts a `kerf_rt.check` before the lookup: that its ids are those of a table of so many `rows`.
void addCheckOfIds(EmbeddingOp lookup, int64_t rows);

/// The buffer that `value` is or views, and the column of it at which `value` starts.
std::pair<mlir::Value, int64_t> getUnderlyingBuffer(mlir::Value value);

inline bool isTraced(mlir::Operation *op) {
  return mlir::isa<ProbeOp>(op) || op->getDiscardableAttr(kTraced);
}

} // namespace kerf::rt
