#include "Kernels.h"

#include "Elementwise.h"

#include "kerf/Analysis/Shares.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::graph {
namespace {

/// Whether `value` is some rows and columns of a weight, whose first dimension has the rows.
bool isStoredMatrix(Value value) {
  if (auto slice = value.getDefiningOp<SliceOp>())
    return isStoredMatrix(slice.getInput());
  auto reshape = value.getDefiningOp<ReshapeOp>();
  auto weight = (reshape ? reshape.getInput() : value).getDefiningOp<WeightOp>();
  return weight && shapeOf(weight).size() >= 2 && shapeOf(weight)[0] == shapeOf(value)[0];
}

class Kernels : Buffers {
public:
  using Buffers::Buffers;

  void run() {
    for (BlockArgument argument : function.getArguments()) {
      Result place = dense(shapes.of(argument), elementOf(argument));
      tensors[argument] =
          place.in(rt::InputOp::create(builder, place.type, argument.getArgNumber()));
    }
    llvm::for_each(function.getArguments(), [&](Value argument) { measure(argument); });
    for (Operation &op : function.front()) {
      builder.setLoc(op.getLoc());
      lower(&op);
      llvm::for_each(op.getResults(), [&](Value result) { measure(result); });
    }
    commit();
  }

private:
  void measure(Value scalar) {
    if (std::optional<int> entry = shapes.measuredEntryOf(scalar))
      rt::MeasureOp::create(builder, asDense(tensorOf(scalar), elementOf(scalar)), *entry);
  }

  void define(Value result, const Tensor &tensor) { tensors[result] = tensor; }
  Result rowsFor(Value result) { return inRows(shapes.of(result), elementOf(result)); }
  Value rowsOf(Value value) { return asRows(tensorOf(value), elementOf(value)); }
  Tensor reshaped(Value value, ArrayRef<Count> shape) {
    return reshape(tensorOf(value), shape, elementOf(value));
  }

  static SmallVector<Value> arraysOf(ArrayRef<Tensor> operands) {
    SmallVector<Value> arrays;
    for (const Tensor &operand : operands)
      if (operand.array)
        arrays.push_back(operand.array);
    return arrays;
  }

  Value matrix(Value stored, bool transposed, bool takesCodes = true) {
    SmallVector<int64_t> shape(shapeOf(stored));
    std::swap(shape.end()[-2], shape.end()[transposed - 2]);
    return packs.get(stored, cast<RankedTensorType>(stored.getType()).clone(shape), transposed,
                     takesCodes && keepsCodes(stored.getDefiningOp<WeightOp>(), transposed));
  }

  // Ops that only say where their elements lie:

  Tensor lowerOp(ConstantOp op) { return {.number = numberOf(op)}; }
  Tensor lowerOp(AwaitOp op) { return tensorOf(op.getInput()); }
  Tensor lowerOp(BroadcastOp op) { return tensorOf(op.getInput()).repeatedTo(shapes.of(op)); }
  Tensor lowerOp(TransposeOp op) { return tensorOf(op.getInput()).transposed(op.getPermutation()); }

  Tensor join(Value result, ArrayRef<Tensor> parts, size_t dim) {
    if (parts.size() == 1)
      return parts.front();
    Result out = placeFor(shapes.of(result), elementOf(result), parts);
    Count end;
    auto places = llvm::map_to_vector(parts, [&](const Tensor &part) {
      return out.tensor.narrowed(dim, std::exchange(end, end + part.shape[dim]), part.shape[dim]);
    });
    return assemble(out, parts, places);
  }

  Tensor lowerOp(SliceOp op) {
    Tensor whole = tensorOf(op.getInput());
    auto parts = llvm::map_to_vector(op.getRanges().getRanges(), [&](Range range) {
      return whole.narrowed(op.getDim(), range.begin, range.size());
    });
    return parts.empty() ? whole.narrowed(op.getDim(), 0, 0) : join(op, parts, op.getDim());
  }

  Tensor lowerOp(ConcatOp op) {
    return join(op, llvm::map_to_vector(op.getParts(), [&](Value part) { return tensorOf(part); }),
                op.getDim());
  }

  // Ops along a dimension:

