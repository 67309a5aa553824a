#include "ChosenExperts.h"
#include "Formula.h"
#include "LowerPrimitives.h"
#include "LowerSequenceOps.h"

#include "kerf/Conversion/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_LOWERTORUNTIMEPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

LogicalResult checkSignature(func::FuncOp function) {
  // Before the last stage, a rank returns nothing.
  auto isIds = [](Type type) { return isPerToken(type) && cast<ShapedType>(type).getRank() == 1; };
  bool isStage = function.getNumResults() == 0 && function.getBody().hasOneBlock() &&
                 !function.getOps<SendOp>().empty() &&
                 llvm::all_of(function.getArgumentTypes(), isIds);
  if (isStage || hasLanguageModelSignature(function))
    return success();
  return emitError(function.getLoc())
         << "only a language model can be lowered: one block that takes token ids and "
         << "positions as tensor<?xi32> and returns tensor<?xVOCABULARY>, not "
         << function.getFunctionType();
}

class Kernels : Lowering {
public:
  using Lowering::Lowering;

  LogicalResult run() {
    chosenOnly = keepChosenExperts(function, shares);
    Primitives primitives(*this);
    for (Operation &op : llvm::make_early_inc_range(function.front())) {
      builder.setLoc(op.getLoc());
      if (failed(checkOperands(&op, primitives.takes(&op))) || failed(checkShares(&op)) ||
          failed(primitives.takes(&op) ? primitives.lower(&op) : lower(&op)))
        return failure();
    }
    replaceBody();
    return success();
  }

private:
  /// The verifier would have refused most of these, but it can be turned off.
  LogicalResult checkShares(Operation *op) {
    bool isContextParallel = mesh[MeshAxis::Cp] > 1;
    if (isa<SequenceOpInterface>(op) && !isa<PartialAttentionOp>(op) && isContextParallel)
      return op->emitOpError("has no kernel where the cache is split along cp");
    for (Value result : op->getResults())
      if (TokenShare share = shares.lookup(result); share.sequenceShard
                                                        ? share.contextShard != isContextParallel
                                                        : share.contextShard && !isContextParallel)
        return op->emitOpError(
            "has no kernel for a share of the tokens that the mesh does not cut");
    if (isa<ShareOp>(op) && shareOf(op->getOperand(0)) == rt::Share::AllReplicas)
      return emitError(
          op->getLoc(),
          "for a bundle, the tokens of all replicas can be shared out only by a reduce-scatter");
    if (needsAllTokens(op) && op->getNumResults() > 0 &&
        shareOf(op->getResult(0)) == rt::Share::AllReplicas)
      return op->emitOpError("has no kernel for the tokens of other replicas");
    if (op->getNumResults() == 0 || isa<ShareOp, CollectiveOpInterface, PartialAttentionOp>(op))
      return success();
    for (Value operand : op->getOperands())
      if (isPerToken(operand.getType()) && shareOf(operand) != shareOf(op->getResult(0)))
        return op->emitOpError("has no kernel for different shares of the tokens");
    return success();
  }

  LogicalResult checkOperands(Operation *op, bool isPrimitive) {
    if (!isa_and_present<KerfDialect>(op->getDialect()) && !isa<func::ReturnOp, rt::ProbeOp>(op))
      return op->emitOpError("has no kernel: a bundle can hold only the kerf dialect's ops");
    if (isa<WeightOp>(op) && !hasFloats(op->getResult(0)))
      return op->emitOpError("holds integers, and a language model's weights must be floats");
    if (op->getNumResults() == 1 &&
        (isStored(op->getResult(0)) || isGatheredWeight(op->getResult(0))))
      return success();
    for (Type type : op->getResultTypes())
      if (!isPerToken(type) &&
          !((isPrimitive || isa<ReshapeOp>(op)) && cast<ShapedType>(type).hasStaticShape()))
        return op->emitOpError() << "has no kernel for " << type << ": a bundle computes only "
                                 << "values whose first dimension, alone, is dynamic";
    Value matrix = TypeSwitch<Operation *, Value>(op)
                       .Case<LinearOp, DispatchOp, CombineOp, HeadLinearOp>(
                           [](auto product) { return product.getWeight(); })
                       .Case([](EmbeddingOp lookup) { return lookup.getTable(); })
                       .Default(Value());
    if (matrix && !getMatrixWeight(matrix) && !isGatheredWeight(matrix))
      return op->emitOpError("has no kernel for a matrix that is not directly a kerf.weight");
    if (auto lookup = dyn_cast<EmbeddingOp>(op); lookup && !getArgument(lookup.getIds()))
      return op->emitOpError("has a kernel only for the ids of the function's arguments");
    Value positions =
        TypeSwitch<Operation *, Value>(op)
            .Case<SequenceOpInterface, RotaryOp>([](auto any) { return any.getPositions(); })
            .Default(Value());
    if (positions && !isPositions(positions))
      return op->emitOpError("has a kernel only for the positions of the second argument");
    return success();
  }

