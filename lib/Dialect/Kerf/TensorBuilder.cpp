#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "support/Error.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace kerf {
namespace {

void requireFit(bool holds) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, "its operands, attributes and results do not fit each other");
}

void requireDim(Value x, int64_t dim) { requireFit(dim >= 0 && dim < rankOf(x)); }

RankedTensorType typeLike(Value x, ArrayRef<int64_t> shape) {
  return RankedTensorType::get(shape, getElementTypeOrSelf(x));
}

} // namespace

std::optional<double> getNumber(Value value) {
  auto constant = value.getDefiningOp<ConstantOp>();
  if (!constant)
    return std::nullopt;
  auto dense = cast<DenseElementsAttr>(constant.getValue());
  if (dense.getElementType().isF32())
    return dense.getSplatValue<float>();
  if (dense.getElementType().isInteger(1))
    return dense.getSplatValue<bool>();
  auto number = dense.getSplatValue<int64_t>();
  return llvm::isInt<53>(number) ? std::optional(static_cast<double>(number)) : std::nullopt;
}

bool isKerfTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  Type element = getElementTypeOrSelf(type);
  return tensor && !tensor.getEncoding() &&
         (isa<Float32Type, BFloat16Type, Float16Type>(element) || element.isSignlessInteger(1) ||
          element.isSignlessInteger(32) || element.isSignlessInteger(64));
}

Value TensorBuilder::real(double number) {
  return ConstantOp::create(*this, DenseElementsAttr::get(RankedTensorType::get({}, getF32Type()),
                                                          static_cast<float>(number)));
}

Value TensorBuilder::integer(int64_t number) {
  return ConstantOp::create(
      *this, DenseElementsAttr::get(RankedTensorType::get({}, getI64Type()), number));
}

Value TensorBuilder::truth(bool holds) {
  return ConstantOp::create(*this,
                            DenseElementsAttr::get(RankedTensorType::get({}, getI1Type()), holds));
}

Value TensorBuilder::map(Function function, ArrayRef<Value> operands, Type element) {
  auto shape = broadcastShapes(llvm::map_to_vector(operands, shapeOf));
  if (!shape)
    requireFit(false);
  if (!element && function >= Function::Eq && function <= Function::Le)
    element = getI1Type();
  ArrayRef<Value> values = operands.drop_front(function == Function::Select);
  for (Value value : values)
    if (!element && !value.getDefiningOp<ConstantOp>())
      element = getElementTypeOrSelf(value);
  return MapOp::create(*this,
                       RankedTensorType::get(shape.value_or(SmallVector<int64_t>()),
                                             element ? element : getElementTypeOrSelf(values[0])),
                       function, operands);
}

Value TensorBuilder::convert(Value x, Type element) {
  return getElementTypeOrSelf(x) == element ? x : map(Function::Convert, x, element);
}

Size TensorBuilder::sizeOf(Value x, int64_t dim) {
  requireDim(x, dim);
  if (ShapedType::isStatic(shapeOf(x)[dim]))
    return shapeOf(x)[dim];
  return Size(DimOp::create(*this, RankedTensorType::get({}, getI64Type()), x, dim));
}

SmallVector<Size> TensorBuilder::sizesOf(Value x) {
  return llvm::map_to_vector(llvm::seq(rankOf(x)), [&](int64_t dim) { return sizeOf(x, dim); });
}

Value TensorBuilder::iota(Size size, int64_t dim, int64_t rank) {
  Value indices = IotaOp::create(*this, RankedTensorType::get(size.fixed, getI64Type()),
                                 size.value ? ValueRange(size.value) : ValueRange());
  return place(indices, dim, rank);
}

Value TensorBuilder::reshape(Value x, ArrayRef<int64_t> shape) {
  if (shapeOf(x) == shape)
    return x;
  if (auto earlier = x.getDefiningOp<ReshapeOp>())
    return reshape(earlier.getInput(), shape);
  return ReshapeOp::create(*this, typeLike(x, shape), x);
}

Value TensorBuilder::merge(Value x, ArrayRef<int64_t> counts) {
  requireFit(llvm::sum_of(counts) == rankOf(x));
  // A reshape joins the static groups and drops the sizes of 1. The others are flattened.
  SmallVector<int64_t> shape, left;
  ArrayRef<int64_t> rest = shapeOf(x);
  for (int64_t count : counts) {
    auto sizes = llvm::filter_to_vector(rest.take_front(count), [](int64_t n) { return n != 1; });
    rest = rest.drop_front(count);
    if (ShapedType::isStaticShape(sizes))
      sizes = {llvm::product_of(sizes)};
    shape.append(sizes);
    left.push_back(std::ssize(sizes));
  }
  x = reshape(x, shape);
  for (auto [dim, count] : llvm::enumerate(left)) {
    if (count == 1)
      continue;
    shape.erase(shape.begin() + dim + 1, shape.begin() + dim + count);
    shape[dim] = ShapedType::kDynamic;
    x = FlattenOp::create(*this, typeLike(x, shape), x, dim);
  }
  return x;
}

Value TensorBuilder::transpose(Value x, ArrayRef<int64_t> permutation) {
  requireFit(std::ssize(permutation) == rankOf(x) && isPermutationVector(permutation));
  return isIdentityPermutation(permutation) ? x : TransposeOp::create(*this, x, permutation);
}

