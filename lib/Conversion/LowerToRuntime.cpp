#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include "format/Bundle.h"

#include "mlir/IR/IRMapping.h"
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
        prologue(function.getContext()) {
    prologue.setInsertionPointToEnd(weights.get());
    builder.setInsertionPointToEnd(kernels.get());
  }
  Lowering(const Lowering &) = delete;
  Lowering &operator=(const Lowering &) = delete;
  ~Lowering() { kernels->dropAllReferences(); }

  LogicalResult run() {
    Block &body = function.front();
    findLogits(body.getTerminator()->getOperand(0));
    for (Operation &op : body) {
      builder.setLoc(op.getLoc());
      if (failed(checkOperands(&op)) || failed(lower(&op)))
        return failure();
    }
    body.clear();
    body.eraseArguments(0, body.getNumArguments());
    body.getOperations().splice(body.end(), weights->getOperations());
    body.getOperations().splice(body.end(), kernels->getOperations());
    function.removeArgAttrsAttr();
    function.setType(builder.getFunctionType({}, body.getTerminator()->getOperandTypes()));
    return success();
  }

private:
  /// Sampling wants more than 8 bits of mantissa, and a product can write f32 at no cost.
  void findLogits(Value result) {
    auto gather = result.getDefiningOp<AllGatherOp>();
    Value product = gather ? gather.getInput() : result;
    if (rt::hasOneReader(result) && rt::hasOneReader(product) && product.getDefiningOp<LinearOp>())
      logits = {result, product};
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
    Value matrix = TypeSwitch<Operation *, Value>(op)
                       .Case([](LinearOp linear) { return linear.getWeight(); })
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

  Value copyToPrologue(Value stored) {
    Operation *op = stored.getDefiningOp();
    IRMapping operands;
    for (Value operand : op->getOperands())
      operands.map(operand, copyToPrologue(operand));
    return prologue.clone(*op, operands)->getResult(0);
  }

  Value createPack(Value stored, RankedTensorType type, bool transposed) {
    return rt::PackOp::create(prologue, stored.getLoc(), type, copyToPrologue(stored),
                              ArrayRef<int64_t>{0}, ArrayRef{transposed});
  }

  /// One pack for each weight and type, so that a tied weight is stored once.
  Value pack(Value stored, RankedTensorType type, bool transposed) {
    Value &packed = packs[{stored, type, transposed}];
    return packed = packed ? packed : createPack(stored, type, transposed);
  }

  Value matrix(Value value, bool transposed) {
    ArrayRef<int64_t> shape = shapeOf(value);
    auto type = cast<RankedTensorType>(value.getType());
    return pack(value, type.clone({shape[transposed], shape[!transposed]}), transposed);
  }

  /// A vector has the element type of the result that it goes into.
  RankedTensorType vectorType(Value value, Value result) {
    return RankedTensorType::get(llvm::product_of(shapeOf(value)), elementOf(result));
  }

  Value vector(Value value, Value result) { return pack(value, vectorType(value, result), false); }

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

  Value lowerOp(LinearOp op) {
    int64_t in = shapeOf(op.getInput()).back();
    rt::BufferType type = typeOf(op), each = type.withWidth(shapeOf(op).back());
    Value weight = matrix(op.getWeight(), op.getTransposed());
    Value bias = op.getBias() ? vector(op.getBias(), op) : nullptr;
    SmallVector<Value> products;
    for (int64_t repeat : llvm::seq(RowGeometry(op, shapeOf(op).size() - 1).outer))
      products.push_back(rt::LinearOp::create(
          builder, each, view(buffers[op.getInput()], repeat * in, in), weight, bias));
    return join(type, products);
  }

  Value lowerOp(EmbeddingOp op) {
    return rt::EmbedOp::create(builder, typeOf(op), matrix(op.getTable(), false),
                               isPositions(op.getIds()), op.getFirstRow());
  }

  template <typename NormOp>
  Value lowerNorm(NormOp op, bool centered) {
    auto affine = llvm::map_to_vector(op.getAffine(), [&](Value v) { return vector(v, op); });
    return rt::NormOp::create(builder, typeOf(op), Type(), buffers[op.getInput()], Value(), affine,
                              shapeOf(op).back(), op.getEpsilon(), centered)
        .getResult();
  }
  Value lowerOp(RmsNormOp op) { return lowerNorm(op, false); }
  Value lowerOp(LayerNormOp op) { return lowerNorm(op, true); }

  Value lowerOp(RotaryOp op) {
    return rt::RotaryOp::create(builder, typeOf(op), buffers[op.getInput()], shapeOf(op).back(),
                                op.getFrequencies(), op.getScale());
  }

  Value lowerOp(AttentionOp op) {
    return rt::AttentionOp::create(builder, typeOf(op), buffers[op.getQuery()],
                                   buffers[op.getKey()], buffers[op.getValue()], op.getHeadSize(),
                                   op.getEffectiveGroupSize(), op.getHeadOffset(),
                                   op.getWindow().value_or(0), APFloat(op.getEffectiveScale()),
                                   op.getKey().getType().getElementType(), nullptr, APFloat(1.0F));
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
    auto probe = cast<rt::ProbeOp>(builder.clone(*op));
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      probe.setArgument(argument.getArgNumber());
      probe.getValueMutable().clear();
    } else if (isStored(value)) {
      auto type = cast<RankedTensorType>(value.getType());
      probe->setOperand(
          0, createPack(value, op.getIsMatrix() ? type : vectorType(value, value), false));
    } else {
      probe->setOperand(0, buffers[value]);
    }
  }

  LogicalResult lower(Operation *any) {
    bool known = true;
    TypeSwitch<Operation *>(any)
        .Case<LinearOp, EmbeddingOp, RmsNormOp, LayerNormOp, RotaryOp, AttentionOp, AddOp, MulOp,
              ActivationOp, ScaleOp, ReshapeOp, SliceOp, ConcatOp, AllReduceOp, AllGatherOp,
              ReduceScatterOp>([&](auto op) {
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
  std::unique_ptr<Block> weights = std::make_unique<Block>(), kernels = std::make_unique<Block>();
  ImplicitLocOpBuilder builder;
  OpBuilder prologue;
  SmallVector<Value, 2> logits;
  DenseMap<Value, Value> buffers;
  DenseMap<std::tuple<Value, Type, int>, Value> packs;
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