  static bool isPositions(Value ids) {
    BlockArgument argument = getArgument(ids);
    return argument && argument.getArgNumber() == 1;
  }

  /// A vector has the element type of the result that it goes into.
  Value vectorFor(Value value, Value result) { return vector(value, elementOf(result)); }

  Value matrix(Value value, bool transposed = false) {
    return isGatheredWeight(value) ? buffers[value] : packs.matrix(value, transposed);
  }

  /// For a kernel that takes one row of features for each token, where `rows` may have several.
  /// `make` gets the type of one's result, and a function that gives that row of an operand.
  template <typename Make>
  Value forEachRow(Value result, Value rows, const Make &make) {
    return forEachRow(result, RowGeometry(rows, shapeOf(rows).size() - 1).outer, make);
  }

  template <typename Make>
  Value forEachRow(Value result, int64_t count, const Make &make) {
    rt::BufferType type = typeOf(result);
    SmallVector<Value> parts;
    for (int64_t index : llvm::seq(count))
      parts.push_back(make(type.withWidth(type.getWidth() / count), [&](Value operand) {
        int64_t width = typeOf(operand).getWidth() / count;
        return view(buffers[operand], index * width, width);
      }));
    return join(type, parts);
  }

  Value lowerOp(LinearOp op) {
    Value weight = matrix(op.getWeight(), op.getTransposed());
    Value bias = op.getBias() ? vectorFor(op.getBias(), op) : nullptr;
    return forEachRow(op, op, [&](Type type, auto rowOf) {
      return rt::LinearOp::create(builder, type, rowOf(op.getInput()), weight, bias);
    });
  }

  Value lowerOp(EmbeddingOp op) {
    Value table = op.getTable();
    return rt::EmbedOp::create(builder, typeOf(op),
                               isGatheredWeight(table) ? buffers[table]
                                                       : packs.get(table, op.getTable().getType()),
                               isPositions(op.getIds()), op.getFirstRow(), /*ids=*/Value());
  }

  template <typename NormOp>
  Value norm(NormOp op, Type type, Value input, Value squares = nullptr, int64_t squaresSize = 0) {
    auto affine = llvm::map_to_vector(op.getAffine(), [&](Value v) { return vectorFor(v, op); });
    return rt::NormOp::create(builder, type, Type(), input, Value(), squares, affine,
                              shapeOf(op).back(), op.getEpsilon(), isa<LayerNormOp>(op),
                              op.getPlusOne(), squaresSize)
        .getResult();
  }
  Value lowerOp(RmsNormOp op) { return norm(op, typeOf(op), buffers[op.getInput()]); }
  Value lowerOp(LayerNormOp op) { return norm(op, typeOf(op), buffers[op.getInput()]); }
  Value lowerOp(RmsScaleOp op) {
    return forEachRow(op, op, [&](Type type, auto rowOf) {
      Value input = rowOf(op.getInput());
      return norm(op, type, input, rowOf(op.getSquares()), static_cast<int64_t>(op.getSize()));
    });
  }

  Value lowerOp(SumSquaresOp op) {
    return forEachRow(op, op, [&](Type type, auto rowOf) {
      return rt::SumSquaresOp::create(builder, type, rowOf(op.getInput()));
    });
  }

  template <typename GroupOp>
  Value unweightedNorm(GroupOp op, Value input, int64_t size, Value squares = nullptr) {
    return rt::NormOp::create(builder, input.getType(), Type(), input, Value(), squares,
                              ValueRange(), size, op.getEpsilon(),
                              /*centered=*/false, /*plus_one=*/false, squares ? op.getSize() : 0)
        .getResult();
  }
  Value lowerOp(GroupNormOp op) {
    return unweightedNorm(op, buffers[op.getInput()], op.getSizeAttr().getInt());
  }

