#include "Faults.h"

#include "kerf/Analysis/Shares.h"

using namespace mlir;

namespace kerf::test {
namespace {

using Filter = function_ref<bool(Operation *)>;

SmallVector<Operation *> findOps(func::FuncOp original, Filter wanted) {
  SmallVector<Operation *> ops;
  for (func::FuncOp rank : getRankFunctions(original))
    for (Operation &op : rank.getOps())
      if (wanted(&op))
        ops.push_back(&op);
  return ops;
}

/// Changes one wanted op: on its own rank, or on all ranks with the chance `everywhere`.
bool change(func::FuncOp original, Dice &dice, float everywhere, Filter wanted,
            function_ref<void(Operation *)> edit) {
  SmallVector<Operation *> ops = findOps(original, wanted);
  if (ops.empty())
    return false;
  Operation *chosen = dice.pick(ops);
  bool onAll = dice.chance(everywhere);
  llvm::erase_if(ops, [&](Operation *op) {
    return onAll ? op->getLoc() != chosen->getLoc() || op->getName() != chosen->getName()
                 : op != chosen;
  });
  llvm::for_each(ops, edit);
  return true;
}

bool keepsType(Operation *op) {
  return op->getNumOperands() > 0 && op->getNumResults() == 1 &&
         op->getOperand(0).getType() == op->getResult(0).getType();
}

void bypass(Operation *op) {
  op->getResult(0).replaceAllUsesWith(op->getOperand(0));
  op->erase();
}

void reduce(Value value) {
  OpBuilder builder(value.getContext());
  builder.setInsertionPointAfterValue(value);
  auto sum = AllReduceOp::create(builder, value.getLoc(), value);
  value.replaceAllUsesExcept(sum, sum);
}

bool isFloat(Value value) {
  return isa<FloatType>(cast<ShapedType>(value.getType()).getElementType());
}

/// `ranges` moved a little way inside [0, limit), or as they are if they cannot move.
RangesAttr shifted(RangesAttr ranges, int64_t limit, Dice &dice) {
  Ranges moved = ranges.getRanges().vec();
  if (moved.empty())
    return ranges;
  int64_t by = std::clamp(dice.pick<int64_t>({-4, -1, 1, 4}), -moved.front().begin,
                          limit - moved.back().end);
  for (Range &range : moved)
    range = {range.begin + by, range.end + by};
  return RangesAttr::get(ranges.getContext(), moved);
}

bool isSlicedWeight(Operation *op) {
  return isa<WeightOp>(op) && cast<WeightOp>(op).getSliceAttr();
}

void editSlice(Operation *op, function_ref<RangesAttr(RangesAttr, int64_t)> edit) {
  if (auto slice = dyn_cast<SliceOp>(op)) {
    slice.setRangesAttr(edit(slice.getRanges(), shapeOf(slice.getInput())[slice.getDim()]));
    return;
  }
  auto weight = cast<WeightOp>(op);
  SmallVector<Attribute> dims;
  for (auto [ranges, size] : llvm::zip(weight.getSliceAttr(), weight.getFullShape()))
    dims.push_back(edit(cast<RangesAttr>(ranges), size));
  weight.setSliceAttr(ArrayAttr::get(op->getContext(), dims));
}

bool dropCollective(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.8, llvm::IsaPred<AllReduceOp>, bypass);
}

bool doubleCollective(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.8, llvm::IsaPred<AllReduceOp>,
                [](Operation *op) { reduce(op->getResult(0)); });
}

/// Past the op that reads it. So a norm comes to see only its rank's own features.
bool delayCollective(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<AllReduceOp, AllGatherOp, ReduceScatterOp>(op) && op->hasOneUse() &&
           keepsType(*op->user_begin()) &&
           (isa<AllReduceOp>(op) || op->user_begin()->getNumOperands() == 1);
  };
  return change(original, dice, 0.9, wanted, [](Operation *op) {
    Operation *user = *op->user_begin();
    op->getResult(0).replaceAllUsesWith(op->getOperand(0));
    user->getResult(0).setType(user->getOperand(0).getType());
    user->getResult(0).replaceAllUsesWith(op->getResult(0));
    op->setOperand(0, user->getResult(0));
    op->moveAfter(user);
  });
}

/// Onto an operand of the op that feeds it.
bool advanceCollective(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<AllReduceOp>(op) &&
           isa_and_present<AddOp, LinearOp>(op->getOperand(0).getDefiningOp());
  };
  return change(original, dice, 1, wanted, [](Operation *op) {
    reduce(op->getOperand(0).getDefiningOp()->getOperand(0));
    bypass(op);
  });
}

