#include "Primitives.h"

#include "Scalars.h"
#include "kerf/Upstream/Decompose.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

using MixedSizes = SmallVector<OpFoldResult>;

OpFoldResult mixedOf(TensorBuilder &b, Size size) {
  return size.value ? OpFoldResult(elementIn(b, size.value, b.getIndexType()))
                    : b.getIndexAttr(size.fixed);
}

Value emptyTensor(TensorBuilder &b, const MixedSizes &sizes, Type element) {
  return tensor::EmptyOp::create(b, sizes, element);
}

class Lowering {
public:
  explicit Lowering(TensorBuilder &b) : b(b) {}

  Value of(ConstantOp op) { return arith::ConstantOp::create(b, cast<TypedAttr>(op.getValue())); }

  Value of(DimOp op) {
    Value size = tensor::DimOp::create(b, op.getInput(), op.getDimAttr().getInt());
    return tensor::FromElementsOp::create(b, op.getType(), convertScalar(b, size, b.getI64Type()));
  }

  Value of(IotaOp op) {
    MixedSizes sizes{mixedOf(b, op.getSizes().empty() ? shapeOf(op)[0] : Size(op.getSizes()[0]))};
    return eachPlace(op, sizes, {}, [&](ValueRange) {
      return convertScalar(b, linalg::IndexOp::create(b, 0), b.getI64Type());
    });
  }

  Value of(MapOp op) {
    auto inputs =
        llvm::map_to_vector(op.getInputs(), [&](Value x) { return repeated(x, rankOf(op)); });
    return eachPlace(op, sizesFrom(op, inputs), inputs, [&](ValueRange x) {
      return applyToScalars(b, op.getFunction(), x, op.getType().getElementType());
    });
  }

  Value of(ActivationOp op) {
    Input input = repeated(op.getInput(), rankOf(op));
    return eachPlace(op, sizesFrom(op, input), input,
                     [&](ValueRange x) { return math::TanhOp::create(b, x[0]); });
  }

  Value of(BroadcastOp op) {
    Input input = repeated(op.getInput(), rankOf(op));
    return eachPlace(op, sizesFrom(op, input, op.getSizes()), input,
                     [](ValueRange x) { return x[0]; });
  }

  Value of(TransposeOp op) {
    MixedSizes sizes = applyPermutation(sizesOf(op.getInput()), op.getPermutation());
    Value out = emptyTensor(b, sizes, op.getType().getElementType());
    return linalg::TransposeOp::create(b, op.getInput(), out, op.getPermutation())->getResult(0);
  }

  Value of(GatherOp op) {
    int64_t first = op.getDimAttr().getInt(), count = std::ssize(op.getIndices());
    int64_t after = rankOf(op.getInput()) - first - count, end = rankOf(op) - after;
    auto inputs = llvm::map_to_vector(op.getIndices(), [&](Value x) { return repeated(x, end); });
    MixedSizes given = sizesOf(op.getInput());
    MixedSizes sizes = sizesFrom(op, inputs, {}, [&](int64_t dim) {
      return given[dim < first ? dim : dim - end + first + count];
    });
    return eachPlace(op, sizes, inputs, [&](ValueRange wanted) {
      SmallVector<Value> indices;
      for (int64_t dim : llvm::concat<int64_t>(llvm::seq(first), llvm::seq(end, rankOf(op))))
        indices.push_back(linalg::IndexOp::create(b, dim));
      for (auto [dim, index] : llvm::zip(llvm::seq(first, first + count), wanted))
        indices.insert(indices.begin() + dim, checked(index, given[dim]));
      return tensor::ExtractOp::create(b, op.getInput(), indices);
    });
  }

