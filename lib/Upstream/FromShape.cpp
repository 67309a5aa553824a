// The shape dialect, as torch-mlir writes it beside StableHLO. Each shape becomes a list of sizes.
#include "Translation.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Shape/IR/Shape.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

using Sizes = std::optional<SmallVector<Value>>;

Sizes sizesIn(Value shape) {
  auto list = shape.getDefiningOp<tensor::FromElementsOp>();
  return list ? Sizes(list.getElements()) : std::nullopt;
}

Value commonSize(ImplicitLocOpBuilder &b, Value first, Value second) {
  if (matchPattern(second, m_Constant()))
    std::swap(first, second);
  if (matchPattern(first, m_Constant()))
    return matchPattern(first, m_One()) ? second : first;
  Value isOne = arith::CmpIOp::create(b, arith::CmpIPredicate::eq, first,
                                      arith::ConstantIndexOp::create(b, 1));
  return arith::SelectOp::create(b, isOne, second, first);
}

Sizes broadcast(ImplicitLocOpBuilder &b, shape::BroadcastOp op) {
  SmallVector<Value> reversed;
  for (Value shape : op.getShapes()) {
    Sizes sizes = sizesIn(shape);
    if (!sizes)
      return std::nullopt;
    reversed.resize(std::max(reversed.size(), sizes->size()));
    for (auto [common, own] : llvm::zip(reversed, llvm::reverse(*sizes)))
      common = common ? commonSize(b, common, own) : own;
  }
  return llvm::to_vector(llvm::reverse(reversed));
}

/// Null if it stays.
Value spellOut(Operation *op) {
  ImplicitLocOpBuilder b(op->getLoc(), op);
  auto number = [&](int64_t size) -> Value { return arith::ConstantIndexOp::create(b, size); };
  Sizes sizes;
  if (auto count = dyn_cast<shape::NumElementsOp>(op); count && count.getType().isIndex()) {
    sizes = sizesIn(count.getShape());
    Value product = sizes ? number(1) : nullptr;
    for (Value size : sizes.value_or(SmallVector<Value>()))
      product = b.createOrFold<arith::MulIOp>(product, size);
    return product;
  }
  if (auto given = dyn_cast<shape::ConstShapeOp>(op))
    sizes = llvm::map_to_vector(given.getShape().getValues<int64_t>(), number);
  if (auto both = dyn_cast<shape::BroadcastOp>(op))
    sizes = broadcast(b, both);
  if (auto own = dyn_cast<shape::ShapeOfOp>(op);
      own && isa<RankedTensorType>(own.getArg().getType()))
    sizes = llvm::map_to_vector(llvm::seq(rankOf(own.getArg())), [&](int64_t dim) -> Value {
      int64_t size = shapeOf(own.getArg())[dim];
      return ShapedType::isStatic(size) ? number(size)
                                        : tensor::DimOp::create(b, own.getArg(), dim);
    });
  auto type = sizes ? RankedTensorType::get(std::ssize(*sizes), b.getIndexType()) : nullptr;
  return sizes && op->getResult(0).getType() == type
             ? tensor::FromElementsOp::create(b, type, *sizes)
             : Value();
}

} // namespace

void spellOutShapes(func::FuncOp function) {
  IRRewriter rewriter(function.getContext());
  function.walk([&](shape::AssumingOp op) {
    if (!op.getWitness().getDefiningOp<shape::CstrBroadcastableOp>())
      return;
    Operation *yield = op.getBody()->getTerminator();
    rewriter.inlineBlockBefore(op.getBody(), op);
    rewriter.replaceOp(op, yield->getOperands());
    rewriter.eraseOp(yield);
  });
  function.walk([&](Operation *op) {
    if (isa<shape::CstrBroadcastableOp>(op) && op->use_empty())
      op->erase();
    else if (Value list = dialectOf(op) == "shape" ? spellOut(op) : nullptr)
      rewriter.replaceOp(op, list);
  });
}

} // namespace kerf::upstream