/// On one rank, behind the next.
bool reorderCollectives(func::FuncOp original, Dice &dice) {
  auto next = [](Operation *op) {
    while (op && !isa<CollectiveOpInterface>(op))
      op = op->getNextNode();
    return op;
  };
  auto wanted = [&](Operation *op) {
    Operation *later = isa<CollectiveOpInterface>(op) ? next(op->getNextNode()) : nullptr;
    return later && llvm::all_of(op->getUsers(),
                                 [&](Operation *user) { return later->isBeforeInBlock(user); });
  };
  return change(original, dice, 0.1, wanted, [&](Operation *op) {
    if (wanted(op))
      op->moveAfter(next(op->getNextNode()));
  });
}

bool shiftSlice(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) { return isSlicedWeight(op) || isa<SliceOp>(op); };
  return change(original, dice, 0.1, wanted, [&](Operation *op) {
    editSlice(op, [&](RangesAttr ranges, int64_t size) { return shifted(ranges, size, dice); });
  });
}

template <typename AnyAttention>
bool shiftHeads(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<AnyAttention>(op) && cast<AnyAttention>(op).getKvHeads() > 1;
  };
  return change(original, dice, 0, wanted, [&](Operation *op) {
    auto attention = cast<AnyAttention>(op);
    attention.setGroupSize(attention.getEffectiveGroupSize() + dice.between(0, 1));
    int64_t room =
        attention.getKvHeads() * attention.getEffectiveGroupSize() - attention.getHeads();
    attention.setHeadOffset(dice.between(0, room));
  });
}

bool shiftRows(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.2, llvm::IsaPred<EmbeddingOp>,
                [&](Operation *op) { cast<EmbeddingOp>(op).setFirstRow(dice.between(0, 12)); });
}

bool addBiasEverywhere(func::FuncOp original, Dice &dice) {
  auto biasOf = [&](Operation *op) -> WeightOp {
    for (LinearOp linear : original.getOps<LinearOp>())
      if (isa<LinearOp>(op) && linear.getLoc() == op->getLoc() && op->getNumOperands() == 2 &&
          linear.getBias())
        return linear.getBias().getDefiningOp<WeightOp>();
    return nullptr;
  };
  return change(
      original, dice, 0.8, [&](Operation *op) { return biasOf(op) != nullptr; },
      [&](Operation *op) {
        op->insertOperands(2, OpBuilder(op).clone(*biasOf(op))->getResults());
      });
}

bool dropBias(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) { return isa<LinearOp>(op) && op->getNumOperands() == 3; };
  return change(original, dice, 0.5, wanted, [](Operation *op) { op->eraseOperand(2); });
}

bool swapSegments(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.5, llvm::IsaPred<SplitOp, ConcatOp>, [](Operation *op) {
    if (isa<ConcatOp>(op)) {
      op->setOperands({op->getOperand(1), op->getOperand(0)});
      return;
    }
    Value first = op->getResults().drop_back().back(), second = op->getResults().back();
    auto uses = llvm::to_vector(llvm::make_pointer_range(first.getUses()));
    second.replaceAllUsesWith(first);
    for (OpOperand *use : uses)
      use->set(second);
  });
}

/// Two ranks trade their slices of a weight.
bool swapShares(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0, isSlicedWeight, [&](Operation *op) {
    auto own = cast<WeightOp>(op);
    auto other = cast<WeightOp>(dice.pick(findOps(original, [&](Operation *candidate) {
      return isSlicedWeight(candidate) && cast<WeightOp>(candidate).getName() == own.getName();
    })));
    std::swap(own.getProperties().slice, other.getProperties().slice);
  });
}

/// A fused weight is cut as if it were one matrix.
bool ignoreSegments(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isSlicedWeight(op) &&
           llvm::any_of(cast<WeightOp>(op).getSliceAttr().getAsRange<RangesAttr>(),
                        [](RangesAttr dim) { return dim.getRanges().size() > 1; });
  };
  return change(original, dice, 0.7, wanted, [](Operation *op) {
    editSlice(op, [](RangesAttr ranges, int64_t) {
      int64_t begin = ranges.size() > 0 ? ranges.getRanges().front().begin : 0;
      Ranges joined;
      appendRange(joined, {begin, begin + ranges.size()});
      return RangesAttr::get(ranges.getContext(), joined);
    });
  });
}

