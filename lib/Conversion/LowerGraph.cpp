#include "Graph/Kernels.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Upstream/Decompose.h"

#include "format/HostTensor.h"
#include "support/Error.h"

#include "mlir/IR/Threading.h"
#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_LOWERGRAPHPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

/// An id outside a table that starts at 0 can only be a mistake. A rank has only some of the rows,
/// so their number comes from the original's lookup of the same location.
void checkIds(func::FuncOp original, func::FuncOp rank) {
  DenseMap<Location, int64_t> counts;
  for (EmbeddingOp op : original.getOps<EmbeddingOp>()) {
    int64_t rows = op.getFirstRow() == 0 ? shapeOf(op.getTable())[0] : -1;
    if (auto [known, isNew] = counts.try_emplace(op.getLoc(), rows); known->second != rows)
      known->second = -1;
  }
  for (EmbeddingOp op : rank.getOps<EmbeddingOp>())
    if (int64_t rows = counts.lookup_or(op.getLoc(), -1); rows >= 0)
      rt::addCheckOfIds(op, rows);
}

/// Null if it has settings that `kerf.sdpa` lacks.
Value attendDensely(TensorBuilder &b, AttentionOp op) {
  if (!op.getExtras().empty() || op.getChunked())
    return nullptr;
  int64_t tokens = rankOf(op) - 3;
  auto order = llvm::to_vector(llvm::seq(rankOf(op)));
  std::swap(order[tokens], order[tokens + 1]);
  Size length = b.sizeOf(op.getQuery(), tokens);
  Value back = b.sub(b.iota(length, 0, 2), b.iota(length));
  // A token sees as many earlier ones as its position says, and the window allows.
  Value reach = b.withUnit(b.withUnit(op.getPositions(), tokens + 1), tokens);
  if (op.getWindow())
    reach = b.map(Function::Min, {reach, b.integer(op.getWindowAttr().getInt() - 1)});
  Value values = b.slice(op.getValue(), tokens + 2, 0, op.getValueSize());
  Value mask = b.map(Function::Le, {back, reach});
  auto operands = llvm::map_to_vector(ValueRange{op.getQuery(), op.getKey(), values},
                                      [&](Value x) { return b.transpose(x, order); });
  return b.transpose(SdpaOp::create(b, operands[0], operands[1], operands[2], mask,
                                    b.getF32FloatAttr(op.getEffectiveScale()), b.getUnitAttr(),
                                    FloatAttr(), b.getI64IntegerAttr(op.getEffectiveGroupSize()),
                                    op.getHeadOffsetAttr(), op.getSoftCapAttr()),
                     order);
}

/// The decompositions of other ops have loops.
void decomposeWithoutKernel(func::FuncOp rank) {
  for (Operation &op : llvm::make_early_inc_range(rank.front())) {
    if (isa<LinearOp>(op) && hasJoinedWeights(&op)) {
      OpBuilder builder(&op);
      op.getResult(0).replaceAllUsesWith(multiplyByParts(builder, &op));
      op.erase();
      continue;
    }
    if (graph::hasKernel(&op) ||
        !isa<AttentionOp, CausalConvOp, CombineOp, DispatchOp, EmbeddingOp, GroupNormOp,
             GroupScaleOp, GroupSquaresOp, HeadLinearOp, HeadMatmulOp, RotaryOp, RotateOp>(op))
      continue;
    TensorBuilder b(&op);
    Value dense = isa<AttentionOp>(op) ? attendDensely(b, cast<AttentionOp>(op)) : nullptr;
    if (auto parts = dense ? SmallVector<Value, 2>{dense} : upstream::decompose(b, &op);
        !parts.empty()) {
      op.replaceAllUsesWith(parts);
      op.erase();
    }
  }
}

std::optional<std::string> whyNotRunnable(Operation *op) {
  std::string name = op->getName().getStringRef().str();
  if (isa<RotaryOp>(op))
    return name + " with long frequencies, outside a language model";
  if (isa<SequenceOpInterface>(op))
    return name + (isa<AttentionOp>(op) ? " with 'sparse'" : "") + ", outside a language model";
  if (!graph::hasKernel(op))
    return name;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (shapeOf(value).size() > kMaxDims)
      return cat(name, " of more than ", kMaxDims, " dimensions");
  return std::nullopt;
}

LogicalResult checkRunnable(ArrayRef<func::FuncOp> ranks) {
  std::set<std::string> refused;
  for (func::FuncOp rank : ranks)
    for (Operation &op : rank.front().without_terminator())
      if (std::optional<std::string> reason = whyNotRunnable(&op))
        refused.insert(cat("\n  ", *reason, " (", getDisplayName(&op), ")"));
  if (refused.empty())
    return success();
  return emitError(ranks.front()->getLoc())
         << "a bundle can hold only the kerf dialect's ops, and not these:"
         << llvm::join(refused, "");
}

struct LowerGraphPass : impl::LowerGraphPassBase<LowerGraphPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(run()))
      signalPassFailure();
  }

  LogicalResult run() {
    std::optional<Target> parsed = parseTarget(target.getValue());
    if (!parsed)
      return emitError(getOperation().getLoc()) << "target '" << target << "' is not cpu or cuda";
    SymbolTable symbols(getOperation());
    SmallVector<func::FuncOp> ranks;
    for (auto rank : getOperation().getOps<func::FuncOp>()) {
      if (!getRank(rank) || rt::isLowered(rank))
        continue;
      auto original = symbols.lookup<func::FuncOp>(
          rank->getAttrOfType<FlatSymbolRefAttr>(attr::kOriginal).getAttr());
      if (original ? isLanguageModel(original) : isLanguageModel(rank) || rank.getNumResults() == 0)
        continue;
      if (!rank.getBody().hasOneBlock())
        return emitError(rank.getLoc()) << "a bundle can hold only a function of one block";
      rt::eraseDeadOps(rank);
      if (original)
        checkIds(original, rank);
      decomposeWithoutKernel(rank);
      eraseUnreadWeights(rank);
      ranks.push_back(rank);
    }
    if (failed(checkRunnable(ranks)))
      return failure();
    for (func::FuncOp rank : ranks)
      for (Type type : rank.getArgumentTypes())
        if (!isKerfTensor(type))
          return emitError(rank.getLoc()) << "an argument is " << type
                                          << ", and a bundle takes and gives only tensors of f32, "
                                             "bf16, f16, i64, i32 and i1";
    parallelForEach(&getContext(), ranks, [&](func::FuncOp rank) { graph::lower(rank, *parsed); });
    return success();
  }
};

} // namespace
} // namespace kerf