  Value of(ReduceOp op) {
    Input input = exactly(op.getInput(), llvm::to_vector(llvm::seq(rankOf(op))));
    Reduction kind = op.getKind();
    Function function = kind == Reduction::Max   ? Function::Max
                        : kind == Reduction::Min ? Function::Min
                                                 : Function::Add;
    SmallVector<int64_t> loops(input.loops);
    loops[op.getDim()] = -1;
    Value result =
        accumulate(op, input, loops, rankOf(op), function, [](ValueRange x) { return x[0]; });
    if (kind == Reduction::Mean)
      result = b.div(result, b.valueOf(b.sizeOf(op.getInput(), op.getDimAttr().getInt())));
    return b.convert(result, op.getType().getElementType());
  }

  Value of(MatmulOp op) {
    int64_t rank = rankOf(op);
    std::array inputs{repeated(op.getLhs(), rank), repeated(op.getRhs(), rank)};
    inputs[0].loops.back() = inputs[1].loops.end()[-2] = rank;
    return b.convert(product(op, inputs), op.getType().getElementType());
  }

  Value of(LinearOp op) {
    int64_t rank = rankOf(op);
    std::array inputs{repeated(op.getInput(), rank), exactly(op.getWeight(), {rank - 1, rank})};
    inputs[0].loops.back() = rank;
    if (op.getTransposed())
      std::ranges::reverse(inputs[1].loops);
    Value result = product(op, inputs);
    return b.convert(op.getBias() ? b.add(result, op.getBias()) : result,
                     op.getType().getElementType());
  }

  Value of(ReshapeOp op) {
    auto dynamic = llvm::filter_to_vector(sizesOf(op.getInput()), llvm::IsaPred<Value>);
    const auto *next = dynamic.begin();
    return reshape(op.getInput(), op.getType(),
                   sizesFrom(op, {}, {}, [&](int64_t) { return *next++; }));
  }

  Value of(FlattenOp op) {
    return tensor::CollapseShapeOp::create(b, op.getType(), op.getInput(),
                                           groupsOf(op, rankOf(op)));
  }

  Value of(UnflattenOp op) {
    int64_t dim = op.getDimAttr().getInt();
    Value open = b.sizeOf(op.getInput(), dim).value;
    for (Value size : op.getSizes())
      open = b.map(Function::FloorDiv, {open, b.map(Function::Max, {size, b.integer(1)})});
    for (int64_t size : op.getFactors())
      open = size > 1 ? b.map(Function::FloorDiv, {open, b.integer(size)}) : open;
    SmallVector<Value> dynamic{open};
    llvm::append_range(dynamic, op.getSizes());
    const auto *next = dynamic.begin();
    auto own = llvm::map_to_vector(op.getFactors(), [&](int64_t size) {
      return ShapedType::isDynamic(size) ? Size(*next++) : size;
    });
    // Upstream cannot lower an expansion into several dynamic sizes.
    if (dynamic.size() > 1) {
      Value places = b.integer(0);
      for (auto [index, size] : llvm::enumerate(own))
        places = b.add(b.mul(places, b.valueOf(size)),
                       b.iota(size, static_cast<int64_t>(index), std::ssize(own)));
      return b.gather(op.getInput(), places, dim);
    }
    MixedSizes sizes = sizesOf(op.getInput()),
               factors = llvm::map_to_vector(own, [&](Size size) { return mixedOf(b, size); });
    sizes.insert(sizes.erase(sizes.begin() + dim), factors.begin(), factors.end());
    return tensor::ExpandShapeOp::create(b, op.getType(), op.getInput(),
                                         groupsOf(op, rankOf(op.getInput())), sizes);
  }