Value TensorBuilder::place(Value x, ArrayRef<int64_t> dims, int64_t rank) {
  requireFit(std::ssize(dims) == rankOf(x));
  SmallVector<int64_t> shape(rank, 1);
  for (auto [dim, size] : llvm::zip(dims, shapeOf(x))) {
    requireFit(dim < 0 ? size == 1 : dim < rank && llvm::count(dims, dim) == 1);
    if (dim >= 0)
      shape[dim] = size;
  }
  // Only the dimensions that have more than one index need to move.
  SmallVector<int64_t> sizes, places;
  for (auto [dim, size] : llvm::zip(dims, shapeOf(x))) {
    if (size != 1) {
      sizes.push_back(size);
      places.push_back(dim);
    }
  }
  auto order = llvm::to_vector(llvm::seq(std::ssize(places)));
  llvm::sort(order, [&](int64_t first, int64_t next) { return places[first] < places[next]; });
  return reshape(llvm::is_sorted(places) ? x : transpose(reshape(x, sizes), order), shape);
}

Value TensorBuilder::withUnit(Value x, int64_t dim) {
  requireFit(dim >= 0 && dim <= rankOf(x));
  SmallVector<int64_t> shape(shapeOf(x));
  shape.insert(shape.begin() + dim, 1);
  return reshape(x, shape);
}

Value TensorBuilder::withoutUnit(Value x, int64_t dim) {
  requireDim(x, dim);
  SmallVector<int64_t> shape(shapeOf(x));
  requireFit(shape[dim] == 1);
  shape.erase(shape.begin() + dim);
  return reshape(x, shape);
}

Value TensorBuilder::broadcast(Value x, ArrayRef<Size> sizes) {
  auto shape = llvm::map_to_vector(sizes, [](Size size) { return size.fixed; });
  requireFit(broadcastShapes({shapeOf(x), shape}) == shape);
  SmallVector<Value> dynamic;
  for (auto [dim, size] : llvm::enumerate(sizes))
    if (int64_t own = static_cast<int64_t>(dim) + rankOf(x) - std::ssize(sizes);
        size.value && (own < 0 || shapeOf(x)[own] == 1))
      dynamic.push_back(size.value);
  return shapeOf(x) == ArrayRef(shape) ? x
                                       : BroadcastOp::create(*this, typeLike(x, shape), x, dynamic);
}

Value TensorBuilder::slice(Value x, int64_t dim, int64_t first, int64_t count, int64_t step) {
  requireDim(x, dim);
  int64_t size = shapeOf(x)[dim];
  requireFit(first >= 0 && count >= 0 && step > 0 && first <= size &&
             (count == 0 || (first < size && count - 1 <= (size - 1 - first) / step)));
  if (count == size)
    return x;
  Ranges ranges;
  int64_t run = step == 1 ? count : 1;
  for (int64_t index = 0; index < count; index += run)
    ranges.push_back({first + index * step, first + index * step + run});
  return SliceOp::create(*this, x, dim, RangesAttr::get(getContext(), ranges));
}

Value TensorBuilder::concat(ArrayRef<Value> parts, int64_t dim) {
  requireFit(!parts.empty());
  for (Value part : parts)
    requireDim(part, dim);
  return parts.size() == 1 ? parts[0] : ConcatOp::create(*this, parts, dim);
}

Value TensorBuilder::gather(Value x, ArrayRef<Value> indices, int64_t dim) {
  requireDim(x, dim);
  requireFit(dim + std::ssize(indices) <= rankOf(x) &&
             broadcastShapes(llvm::map_to_vector(indices, shapeOf)));
  return GatherOp::create(*this, x, indices, dim);
}

Value TensorBuilder::reduce(Reduction kind, Value x, int64_t dim) {
  requireDim(x, dim);
  return shapeOf(x)[dim] == 1 ? x : ReduceOp::create(*this, kind, x, dim);
}

Value TensorBuilder::matmul(Value lhs, Value rhs) {
  requireFit(rankOf(lhs) >= 2 && rankOf(rhs) >= 2 &&
             broadcastShapes({shapeOf(lhs).drop_back(2), shapeOf(rhs).drop_back(2)}));
  return MatmulOp::create(*this, lhs, rhs);
}

Value TensorBuilder::contract(Value lhs, Value rhs, ArrayRef<int64_t> dims) {
  requireFit(rankOf(lhs) == rankOf(rhs));
  auto kept = llvm::filter_to_vector(llvm::seq(rankOf(lhs)),
                                     [&](int64_t dim) { return !llvm::is_contained(dims, dim); });
  SmallVector<int64_t> order(kept), counts(kept.size(), 1);
  llvm::append_range(order, dims);
  counts.push_back(std::ssize(dims));
  auto arrange = [&](Value x, int64_t unit) {
    return withUnit(merge(transpose(x, order), counts), std::ssize(kept) + unit);
  };
  Value row = arrange(lhs, 0), column = arrange(rhs, 1);
  kept.append({-1, -1});
  return place(matmul(row, column), kept, rankOf(lhs));
}

} // namespace kerf