  /// The first `places` dimensions are alike in all operands and in `out`, which is in `result`.
  Tensor along(rt::AlongKind kind, SmallVector<Tensor> operands, const Result &result,
               const Tensor &out, size_t places) {
    SmallVector<Value> arrays = arraysOf(operands);
    operands.push_back(out);
    coalesce(operands, places);
    return result.in(rt::AlongOp::create(builderFor(result.type), builder.getLoc(), result.type,
                                         kind, arrays, layoutsOf(operands)));
  }

  Tensor along(rt::AlongKind kind, SmallVector<Tensor> operands, Value value, size_t dim) {
    Result result = placeFor(shapes.of(value), elementOf(value), operands);
    size_t last = result.tensor.rank() - 1;
    for (Tensor &operand : operands) {
      Counts shape = result.tensor.shape;
      shape[dim] = operand.shape[dim + operand.rank() - shape.size()];
      operand = operand.repeatedTo(shape).moved(dim, last);
    }
    return along(kind, operands, result, result.tensor.moved(dim, last), last);
  }

  Tensor along(rt::AlongKind kind, Operation *op, size_t dim) {
    return along(kind, llvm::map_to_vector(op->getOperands(), [&](Value v) { return tensorOf(v); }),
                 op->getResult(0), dim);
  }

  Tensor lowerOp(ReduceOp op) {
    return along(static_cast<rt::AlongKind>(op.getKind()), op, op.getDim());
  }
  Tensor lowerOp(CumsumOp op) { return along(rt::AlongKind::Cumsum, op, op.getDim()); }
  Tensor lowerOp(SoftmaxOp op) { return along(rt::AlongKind::Softmax, op, op.getDim()); }
  Tensor lowerOp(TakeAlongOp op) { return along(rt::AlongKind::Take, op, op.getDim()); }
  Tensor lowerOp(TopKOp op) { return along(rt::AlongKind::TopK, op, shapeOf(op).size() - 1); }
  Tensor lowerOp(ScatterOp op) { return along(rt::AlongKind::Scatter, op, shapeOf(op).size() - 1); }

  Tensor lowerOp(IotaOp op) {
    Tensor ones = Tensor{.number = builder.getI64IntegerAttr(1)}.repeatedTo(shapes.of(op));
    return elementwise.apply(MapFunction::Sub, {along(rt::AlongKind::Cumsum, {ones}, op, 0), ones},
                             ones.shape, elementOf(op));
  }

  /// The last dimension of each has the terms, and the others are repeated to the result's.
  Tensor multiply(const Tensor &left, const Tensor &right, Value value) {
    Result result = placeFor(shapes.of(value), elementOf(value), {left, right});
    Counts shape = result.tensor.shape;
    size_t places = shape.size();
    shape.push_back(left.shape.back());
    return along(rt::AlongKind::Dot, {left.repeatedTo(shape), right.repeatedTo(shape)}, result,
                 result.tensor.withUnit(places), places);
  }

  Tensor lowerOp(MatmulOp op) {
    Tensor left = tensorOf(op.getLhs()), right = tensorOf(op.getRhs());
    return multiply(left.withUnit(left.rank() - 1),
                    right.moved(right.rank() - 2, right.rank() - 1).withUnit(right.rank() - 2), op);
  }

  /// The input's indexed dimensions follow those of the result.
  Tensor lowerOp(GatherOp op) {
    Tensor input = tensorOf(op.getInput()), rest = input;
    size_t dim = op.getDim(), count = op.getIndices().size(), after = input.rank() - dim - count;
    SmallVector<Tensor> operands{input};
    llvm::transform(op.getIndices(), std::back_inserter(operands),
                    [&](Value index) { return tensorOf(index); });
    Result result = placeFor(shapes.of(op), elementOf(op), operands);
    const Counts &shape = result.tensor.shape;
    for (Tensor &index : llvm::drop_begin(operands)) {
      for (size_t added = 0; added < after; ++added)
        index = index.withUnit(index.rank());
      index = index.repeatedTo(shape);
      rest = rest.without(dim);
    }
    while (rest.rank() < shape.size())
      rest = rest.withUnit(dim);
    Tensor &source = operands.front() = rest.repeatedTo(shape);
    llvm::append_range(source.shape, ArrayRef(input.shape).slice(dim, count));
    llvm::append_range(source.strides, ArrayRef(input.strides).slice(dim, count));
    return along(rt::AlongKind::Gather, operands, result, result.tensor, shape.size());
  }