  Value of(SliceOp op) {
    ArrayRef<Range> ranges = op.getRanges().getRanges();
    MixedSizes sizes = sizesOf(op.getInput());
    MixedSizes firsts(sizes.size(), b.getIndexAttr(0)), steps(sizes.size(), b.getIndexAttr(1));
    auto extract = [&](int64_t first, int64_t count) -> Value {
      firsts[op.getDim()] = b.getIndexAttr(first);
      sizes[op.getDim()] = b.getIndexAttr(count);
      // Upstream refuses even the offset 0 in an empty dimension.
      if (llvm::is_contained(shapeOf(op), 0))
        return emptyTensor(b, sizes, op.getType().getElementType());
      return tensor::ExtractSliceOp::create(b, op.getInput(), firsts, sizes, steps);
    };
    int64_t step = ranges.size() > 1 ? ranges[1].begin - ranges[0].begin : 1;
    if (ranges.size() > 1 && llvm::all_of(llvm::enumerate(ranges), [&](auto own) {
          int64_t first = ranges[0].begin + static_cast<int64_t>(own.index()) * step;
          return own.value() == Range{first, first + 1};
        })) {
      steps[op.getDim()] = b.getIndexAttr(step);
      return extract(ranges[0].begin, std::ssize(ranges));
    }
    auto parts =
        llvm::map_to_vector(ranges, [&](Range own) { return extract(own.begin, own.size()); });
    return ranges.empty() ? extract(0, 0) : b.concat(parts, op.getDimAttr().getInt());
  }

  Value of(ConcatOp op) {
    auto parts = llvm::filter_to_vector(op.getParts(),
                                        [&](Value x) { return shapeOf(x)[op.getDim()] != 0; });
    if (!llvm::is_contained(shapeOf(op), 0))
      return tensor::ConcatOp::create(b, op.getType(), op.getDim(), parts);
    MixedSizes sizes = sizesOf(op.getParts()[0]);
    Value total = b.integer(0);
    for (Value part : parts)
      total = b.add(total, b.valueOf(b.sizeOf(part, op.getDimAttr().getInt())));
    sizes[op.getDim()] =
        mixedOf(b, op.getType().isDynamicDim(op.getDim()) ? Size(total) : shapeOf(op)[op.getDim()]);
    return emptyTensor(b, sizes, op.getType().getElementType());
  }

private:
  /// For each dimension its loop, or -1 where it is read at 0.
  struct Input {
    Value tensor;
    SmallVector<int64_t> loops;
  };
  using Body = function_ref<Value(ValueRange)>;

  static Input exactly(Value x, ArrayRef<int64_t> loops) {
    return {x, SmallVector<int64_t>(loops)};
  }

  /// Its last dimension is loop `end - 1`.
  static Input repeated(Value x, int64_t end) {
    Input input{x};
    for (int64_t dim : llvm::seq(rankOf(x)))
      input.loops.push_back(shapeOf(x)[dim] == 1 ? -1 : end - rankOf(x) + dim);
    return input;
  }

  MixedSizes sizesOf(Value x) { return tensor::getMixedSizes(b, b.getLoc(), x); }

  /// A dynamic size is that of an input with the same loop, else the next of `given`, else `other`.
  MixedSizes sizesFrom(Value result, ArrayRef<Input> inputs, ValueRange given = {},
                       function_ref<OpFoldResult(int64_t)> other = nullptr) {
    return llvm::map_to_vector(llvm::seq(rankOf(result)), [&](int64_t dim) -> OpFoldResult {
      if (ShapedType::isStatic(shapeOf(result)[dim]))
        return b.getIndexAttr(shapeOf(result)[dim]);
      for (const Input &input : inputs)
        if (const auto *loop = llvm::find(input.loops, dim); loop != input.loops.end())
          return tensor::getMixedSize(b, b.getLoc(), input.tensor, loop - input.loops.begin());
      return given.empty() ? other(dim)
                           : mixedOf(b, Size(std::exchange(given, given.drop_front())[0]));
    });
  }

