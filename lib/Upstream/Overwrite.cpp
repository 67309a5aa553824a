// Writes a part of a tensor. At a known place that is a concatenation, and a scan that writes one
// layer's result after another ends up with one concatenation of them all.
#include "Translation.h"

#include "kerf/Analysis/Constants.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

/// Of a concatenation, it takes the parts themselves.
Value sliceOf(TensorBuilder &b, Value whole, int64_t dim, int64_t first, int64_t count) {
  auto joined = whole.getDefiningOp<ConcatOp>();
  if (!joined || std::cmp_not_equal(joined.getDim(), dim) || count == 0 ||
      count == shapeOf(whole)[dim])
    return b.slice(whole, dim, first, count);
  Values parts;
  for (Value part : joined.getParts()) {
    int64_t size = shapeOf(part)[dim], from = std::max<int64_t>(first, 0);
    if (int64_t to = std::min(first + count, size); from < to)
      parts.push_back(b.slice(part, dim, from, to - from));
    first -= size;
  }
  return b.concat(parts, dim);
}

Value insertAt(TensorBuilder &b, Value whole, Value part, ArrayRef<Size> starts, int64_t dim) {
  if (dim == rankOf(whole))
    return part;
  int64_t first = starts[dim].fixed, count = shapeOf(part)[dim], size = shapeOf(whole)[dim];
  if (count == size)
    return insertAt(b, whole, part, starts, dim + 1);
  expectFit(first >= 0 && first <= size - count);
  Values parts{insertAt(b, sliceOf(b, whole, dim, first, count), part, starts, dim + 1)};
  if (first > 0)
    parts.insert(parts.begin(), sliceOf(b, whole, dim, 0, first));
  if (first + count < size)
    parts.push_back(sliceOf(b, whole, dim, first + count, size - first - count));
  return b.concat(parts, dim);
}

bool fills(Value x, Value part, ArrayRef<Size> starts, int64_t dim) {
  int64_t size = shapeOf(x)[dim];
  return shapeOf(part)[dim] == size && (ShapedType::isStatic(size) || starts[dim].fixed == 0);
}

Value selectAt(TensorBuilder &b, Value x, Value part, ArrayRef<Size> starts) {
  SmallVector<Index> indices;
  Value isInside = b.truth(true);
  for (int64_t dim : llvm::seq(rankOf(x))) {
    Index &index = indices.emplace_back(Index{dim});
    if (fills(x, part, starts, dim))
      continue;
    Value place = b.sub(b.iota(b.sizeOf(x, dim), dim, rankOf(x)), b.valueOf(starts[dim]));
    Value last = b.sub(b.valueOf(b.sizeOf(part, dim)), b.integer(1));
    index.values = b.map(Function::Max, {b.map(Function::Min, {place, last}), b.integer(0)});
    isInside = b.both(isInside, b.both(b.map(Function::Le, {b.integer(0), place}),
                                       b.map(Function::Le, {place, last})));
    if (ShapedType::isDynamic(shapeOf(part)[dim]))
      part = withOneMore(b, part, dim);
  }
  return b.select(isInside, readAt(b, part, indices, b.sizesOf(x)), x);
}

} // namespace

Value withOneMore(TensorBuilder &b, Value x, int64_t dim, int64_t filler) {
  SmallVector<int64_t> before(rankOf(x)), after(rankOf(x));
  after[dim] = 1;
  return pad(b, x, b.convert(b.integer(filler), getElementTypeOrSelf(x)), before, after);
}

Size placeOfWindow(Translation &b, Value wanted, Size size, Size count) {
  expectFit(getElementTypeOrSelf(wanted).isInteger() &&
            (count.value || size.value || count.fixed <= size.fixed));
  // JAX adds the size to an index that is negative.
  for (MapOp choice; (choice = wanted.getDefiningOp<MapOp>()) &&
                     choice.getFunction() == Function::Select && integerOf(choice.getOperand(0));)
    wanted = choice.getOperand(integerOf(choice.getOperand(0)) == 0 ? 2 : 1);
  if (integerOf(wanted) == 0)
    return 0;
  return b.offsetOf(b.clamp(wanted, b.integer(0), b.sub(b.valueOf(size), b.valueOf(count))));
}

Value overwrite(TensorBuilder &b, Value x, Value part, ArrayRef<Size> starts) {
  expectFit(rankOf(part) == rankOf(x));
  if (llvm::is_contained(shapeOf(part), 0))
    return x;
  bool isKnown = true;
  for (auto [dim, start] : llvm::zip(llvm::seq(rankOf(x)), starts)) {
    Size count = b.sizeOf(part, dim), size = b.sizeOf(x, dim);
    if (!fills(x, part, starts, dim))
      isKnown &= !start.value && !count.value && !size.value;
    else if (size.value)
      RequireOp::create(b, b.map(Function::Eq, {count.value, size.value}),
                        "what is written from index 0 of a dynamic dimension must fill it");
  }
  return isKnown ? insertAt(b, x, part, starts, 0) : selectAt(b, x, part, starts);
}

void flattenConcats(func::FuncOp function) {
  DenseSet<Operation *> erased;
  auto all = llvm::to_vector(function.getOps<ConcatOp>());
  for (ConcatOp op : llvm::reverse(all)) {
    // Along the features, the inner one may be a rotation.
    if (erased.contains(op) || op.getDim() + 1 == shapeOf(op).size())
      continue;
    SmallVector<Value> parts, left(llvm::reverse(op.getParts()));
    SmallVector<Operation *> inners;
    while (!left.empty()) {
      Value part = left.pop_back_val();
      auto inner = part.getDefiningOp<ConcatOp>();
      if (inner && inner.getDim() == op.getDim() && part.hasOneUse()) {
        llvm::append_range(left, llvm::reverse(inner.getParts()));
        inners.push_back(inner);
      } else {
        parts.push_back(part);
      }
    }
    op->setOperands(parts);
    for (Operation *inner : inners) {
      erased.insert(inner);
      inner->erase();
    }
  }
}

} // namespace kerf::upstream
