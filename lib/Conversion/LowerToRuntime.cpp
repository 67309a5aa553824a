#include "ChosenExperts.h"
#include "LowerPrimitives.h"

#include "kerf/Conversion/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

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
    commit();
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
    if (isa<WeightOp>(op) && !isa<FloatType>(getElementTypeOrSelf(op->getResult(0))))
      return op->emitOpError("holds integers, and a language model's weights must be floats");
    if (op->getNumResults() == 1 &&
        (isStored(op->getResult(0)) || isGatheredWeight(op->getResult(0))))
      return success();
    for (Type type : op->getResultTypes())
      if (!isPerToken(type) &&
          !((isPrimitive || isa<ReshapeOp>(op)) && cast<ShapedType>(type).hasStaticShape()))
        return op->emitOpError() << "has no kernel for " << type << ": a bundle computes only "
                                 << "values whose first dimension, alone, is dynamic";
    Value matrix =
        TypeSwitch<Operation *, Value>(op)
            .Case<LinearOp, DispatchOp, CombineOp>([](auto product) { return product.getWeight(); })
            .Case([](EmbeddingOp lookup) { return lookup.getTable(); })
            .Default(Value());
    if (matrix && !matrix.getDefiningOp<WeightOp>() && !isGatheredWeight(matrix))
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
    int64_t count = RowGeometry(rows, shapeOf(rows).size() - 1).outer;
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
                               isPositions(op.getIds()), op.getFirstRow());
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

  template <typename CausalAttention>
  rt::AttentionOp attend(CausalAttention op, bool givesLogSumExps) {
    rt::BufferType type = typeOf(op.getResult());
    SmallVector<Type> types{type};
    if (givesLogSumExps)
      types.push_back(rt::BufferType::get(builder.getContext(), op.getHeads(), builder.getF32Type(),
                                          /*outputs=*/false, type.getShare()));
    SmallVector<Value> operands{buffers[op.getQuery()], buffers[op.getKey()],
                                buffers[op.getValue()]};
    if (op.getAlibi())
      operands.push_back(vector(op.getSlopes(), builder.getF32Type()));
    auto kernel = rt::AttentionOp::create(builder, types, operands, ArrayRef<NamedAttribute>());
    kernel.setHeadSize(op.getHeadSize());
    kernel.setGroupSize(op.getEffectiveGroupSize());
    kernel.setHeadOffset(op.getHeadOffset());
    kernel.setWindow(op.getWindow().value_or(0));
    kernel.setChunked(op.getChunked());
    kernel.setScale(APFloat(op.getEffectiveScale()));
    kernel.setSoftCapAttr(op.getSoftCapAttr());
    kernel.setCacheType(op.getKey().getType().getElementType());
    if (rt::AttentionOp owner = attentions.lookup(op.getCacheOwner())) {
      owner.setCache(owner.getCache().value_or(attentions.size()));
      kernel.setCache(owner.getCache());
      kernel.setReuses(true);
    }
    return attentions[op] = kernel;
  }

  Value lowerOp(AttentionOp op) {
    rt::AttentionOp kernel = attend(op, /*givesLogSumExps=*/op.getSinks());
    if (!op.getSinks())
      return kernel.getResult();
    return rt::AttentionMergeOp::create(
        builder, typeOf(op), kernel.getResult(), kernel.getLogSumExp(),
        vector(op.getSinkScores(), builder.getF32Type()), op.getHeadSize());
  }

  void lowerPartial(PartialAttentionOp op) {
    rt::AttentionOp kernel = attend(op, /*givesLogSumExps=*/true);
    buffers[op.getResult()] = kernel.getResult();
    buffers[op.getLogMass()] = kernel.getLogSumExp();
  }

  /// Of a matrix with a row for each channel: f32, with the channels of one column after another.
  Value byColumns(Value matrix) {
    ArrayRef<int64_t> shape = shapeOf(matrix);
    Formula copy({shape[1], shape[0]});
    Value rows = vector(matrix, builder.getF32Type());
    copy.read(rows, {.strides = {1, shape[1]}});
    return copy.emit(packs.builder, matrix.getLoc(), rows.getType());
  }

  Value lowerOp(CausalConvOp op) {
    Value weight = byColumns(op.getWeight());
    Value bias = op.getBias() ? vector(op.getBias(), builder.getF32Type()) : nullptr;
    return rt::ConvolutionOp::create(builder, typeOf(op), buffers[op.getInput()], weight, bias,
                                     static_cast<uint32_t>(shapeOf(op.getWeight()).back()),
                                     op.getDilation());
  }

  Value lowerOp(LinearAttentionOp op) {
    return rt::RecurrenceOp::create(
        builder, typeOf(op), arrayOf(op.getValue()), arrayOf(op.getKey()), arrayOf(op.getQuery()),
        arrayOf(op.getDecay()), arrayOf(op.getGain()), /*rates=*/Value(),
        shapeOf(op.getKey()).back(), shapeOf(op).back(), op.getEffectiveGroupSize(),
        op.getHeadOffset(), op.getDelta());
  }

  Value lowerOp(SelectiveScanOp op) {
    Value step = arrayOf(op.getStep());
    return rt::RecurrenceOp::create(
        builder, typeOf(op), arrayOf(op.getInput()), arrayOf(op.getKey()), arrayOf(op.getQuery()),
        step, step, byColumns(op.getRates()), shapeOf(op.getKey()).back(), /*value_size=*/1,
        /*group_size=*/shapeOf(op).back(), /*head_offset=*/0, /*delta=*/false);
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
    bool hasColumns = isPerToken(value.getType()) && isa<FloatType>(getElementTypeOrSelf(value));
    if (chosenOnly.contains(value) || !(hasColumns || isStored(value) || getArgument(value)))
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
    bool known = true;
    TypeSwitch<Operation *>(any)
        .Case<LinearOp, EmbeddingOp, RmsNormOp, LayerNormOp, RotaryOp, AttentionOp, AddOp, MulOp,
              ActivationOp, ScaleOp, ReshapeOp, SliceOp, ConcatOp, SumSquaresOp, RmsScaleOp,
              RouteOp, DispatchOp, CombineOp, ShareOp, CausalConvOp, LinearAttentionOp,
              SelectiveScanOp>([&](auto op) {
          Value buffer = lowerOp(op);
          buffers[op.getResult()] = buffer;
        })
        .Case([&](SplitOp op) { lowerSplit(op); })
        .Case([&](PartialAttentionOp op) { lowerPartial(op); })
        .Case([&](rt::ProbeOp op) { lowerProbe(op); })
        .Case([&](func::ReturnOp op) {
          func::ReturnOp::create(
              builder, llvm::map_to_vector(op.getOperands(), [&](Value v) { return buffers[v]; }));
        })
        .Default([&](Operation *op) { known = isa<WeightOp>(op); });
    return known ? success() : any->emitOpError("has no kernel");
  }

  DenseSet<Value> chosenOnly;
  DenseMap<Operation *, rt::AttentionOp> attentions;
};

struct LowerToRuntimePass : impl::LowerToRuntimePassBase<LowerToRuntimePass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    std::optional<Target> parsed = parseTarget(target.getValue());
    if (!parsed) {
      emitError(function.getLoc()) << "target '" << target << "' is not cpu or cuda";
      signalPassFailure();
    } else if (getRank(function) &&
               (failed(checkSignature(function)) || failed(Kernels(function, *parsed).run()))) {
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace kerf
