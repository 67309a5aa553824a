#include "OuterAxis.h"

#include "kerf/Analysis/Layers.h"
#include "kerf/Verify/Batch.h"

#include "support/Error.h"

#include "mlir/IR/Threading.h"

using namespace mlir;

namespace kerf {
namespace {

/// Why the model cannot have the axis, if so.
std::string findObstacle(func::FuncOp original, MeshAxis axis) {
  if (!isLanguageModel(original))
    return axis == MeshAxis::Dp
               ? verifier::findBatch(original).problem
               : cat("needs a language model, from token ids to logits, and @",
                     original.getName().str(), " is none; shard it along tp or dp");
  DenseSet<Value> free = findFreeValues(original);
  for (Operation &op : original.front().without_terminator())
    if (!isa<SequenceOpInterface>(op) && !isTokenwise(&op) &&
        (op.getNumResults() == 0 || !free.contains(op.getResult(0)) ||
         isPerToken(op.getResultTypes()[0]) || llvm::any_of(op.getOperandTypes(), isPerToken)))
      return cat("needs each op but attention to treat the tokens one by one, and ",
                 getDisplayName(&op), " ('", op.getName().getStringRef().str(), "') does not");
  return "";
}

LogicalResult checkModel(func::FuncOp original, ArrayRef<func::FuncOp> ranks, MeshAxis axis,
                         int64_t size) {
  auto refuse = [&] { return emitError(original.getLoc()) << nameOf(axis) << "=" << size << " "; };
  if (std::string obstacle = findObstacle(original, axis); !obstacle.empty())
    return refuse() << obstacle;
  if (ranks.empty() || llvm::is_contained(ranks, nullptr))
    return refuse() << "needs the rank functions that --kerf-partition makes";
  Mesh mesh = getMesh(ranks.front()).value_or(Mesh());
  if (mesh.ranks() != mesh.stride(axis))
    return refuse() << "cannot go around the mesh " << mesh.str() << "; axes are added in the "
                    << "order tp, cp, pp, dp";
  if (mesh.ranks() * size > kMaxRanks)
    return refuse() << "makes " << mesh.ranks() * size << " ranks, and the limit is " << kMaxRanks;
  int64_t ops = 0;
  for (func::FuncOp rank : ranks)
    ops += static_cast<int64_t>(rank.front().getOperations().size());
  if (ops * size > kMaxRankOps)
    return refuse() << "is past the limit of " << kMaxRankOps << " ops in all; use fewer ranks";
  return success();
}

} // namespace

LogicalResult forEachModel(ModuleOp module, MeshAxis axis, int64_t size,
                           function_ref<LogicalResult(func::FuncOp, ArrayRef<func::FuncOp>)> add) {
  if (size < 1 || size > kMaxRanks)
    return emitError(module.getLoc())
           << nameOf(axis) << " must be from 1 to " << kMaxRanks << ", not " << size;
  for (func::FuncOp original : llvm::filter_to_vector(module.getOps<func::FuncOp>(), isOriginal)) {
    SmallVector<func::FuncOp> ranks = getRankFunctions(original);
    if (size > 1 &&
        (failed(checkModel(original, ranks, axis, size)) || failed(add(original, ranks))))
      return failure();
  }
  return success();
}

LogicalResult addOuterAxis(ArrayRef<func::FuncOp> ranks, MeshAxis axis, int size,
                           function_ref<void(func::FuncOp, int)> specialize) {
  func::FuncOp first = ranks.front();
  Builder builder(first);
  Mesh mesh = getMesh(first).value_or(Mesh());
  mesh[axis] = size;
  StringRef original = first->getAttrOfType<FlatSymbolRefAttr>(attr::kOriginal).getValue();
  SymbolTable symbols(first->getParentOp());
  auto nameOfRank = [&](size_t rank) {
    return builder.getStringAttr(original + "_rank" + Twine(rank));
  };
  for (size_t rank : llvm::seq<size_t>(ranks.size(), mesh.ranks()))
    if (Operation *taken = symbols.lookup(nameOfRank(rank)))
      return emitError(taken->getLoc())
             << "sharding needs the name @" << nameOfRank(rank).getValue() << ", which is taken";

  SmallVector<func::FuncOp> all(ranks);
  all.resize(mesh.ranks());
  auto finish = [&](size_t rank) {
    all[rank]->setAttr(attr::kRank, builder.getI64IntegerAttr(static_cast<int64_t>(rank)));
    setMesh(all[rank], mesh);
    specialize(all[rank], static_cast<int>(rank / ranks.size()));
  };
  parallelFor(builder.getContext(), ranks.size(), all.size(), [&](size_t rank) {
    all[rank] = cast<func::FuncOp>(ranks[rank % ranks.size()]->clone());
    all[rank].setName(nameOfRank(rank));
    finish(rank);
  });
  parallelFor(builder.getContext(), 0, ranks.size(), finish);
  for (size_t rank : llvm::seq(ranks.size(), all.size()))
    first->getBlock()->getOperations().insertAfter(all[rank - 1]->getIterator(), all[rank]);
  return success();
}

void shareArguments(func::FuncOp function, MeshAxis axis) {
  auto builder = OpBuilder::atBlockBegin(&function.front());
  for (BlockArgument argument : function.getArguments()) {
    if (argument.use_empty())
      continue;
    auto share = ShareOp::create(builder, argument.getLoc(), argument, nameOf(axis));
    argument.replaceAllUsesExcept(share, share);
  }
}

} // namespace kerf
