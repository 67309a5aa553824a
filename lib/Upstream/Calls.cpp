// Collectives as calls on flat buffers of f32. Upstream cannot bufferise a declaration that returns
// a tensor, and its mpi and shard dialects lack uneven counts.
#include "Primitives.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

Value allocate(TensorBuilder &b, ArrayRef<Size> sizes, Type element) {
  SmallVector<Value> dynamic;
  for (Size size : sizes)
    if (size.value)
      dynamic.push_back(elementIn(b, size.value, b.getIndexType()));
  auto shape = llvm::map_to_vector(sizes, [](Size size) { return size.fixed; });
  return memref::AllocOp::create(b, MemRefType::get(shape, element), dynamic);
}

Value bufferWith(TensorBuilder &b, Value x) {
  Value buffer = allocate(b, b.sizesOf(x), getElementTypeOrSelf(x));
  bufferization::MaterializeInDestinationOp::create(b, Type(), x, buffer, /*restrict=*/false,
                                                    /*writable=*/true);
  return buffer;
}

/// Its elements in one dynamic dimension.
Value flattened(TensorBuilder &b, Value buffer) {
  int64_t size = ShapedType::isStaticShape(shapeOf(buffer)) ? llvm::product_of(shapeOf(buffer))
                                                            : ShapedType::kDynamic;
  if (rankOf(buffer) > 1)
    buffer = memref::CollapseShapeOp::create(
        b, MemRefType::get(size, getElementTypeOrSelf(buffer)), buffer,
        ArrayRef<ReassociationIndices>(llvm::to_vector<2>(llvm::seq(rankOf(buffer)))));
  return b.createOrFold<memref::CastOp>(
      MemRefType::get(ShapedType::kDynamic, getElementTypeOrSelf(buffer)), buffer);
}

void call(TensorBuilder &b, Operation *op, ValueRange buffers) {
  auto function = op->getParentOfType<func::FuncOp>();
  SmallVector<Value> arguments;
  for (std::optional<int64_t> number : {getRank(function), getRankCount(function)})
    arguments.push_back(arith::ConstantIntOp::create(b, number.value_or(0), 32));
  for (Value buffer : buffers)
    arguments.push_back(flattened(b, buffer));
  auto name = b.getStringAttr("kerf_" + op->getName().stripDialect());
  if (!SymbolTable::lookupNearestSymbolFrom(function, name)) {
    OpBuilder before(function);
    auto declared = func::FuncOp::create(before, b.getUnknownLoc(), name,
                                         b.getFunctionType(ValueRange(arguments).getTypes(), {}));
    declared.setPrivate();
    declared->setAttr("llvm.emit_c_interface", b.getUnitAttr());
  }
  func::CallOp::create(b, name, TypeRange(), arguments);
}

Value tensorIn(TensorBuilder &b, Value buffer) {
  return bufferization::ToTensorOp::create(b, memref::getTensorTypeFromMemRefType(buffer.getType()),
                                           buffer, /*restrict=*/true, /*writable=*/true);
}

/// With the op's dimension first, each rank's part is one run of elements.
template <typename Op>
Value exchangeParts(TensorBuilder &b, Op op, Value x) {
  if (op.getCounts().empty())
    return nullptr;
  auto order = llvm::to_vector(llvm::seq(rankOf(x)));
  std::rotate(order.begin(), order.begin() + op.getDim(), order.begin() + op.getDim() + 1);
  x = b.transpose(x, order);
  SmallVector<Size> sizes = b.sizesOf(x);
  sizes[0] = shapeOf(op)[op.getDim()];
  Value counts = arith::ConstantOp::create(b, b.getI64TensorAttr(op.getCounts()));
  for (Size size : llvm::drop_begin(sizes))
    counts = b.mul(counts, b.valueOf(size));
  Value in = bufferWith(b, x), out = allocate(b, sizes, b.getF32Type());
  call(b, op, {in, out, bufferWith(b, counts)});
  return b.transpose(tensorIn(b, out), invertPermutationVector(order));
}

} // namespace

Value lowerCollective(TensorBuilder &b, Operation *op) {
  auto function = op->getParentOfType<func::FuncOp>();
  if (!isa<AllReduceOp, AllGatherOp, ReduceScatterOp>(op) || !function || !getRank(function) ||
      cast<CollectiveOpInterface>(op).getAxis() != "tp" ||
      getRankCount(function) != getMesh(function).value_or(Mesh())[MeshAxis::Tp])
    return nullptr;
  Value x = b.convert(op->getOperand(0), b.getF32Type()), result;
  if (auto gather = dyn_cast<AllGatherOp>(op)) {
    result = exchangeParts(b, gather, x);
  } else if (auto scatter = dyn_cast<ReduceScatterOp>(op)) {
    result = exchangeParts(b, scatter, x);
  } else {
    Value buffer = bufferWith(b, rankOf(x) == 0 ? b.withUnit(x, 0) : x);
    call(b, op, buffer);
    result = b.reshape(tensorIn(b, buffer), shapeOf(x));
  }
  return result ? b.convert(result, getElementTypeOrSelf(op->getResult(0))) : nullptr;
}

} // namespace kerf::upstream
