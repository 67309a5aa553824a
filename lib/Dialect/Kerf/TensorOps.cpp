// The accessors and verifiers of KerfTensorOps.td.
#include "Constraints.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace kerf {
namespace {

int64_t countDynamic(ArrayRef<int64_t> shape) { return llvm::count(shape, ShapedType::kDynamic); }

LogicalResult expectSizes(Operation *op, ValueRange sizes, int64_t count) {
  if (std::ssize(sizes) == count)
    return success();
  return op->emitOpError() << "expects " << count << " size(s), but has " << sizes.size();
}

LogicalResult expectRepeatable(Operation *op, StringRef what, Value value,
                               ArrayRef<int64_t> shape) {
  if (broadcastShapes({shapeOf(value), shape}) == SmallVector<int64_t>(shape))
    return success();
  return op->emitOpError() << "cannot repeat " << what << ", " << value.getType() << ", to "
                           << cast<ShapedType>(value.getType()).clone(shape);
}

FailureOr<SmallVector<int64_t>> commonShape(Operation *op, ValueRange values, size_t without = 0) {
  auto shape = broadcastShapes(
      llvm::map_to_vector(values, [&](Value value) { return shapeOf(value).drop_back(without); }));
  if (!shape)
    return op->emitOpError("has operands that cannot be repeated to one shape");
  return *shape;
}

ArrayRef<int64_t> factorsOf(Value fine, Value coarse, uint64_t dim) {
  return shapeOf(fine).slice(dim, shapeOf(fine).size() - shapeOf(coarse).size() + 1);
}

LogicalResult verifyFactors(Operation *op, Value fine, Value coarse, uint64_t dim) {
  if (failed(expectDim(op, coarse, dim)))
    return failure();
  if (shapeOf(fine).size() <= shapeOf(coarse).size() || !countDynamic(factorsOf(fine, coarse, dim)))
    return op->emitOpError("expects two or more dimensions, one of them dynamic, for one");
  SmallVector<int64_t> shape = join(shapeOf(fine).take_front(dim), ShapedType::kDynamic);
  return expectShape(
      op, "the flat tensor", coarse,
      join(shape, shapeOf(fine).drop_front(dim + factorsOf(fine, coarse, dim).size())));
}

} // namespace

std::optional<SmallVector<int64_t>> broadcastShapes(ArrayRef<ArrayRef<int64_t>> shapes) {
  SmallVector<int64_t> common;
  for (ArrayRef<int64_t> shape : shapes) {
    common.insert(common.begin(), std::max(common.size(), shape.size()) - common.size(), 1);
    for (auto [known, size] : llvm::zip(llvm::reverse(common), llvm::reverse(shape))) {
      if (known != 1 && size != 1 && known != size)
        return std::nullopt;
      known = known == 1 ? size : known;
    }
  }
  return common;
}

LogicalResult ConstantOp::verify() {
  if (!isa<DenseIntOrFPElementsAttr>(getValue()))
    return emitOpError("expects a dense value");
  return success();
}

LogicalResult DimOp::verify() { return expectDim(*this, getInput(), getDim()); }

LogicalResult IotaOp::verify() {
  return expectSizes(*this, getSizes(), getType().getNumDynamicDims());
}

LogicalResult MapOp::verify() {
  Function function = getFunction();
  size_t count = function == Function::Select ? 3 : function >= Function::Add ? 2 : 1;
  if (getInputs().size() != count)
    return emitOpError() << "expects " << count << " operand(s) for "
                         << stringifyFunction(function);
  if ((function == Function::Div || (function >= Function::Exp && function <= Function::Erf)) &&
      !hasFloats(*this))
    return emitOpError() << "expects the result of " << stringifyFunction(function)
                         << " to be floats";
  if (function >= Function::And && function <= Function::Xor &&
      (hasFloats(*this) || llvm::any_of(getInputs(), hasFloats)))
    return emitOpError() << "expects integers for " << stringifyFunction(function);
  FailureOr<SmallVector<int64_t>> shape = commonShape(*this, getInputs());
  return failed(shape) ? failure() : expectShape(*this, "the result", getResult(), *shape);
}