bool mistakeOperand(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) { return op->getNumOperands() > 0; };
  return change(original, dice, 0, wanted, [&](Operation *op) {
    OpOperand &operand = op->getOpOperand(dice.between(0, op->getNumOperands() - 1));
    SmallVector<Value> alike{operand.get()};
    for (Operation &earlier : llvm::make_range(op->getBlock()->begin(), op->getIterator()))
      for (Value value : earlier.getResults())
        if (value.getType() == operand.get().getType() && isFloat(value))
          alike.push_back(value);
    operand.set(dice.pick(alike));
  });
}

/// A rank squares the heads that it shares with an earlier one.
bool countSharedTwice(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<SumSquaresOp>(op) && op->getOperand(0).getDefiningOp<SliceOp>();
  };
  return change(original, dice, 0.7, wanted, [](Operation *op) {
    op->setOperand(0, op->getOperand(0).getDefiningOp<SliceOp>().getInput());
  });
}

/// A rank's experts get the gates of their neighbours.
bool shiftGates(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<SliceOp>(op) && op->getOperand(0).getDefiningOp<RouteOp>();
  };
  return change(original, dice, 0.3, wanted, [&](Operation *op) {
    editSlice(op, [&](RangesAttr ranges, int64_t size) { return shifted(ranges, size, dice); });
  });
}

bool skipOp(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.3, keepsType, bypass);
}

/// An all-gather or a reduce-scatter of the tokens is left out, or a rank keeps all of them.
bool mistakeTokens(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) { return movesTokens(op) || isa<ShareOp>(op); };
  return change(original, dice, 0.9, wanted, bypass);
}

/// The ranks keep their own terms of their tokens.
bool scatterWithoutSum(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) { return movesTokens(op) && isa<ReduceScatterOp>(op); };
  return change(original, dice, 1, wanted, [](Operation *op) {
    OpBuilder builder(op);
    op->replaceAllUsesWith(ShareOp::create(builder, op->getLoc(), op->getOperand(0),
                                           cast<ReduceScatterOp>(op).getAxis()));
    op->erase();
  });
}

/// Attention that sees only a context shard is taken for the whole.
bool forgetMerge(func::FuncOp original, Dice &dice) {
  return change(original, dice, 1, llvm::IsaPred<MergeAttentionOp>, [](Operation *merge) {
    auto op = merge->getOperand(0).getDefiningOp<PartialAttentionOp>();
    OpBuilder builder(op);
    auto contextShard = [&](Value all) { return ShareOp::create(builder, op.getLoc(), all, "cp"); };
    Value queries = contextShard(op.getQuery());
    SmallVector<Value> operands{queries, op.getKey(), op.getValue(),
                                contextShard(op.getPositions())};
    for (Value extra : op.getExtras())
      operands.push_back(isPerToken(extra.getType()) ? contextShard(extra) : extra);
    merge->replaceAllUsesWith(AttentionOp::create(builder, op.getLoc(), op.getResult().getType(),
                                                  operands, op->getAttrs()));
    merge->erase();
    op.erase();
  });
}

bool sendEarlierValue(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<SendOp>(op) && keepsType(op->getOperand(0).getDefiningOp());
  };
  return change(original, dice, 0.8, wanted, [](Operation *op) {
    op->setOperand(0, op->getOperand(0).getDefiningOp()->getOperand(0));
  });
}

bool dropSend(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0.5, llvm::IsaPred<SendOp>, [](Operation *op) { op->erase(); });
}

/// A collective meets the ranks of another axis.
bool mistakeAxis(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<AllReduceOp>(op) &&
           getMesh(op->getParentOfType<func::FuncOp>()).value()[MeshAxis::Cp] > 1;
  };
  return change(original, dice, 0.9, wanted,
                [](Operation *op) { cast<AllReduceOp>(op).setAxis("cp"); });
}

/// A replica stores other rows of a weight than it is counted on for.
bool shiftShard(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isSlicedWeight(op) && llvm::any_of(op->getUsers(), llvm::IsaPred<AllGatherOp>);
  };
  return change(original, dice, 0, wanted, [&](Operation *op) {
    editSlice(op, [&](RangesAttr ranges, int64_t size) { return shifted(ranges, size, dice); });
  });
}

/// Shifts the slice that some operand of a wanted op is.
bool shiftOperand(func::FuncOp original, Dice &dice, Filter wanted) {
  auto feeds = [&](Operation *op) {
    return (isSlicedWeight(op) || isa<SliceOp>(op)) && llvm::any_of(op->getUsers(), wanted);
  };
  return change(original, dice, 0, feeds, [&](Operation *op) {
    editSlice(op, [&](RangesAttr ranges, int64_t size) { return shifted(ranges, size, dice); });
  });
}

