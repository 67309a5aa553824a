#include "Complex.h"

#include "mlir/IR/TypeUtilities.h"

#include <complex>

using namespace mlir;

namespace kerf::upstream {

bool hasComplexFloats(Type type) {
  auto number =
      isa<RankedTensorType>(type) ? dyn_cast<ComplexType>(getElementTypeOrSelf(type)) : nullptr;
  return number && number.getElementType().isF32();
}

DenseElementsAttr complexPart(DenseElementsAttr values, int part) {
  SmallVector<float> numbers;
  for (std::complex<float> number : values.getValues<std::complex<float>>()) {
    numbers.push_back(part == 0 ? number.real() : number.imag());
    if (values.isSplat())
      break;
  }
  return DenseElementsAttr::get(values.getType().clone(Float32Type::get(values.getContext())),
                                ArrayRef(numbers));
}

Operation *copyForPart(OpBuilder &builder, Operation *op, int part,
                       const DenseMap<Value, ComplexParts> &parts) {
  Operation *copy = builder.clone(*op);
  for (OpOperand &operand : copy->getOpOperands())
    if (hasComplexFloats(operand.get().getType()))
      operand.set(parts.at(operand.get())[part]);
  Value result = copy->getResult(0);
  if (hasComplexFloats(result.getType()))
    result.setType(cast<ShapedType>(result.getType()).clone(builder.getF32Type()));
  return copy;
}

void eraseUnused(ArrayRef<Operation *> ops) {
  for (Operation *op : llvm::reverse(ops))
    if (op->use_empty())
      op->erase();
}

} // namespace kerf::upstream
