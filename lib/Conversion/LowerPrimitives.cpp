#include "LowerPrimitives.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

bool hasTunedElementwiseKernel(Operation *op) {
  return isa<AddOp, MulOp, ActivationOp, ScaleOp>(op);
}

/// Whether its elements are not consecutive in a row, so that a view cannot have them.
bool isStridedPart(Operation *op) {
  return TypeSwitch<Operation *, bool>(op)
      .Case<SliceOp, SplitOp>([](auto part) {
        return isPerToken(part.getInput().getType()) &&
               RowGeometry(part.getInput(), part.getDim()).outer > 1;
      })
      .Default(false);
}

bool becomesFormula(Operation *op) {
  return isa<MapOp, BroadcastOp, TransposeOp, RotateOp>(op) || isStridedPart(op);
}

bool differOnlyByOnes(Value first, Value second) {
  auto withoutOnes = [](Value value) {
    return llvm::filter_to_vector(shapeOf(value), [](int64_t size) { return size != 1; });
  };
  return withoutOnes(first) == withoutOnes(second);
}

/// The ops that read `value`, also through reshapes.
SmallVector<Operation *> findReaders(Value value) {
  SmallVector<Operation *> readers;
  for (Operation *user : value.getUsers())
    if (isa<ReshapeOp>(user))
      readers.append(findReaders(user->getResult(0)));
    else if (!isa<rt::ProbeOp>(user))
      readers.push_back(user);
  return readers;
}

/// `array`, which is the type of a buffer or a vector, with another width.
Type withWidth(Type array, int64_t width) {
  auto buffer = dyn_cast<rt::BufferType>(array);
  return buffer ? Type(buffer.withWidth(width)) : cast<RankedTensorType>(array).clone(width);
}

/// Moves dimension `dim` of `shape` and `layout` to the end, and drops the others whose size in
/// `common` is 1.
Attribute alongLast(Builder &builder, ArrayRef<int64_t> common, const Layout &layout, size_t dim,
                    int64_t length) {
  SmallVector<int64_t> sizes;
  Layout moved;
  for (size_t other : llvm::seq(common.size())) {
    if (other != dim && common[other] != 1) {
      sizes.push_back(common[other]);
      moved.strides.push_back(layout.strides[other]);
    }
  }
  sizes.push_back(length);
  moved.strides.push_back(layout.strides[dim]);
  return moved.toAttribute(builder, sizes);
}

} // namespace

Primitives::Primitives(Lowering &lowering) : all(lowering) {
  bool makesChains = !all.function->hasAttr(attr::kReproducible);
  auto isFormula = [&](Operation *op) {
    return op && own.contains(op) && (becomesFormula(op) || hasTunedElementwiseKernel(op));
  };
  for (Operation &op : all.function.getOps()) {
    if (op.getNumResults() == 0 || isStored(op.getResult(0)))
      continue;
    bool runsAtLoad = !isPerToken(op.getResult(0).getType());
    auto endsChain = [&](Value operand) {
      operand = beforeReshapes(operand);
      return makesChains && isFormula(operand.getDefiningOp()) && isPerToken(operand.getType()) &&
             llvm::all_of(findReaders(operand), [](Operation *reader) {
               return hasTunedElementwiseKernel(reader) || isa<MapOp>(reader);
             });
    };
    if (becomesFormula(&op) ||
        isa<ConstantOp, ReduceOp, CumsumOp, SoftmaxOp, MatmulOp, TopKOp, ScatterOp, TakeAlongOp>(
            op) ||
        (runsAtLoad && isa<SliceOp, SplitOp, ConcatOp>(op)) ||
        (hasTunedElementwiseKernel(&op) &&
         (runsAtLoad || llvm::any_of(op.getOperands(), endsChain))))
      own.insert(&op);
  }
  for (Operation &op : llvm::reverse(all.function.front()))
    if (makesChains && hasTunedElementwiseKernel(&op) &&
        llvm::all_of(findReaders(op.getResult(0)), [&](Operation *reader) {
          return isFormula(reader) && (isa<MapOp>(reader) || hasTunedElementwiseKernel(reader));
        }))
      own.insert(&op);
}

Formula::Term Primitives::termOf(Formula &formula, Value operand, Value result, bool fuses) {
  Value source = beforeReshapes(operand);
  if (auto constant = source.getDefiningOp<ConstantOp>())
    return formula.number(numberOf(constant));
  // A chain skips roundings, and where it ends depends on the mesh.
  fuses &= !all.function->hasAttr(attr::kReproducible);
  if (auto known = formulas.find(source); fuses && known != formulas.end() &&
                                          differOnlyByOnes(source, result) &&
                                          differOnlyByOnes(operand, result))
    return formula.include(known->second);
  return formula.read(all.arrayOf(operand),
                      Layout::repeated(rowShapeOf(operand), rowShapeOf(result).size()));
}