LogicalResult ForeignOp::verify() {
  if (getOutputs().empty())
    return emitOpError("expects a result");
  if ((getElementwise() || getLoss()) && (getInputs().empty() || getOutputs().size() != 1))
    return emitOpError("expects operands and one result, if it is elementwise or a loss");
  if (!getElementwise())
    return success();
  FailureOr<SmallVector<int64_t>> shape = commonShape(*this, getInputs());
  return failed(shape) ? failure() : expectShape(*this, "the result", getResult(0), *shape);
}

LogicalResult ReduceOp::verify() {
  if (getKind() == Reduction::Mean && !hasFloats(*this))
    return emitOpError("expects floats for a mean");
  if (failed(expectDim(*this, getInput(), getDim())))
    return failure();
  return expectShape(*this, "the result", getResult(), resized(getInput(), getDim(), 1).getShape());
}

LogicalResult CumsumOp::verify() { return expectDim(*this, getInput(), getDim()); }

LogicalResult SoftmaxOp::verify() { return expectDim(*this, getInput(), getDim()); }

LogicalResult MatmulOp::verify() {
  if (failed(expectFeatures(*this, "the left operand", getLhs(), 2, 0)) ||
      failed(expectFeatures(*this, "the right operand", getRhs(), 2, 0)))
    return failure();
  ArrayRef<int64_t> left = shapeOf(getLhs()), right = shapeOf(getRhs());
  FailureOr<SmallVector<int64_t>> batch = commonShape(*this, getOperands(), 2);
  return success(succeeded(batch) &&
                 succeeded(expectShape(*this, "the right operand", getRhs(),
                                       join(right.drop_back(2), {left.back(), right.back()}))) &&
                 succeeded(expectShape(*this, "the result", getResult(),
                                       join(*batch, {left.end()[-2], right.back()}))));
}

LogicalResult HeadMatmulOp::verify() {
  for (Value operand : getOperands())
    if (failed(expectFeatures(*this, "each operand", operand, 3, 0)))
      return failure();
  if (ShapedType::isDynamic(getHeads()) || ShapedType::isDynamic(getKvHeads()))
    return emitOpError("expects static numbers of heads");
  ArrayRef<int64_t> query = shapeOf(getQuery());
  int64_t columns = shapeOf(getKey()).back();
  FailureOr<SmallVector<int64_t>> batch = commonShape(*this, getOperands(), 3);
  return success(
      succeeded(batch) &&
      succeeded(expectShape(*this, "the key", getKey(),
                            join(shapeOf(getKey()).drop_back(2), {query.back(), columns}))) &&
      succeeded(expectShape(*this, "the result", getResult(),
                            join(*batch, {getHeads(), query.end()[-2], columns}))) &&
      succeeded(verifyHeads(*this)));
}

LogicalResult RotateOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 1, 1)))
    return failure();
  ArrayRef<int64_t> shape = shapeOf(getInput());
  for (Value factor : {getCos(), getSin()}) {
    if (shape.back() % 2 != 0 || shapeOf(factor).take_back() != shape.take_back())
      return emitOpError("expects all operands to end in one even size");
    if (failed(expectRepeatable(*this, "a factor", factor, shape)))
      return failure();
  }
  return success();
}

Value SdpaOp::getKept() {
  return getMasks().empty() || hasFloats(getMasks().front()) ? nullptr : getMasks().front();
}

Value SdpaOp::getBias() {
  return getMasks().empty() || !hasFloats(getMasks().back()) ? nullptr : getMasks().back();
}