  /// For each group of which `row` has some features, the view of those.
  template <typename GroupOp>
  std::map<int64_t, Value> viewGroups(GroupOp op, Value row) {
    int64_t size = op.getSizeAttr().getInt(), column = 0;
    std::map<int64_t, int64_t> widths;
    for (Range range : op.getFeatures().getRanges())
      for (int64_t group = range.begin / size; group * size < range.end; ++group)
        widths[group] +=
            std::min(range.end, (group + 1) * size) - std::max(range.begin, group * size);
    std::map<int64_t, Value> views;
    for (auto [group, width] : widths)
      views[group] = view(row, std::exchange(column, column + width), width);
    return views;
  }

  Value lowerOp(GroupSquaresOp op) {
    return forEachRow(op, op, [&](rt::BufferType type, auto rowOf) {
      SmallVector<Value> parts;
      int64_t done = 0;
      auto skipTo = [&](int64_t group) {
        if (group == done)
          return;
        Formula zeros(group - done);
        zeros.number(builder.getF32FloatAttr(0));
        parts.push_back(zeros.emit(builder, op.getLoc(), type.withWidth(group - done)));
      };
      for (auto [group, features] : viewGroups(op, rowOf(op.getInput()))) {
        skipTo(group);
        parts.push_back(rt::SumSquaresOp::create(builder, type.withWidth(1), features));
        done = group + 1;
      }
      skipTo(type.getWidth());
      return join(type, parts);
    });
  }

  Value lowerOp(GroupScaleOp op) {
    return forEachRow(op, op, [&](rt::BufferType type, auto rowOf) {
      SmallVector<Value> parts;
      Value squares = rowOf(op.getSquares());
      for (auto [group, features] : viewGroups(op, rowOf(op.getInput())))
        parts.push_back(unweightedNorm(op, features,
                                       cast<rt::BufferType>(features.getType()).getWidth(),
                                       view(squares, group, 1)));
      return join(type, parts);
    });
  }

  Value lowerOp(HeadLinearOp op) {
    if (Value fused = buffers.lookup(op))
      return fused;
    Value stack = packs.heads(op, op.getTransposed());
    int64_t count = RowGeometry(op, shapeOf(op).size() - 2).outer;
    return forEachRow(op, count, [&](Type type, auto rowOf) {
      return rt::ExpertsOp::create(builder, type, rowOf(op.getInput()), stack, /*gates=*/Value(),
                                   op.getHeads(), /*combines=*/false);
    });
  }

  Value lowerOp(RouteOp op) {
    return forEachRow(op, op, [&](Type type, auto rowOf) {
      return rt::RouteOp::create(builder, type, rowOf(op.getInput()), op.getTopK(),
                                 op.getNormalize());
    });
  }

  template <typename ExpertOp>
  Value experts(ExpertOp op, Value perExpert) {
    return forEachRow(op, op.getGates(), [&](Type type, auto rowOf) {
      Value input = rowOf(op.getInput()), gates = rowOf(op.getGates());
      return rt::ExpertsOp::create(builder, type, input, matrix(op.getWeight(), op.getTransposed()),
                                   gates, shapeOf(perExpert).end()[-2], isa<CombineOp>(op));
    });
  }
  Value lowerOp(DispatchOp op) { return experts(op, op.getResult()); }
  Value lowerOp(CombineOp op) { return experts(op, op.getInput()); }

  Value lowerOp(RotaryOp op) {
    return rt::RotaryOp::create(builder, typeOf(op), buffers[op.getInput()], shapeOf(op).back(),
                                op.getFrequencies(), op.getScale(), op.getLongFrequenciesAttr(),
                                op.getLongAfterAttr(), op.getInterleaved());
  }

  /// A step has only its replica's requests, and the ids of each share.
  Value lowerOp(ShareOp op) {
    Value input = buffers.lookup(op.getInput());
    return !input || op.getAxis() == "dp" ? input : rt::ShareOp::create(builder, typeOf(op), input);
  }

