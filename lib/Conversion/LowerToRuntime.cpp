#include "ChosenExperts.h"
#include "Packs.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include "format/Bundle.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_LOWERTORUNTIMEPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

using rt::isPerToken;

LogicalResult checkSignature(func::FuncOp function) {
  if (rt::hasLanguageModelSignature(function))
    return success();
  return emitError(function.getLoc())
         << "only a language model can be lowered: one block that takes token ids and "
         << "positions as tensor<?xi32> and returns tensor<?xVOCABULARY>, not "
         << function.getFunctionType();
}

/// A static dimension in a flattened row: `outer` repeats of it, with `inner` columns an index.
struct RowGeometry {
  int64_t outer, inner;

  RowGeometry(Value value, uint64_t dim)
      : outer(llvm::product_of(shapeOf(value).slice(1, dim - 1))),
        inner(llvm::product_of(shapeOf(value).drop_front(dim + 1))) {}
};

/// Builds the runtime ops in a new block: first the weights, then the kernels.
class Lowering {
public:
  Lowering(func::FuncOp function, Target target)
      : function(function), target(target), builder(function.getLoc(), function.getContext()),
        packs(function.getContext()) {
    builder.setInsertionPointToEnd(kernels.get());
  }
  Lowering(const Lowering &) = delete;
  Lowering &operator=(const Lowering &) = delete;
  ~Lowering() { kernels->dropAllReferences(); }

  LogicalResult run() {
    Block &body = function.front();
    findLogits(body.getTerminator()->getOperand(0));
    chosenOnly = keepChosenExperts(function);
    for (Operation &op : body) {
      builder.setLoc(op.getLoc());
      if (failed(checkOperands(&op)) || failed(lower(&op)))
        return failure();
    }
    body.clear();
    body.eraseArguments(0, body.getNumArguments());
    body.getOperations().splice(body.end(), packs.block.getOperations());
    body.getOperations().splice(body.end(), kernels->getOperations());
    function.removeArgAttrsAttr();
    function.setType(builder.getFunctionType({}, body.getTerminator()->getOperandTypes()));
    return success();
  }

private:
  /// Sampling wants more than 8 bits of mantissa, and a product can write f32 at no cost.
  void findLogits(Value result) {
    SmallVector<Value, 2> chain{result};
    while (isa_and_present<AllGatherOp, ScaleOp, ActivationOp>(chain.back().getDefiningOp()))
      chain.push_back(chain.back().getDefiningOp()->getOperand(0));
    if (llvm::all_of(chain, rt::hasOneReader) && chain.back().getDefiningOp<LinearOp>())
      logits = chain;
  }

  FloatType elementOf(Value value) {
    if (target == Target::Cpu || llvm::is_contained(logits, value))
      return builder.getF32Type();
    return cast<FloatType>(cast<ShapedType>(value.getType()).getElementType());
  }

  rt::BufferType typeOf(Value value) {
    return rt::BufferType::get(builder.getContext(), llvm::product_of(shapeOf(value).drop_front()),
                               elementOf(value), false);
  }

  LogicalResult checkOperands(Operation *op) {
    if (!isa_and_present<KerfDialect>(op->getDialect()) && !isa<func::ReturnOp, rt::ProbeOp>(op))
      return op->emitOpError("has no kernel: a bundle can hold only the kerf dialect's ops");
    if (op->getNumResults() == 1 && isStored(op->getResult(0)))
      return success();
    for (Type type : op->getResultTypes())
      if (!isPerToken(type))
        return op->emitOpError() << "has no kernel for " << type << ": a bundle computes only "
                                 << "values whose first dimension, alone, is dynamic";
    Value matrix =
        TypeSwitch<Operation *, Value>(op)
            .Case<LinearOp, DispatchOp, CombineOp>([](auto product) { return product.getWeight(); })
            .Case([](EmbeddingOp lookup) { return lookup.getTable(); })
            .Default(Value());
    if (matrix && !matrix.getDefiningOp<WeightOp>())
      return op->emitOpError("has no kernel for a matrix that is not directly a kerf.weight");
    if (isa<RotaryOp, AttentionOp>(op) && !isPositions(op->getOperands().back()))
      return op->emitOpError("has a kernel only for the positions of the second argument");
    return success();
  }

