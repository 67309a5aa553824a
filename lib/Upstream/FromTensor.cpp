// The ops of the tensor dialect.
#include "Translation.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

Value translate(Translation &b, tensor::CollapseShapeOp op) {
  if (rankOf(op) == 0)
    return b.reshape(b.tensorOf(op.getSrc()), {});
  return b.merge(b.tensorOf(op.getSrc()),
                 llvm::map_to_vector(op.getReassociationIndices(),
                                     [](ArrayRef<int64_t> group) { return std::ssize(group); }));
}

/// Dynamic dimensions are unflattened, and a reshape does the rest.
Value translate(Translation &b, tensor::ExpandShapeOp op) {
  Value x = b.tensorOf(op.getSrc());
  SmallVector<OpFoldResult> sizes = op.getMixedOutputShape();
  auto groups = op.getReassociationIndices();
  for (int64_t dim : llvm::reverse(llvm::seq(std::ssize(groups)))) {
    SmallVector<int64_t> factors, shape(shapeOf(x));
    Values dynamic;
    for (int64_t own : groups[dim]) {
      if (shapeOf(op)[own] != 1)
        factors.push_back(shapeOf(op)[own]);
      if (ShapedType::isDynamic(shapeOf(op)[own]))
        dynamic.push_back(b.valueOf(b.sizeOf(sizes[own])));
    }
    if (dynamic.empty() || factors.size() == 1)
      continue;
    shape.insert(shape.erase(shape.begin() + dim), factors.begin(), factors.end());
    x = UnflattenOp::create(b, op.getType().clone(shape), x, ArrayRef(dynamic).drop_front(), dim);
  }
  return b.reshape(x, shapeOf(op));
}

Value translate(Translation &b, tensor::ReshapeOp op) {
  return reshapeTo(b, b.tensorOf(op.getSource()), shapeOf(op), op.getShape());
}

/// A size that becomes static or dynamic is gathered.
Value translate(Translation &b, tensor::CastOp op) {
  Value x = b.tensorOf(op.getSource());
  SmallVector<Size> loops;
  SmallVector<Index> indices;
  expect(isKerfTensor(op.getType()), "Kerf has no such tensors as its result");
  for (auto [dim, size] : llvm::enumerate(shapeOf(op))) {
    indices.push_back({static_cast<int64_t>(dim)});
    Value own = b.valueOf(b.sizeOf(x, indices.back().loop));
    loops.push_back(ShapedType::isDynamic(size) ? Size(own) : size);
    if (ShapedType::isStatic(size) && ShapedType::isDynamic(shapeOf(x)[dim]))
      RequireOp::create(b, b.map(Function::Eq, {own, b.integer(size)}),
                        cat("a tensor.cast says that dimension ", dim, " has the size ", size,
                            ", and it has another"));
  }
  return readAt(b, x, indices, loops);
}

Value translate(Translation &b, tensor::ConcatOp op) {
  return b.concat(llvm::map_to_vector(op.getInputs(), [&](Value x) { return b.tensorOf(x); }),
                  static_cast<int64_t>(op.getDim()));
}

Value translate(Translation &b, tensor::ExtractSliceOp op) {
  Value x = b.tensorOf(op.getSource());
  for (auto [dim, offset, size, stride] :
       llvm::enumerate(op.getMixedOffsets(), op.getMixedSizes(), op.getMixedStrides())) {
    Size first = b.offsetOf(offset), count = b.sizeOf(size);
    x = sliceAlong(b, x, static_cast<int64_t>(dim), first, count, b.sizeOf(stride));
  }
  return b.reshape(x, shapeOf(op));
}