Formula Primitives::describe(Operation *any, bool fuses) {
  Value result = any->getResult(0);
  Formula formula(rowShapeOf(result));
  formula.isIntegral = !hasFloats(result) && llvm::none_of(any->getOperands(), hasFloats);
  if (auto transpose = dyn_cast<TransposeOp>(any)) {
    Value input = transpose.getInput();
    size_t tokens = isPerToken(input.getType());
    Layout layout = Layout::repeated(rowShapeOf(input), shapeOf(input).size());
    layout.strides = applyPermutation(layout.strides, transpose.getPermutation());
    layout.strides.erase(layout.strides.begin(), layout.strides.begin() + tokens);
    formula.read(all.arrayOf(input), layout);
    return formula;
  }
  auto terms = llvm::map_to_vector(any->getOperands(), [&](Value operand) {
    return termOf(formula, operand, result, fuses && !formula.isIntegral);
  });
  applyOp(formula, any, terms);
  return formula;
}

void Primitives::define(Value result, const Formula &formula) {
  Type type = all.arrayTypeOf(result);
  OpBuilder &builder = all.builderFor(type);
  Value array = formula.emit(builder, result.getLoc(), type);
  auto map = result.getDefiningOp<MapOp>();
  bool compares = map && map.getFunction() >= Function::Eq && map.getFunction() <= Function::Le;
  // Any number but 0 is true, and is stored as 1.
  if (map && !compares && getElementTypeOrSelf(result).isInteger(1)) {
    Formula truth(rowShapeOf(result));
    truth.isIntegral = formula.isIntegral;
    Formula::Term number = truth.isIntegral ? truth.read(array, Layout::dense(rowShapeOf(result)))
                                            : truth.include(formula);
    truth.apply(MapFunction::Ne, {number, truth.number(builder.getI64IntegerAttr(0))});
    array = truth.emit(builder, result.getLoc(), type);
  }
  all.buffers[result] = array;
  if (!formula.isIntegral && (hasFloats(result) || compares) &&
      llvm::all_of(findReaders(result), [&](Operation *reader) {
        return takes(reader) &&
               (isa<MapOp, BroadcastOp>(reader) || hasTunedElementwiseKernel(reader));
      }))
    formulas.try_emplace(result, formula);
}

void Primitives::defineSlice(Value result, Value input, uint64_t dim, ArrayRef<Range> ranges) {
  RowGeometry row(input, dim);
  SmallVector<int64_t> shape(rowShapeOf(result));
  int64_t &size = shape[dim - isPerToken(input.getType())];
  SmallVector<Value> parts;
  Type type = all.arrayTypeOf(result);
  for (Range range : ranges) {
    size = range.size();
    Formula copy(shape);
    copy.isIntegral = !hasFloats(input);
    copy.read(all.arrayOf(input),
              {range.begin * row.inner, Layout::dense(rowShapeOf(input)).strides});
    if (ranges.size() == 1) {
      define(result, copy);
      return;
    }
    parts.push_back(
        copy.emit(all.builderFor(type), result.getLoc(), withWidth(type, llvm::product_of(shape))));
  }
  all.buffers[result] = rt::ConcatOp::create(all.builderFor(type), result.getLoc(), type, parts,
                                             std::max<int64_t>(row.outer, 1));
}

void Primitives::defineAlong(Operation *op, rt::AlongKind kind, size_t dim) {
  Value result = op->getResult(0);
  ArrayRef<int64_t> common = rowShapeOf(result);
  size_t fromEnd = shapeOf(result).size() - dim;
  SmallVector<Attribute> layouts;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults())) {
    ArrayRef<int64_t> shape = rowShapeOf(value);
    layouts.push_back(alongLast(all.builder, common, Layout::repeated(shape, common.size()),
                                common.size() - fromEnd, shape[shape.size() - fromEnd]));
  }
  auto arrays =
      llvm::map_to_vector(op->getOperands(), [&](Value value) { return all.arrayOf(value); });
  Type type = all.arrayTypeOf(result);
  all.buffers[result] = rt::AlongOp::create(all.builderFor(type), op->getLoc(), type, kind, arrays,
                                            all.builder.getArrayAttr(layouts));
}