  // Ops with tuned kernels:

  Tensor combine(MapFunction function, const Tensor &first, const Tensor &second, Value result) {
    return elementwise.apply(function, {first, second}, first.shape, elementOf(result));
  }

  Tensor lowerOp(LinearOp op) {
    bool isStoredWeight = isStoredMatrix(op.getWeight());
    Value bias = op.getBias() && isStoredWeight ? asVector(op.getBias(), elementOf(op)) : nullptr;
    Tensor product;
    if (isStoredWeight) {
      Result out = rowsFor(op);
      Value input = rowsOf(op.getInput()), weight = matrix(op.getWeight(), op.getTransposed());
      product = out.in(rt::LinearOp::create(builder, out.type, input, weight, bias));
    } else {
      Tensor input = tensorOf(op.getInput());
      product = multiply(input.withUnit(input.rank() - 1),
                         tensorOf(op.getWeight()).moved(op.getTransposed(), 0), op);
    }
    return op.getBias() && !bias ? combine(MapFunction::Add, product, tensorOf(op.getBias()), op)
                                 : product;
  }

  void check(Value value, uint64_t least, uint64_t most, ArrayAttr message) {
    std::array checked{tensorOf(value)};
    coalesce(checked, checked[0].rank());
    rt::CheckOp::create(builder, arraysOf(checked), layoutsOf(checked), least, most, message);
  }

  Tensor lowerOp(EmbeddingOp op) {
    Result out = rowsFor(op);
    Value ids = asDense(tensorOf(op.getIds()), elementOf(op.getIds()));
    return out.in(rt::EmbedOp::create(builder, out.type,
                                      matrix(op.getTable(), false, /*takesCodes=*/false),
                                      /*positions=*/false, op.getFirstRow(), ids));
  }

  template <typename NormOp>
  Tensor norm(NormOp op, Value squares = nullptr, int64_t squaresSize = 0) {
    auto affine =
        llvm::map_to_vector(op.getAffine(), [&](Value v) { return asVector(v, elementOf(op)); });
    bool isFused = !llvm::is_contained(affine, nullptr);
    Result out = rowsFor(op);
    Value input = rowsOf(op.getInput());
    Tensor result =
        out.in(rt::NormOp::create(builder, out.type, Type(), input, Value(), squares,
                                  isFused ? ValueRange(affine) : ValueRange(), shapeOf(op).back(),
                                  op.getEpsilon(), isa<LayerNormOp>(op), isFused && op.getPlusOne(),
                                  squaresSize)
                   .getResult());
    if (isFused)
      return result;
    Tensor scaled = combine(MapFunction::Mul, result, tensorOf(op.getAffine()[0]), op);
    result = op.getPlusOne() ? combine(MapFunction::Add, scaled, result, op) : scaled;
    return affine.size() > 1 ? combine(MapFunction::Add, result, tensorOf(op.getAffine()[1]), op)
                             : result;
  }
  Tensor lowerOp(RmsNormOp op) { return norm(op); }
  Tensor lowerOp(LayerNormOp op) { return norm(op); }
  Tensor lowerOp(RmsScaleOp op) {
    return norm(op, rowsOf(op.getSquares()), static_cast<int64_t>(op.getSize()));
  }

  Tensor lowerOp(SumSquaresOp op) {
    Result out = rowsFor(op);
    return out.in(rt::SumSquaresOp::create(builder, out.type, rowsOf(op.getInput())));
  }

  Tensor lowerOp(RouteOp op) {
    Result out = rowsFor(op);
    return out.in(rt::RouteOp::create(builder, out.type, rowsOf(op.getInput()), op.getTopK(),
                                      op.getNormalize()));
  }

  /// With its last two dimensions as one.
  static Counts withLongRows(ArrayRef<Count> shape) {
    Counts merged(shape.drop_back(2));
    merged.push_back(productOf(shape.take_back(2)));
    return merged;
  }

