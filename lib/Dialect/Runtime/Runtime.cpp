#include "kerf/Dialect/Runtime/Runtime.h"

#include "format/Bundle.h"
#include "format/Numbers.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "kerf/Dialect/Runtime/RuntimeDialect.cpp.inc"
#include "kerf/Dialect/Runtime/RuntimeEnums.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "kerf/Dialect/Runtime/RuntimeTypes.cpp.inc"

#define GET_OP_CLASSES
#include "kerf/Dialect/Runtime/RuntimeOps.cpp.inc"

namespace kerf::rt {

void RuntimeDialect::initialize() {
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "kerf/Dialect/Runtime/RuntimeOps.cpp.inc"
      >();
}

Type BufferType::parse(AsmParser &parser) {
  int64_t width = 0;
  FloatType element;
  if (parser.parseLess() || parser.parseInteger(width) || parser.parseKeyword("x") ||
      parser.parseType(element))
    return {};
  bool outputs = succeeded(parser.parseOptionalComma());
  if ((outputs && parser.parseKeyword("outputs")) || parser.parseGreater())
    return {};
  return get(parser.getContext(), width, element, outputs);
}

void BufferType::print(AsmPrinter &printer) const {
  printer << "<" << getWidth() << " x " << getElementType() << (getOutputs() ? ", outputs>" : ">");
}

LogicalResult PackOp::verify() {
  if (getFirstRows().size() != getWeights().size() || getTransposed().size() != getWeights().size())
    return emitOpError("expects a first row and a transposed flag for each weight");
  return success();
}

LogicalResult ViewOp::verify() {
  auto column = static_cast<int64_t>(getColumn());
  if (column < 0 || column + getType().getWidth() > getInput().getType().getWidth())
    return emitOpError("reaches outside its input");
  return success();
}

bool isPerToken(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() > 0 && tensor.isDynamicDim(0) &&
         tensor.getNumDynamicDims() == 1;
}

bool hasLanguageModelSignature(func::FuncOp function) {
  FunctionType type = function.getFunctionType();
  auto isIds = [](Type ids) {
    return isPerToken(ids) && cast<ShapedType>(ids).getRank() == 1 &&
           cast<ShapedType>(ids).getElementType().isSignlessInteger();
  };
  return (llvm::is_contained({1U, 2U}, type.getNumInputs()) &&
          llvm::all_of(type.getInputs(), isIds) && type.getNumResults() == 1 &&
          isPerToken(type.getResult(0)) && cast<ShapedType>(type.getResult(0)).getRank() == 2 &&
          isa<FloatType>(cast<ShapedType>(type.getResult(0)).getElementType()) &&
          function.getBody().hasOneBlock());
}

bool isLowered(func::FuncOp function) {
  return function.getBody().hasOneBlock() && function.getNumArguments() == 0 &&
         function.getNumResults() == 1 && isa<BufferType>(function.getResultTypes()[0]);
}

bool hasOneReader(Value value) {
  return llvm::count_if(value.getUsers(), [](Operation *op) { return !isa<ProbeOp>(op); }) == 1;
}

void eraseDeadOps(func::FuncOp function) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isOpTriviallyDead(&op))
      op.erase();
}

int64_t getRowBytes(BufferType type) {
  return roundUp(type.getWidth() * type.getElementBytes(), kRowAlignment);
}

std::pair<Value, int64_t> getUnderlyingBuffer(Value value) {
  int64_t column = 0;
  for (; auto view = value.getDefiningOp<ViewOp>(); value = view.getInput())
    column += static_cast<int64_t>(view.getColumn());
  return {value, column};
}

} // namespace kerf::rt