  static bool isPositions(Value ids) {
    auto argument = dyn_cast<BlockArgument>(ids);
    return argument && argument.getArgNumber() == 1;
  }

  /// A vector has the element type of the result that it goes into.
  RankedTensorType vectorType(Value value, Value result) {
    return RankedTensorType::get(llvm::product_of(shapeOf(value)), elementOf(result));
  }

  Value vector(Value value, Value result) { return packs.get(value, vectorType(value, result)); }

  Value view(Value buffer, int64_t column, int64_t width) {
    auto type = cast<rt::BufferType>(buffer.getType());
    return width == type.getWidth()
               ? buffer
               : rt::ViewOp::create(builder, type.withWidth(width), buffer, column);
  }

  Value join(rt::BufferType type, ValueRange parts) {
    return parts.size() == 1 ? parts.front() : rt::ConcatOp::create(builder, type, parts);
  }

  /// The indices `ranges` of a dimension of `input`, as views in the order of the result's columns.
  SmallVector<Value> select(Value input, uint64_t dim, ArrayRef<Range> ranges) {
    RowGeometry row(input, dim);
    SmallVector<Value> views;
    for (int64_t repeat : llvm::seq(row.outer))
      for (Range range : ranges)
        views.push_back(view(buffers[input],
                             (repeat * shapeOf(input)[dim] + range.begin) * row.inner,
                             range.size() * row.inner));
    return views;
  }

  /// Concatenates `parts` along a dimension that repeats `outer` times in a row.
  Value interleave(rt::BufferType type, ValueRange parts, int64_t outer) {
    SmallVector<Value> views;
    for (int64_t repeat : llvm::seq(outer)) {
      for (Value part : parts) {
        int64_t width = cast<rt::BufferType>(part.getType()).getWidth() / outer;
        views.push_back(view(part, repeat * width, width));
      }
    }
    return join(type, views);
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
    Value weight = packs.matrix(op.getWeight(), op.getTransposed());
    Value bias = op.getBias() ? vector(op.getBias(), op) : nullptr;
    return forEachRow(op, op, [&](Type type, auto rowOf) {
      return rt::LinearOp::create(builder, type, rowOf(op.getInput()), weight, bias);
    });
  }

  Value lowerOp(EmbeddingOp op) {
    return rt::EmbedOp::create(builder, typeOf(op),
                               packs.get(op.getTable(), op.getTable().getType()),
                               isPositions(op.getIds()), op.getFirstRow());
  }