/// With the depth as one more dimension after the result's.
void Primitives::defineProduct(MatmulOp op) {
  SmallVector<int64_t> common(rowShapeOf(op));
  size_t rank = common.size();
  common.push_back(1);
  Layout left = Layout::repeated(rowShapeOf(op.getLhs()), rank),
         right = Layout::repeated(rowShapeOf(op.getRhs()), std::max<size_t>(rank, 2));
  Layout out = Layout::dense(common);
  left.strides.insert(left.strides.end() - 1, 0);
  right.strides.push_back(std::exchange(right.strides.end()[-2], 0));
  right.strides.erase(right.strides.begin(), right.strides.end() - std::ssize(common));
  int64_t depth = shapeOf(op.getLhs()).back();
  ArrayAttr layouts = all.builder.getArrayAttr({alongLast(all.builder, common, left, rank, depth),
                                                alongLast(all.builder, common, right, rank, depth),
                                                alongLast(all.builder, common, out, rank, 1)});
  std::array arrays{all.arrayOf(op.getLhs()), all.arrayOf(op.getRhs())};
  Type type = all.arrayTypeOf(op);
  all.buffers[op] = rt::AlongOp::create(all.builderFor(type), op.getLoc(), type, rt::AlongKind::Dot,
                                        arrays, layouts);
}

LogicalResult Primitives::lower(Operation *any) {
  Value result = any->getResult(0);
  if (isPerToken(result.getType()) && !isTokenwise(any))
    return any->emitOpError("has no kernel, since it does not treat the tokens one by one");
  for (Value value : llvm::concat<Value>(any->getOperands(), any->getResults()))
    if (llvm::count_if(rowShapeOf(value), [](int64_t size) { return size != 1; }) > kMaxDims - 2 ||
        (!isPerToken(result.getType()) && isPerToken(value.getType())))
      return any->emitOpError() << "has no kernel for " << value.getType();
  size_t last = shapeOf(result).size() - 1;
  TypeSwitch<Operation *>(any)
      .Case([&](ReduceOp op) {
        defineAlong(op, static_cast<rt::AlongKind>(op.getKind()), op.getDim());
      })
      .Case([&](CumsumOp op) { defineAlong(op, rt::AlongKind::Cumsum, op.getDim()); })
      .Case([&](SoftmaxOp op) { defineAlong(op, rt::AlongKind::Softmax, op.getDim()); })
      .Case([&](TopKOp op) { defineAlong(op, rt::AlongKind::TopK, last); })
      .Case([&](ScatterOp op) { defineAlong(op, rt::AlongKind::Scatter, last); })
      .Case([&](TakeAlongOp op) { defineAlong(op, rt::AlongKind::Take, op.getDim()); })
      .Case([&](MatmulOp op) { defineProduct(op); })
      .Case([&](RotateOp op) { defineRotation(op); })
      .Case([&](SliceOp op) {
        defineSlice(op, op.getInput(), op.getDim(), op.getRanges().getRanges());
      })
      .Case([&](SplitOp op) {
        Range range;
        for (Value part : op.getParts()) {
          range = {range.end, range.end + shapeOf(part)[op.getDim()]};
          defineSlice(part, op.getInput(), op.getDim(), range);
        }
      })
      .Case([&](ConcatOp op) {
        auto parts =
            llvm::map_to_vector(op.getParts(), [&](Value part) { return all.arrayOf(part); });
        all.buffers[result] =
            rt::ConcatOp::create(all.packs.builder, op.getLoc(), all.arrayTypeOf(op), parts,
                                 std::max<int64_t>(RowGeometry(op, op.getDim()).outer, 1));
      })
      .Default([&](Operation *op) {
        Formula fused = describe(op, /*fuses=*/true);
        define(result, fused.fits() ? fused : describe(op, /*fuses=*/false));
      });
  return success();
}

/// The quarter turn of the input is a concatenation of its halves, of which the second is negated.
void Primitives::defineRotation(RotateOp op) {
  SmallVector<int64_t> shape(rowShapeOf(op));
  int64_t half = shape.back() /= 2;
  Type type = all.arrayTypeOf(op);
  SmallVector<Value> parts;
  for (int64_t start : {int64_t{0}, half}) {
    Formula formula(shape);
    auto read = [&](Value value, int64_t offset) {
      return formula.read(all.arrayOf(value),
                          {offset, Layout::repeated(rowShapeOf(value), shape.size()).strides});
    };
    std::array terms{
        formula.apply(MapFunction::Mul, {read(op.getInput(), start), read(op.getCos(), start)}),
        formula.apply(MapFunction::Mul,
                      {read(op.getInput(), half - start), read(op.getSin(), start)})};
    formula.apply(start == 0 ? MapFunction::Sub : MapFunction::Add, terms);
    parts.push_back(
        formula.emit(all.builderFor(type), op.getLoc(), withWidth(type, llvm::product_of(shape))));
  }
  all.buffers[op] =
      rt::ConcatOp::create(all.builderFor(type), op.getLoc(), type, parts,
                           std::max<int64_t>(RowGeometry(op, shapeOf(op).size() - 1).outer, 1));
}

} // namespace kerf