  /// Each expert has a slot of its own.
  template <typename ExpertOp>
  Tensor experts(ExpertOp op, ArrayRef<Count> inputShape, ArrayRef<Count> resultShape) {
    Result out = inRows(resultShape, elementOf(op));
    Value input = asRows(reshaped(op.getInput(), inputShape), elementOf(op));
    Value weight = matrix(op.getWeight(), op.getTransposed()), gates = rowsOf(op.getGates());
    return reshape(out.in(rt::ExpertsOp::create(builder, out.type, input, weight, gates,
                                                shapeOf(weight)[0], isa<CombineOp>(op))),
                   shapes.of(op), elementOf(op));
  }
  Tensor lowerOp(DispatchOp op) {
    return experts(op, shapes.of(op.getInput()), withLongRows(shapes.of(op)));
  }
  Tensor lowerOp(CombineOp op) {
    return experts(op, withLongRows(shapes.of(op.getInput())), shapes.of(op));
  }

  /// A row of the result has the heads of one query, as the linear that follows wants them.
  Tensor lowerOp(SdpaOp op) {
    Counts shape = shapes.of(op), byQuery = shape;
    size_t heads = shape.size() - 3;
    std::swap(byQuery[heads], byQuery[heads + 1]);
    Counts merged = withLongRows(byQuery);
    Result out =
        merged.back().number() ? inRows(merged, elementOf(op)) : dense(merged, elementOf(op));
    out.tensor = out.tensor.reshaped(byQuery).value_or(Tensor()).moved(heads, heads + 1);
    SmallVector<Tensor> operands;
    for (Value value : {op.getQuery(), op.getKey(), op.getValue()}) {
      Tensor own = tensorOf(value);
      if (!own.array || own.strides.back() != Distance{0, 1})
        own = copy(own, dense(own.shape, elementOf(value)));
      llvm::copy(ArrayRef(own.shape).take_back(3), shape.begin() + heads);
      operands.push_back(own.repeatedTo(shape));
    }
    shape = operands[0].shape;
    shape.back() = operands[1].shape[heads + 1];
    Tensor keepAll{.number = builder.getI64IntegerAttr(1)},
        noBias{.number = builder.getF32FloatAttr(0)};
    operands.push_back((op.getKept() ? tensorOf(op.getKept()) : keepAll).repeatedTo(shape));
    operands.push_back((op.getBias() ? tensorOf(op.getBias()) : noBias).repeatedTo(shape));
    SmallVector<Value> arrays = arraysOf(operands);
    operands.push_back(out.tensor);
    return out.in(rt::DenseAttentionOp::create(
        builder, out.type, arrays, layoutsOf(operands), op.getEffectiveGroupSize(),
        op.getHeadOffset(), op.getScale(), op.getMaskedScore().value_or(APFloat(-INFINITY)),
        op.getCausal(), op.getType().getElementType().isBF16(), op.getSoftCapAttr()));
  }

  // Collectives, whose layouts follow from the shape alone, so that all ranks agree:

  Tensor lowerOp(AllReduceOp op) {
    bool hasRows = !shapeOf(op).empty() && !ShapedType::isDynamic(shapeOf(op).back());
    Result out = hasRows ? rowsFor(op) : dense(shapes.of(op), elementOf(op));
    Value input = hasRows ? rowsOf(op.getInput()) : asDense(tensorOf(op.getInput()), elementOf(op));
    return out.in(rt::AllReduceOp::create(builder, out.type, input));
  }

  template <typename Kernel, typename CountedOp>
  Tensor counted(CountedOp op) {
    size_t last = shapeOf(op).size() - 1;
    Result out = inRows(Tensor::dense(shapes.of(op)).moved(op.getDim(), last).shape, elementOf(op));
    Value input = asRows(tensorOf(op.getInput()).moved(op.getDim(), last), elementOf(op));
    Type staging = rt::getStagingType(cast<rt::BufferType>(out.type), op.getCounts());
    return out.in(Kernel::create(builder, out.type, staging, input, op.getCounts()).getResult())
        .moved(last, op.getDim());
  }
  Tensor lowerOp(AllGatherOp op) { return counted<rt::AllGatherOp>(op); }
  Tensor lowerOp(ReduceScatterOp op) { return counted<rt::ReduceScatterOp>(op); }