  template <typename NormOp>
  Value norm(NormOp op, Type type, Value input, Value squares = nullptr, int64_t squaresSize = 0) {
    auto affine = llvm::map_to_vector(op.getAffine(), [&](Value v) { return vector(v, op); });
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
      return rt::ExpertsOp::create(builder, type, input, packs.matrix(op.getWeight()), gates,
                                   shapeOf(perExpert).end()[-2], isa<CombineOp>(op));
    });
  }
  Value lowerOp(DispatchOp op) { return experts(op, op.getResult()); }
  Value lowerOp(CombineOp op) { return experts(op, op.getInput()); }

  Value lowerOp(RotaryOp op) {
    return rt::RotaryOp::create(builder, typeOf(op), buffers[op.getInput()], shapeOf(op).back(),
                                op.getFrequencies(), op.getScale(), op.getLongFrequenciesAttr(),
                                op.getLongAfterAttr());
  }

  Value lowerOp(AttentionOp op) {
    return rt::AttentionOp::create(builder, typeOf(op), buffers[op.getQuery()],
                                   buffers[op.getKey()], buffers[op.getValue()], op.getHeadSize(),
                                   op.getEffectiveGroupSize(), op.getHeadOffset(),
                                   op.getWindow().value_or(0), APFloat(op.getEffectiveScale()),
                                   op.getKey().getType().getElementType(), nullptr, APFloat(1.0F),
                                   nullptr, nullptr, op.getSoftCapAttr());
  }

  rt::ElementwiseOp elementwise(Operation *op) {
    Value result = op->getResult(0);
    SmallVector<Value> operands;
    for (Value operand : op->getOperands())
      operands.push_back(isPerToken(operand.getType()) ? buffers[operand]
                                                       : vector(operand, result));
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
    auto parts = llvm::map_to_vector(op.getParts(), [&](Value part) { return buffers[part]; });
    return interleave(typeOf(op), parts, RowGeometry(op, op.getDim()).outer);
  }

  Value lowerOp(AllReduceOp op) {
    return rt::AllReduceOp::create(builder, typeOf(op), buffers[op.getInput()]);
  }

  /// Each rank's columns, and a buffer in which each rank's rows can be aligned.
  template <typename CountedOp>
  std::pair<SmallVector<int64_t>, rt::BufferType> columnCounts(CountedOp op) {
    RowGeometry row(op, op.getDim());
    rt::BufferType type = typeOf(op);
    SmallVector<int64_t> counts;
    int64_t bytes = 0;
    for (int64_t count : op.getCounts())
      bytes += rt::getRowBytes(type.withWidth(counts.emplace_back(count * row.outer * row.inner)));
    return {counts, type.withWidth(bytes / type.getElementBytes())};
  }

  Value lowerOp(AllGatherOp op) {
    auto [counts, staging] = columnCounts(op);
    Value gathered =
        rt::AllGatherOp::create(builder, typeOf(op), staging, buffers[op.getInput()], counts)
            .getResult();
    int64_t outer = RowGeometry(op, op.getDim()).outer, column = 0;
    if (outer == 1)
      return gathered;
    auto parts = llvm::map_to_vector(counts, [&](int64_t count) {
      return view(gathered, std::exchange(column, column + count), count);
    });
    return interleave(typeOf(op), parts, outer);
  }

  Value lowerOp(ReduceScatterOp op) {
    auto [counts, staging] = columnCounts(op);
    Value input = buffers[op.getInput()];
    if (RowGeometry(op, op.getDim()).outer != 1) {
      SmallVector<Value> byRank;
      int64_t begin = 0;
      for (int64_t count : op.getCounts()) {
        byRank.append(select(op.getInput(), op.getDim(), Range{begin, begin + count}));
        begin += count;
      }
      input = join(typeOf(op.getInput()), byRank);
    }
    return rt::ReduceScatterOp::create(builder, typeOf(op), staging, input, counts).getResult();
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
  void lowerProbe(rt::ProbeOp op) {
    Value value = op.getValue();
    if (chosenOnly.contains(value))
      return;
    auto probe = cast<rt::ProbeOp>(builder.clone(*op));
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      probe.setArgument(argument.getArgNumber());
      probe.getValueMutable().clear();
    } else if (isStored(value)) {
      auto type = cast<RankedTensorType>(value.getType());
      probe->setOperand(0, packs.create(value, op.getIsMatrix() ? type : vectorType(value, value)));
    } else {
      probe->setOperand(0, buffers[value]);
    }
  }

  LogicalResult lower(Operation *any) {
    bool known = true;
    TypeSwitch<Operation *>(any)
        .Case<LinearOp, EmbeddingOp, RmsNormOp, LayerNormOp, RotaryOp, AttentionOp, AddOp, MulOp,
              ActivationOp, ScaleOp, ReshapeOp, SliceOp, ConcatOp, AllReduceOp, AllGatherOp,
              ReduceScatterOp, SumSquaresOp, RmsScaleOp, RouteOp, DispatchOp, CombineOp>(
            [&](auto op) {
              Value buffer = lowerOp(op);
              buffers[op.getResult()] = buffer;
            })
        .Case([&](SplitOp op) { lowerSplit(op); })
        .Case([&](rt::ProbeOp op) { lowerProbe(op); })
        .Case(
            [&](func::ReturnOp op) { func::ReturnOp::create(builder, buffers[op.getOperand(0)]); })
        .Default([&](Operation *op) { known = isa<WeightOp>(op); });
    return known ? success() : any->emitOpError("has no kernel");
  }

  func::FuncOp function;
  Target target;
  std::unique_ptr<Block> kernels = std::make_unique<Block>();
  ImplicitLocOpBuilder builder;
  Packs packs;
  SmallVector<Value, 2> logits;
  DenseSet<Value> chosenOnly;
  DenseMap<Value, Value> buffers;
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
               (failed(checkSignature(function)) || failed(Lowering(function, *parsed).run()))) {
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace kerf