LogicalResult SdpaOp::verify() {
  if (getMasks().size() > 1 && (getMasks().size() > 2 || !getKept() || !getBias()))
    return emitOpError("expects at most a mask of i1, and then one of floats");
  for (Value operand : {getQuery(), getKey(), getValue()})
    if (failed(expectFeatures(*this, "the query, key and value", operand, 3, 1)))
      return failure();
  if (ShapedType::isDynamic(getHeads()) || ShapedType::isDynamic(getKvHeads()))
    return emitOpError("expects static numbers of heads");
  if (failed(verifySoftCap(*this)))
    return failure();
  ArrayRef<int64_t> query = shapeOf(getQuery()), rows = query.drop_back();
  int64_t keys = shapeOf(getKey()).end()[-2], width = shapeOf(getValue()).back();
  SmallVector<int64_t> kv = join(query.drop_back(3), {getKvHeads(), keys});
  auto fits = [&](Value mask) {
    return succeeded(expectRepeatable(*this, "the mask", mask, join(rows, keys)));
  };
  return success(succeeded(expectShape(*this, "the key", getKey(), join(kv, query.back()))) &&
                 succeeded(expectShape(*this, "the value", getValue(), join(kv, width))) &&
                 succeeded(expectShape(*this, "the result", getResult(), join(rows, width))) &&
                 llvm::all_of(getMasks(), fits) && succeeded(verifyHeads(*this)));
}

LogicalResult TransposeOp::verify() {
  if (getPermutation().size() != shapeOf(getInput()).size() ||
      !isPermutationVector(getPermutation()))
    return emitOpError("expects a permutation of its input's dimensions");
  return expectShape(*this, "the result", getResult(),
                     applyPermutation(shapeOf(getInput()), getPermutation()));
}

LogicalResult BroadcastOp::verify() {
  if (failed(expectRepeatable(*this, "the input", getInput(), shapeOf(*this))))
    return failure();
  return expectSizes(*this, getSizes(),
                     countDynamic(shapeOf(*this)) - countDynamic(shapeOf(getInput())));
}

ArrayRef<int64_t> FlattenOp::getFactors() { return factorsOf(getInput(), *this, getDim()); }

LogicalResult FlattenOp::verify() { return verifyFactors(*this, getInput(), *this, getDim()); }

ArrayRef<int64_t> UnflattenOp::getFactors() { return factorsOf(*this, getInput(), getDim()); }

LogicalResult UnflattenOp::verify() {
  if (failed(verifyFactors(*this, *this, getInput(), getDim())))
    return failure();
  return expectSizes(*this, getSizes(), countDynamic(getFactors()) - 1);
}

LogicalResult TopKOp::verify() {
  if (failed(expectFeatures(*this, "the input", getInput(), 1, 1)) ||
      failed(expectFeatures(*this, "the result", getResult(), 1, 1)))
    return failure();
  int64_t count = shapeOf(*this).back(), size = shapeOf(getInput()).back();
  if (count > size)
    return emitOpError() << "chooses " << count << " of " << size << " elements";
  return expectShape(*this, "the result", getResult(),
                     join(shapeOf(getInput()).drop_back(), count));
}

LogicalResult ScatterOp::verify() {
  ArrayRef<int64_t> shape = shapeOf(getInput());
  return success(succeeded(expectFeatures(*this, "the input", getInput(), 1, 1)) &&
                 succeeded(expectFeatures(*this, "the result", getResult(), 1, 1)) &&
                 succeeded(expectShape(*this, "the indices", getIndices(), shape)) &&
                 succeeded(expectShape(*this, "the result", getResult(),
                                       join(shape.drop_back(), shapeOf(*this).back()))));
}

size_t TakeAlongOp::getDimOf(Value operand) {
  return getDim() + shapeOf(operand).size() - shapeOf(*this).size();
}

LogicalResult TakeAlongOp::verify() {
  for (Value operand : getOperands())
    if (size_t dim = getDimOf(operand);
        dim >= shapeOf(operand).size() || ShapedType::isDynamic(shapeOf(operand)[dim]))
      return emitOpError() << "expects dim " << getDim()
                           << " to be a static dimension of both operands";
  return success();
}

LogicalResult GatherOp::verify() {
  if (getIndices().empty())
    return emitOpError("expects at least one index");
  FailureOr<SmallVector<int64_t>> common = commonShape(*this, getIndices());
  if (failed(common) || failed(expectDim(*this, getInput(), getDim())) ||
      failed(expectDim(*this, getInput(), getDim() + getIndices().size() - 1)))
    return failure();
  ArrayRef<int64_t> shape = shapeOf(getInput());
  return expectShape(*this, "the result", getResult(),
                     join(join(shape.take_front(getDim()), *common),
                          shape.drop_front(getDim() + getIndices().size())));
}

} // namespace kerf
