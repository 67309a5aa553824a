// Constants of the other dialects. One number becomes a kerf.constant. More stay an arith.constant,
// which only a bundle needs as a weight.
#include "Complex.h"
#include "Translation.h"

#include "kerf/Upstream/Upstream.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/DialectResourceBlobManager.h"

using namespace mlir;

namespace kerf {
namespace upstream {
namespace {

DenseElementsAttr denseOf(Attribute value) {
  if (auto typed = dyn_cast<TypedAttr>(value); isa<FloatAttr, IntegerAttr>(value))
    return DenseElementsAttr::get(RankedTensorType::get({}, typed.getType()), value);
  auto resource = dyn_cast<DenseResourceElementsAttr>(value);
  if (!resource) {
    expect(isa<DenseIntOrFPElementsAttr>(value), "its value is not dense");
    return cast<DenseElementsAttr>(value);
  }
  AsmResourceBlob *blob = resource.getRawHandle().getBlob();
  ShapedType type = resource.getType();
  expect(blob != nullptr, "the file lacks its values");
  expectFit(type.getElementType().isIntOrFloat() || hasComplexFloats(type));
  int64_t bits = hasComplexFloats(type) ? 64 : type.getElementTypeBitWidth();
  expectFit(std::ssize(blob->getData()) == type.getNumElements() * llvm::divideCeilSigned(bits, 8));
  if (!type.getElementType().isInteger(1))
    return DenseElementsAttr::getFromRawBuffer(type, blob->getData());
  return DenseElementsAttr::get(
      type, llvm::map_to_vector(blob->getData(), [](char byte) { return byte != 0; }));
}

/// Of floats.
DenseElementsAttr roundedTo(DenseElementsAttr values, Type element) {
  if (values.getElementType() == element)
    return values;
  return values.mapValues(element, [&](APFloat number) {
    bool isInexact = false;
    number.convert(cast<FloatType>(element).getFloatSemantics(), APFloat::rmNearestTiesToEven,
                   &isInexact);
    return number.bitcastToAPInt();
  });
}

int64_t valueOf(const APInt &number) {
  return number.getBitWidth() == 1 ? number.getBoolValue() : number.getSExtValue();
}

/// A weight's values are f32.
DenseElementsAttr asFloats(DenseElementsAttr values) {
  Type floats = Float32Type::get(values.getContext());
  if (isa<FloatType>(values.getElementType()))
    return roundedTo(values, floats);
  for (const APInt &number : values.getValues<APInt>())
    expect(llvm::isInt<25>(valueOf(number)), "a bundle holds no integers of more than 24 bits in "
                                             "a constant; pass it as an argument");
  return values.mapValues(floats, [](const APInt &number) {
    return APFloat(static_cast<float>(valueOf(number))).bitcastToAPInt();
  });
}

} // namespace

DenseElementsAttr findDense(Attribute value) {
  try {
    return denseOf(value);
  } catch (const Error &) {
    return nullptr;
  }
}

Attribute constantIn(Value value) {
  Operation *op = value.getDefiningOp();
  return op && llvm::is_contained({"arith.constant", "stablehlo.constant", "chlo.constant"},
                                  op->getName().getStringRef())
             ? op->getAttr("value")
             : nullptr;
}

Value Translation::constant(Attribute value, Type element) {
  DenseElementsAttr values = denseOf(value);
  expectFit(isa<RankedTensorType>(values.getType()) &&
            (isa<FloatType>(element) ? isa<FloatType>(values.getElementType())
                                     : elementFor(values.getType()) == element));
  if (isa<FloatType>(element))
    values = roundedTo(values, element);
  else if (values.getElementType().isIndex())
    values = values.mapValues(element, [](const APInt &number) { return number; });
  if (!values.isSplat())
    return arith::ConstantOp::create(*this, values);
  Value number = isa<FloatType>(element) ? real(values.getSplatValue<APFloat>().convertToDouble())
                 : element.isInteger(1)  ? truth(values.getSplatValue<bool>())
                                         : integer(values.getSplatValue<APInt>().getSExtValue());
  return broadcast(convert(number, element), llvm::to_vector_of<Size>(values.getType().getShape()));
}

void narrowDoubles(func::FuncOp function) {
  auto isDouble = [](Type type) { return getElementTypeOrSelf(type).isF64(); };
  SmallVector<Operation *> users;
  function.getBody().walk([&](Operation *op) {
    if (llvm::any_of(op->getOperandTypes(), isDouble) ||
        llvm::any_of(op->getResultTypes(), isDouble))
      users.push_back(op);
  });
  auto canNarrow = [](Operation *op) {
    StringRef name = op->getName().getStringRef();
    Attribute value = op->getNumResults() == 1 ? constantIn(op->getResult(0)) : nullptr;
    return llvm::is_contained({"arith", "chlo", "linalg", "math", "scf", "stablehlo", "tensor"},
                              name.split('.').first) &&
           !name.contains("bitcast") && !name.contains("custom_call") &&
           (!value || isa<FloatAttr, DenseFPElementsAttr>(value));
  };
  if (llvm::any_of(function.getArgumentTypes(), isDouble) || !llvm::all_of(users, canNarrow))
    return;
  Type floats = Float32Type::get(function.getContext());
  auto narrow = [&](ValueRange values) {
    for (Value value : values)
      if (auto shaped = dyn_cast<ShapedType>(value.getType()); isDouble(value.getType()))
        value.setType(shaped ? shaped.clone(floats) : floats);
  };
  function.getBody().walk([&](Block *block) { narrow(block->getArguments()); });
  Operation *first = nullptr;
  for (Operation *op : users) {
    narrow(op->getResults());
    Attribute value = op->getNumResults() == 1 ? constantIn(op->getResult(0)) : nullptr;
    if (auto number = dyn_cast_if_present<FloatAttr>(value))
      op->setAttr("value", FloatAttr::get(floats, number.getValueAsDouble()));
    else if (value)
      op->setAttr("value", roundedTo(cast<DenseElementsAttr>(value), floats));
    // Constants, conversions and comparisons lose nothing that f32 would have kept.
    if (!first && op->getNumOperands() > 1 &&
        llvm::is_contained(op->getResultTypes(), op->getOperand(1).getType()) &&
        op->getNumRegions() == 0)
      first = op;
  }
  if (first)
    emitWarning(first->getLoc(), "Kerf computes this and the function's other f64 values in f32");
  for (Operation *op : users) {
    if (isa<arith::ExtFOp, arith::TruncFOp>(op) &&
        op->getOperand(0).getType() == op->getResult(0).getType()) {
      op->replaceAllUsesWith(op->getOperands());
      op->erase();
    }
  }
}

void unstackConstants(func::FuncOp function) {
  for (auto slice : llvm::to_vector(function.getOps<SliceOp>()))
    if (slice.getDim() == 0 && shapeOf(slice)[0] == 1)
      narrowConstant(slice);
}

} // namespace upstream

void narrowConstant(SliceOp slice) {
  auto constant = slice.getInput().getDefiningOp<arith::ConstantOp>();
  auto whole = constant ? dyn_cast<DenseElementsAttr>(constant.getValue()) : nullptr;
  if (!whole || whole.getElementType().isInteger(1))
    return;
  ArrayRef<int64_t> shape = whole.getType().getShape();
  int64_t bytes = llvm::product_of(shape.drop_front(slice.getDim() + 1)) *
                  whole.getType().getElementTypeBitWidth() / 8;
  std::vector<char> kept;
  for (int64_t outer :
       llvm::seq(whole.isSplat() ? 0 : llvm::product_of(shape.take_front(slice.getDim()))))
    for (Range range : slice.getRanges().getRanges())
      llvm::append_range(
          kept, whole.getRawData().slice((outer * shape[slice.getDim()] + range.begin) * bytes,
                                         range.size() * bytes));
  OpBuilder builder(slice);
  slice.replaceAllUsesWith(
      arith::ConstantOp::create(builder, constant.getLoc(),
                                whole.isSplat()
                                    ? whole.resizeSplat(slice.getType())
                                    : DenseElementsAttr::getFromRawBuffer(slice.getType(), kept))
          .getResult());
  slice.erase();
  if (constant->use_empty())
    constant.erase();
}

LogicalResult embedConstants(ModuleOp module, bool integersToo) {
  int64_t count = 0;
  for (auto function : module.getOps<func::FuncOp>()) {
    for (auto op : llvm::make_early_inc_range(function.getOps<arith::ConstantOp>())) {
      if (!isKerfTensor(op.getType()) || !(integersToo || hasFloats(op)))
        continue;
      auto type = cast<RankedTensorType>(op.getType());
      TensorBuilder b(op);
      try {
        DenseElementsAttr values = upstream::asFloats(upstream::denseOf(op.getValue()));
        auto weight =
            WeightOp::create(b, isa<FloatType>(type.getElementType()) ? type : values.getType(),
                             cat("constant.", count++));
        weight.setValuesAttr(values);
        op.replaceAllUsesWith(b.convert(weight, type.getElementType()));
      } catch (const Error &error) {
        return op.emitOpError("cannot be compiled: ") << error.what();
      }
      op.erase();
    }
  }
  return success();
}

} // namespace kerf
