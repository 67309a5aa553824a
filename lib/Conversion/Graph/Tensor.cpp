#include "Tensor.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace kerf::graph {

Tensor Tensor::dense(ArrayRef<Count> shape) {
  Tensor tensor{.shape = Counts(shape)};
  for (size_t dim : llvm::seq(shape.size()))
    tensor.strides.push_back({0, productOf(shape.drop_front(dim + 1))});
  return tensor;
}

Tensor Tensor::inRows(ArrayRef<Count> shape) {
  Tensor tensor = dense(shape.drop_back());
  for (Distance &stride : tensor.strides)
    std::swap(stride.rows, stride.columns);
  tensor.shape.push_back(shape.back());
  tensor.strides.push_back({0, 1});
  return tensor;
}

bool Tensor::hasStridesOf(const Tensor &other) const {
  return array && llvm::all_of(llvm::seq(rank()), [&](size_t dim) {
           return shape[dim] == 1 || strides[dim] == other.strides[dim];
         });
}

Tensor Tensor::narrowed(size_t dim, const Count &begin, const Count &size) const {
  Tensor part = *this;
  Distance skipped = strides[dim] * begin;
  part.offset = {offset.rows + skipped.rows, offset.columns + skipped.columns};
  part.shape[dim] = size;
  return part;
}

Tensor Tensor::without(size_t dim) const {
  Tensor rest = *this;
  rest.shape.erase(rest.shape.begin() + dim);
  rest.strides.erase(rest.strides.begin() + dim);
  return rest;
}

Tensor Tensor::withUnit(size_t dim) const {
  Tensor more = *this;
  more.shape.insert(more.shape.begin() + dim, 1);
  more.strides.insert(more.strides.begin() + dim, Distance());
  return more;
}

Tensor Tensor::transposed(ArrayRef<int64_t> permutation) const {
  return {array, number, applyPermutation<Count>(shape, permutation),
          applyPermutation<Distance>(strides, permutation), offset};
}

Tensor Tensor::moved(size_t from, size_t to) const {
  Tensor result = without(from).withUnit(to);
  result.shape[to] = shape[from];
  result.strides[to] = strides[from];
  return result;
}

Tensor Tensor::repeatedTo(ArrayRef<Count> sizes) const {
  Tensor repeated{array, number, Counts(sizes), {}, offset};
  repeated.strides.resize(sizes.size() - rank());
  for (auto [size, stride] : llvm::zip(shape, strides))
    repeated.strides.push_back(size == 1 ? Distance() : stride);
  return repeated;
}

std::optional<Tensor> Tensor::reshaped(ArrayRef<Count> sizes) const {
  Tensor view{array, number, Counts(sizes), {}, offset};
  view.strides.resize(sizes.size());
  if (number || productOf(sizes) == 0)
    return view;
  // From the minor end, new dimensions are cut from runs of old ones that are evenly spaced.
  size_t next = rank();
  Count left = 1;
  Distance stride;
  for (size_t dim : llvm::reverse(llvm::seq(sizes.size()))) {
    std::optional<Count> rest;
    while (!(rest = left.dividedBy(sizes[dim]))) {
      if (next-- == 0 || (shape[next] != 1 && left != 1 && strides[next] != stride * left))
        return std::nullopt;
      stride = left == 1 ? strides[next] : stride;
      left = left * shape[next];
    }
    view.strides[dim] = stride;
    stride = stride * sizes[dim];
    left = *rest;
  }
  return view;
}

Attribute Tensor::toLayout(Builder &builder, SizeTable &table) const {
  SmallVector<int64_t> terms{table.termOf(offset.rows), table.termOf(offset.columns)};
  for (auto [size, stride] : llvm::zip_equal(shape, strides))
    terms.append({table.termOf(size), table.termOf(stride.rows), table.termOf(stride.columns)});
  Attribute layout = builder.getDenseI64ArrayAttr(terms);
  return number ? builder.getArrayAttr({number, layout}) : layout;
}

void coalesce(MutableArrayRef<Tensor> tensors, size_t count) {
  auto drop = [&](size_t dim) {
    for (Tensor &tensor : tensors)
      tensor = tensor.without(dim);
    --count;
  };
  for (size_t dim = count; dim-- > 0;) {
    if (tensors.back().shape[dim] == 1) {
      drop(dim);
    } else if (dim + 1 < count && llvm::all_of(tensors, [&](const Tensor &own) {
                 return own.strides[dim] == own.strides[dim + 1] * own.shape[dim + 1];
               })) {
      for (Tensor &tensor : tensors)
        tensor.shape[dim + 1] = tensor.shape[dim + 1] * tensor.shape[dim];
      drop(dim);
    }
  }
}

} // namespace kerf::graph
