#include "OuterAxis.h"
#include "ShardExperts.h"

#include "kerf/Analysis/Layers.h"
#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Planning/Assignment.h"
#include "kerf/Transforms/Passes.h"

#include "format/Bundle.h"
#include "support/Numbers.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_REPLICATEPASS
#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// A weight in one of the forms that devices keep.
struct Matrix {
  WeightOp weight;
  /// Its rows, or the matrices of the experts.
  unsigned dim;
  /// A lookup cannot read codes, as a matmul does.
  bool isDecoded;

  auto key() const { return std::tuple(static_cast<Operation *>(weight), dim, int{isDecoded}); }
};

/// The operand that `op` multiplies by or looks up in, if that is directly a weight.
std::optional<std::pair<OpOperand *, Matrix>> findMatrix(Operation *op) {
  if (!isa<LinearOp, EmbeddingOp, DispatchOp, CombineOp>(op))
    return std::nullopt;
  OpOperand &operand = op->getOpOperand(isa<EmbeddingOp>(op) ? 0 : 1);
  auto weight = operand.get().getDefiningOp<WeightOp>();
  if (!weight || weight.getType().getNumElements() == 0)
    return std::nullopt;
  // Its layout depends on its table of groups, which a replica with no part of it would not read.
  if (std::optional<Encoding> encoding = encodingOf(weight); encoding && encoding->isReordered)
    return std::nullopt;
  auto linear = dyn_cast<LinearOp>(op);
  return {{&operand,
           {weight, linear && linear.getTransposed(),
            isa<EmbeddingOp>(op) && weight.getQuantization()}}};
}

class WeightSharder {
public:
  WeightSharder(func::FuncOp function, int replica, int replicas)
      : function(function), replica(replica), replicas(replicas), builder(function.getContext()) {}

  void run() {
    // The first ops that compute something in the last two layers that do.
    Operation *earlier = nullptr, *current = nullptr;
    DenseMap<Key, Value> gathered;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(function.getOps()))) {
      if (!getLayer(op) || op->getNumResults() == 0 || isStored(op->getResult(0)) ||
          isa<ShareOp>(op))
        continue;
      if (!current || getLayer(op) != getLayer(current)) {
        earlier = std::exchange(current, op);
        gathered.clear();
      }
      auto use = findMatrix(op);
      if (!use)
        continue;
      auto [operand, matrix] = *use;
      Value &whole = gathered[matrix.key()];
      if (!whole) {
        Value started = gather(matrix, earlier ? earlier : current);
        builder.setInsertionPoint(op);
        whole = AwaitOp::create(builder, started.getLoc(), started);
      }
      operand->set(whole);
    }
    eraseUnreadWeights(function);
  }

private:
  using Key = decltype(std::declval<Matrix>().key());

  Value gather(Matrix matrix, Operation *before) {
    int64_t size = shapeOf(matrix.weight)[matrix.dim];
    int64_t granule = shapeOf(matrix.weight).size() == 2 ? kShardRows : 1;
    Assignment assignment = assignEvenly(ceilDiv(size, granule), replicas);
    SmallVector<int64_t> counts;
    for (Range &run : assignment) {
      run = {std::min(run.begin * granule, size), std::min(run.end * granule, size)};
      counts.push_back(run.size());
    }
    WeightOp &shard = shards[{matrix.weight, matrix.dim}];
    if (!shard) {
      builder.setInsertionPointToStart(&function.front());
      shard = cast<WeightOp>(builder.clone(*matrix.weight));
      shard.narrow(matrix.dim, assignment[replica]);
    }
    builder.setInsertionPoint(before);
    return AllGatherOp::create(builder, shard.getLoc(), matrix.weight.getType(), shard,
                               nameOf(MeshAxis::Dp), matrix.dim, counts);
  }

  func::FuncOp function;
  int replica, replicas;
  OpBuilder builder;
  DenseMap<std::pair<Operation *, unsigned>, WeightOp> shards;
};

struct ReplicatePass : impl::ReplicatePassBase<ReplicatePass> {
  using Base::Base;

  void runOnOperation() override {
    auto add = [&](func::FuncOp original, ArrayRef<func::FuncOp> ranks) -> LogicalResult {
      // A graph's replicas are copies, to which the runtime hands their rows of the inputs.
      if (!isLanguageModel(original)) {
        if (shardWeights || shardExperts)
          return emitError(original.getLoc())
                 << (shardWeights ? "shard-weights" : "shard-experts")
                 << " needs a language model, from token ids to logits";
        return addOuterAxis(ranks, MeshAxis::Dp, static_cast<int>(dp), [](func::FuncOp, int) {});
      }
      func::FuncOp last = ranks.back();
      if (shardWeights && !getLayer(last.front().getTerminator()))
        return emitError(original.getLoc())
               << "shard-weights needs --kerf-find-layers before --kerf-insert-collectives";
      if (shardExperts && original->hasAttr(attr::kReproducible))
        return emitError(original.getLoc())
               << "shard-experts cannot be reproducible, since it splits "
                  "the sum over the experts; use shard-weights";
      if (shardExperts && failed(checkShardExperts(original, ranks)))
        return failure();
      return addOuterAxis(ranks, MeshAxis::Dp, static_cast<int>(dp),
                          [&](func::FuncOp rank, int replica) {
                            if (shardWeights)
                              WeightSharder(rank, replica, static_cast<int>(dp)).run();
                            if (shardExperts)
                              kerf::shardExperts(rank, replica, static_cast<int>(dp));
                            shareArguments(rank, MeshAxis::Dp);
                          });
    };
    if (failed(forEachModel(getOperation(), MeshAxis::Dp, dp, add))) {
      signalPassFailure();
      return;
    }
    if ((shardWeights || shardExperts) && dp == 1)
      emitRemark(getOperation().getLoc())
          << (shardWeights ? "shard-weights" : "shard-experts")
          << " is ignored, since it needs more than one replica along dp";
    getOperation().walk([](Operation *op) { op->removeDiscardableAttr(attr::kLayer); });
  }

  LogicalResult checkShardExperts(func::FuncOp original, ArrayRef<func::FuncOp> ranks) {
    if (shardWeights || getMesh(ranks.front()).value_or(Mesh())[MeshAxis::Cp] > 1)
      return emitError(original.getLoc())
             << "shard-experts cannot be combined with " << (shardWeights ? "shard-weights" : "cp")
             << "; leave out one";
    if (original.getOps<DispatchOp>().empty())
      emitRemark(original.getLoc()) << "shard-experts is ignored, since the model has no experts";
    return success(llvm::all_of(
        ranks, [](func::FuncOp rank) { return succeeded(checkExpertsCanBeSharded(rank)); }));
  }
};

} // namespace
} // namespace kerf
