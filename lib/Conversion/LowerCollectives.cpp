#include "Lowering.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

/// What reads a collective: its await if it has one.
Value arrivalOf(Operation *op) {
  Value result = op->getResult(0);
  return result.hasOneUse() && isa<AwaitOp>(*result.user_begin())
             ? result.user_begin()->getResult(0)
             : result;
}

class Collectives {
public:
  explicit Collectives(Lowering &lowering) : all(lowering), builder(lowering.builder) {}

  LogicalResult lower(Operation *any) {
    if (auto await = dyn_cast<AwaitOp>(any)) {
      Value started = all.buffers[await.getInput()];
      arrive(await.getInput().getDefiningOp(),
             rt::AwaitOp::create(builder, started.getType(), started));
      return success();
    }
    if (auto send = dyn_cast<SendOp>(any)) {
      rt::SendOp::create(builder, all.buffers[send.getInput()]);
      return success();
    }
    auto collective = dyn_cast<CollectiveOpInterface>(any);
    bool isOfWeight = isGatheredWeight(any->getResult(0));
    if (collective && !isOfWeight && collective.getAxis() != "tp" && collective.getAxis() != "cp" &&
        !(collective.getAxis() == "dp" && movesTokens(any)))
      return any->emitOpError() << "has no kernel along " << collective.getAxis();
    Value started =
        isOfWeight ? gatherWeight(cast<AllGatherOp>(any))
        : movesTokens(any)
            ? moveTokens(any)
            : TypeSwitch<Operation *, Value>(any)
                  .Case<AllReduceOp, AllGatherOp, ReduceScatterOp, MergeAttentionOp, ReceiveOp>(
                      [&](auto op) { return start(op); })
                  .Default([](Operation *op) {
                    op->emitOpError("has no kernel");
                    return Value();
                  });
    if (!started)
      return failure();
    all.buffers[any->getResult(0)] = started;
    if (arrivalOf(any) == any->getResult(0))
      arrive(any, started);
    return success();
  }

private:
  Value start(ReceiveOp op) { return rt::ReceiveOp::create(builder, all.typeOf(op)); }

  Value start(AllReduceOp op) {
    return rt::AllReduceOp::create(builder, all.typeOf(op), all.buffers[op.getInput()],
                                   op.getAxis());
  }

  template <typename CountedOp>
  static SmallVector<int64_t> columnsOf(CountedOp op) {
    RowGeometry row(op, op.getDim());
    return llvm::map_to_vector(op.getCounts(),
                               [&](int64_t count) { return count * row.outer * row.inner; });
  }

  Value gatherColumns(Value own, ArrayRef<int64_t> counts, StringRef axis) {
    auto type = cast<rt::BufferType>(own.getType()).withWidth(llvm::sum_of(counts));
    return rt::AllGatherOp::create(builder, type, rt::getStagingType(type, counts), own, counts,
                                   axis)
        .getResult();
  }

  Value start(AllGatherOp op) {
    return gatherColumns(all.buffers[op.getInput()], columnsOf(op), op.getAxis());
  }

  /// Where the dimension repeats in a row, the ranks' blocks of columns need interleaving.
  void arrive(Operation *collective, Value buffer) {
    auto gather = dyn_cast<AllGatherOp>(collective);
    if (gather && !movesTokens(gather) && !isGatheredWeight(gather)) {
      if (int64_t outer = RowGeometry(gather, gather.getDim()).outer, column = 0; outer != 1) {
        auto parts = llvm::map_to_vector(columnsOf(gather), [&](int64_t count) {
          return all.view(buffer, std::exchange(column, column + count), count);
        });
        buffer = all.interleave(all.typeOf(gather), parts, outer);
      }
    }
    all.buffers[arrivalOf(collective)] = buffer;
  }

  Value start(ReduceScatterOp op) {
    SmallVector<int64_t> counts = columnsOf(op);
    Value input = all.buffers[op.getInput()];
    if (RowGeometry(op, op.getDim()).outer != 1) {
      SmallVector<Value> byRank;
      int64_t begin = 0;
      for (int64_t count : op.getCounts()) {
        byRank.append(all.select(op.getInput(), op.getDim(), Range{begin, begin + count}));
        begin += count;
      }
      input = all.join(all.typeOf(op.getInput()), byRank);
    }
    return rt::ReduceScatterOp::create(builder, all.typeOf(op),
                                       rt::getStagingType(all.typeOf(op), counts), input, counts,
                                       op.getAxis())
        .getResult();
  }

  Value moveTokens(Operation *op) {
    Value input = all.buffers[op->getOperand(0)];
    Type result = all.typeOf(op->getResult(0));
    bool isStaged = cast<CollectiveOpInterface>(op).getAxis() == "cp";
    if (isa<AllGatherOp>(op))
      return rt::GatherRowsOp::create(builder, result, isStaged ? result : Type(), input)
          .getResult();
    return rt::ScatterRowsOp::create(builder, result, isStaged ? input.getType() : Type(), input)
        .getResult();
  }

  /// Once each rank knows all log-sum-exps, the merge is a sum.
  Value start(MergeAttentionOp op) {
    SmallVector<int64_t> heads(all.mesh[MeshAxis::Cp], all.typeOf(op.getLogMass()).getWidth());
    Value expSums = gatherColumns(all.buffers[op.getLogMass()], heads, op.getAxis());
    Type whole = all.typeOf(op.getInput());
    Value sinks = all.floatsOf(op.getInput().getDefiningOp<PartialAttentionOp>().getSinkScores());
    Value terms = rt::AttentionMergeOp::create(builder, whole, all.buffers[op.getInput()], expSums,
                                               sinks, shapeOf(op).back());
    return rt::ScatterRowsOp::create(builder, all.typeOf(op), whole, terms).getResult();
  }

  /// Its readers say which form the shards are kept in.
  Value gatherWeight(AllGatherOp op) {
    Value shard;
    for (OpOperand &use : arrivalOf(op).getUses()) {
      Operation *reader = use.getOwner();
      bool isTransposed = reader->getInherentAttr("transposed").value_or(nullptr) != nullptr;
      bool isTable = isa<EmbeddingOp>(reader);
      Value form = isTable ? all.packs.get(op.getInput(), op.getInput().getType())
                           : all.packs.matrix(op.getInput(), isTransposed);
      if (!isa<LinearOp, EmbeddingOp, DispatchOp, CombineOp>(reader) ||
          use.getOperandNumber() != !isTable ||
          op.getDim() != (isTransposed && isa<LinearOp>(reader)) || (shard && form != shard)) {
        op.emitOpError("has a kernel only for the rows of a matrix that is read in one way");
        return nullptr;
      }
      shard = form;
    }
    shard = shard ? shard : all.packs.matrix(op.getInput(), op.getDim() == 1);
    return rt::GatherWeightOp::create(builder, resized(shard, 0, llvm::sum_of(op.getCounts())),
                                      shard, op.getCounts(), nullptr);
  }

  Lowering &all;
  ImplicitLocOpBuilder &builder;
};

} // namespace

LogicalResult lowerCollective(Lowering &lowering, Operation *op) {
  return Collectives(lowering).lower(op);
}

} // namespace kerf