Value translate(Translation &b, tensor::InsertSliceOp op) {
  Value part = b.reshape(b.tensorOf(op.getSource()), op.getStaticSizes());
  auto starts =
      llvm::map_to_vector(op.getMixedOffsets(), [&](auto own) { return b.offsetOf(own); });
  Value whole = b.tensorOf(op.getDest()), isWritten;
  // With strides, each element is repeated up to the next, and the copies keep what was there.
  for (auto [dim, given] : llvm::zip(llvm::seq(rankOf(part)), op.getMixedStrides())) {
    int64_t step = b.offsetOf(given).fixed, count = shapeOf(part)[dim];
    if (step == 1 || count == 0 || count == 1)
      continue;
    expect(step > 1 && count > 1 && step <= shapeOf(whole)[dim] / (count - 1),
           "it has a stride that is dynamic or negative, or along a dynamic dimension");
    int64_t span = (count - 1) * step + 1;
    Value wider = b.withUnit(part, dim + 1);
    Value copies = BroadcastOp::create(b, resized(wider, dim + 1, step), wider, ValueRange());
    part = b.slice(b.reshape(copies, resized(part, dim, count * step).getShape()), dim, 0, span);
    Value own = b.isZero(b.map(Function::Rem, {b.iota(span, dim, rankOf(part)), b.integer(step)}));
    isWritten = isWritten ? b.both(isWritten, own) : own;
  }
  if (isWritten) {
    Value old = whole;
    for (int64_t dim : llvm::seq(rankOf(part)))
      old = sliceAlong(b, old, dim, starts[dim], b.sizeOf(part, dim), 1);
    part = b.select(isWritten, part, old);
  }
  return overwrite(b, whole, part, starts);
}

Value translate(Translation &b, tensor::PadOp op) {
  Value filler = op.getConstantPaddingValue();
  expect(filler != nullptr, "it pads with more than one value");
  filler = b.tensorOf(filler);
  auto fixed = [&](ArrayRef<OpFoldResult> counts) {
    return llvm::map_to_vector(counts, [&](OpFoldResult count) { return b.sizeOf(count).fixed; });
  };
  Value x = b.tensorOf(op.getSource());
  return pad(b, x, filler, fixed(op.getMixedLowPad()), fixed(op.getMixedHighPad()));
}

Value translate(Translation &b, tensor::FromElementsOp op) {
  expect(isKerfTensor(op.getType()), "Kerf has no such tensors as its result");
  auto parts = llvm::map_to_vector(
      op.getElements(), [&](Value element) { return b.reshape(b.tensorOf(element), 1); });
  return b.reshape(b.concat(parts, 0), shapeOf(op));
}

/// Nothing may depend on the elements of an empty tensor.
Value translate(Translation &b, tensor::EmptyOp op) {
  auto sizes = llvm::map_to_vector(llvm::seq(rankOf(op)), [&](int64_t dim) {
    return op.getType().isDynamicDim(dim) ? Size(b.tensorOf(op.getDynamicSize(dim)))
                                          : shapeOf(op)[dim];
  });
  return b.broadcast(b.convert(b.integer(0), elementFor(op.getType())), sizes);
}

Value translate(Translation &b, tensor::DimOp op) {
  std::optional<int64_t> dim = op.getConstantIndex();
  expect(dim.has_value(), "its dimension is no constant");
  return b.valueOf(b.sizeOf(b.tensorOf(op.getSource()), dim.value_or(0)));
}

Value translate(Translation &b, tensor::ExtractOp op) {
  auto indices = llvm::map_to_vector(op.getIndices(), [&](Value index) {
    Size own = b.sizeOf(index);
    return Index{.first = own.fixed, .values = own.value};
  });
  return readAt(b, b.tensorOf(op.getTensor()), indices, {});
}

} // namespace

Values translateTensorOp(Translation &b, Operation *any) {
  return TypeSwitch<Operation *, Values>(any)
      .Case<tensor::CastOp, tensor::CollapseShapeOp, tensor::ConcatOp, tensor::DimOp,
            tensor::EmptyOp, tensor::ExpandShapeOp, tensor::ExtractOp, tensor::ExtractSliceOp,
            tensor::FromElementsOp, tensor::InsertSliceOp, tensor::PadOp, tensor::ReshapeOp>(
          [&](auto op) { return Values{translate(b, op)}; })
      .Default(Values());
}

} // namespace kerf::upstream