  rt::ElementwiseOp elementwise(Operation *op) {
    Value result = op->getResult(0);
    SmallVector<Value> operands;
    for (Value operand : op->getOperands())
      operands.push_back(isPerToken(operand.getType()) ? buffers[operand]
                                                       : vectorFor(operand, result));
    return rt::ElementwiseOp::create(builder, TypeRange(typeOf(result)), operands,
                                     ArrayRef<NamedAttribute>());
  }
  Value lowerOp(AddOp op) { return elementwise(op); }
  Value lowerOp(MulOp op) {
    rt::ElementwiseOp kernel = elementwise(op);
    kernel.setMultiply(true);
    return kernel;
  }
  Value lowerOp(ActivationOp op) {
    rt::ElementwiseOp kernel = elementwise(op);
    kernel.setFunction(op.getFunction());
    return kernel;
  }
  Value lowerOp(ScaleOp op) {
    rt::ElementwiseOp kernel = elementwise(op);
    kernel.setScale(op.getFactor());
    return kernel;
  }

  Value lowerOp(ReshapeOp op) { return buffers.lookup(op.getInput()); }

  Value lowerOp(SliceOp op) {
    if (isStored(op))
      return nullptr;
    return join(typeOf(op), select(op.getInput(), op.getDim(), op.getRanges().getRanges()));
  }

  Value lowerOp(ConcatOp op) {
    auto parts = llvm::map_to_vector(op.getParts(), [&](Value part) { return arrayOf(part); });
    return interleave(typeOf(op), parts, RowGeometry(op, op.getDim()).outer);
  }

  void lowerSplit(SplitOp op) {
    Range range;
    for (Value part : op.getParts()) {
      range = {range.end, range.end + shapeOf(part)[op.getDim()]};
      Value buffer = join(typeOf(part), select(op.getInput(), op.getDim(), range));
      buffers[part] = buffer;
    }
  }

  /// A weight's probe has a pack of its own, which is read only while it is traced.
  void lowerProbe(rt::ProbeOp probe) {
    Value value = probe.getValue();
    bool hasColumns = isPerToken(value.getType()) && hasFloats(value);
    if (chosenOnly.contains(value) || sequenceOps.isFusedAway(value) ||
        shareOf(value) == rt::Share::AllReplicas ||
        !(hasColumns || isStored(value) || getArgument(value)))
      return;
    probe->remove();
    builder.insert(probe);
    if (BlockArgument argument = getArgument(value)) {
      if (shareOf(value) != rt::Share::Whole)
        probe.setShare(shareOf(value));
      probe.setArgument(argument.getArgNumber());
      probe.getValueMutable().clear();
    } else if (isStored(value)) {
      auto type = cast<RankedTensorType>(value.getType());
      probe->setOperand(0, packs.create(value, probe.getIsMatrix()
                                                   ? type
                                                   : cast<RankedTensorType>(arrayTypeOf(value))));
    } else {
      probe->setOperand(0, buffers[value]);
    }
  }

  LogicalResult lower(Operation *any) {
    if (isa<CollectiveOpInterface, SendOp, ReceiveOp, AwaitOp>(any))
      return lowerCollective(*this, any);
    if (isa<SequenceOpInterface>(any))
      return sequenceOps.lower(any);
    bool known = true;
    TypeSwitch<Operation *>(any)
        .Case<LinearOp, EmbeddingOp, RmsNormOp, LayerNormOp, RotaryOp, AddOp, MulOp, ActivationOp,
              ScaleOp, ReshapeOp, SliceOp, ConcatOp, SumSquaresOp, RmsScaleOp, RouteOp, DispatchOp,
              CombineOp, ShareOp, HeadLinearOp, GroupNormOp, GroupSquaresOp, GroupScaleOp>(
            [&](auto op) {
              Value buffer = lowerOp(op);
              buffers[op.getResult()] = buffer;
            })
        .Case([&](SplitOp op) { lowerSplit(op); })
        .Case([&](rt::ProbeOp op) { lowerProbe(op); })
        .Case([&](func::ReturnOp op) {
          func::ReturnOp::create(
              builder, llvm::map_to_vector(op.getOperands(), [&](Value v) { return buffers[v]; }));
        })
        .Default([&](Operation *op) { known = isa<WeightOp>(op); });
    return known ? success() : any->emitOpError("has no kernel");
  }

  DenseSet<Value> chosenOnly;
  SequenceOps sequenceOps{*this};
};

struct LowerToRuntimePass : impl::LowerToRuntimePassBase<LowerToRuntimePass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    std::optional<Target> parsed = parseTarget(target.getValue());
    if (!parsed) {
      emitError(function.getLoc()) << "target '" << target << "' is not cpu or cuda";
      signalPassFailure();
    } else if (getRank(function) && !rt::isLowered(function) &&
               (failed(checkSignature(function)) || failed(Kernels(function, *parsed).run()))) {
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace kerf