  void lowerReturn(func::ReturnOp op) {
    auto buffers = llvm::map_to_vector(
        op.getOperands(), [&](Value value) { return asDense(tensorOf(value), elementOf(value)); });
    for (auto [buffer, value] : llvm::zip(buffers, op.getOperands()))
      rt::OutputOp::create(builder, buffer,
                           llvm::map_to_vector(shapes.of(value), [&](const Count &size) {
                             return table.termOf(size);
                           }));
  }

  void lower(Operation *any) {
    Value result = any->getNumResults() == 1 ? any->getResult(0) : nullptr;
    if (result && isStored(result) && (isa<WeightOp>(any) || hasFloats(result)))
      return;
    if (std::optional<Count> value = shapes.valueOf(result)) {
      std::optional<int64_t> number = value->number();
      define(result, {.number = number ? builder.getI64IntegerAttr(*number)
                                       : builder.getIndexAttr(table.entryOf(*value))});
      return;
    }
    if (ElementwiseOps::takes(any)) {
      elementwise.lower(any);
      return;
    }
    TypeSwitch<Operation *>(any)
        .Case<AllGatherOp, AllReduceOp, AwaitOp, BroadcastOp, CombineOp, ConcatOp, ConstantOp,
              CumsumOp, DispatchOp, EmbeddingOp, GatherOp, IotaOp, LayerNormOp, LinearOp, MatmulOp,
              ReduceOp, ReduceScatterOp, RmsNormOp, RmsScaleOp, RouteOp, ScatterOp, SdpaOp, SliceOp,
              SoftmaxOp, SumSquaresOp, TakeAlongOp, TopKOp, TransposeOp>(
            [&](auto op) { define(result, lowerOp(op)); })
        .Case<FlattenOp, ReshapeOp, UnflattenOp>(
            [&](auto op) { define(result, reshaped(op.getInput(), shapes.of(result))); })
        .Case([&](SplitOp op) {
          Count end;
          for (Value part : op.getParts()) {
            Count size = shapes.of(part)[op.getDim()];
            define(part, tensorOf(op.getInput())
                             .narrowed(op.getDim(), std::exchange(end, end + size), size));
          }
        })
        .Case([&](RequireOp op) {
          if (!shapes.valueOf(op.getCondition()))
            check(op.getCondition(), 1, 1, builder.getStrArrayAttr(op.getMessage()));
        })
        .Case([&](rt::CheckOp op) {
          check(op.getInputs()[0], op.getLeast(), op.getMost(), op.getMessage());
        })
        .Case([&](func::ReturnOp op) { lowerReturn(op); });
  }

  ElementwiseOps elementwise{*this};
};

} // namespace

bool hasKernel(Operation *op) {
  if (auto collective = dyn_cast<CollectiveOpInterface>(op))
    return isa<AllGatherOp, AllReduceOp, ReduceScatterOp>(op) && !movesTokens(op) &&
           collective.getAxis() == "tp";
  if (auto lookup = dyn_cast<EmbeddingOp>(op))
    return isStoredMatrix(lookup.getTable());
  if (isa<CombineOp, DispatchOp>(op))
    return op->getOperand(1).getDefiningOp<WeightOp>();
  return ElementwiseOps::takes(op) ||
         isa<AwaitOp, BroadcastOp, ConcatOp, ConstantOp, CumsumOp, DimOp, FlattenOp, GatherOp,
             IotaOp, LayerNormOp, LinearOp, MatmulOp, ReduceOp, RequireOp, ReshapeOp, RmsNormOp,
             RmsScaleOp, RouteOp, ScatterOp, SdpaOp, SliceOp, SoftmaxOp, SplitOp, SumSquaresOp,
             TakeAlongOp, TopKOp, TransposeOp, UnflattenOp, WeightOp, func::ReturnOp, rt::CheckOp>(
             op);
}

void lower(func::FuncOp function, Target target) { Kernels(function, target).run(); }

} // namespace kerf::graph