  Value generic(ArrayRef<Input> inputs, const Input &out, int64_t count, Body body) {
    SmallVector<AffineMap> maps;
    for (const Input &own : llvm::concat<const Input>(inputs, ArrayRef(out))) {
      auto indices = llvm::map_to_vector(own.loops, [&](int64_t loop) {
        return loop < 0 ? b.getAffineConstantExpr(0) : b.getAffineDimExpr(loop);
      });
      maps.push_back(AffineMap::get(count, 0, indices, b.getContext()));
    }
    auto kinds = llvm::map_to_vector(llvm::seq(count), [&](int64_t loop) {
      return llvm::is_contained(out.loops, loop) ? utils::IteratorType::parallel
                                                 : utils::IteratorType::reduction;
    });
    return linalg::GenericOp::create(b, out.tensor.getType(),
                                     llvm::map_to_vector(inputs, std::mem_fn(&Input::tensor)),
                                     out.tensor, maps, kinds,
                                     [&](OpBuilder &inner, Location, ValueRange x) {
                                       OpBuilder::InsertionGuard guard(b);
                                       b.setInsertionPointToEnd(inner.getBlock());
                                       linalg::YieldOp::create(b, body(x));
                                     })
        .getResult(0);
  }

  Value eachPlace(Value result, const MixedSizes &sizes, ArrayRef<Input> inputs, Body body) {
    Input out{emptyTensor(b, sizes, getElementTypeOrSelf(result)),
              llvm::to_vector(llvm::seq(rankOf(result)))};
    return generic(inputs, out, rankOf(result), [&](ValueRange x) { return body(x.drop_back()); });
  }

  /// Combines the terms in f32 or i64. `loops` are those of the result.
  Value accumulate(Value result, ArrayRef<Input> inputs, ArrayRef<int64_t> loops, int64_t count,
                   Function function, Body term) {
    bool isReal = hasFloats(result);
    int sign = function == Function::Add ? 0 : function == Function::Min ? 1 : -1;
    TypedAttr start = b.getI64IntegerAttr(sign < 0 ? INT64_MIN : sign * INT64_MAX);
    if (isReal)
      start = b.getF32FloatAttr(sign == 0 ? 0 : static_cast<float>(sign) * INFINITY);
    Value out = emptyTensor(b, sizesFrom(result, inputs), start.getType());
    out = linalg::FillOp::create(b, Value(arith::ConstantOp::create(b, start)), out).getResult(0);
    return generic(inputs, exactly(out, loops), count, [&](ValueRange x) {
      return applyToScalars(b, function, {x.back(), term(x.drop_back())}, start.getType());
    });
  }

  /// The loop after the result's is summed.
  Value product(Value result, ArrayRef<Input> inputs) {
    return accumulate(result, inputs, llvm::to_vector(llvm::seq(rankOf(result))),
                      rankOf(result) + 1, Function::Add, [&](ValueRange x) {
                        return applyToScalars(b, Function::Mul, x, b.getF32Type());
                      });
  }

  /// A negative index counts from the end.
  Value checked(Value index, OpFoldResult size) {
    using enum arith::CmpIPredicate;
    Value limit = getValueOrCreateConstantIndexOp(b, b.getLoc(), size);
    index = convertScalar(b, index, b.getIndexType());
    Value isBelow = arith::CmpIOp::create(b, slt, index, arith::ConstantIndexOp::create(b, 0));
    index = arith::SelectOp::create(b, isBelow, arith::AddIOp::create(b, index, limit), index);
    cf::AssertOp::create(b, arith::CmpIOp::create(b, ult, index, limit),
                         "an index is outside its tensor");
    return index;
  }

  template <typename Op>
  static SmallVector<ReassociationIndices> groupsOf(Op op, int64_t rank) {
    SmallVector<ReassociationIndices> groups;
    int64_t next = 0;
    for (int64_t dim : llvm::seq(rank)) {
      int64_t count = std::cmp_equal(dim, op.getDim()) ? std::ssize(op.getFactors()) : 1;
      groups.push_back(llvm::to_vector<2>(llvm::seq(next, next + count)));
      next += count;
    }
    return groups;
  }