bool shiftHeadRows(func::FuncOp original, Dice &dice) {
  if (dice.chance(0.5))
    return shiftOperand(original, dice, llvm::IsaPred<HeadLinearOp>);
  return change(original, dice, 0.3, llvm::IsaPred<HeadLinearOp>,
                [&](Operation *op) { cast<HeadLinearOp>(op).setFirstRow(dice.between(0, 2)); });
}

/// A replica takes its experts, or their gates, for others.
bool shiftReplicasExperts(func::FuncOp original, Dice &dice) {
  return shiftOperand(original, dice, [](Operation *op) {
    return isa<CombineOp>(op) && llvm::any_of(op->getUsers(), [](Operation *user) {
             return isa<ReduceScatterOp>(user) && cast<ReduceScatterOp>(user).getAxis() == "dp";
           });
  });
}

/// A rank counts its features to other groups of a norm.
bool shiftGroups(func::FuncOp original, Dice &dice) {
  return change(original, dice, 0, llvm::IsaPred<GroupSquaresOp, GroupScaleOp>, [&](Operation *op) {
    op->setAttr("features", shifted(op->getAttrOfType<RangesAttr>("features"), 24, dice));
  });
}

/// A rank attends to all keys, or forgets its bias.
bool dropExtra(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<AttentionOp>(op) && (op->hasAttr("sparse") || op->hasAttr("relative"));
  };
  return change(original, dice, 0.3, wanted, [](Operation *op) {
    auto attention = cast<AttentionOp>(op);
    op->eraseOperand(op->getNumOperands() - 1);
    attention.setSparse(false);
    attention.setRelative(false);
  });
}

/// An indexer gets the weights of its heads in another order.
bool mistakeIndexerHeads(func::FuncOp original, Dice &dice) {
  auto wanted = [](Operation *op) {
    return isa<SelectKeysOp>(op) && shapeOf(op->getOperand(2)).back() > 1;
  };
  return change(original, dice, 0.3, wanted, [](Operation *op) {
    OpBuilder builder(op);
    Value weights = op->getOperand(2);
    std::array<Type, 2> types{resized(weights, 1, 1),
                              resized(weights, 1, shapeOf(weights).back() - 1)};
    auto parts = SplitOp::create(builder, op->getLoc(), types, weights, 1).getParts();
    op->setOperand(2, ConcatOp::create(builder, op->getLoc(), ValueRange{parts[1], parts[0]}, 1));
  });
}

constexpr FaultKind kKinds[] = {
    {"a collective dropped", dropCollective},
    {"a collective doubled", doubleCollective},
    {"a collective delayed", delayCollective},
    {"a collective advanced", advanceCollective},
    {"collectives reordered", reorderCollectives},
    {"a slice shifted", shiftSlice},
    {"a head offset shifted", shiftHeads<AttentionOp>},
    {"the same in sdpa", shiftHeads<SdpaOp>},
    {"in a matmul of heads", shiftHeads<HeadMatmulOp>},
    {"and in linear attention", shiftHeads<LinearAttentionOp>},
    {"a first row shifted", shiftRows},
    {"a bias on every rank", addBiasEverywhere},
    {"a bias dropped", dropBias},
    {"segments swapped", swapSegments},
    {"shares swapped", swapShares},
    {"segments ignored", ignoreSegments},
    {"an operand mistaken", mistakeOperand},
    {"an op skipped", skipOp},
    {"a shared head squared twice", countSharedTwice},
    {"gates shifted", shiftGates},
    {"tokens not shared or not joined", mistakeTokens},
    {"a scatter without its sum", scatterWithoutSum},
    {"context shards not merged", forgetMerge},
    {"an earlier value sent", sendEarlierValue},
    {"a send dropped", dropSend},
    {"an axis mistaken", mistakeAxis},
    {"a replica's shard shifted", shiftShard},
    {"a replica's experts shifted", shiftReplicasExperts},
    {"a head's rows shifted", shiftHeadRows},
    {"a norm's groups shifted", shiftGroups},
    {"a selection or bias dropped", dropExtra},
    {"an indexer's heads mistaken", mistakeIndexerHeads},
};

} // namespace

ArrayRef<FaultKind> faultKinds() { return kKinds; }

} // namespace kerf::test