  /// Through one dimension for each dynamic one, unless it only joins or only splits static ones.
  Value reshape(Value x, RankedTensorType type, const MixedSizes &sizes) {
    auto from = cast<RankedTensorType>(x.getType());
    if (from == type)
      return x;
    if (llvm::is_contained(type.getShape(), 0))
      return emptyTensor(b, sizes, type.getElementType());
    auto groups = from.hasStaticShape() && from.getRank() != type.getRank()
                      ? getReassociationIndicesForReshape(from, type)
                      : std::nullopt;
    // Upstream cannot lower a group of several dynamic sizes.
    auto runsOf = [](RankedTensorType own) {
      SmallVector<ReassociationIndices> runs(own.getRank() > 0);
      for (int64_t dim : llvm::seq(own.getRank())) {
        if (own.isDynamicDim(dim) && own.getDynamicDimIndex(dim) > 0)
          runs.emplace_back();
        runs.back().push_back(dim);
      }
      return runs;
    };
    if (groups && from.getRank() > type.getRank())
      return tensor::CollapseShapeOp::create(b, type, x, *groups);
    if (!groups && from.getRank() > std::ssize(runsOf(from)))
      x = tensor::CollapseShapeOp::create(b, x, runsOf(from));
    if (x.getType() == type)
      return x;
    return tensor::ExpandShapeOp::create(
        b, type, x, groups.value_or(rankOf(x) ? runsOf(type) : SmallVector<ReassociationIndices>()),
        sizes);
  }

  TensorBuilder &b;
};

} // namespace

Value elementIn(TensorBuilder &b, Value tensor, Type type) {
  return convertScalar(b, tensor::ExtractOp::create(b, tensor, ValueRange()), type);
}

Value lowerPrimitive(TensorBuilder &b, Operation *any) {
  return TypeSwitch<Operation *, Value>(any)
      .Case<ActivationOp, BroadcastOp, ConcatOp, ConstantOp, DimOp, FlattenOp, GatherOp, IotaOp,
            LinearOp, MapOp, MatmulOp, ReduceOp, ReshapeOp, SliceOp, TransposeOp, UnflattenOp>(
          [&](auto op) { return Lowering(b).of(op); })
      .Default(Value());
}

Value loopAlong(TensorBuilder &b, Type element, ArrayRef<Size> sizes, int64_t dim,
                ArrayRef<Value> states, LoopBody body) {
  MixedSizes mixed = llvm::map_to_vector(sizes, [&](Size size) { return mixedOf(b, size); });
  SmallVector<Value> carried{emptyTensor(b, mixed, element)};
  if (llvm::is_contained(shapeOf(carried[0]), 0))
    return carried[0];
  llvm::append_range(carried, states);
  Value zero = arith::ConstantIndexOp::create(b, 0), one = arith::ConstantIndexOp::create(b, 1);
  auto loop = scf::ForOp::create(
      b, zero, getValueOrCreateConstantIndexOp(b, b.getLoc(), mixed[dim]), one, carried);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  carried.assign(loop.getRegionIterArgs().begin(), loop.getRegionIterArgs().end());
  Value index =
      tensor::FromElementsOp::create(b, RankedTensorType::get({}, b.getI64Type()),
                                     convertScalar(b, loop.getInductionVar(), b.getI64Type()));
  Value part = b.withUnit(body(index, MutableArrayRef(carried).drop_front()), dim);
  MixedSizes firsts(mixed.size(), b.getIndexAttr(0)), steps(mixed.size(), b.getIndexAttr(1));
  firsts[dim] = loop.getInductionVar();
  mixed[dim] = b.getIndexAttr(1);
  carried[0] = tensor::InsertSliceOp::create(b, part, carried[0], firsts, mixed, steps);
  // In place, or bufferisation could not show that each state keeps its buffer.
  for (auto [state, old] : llvm::drop_begin(llvm::zip(carried, loop.getRegionIterArgs())))
    state = linalg::CopyOp::create(b, state, old).getResult(0);
  scf::YieldOp::create(b, carried);
  return loop.getResult(0);
}

} // namespace kerf::upstream
