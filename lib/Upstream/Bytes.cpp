// Kerf has no integers of 8 bits. torch-mlir stores a mask in them, TOSA gathers no i1 but through
// them, and some weights are such constants. Where no arithmetic could wrap round, i32 does as
// well.
#include "Translation.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

bool isOfBytes(Type type) { return getElementTypeOrSelf(type).isInteger(8); }

bool readsAsUnsigned(Operation *op) {
  auto compare = dyn_cast<arith::CmpIOp>(op);
  return compare
             ? stringifyEnum(compare.getPredicate()).starts_with("u")
             : isa<arith::ExtUIOp, arith::UIToFPOp>(op) && isOfBytes(op->getOperand(0).getType());
}

/// torch-mlir writes them without a sign in TOSA, which then reads them with one.
bool isNamedUnsigned(Attribute value) {
  auto resource = dyn_cast<DenseResourceElementsAttr>(value);
  return resource && resource.getRawHandle().getKey().contains("uint8");
}

bool canWiden(Operation *op) {
  constexpr StringRef kNames =
      "broadcast broadcast_in_dim cmpi collapse_shape compare concat "
      "concatenate dim dynamic_broadcast_in_dim dynamic_slice empty "
      "expand_shape extract extract_slice fill gather generic maxsi minsi reshape "
      "reverse select sitofp slice transpose uitofp yield";
  StringRef name = op->getName().stripDialect();
  if (!llvm::is_contained({"arith", "linalg", "stablehlo", "tensor"}, dialectOf(op)))
    return op->getName().getStringRef() == "tosa.scatter";
  if (name == "convert" || name == "extsi" || name == "extui") {
    if (op->getNumOperands() != 1 || op->getNumResults() != 1)
      return false;
    Type to = getElementTypeOrSelf(op->getResult(0));
    return getElementTypeOrSelf(op->getOperand(0)).isInteger(1) ||
           !(to.isInteger(8) || to.isInteger(16));
  }
  if (name == "constant")
    return op->getNumResults() == 1 && constantIn(op->getResult(0));
  return llvm::is_contained(llvm::split(kNames, ' '), name);
}

} // namespace

void widenBytes(func::FuncOp function) {
  SmallVector<Operation *> users;
  function.getBody().walk([&](Operation *op) {
    bool isUnread = op->use_empty() && op->getNumResults() > 0;
    if (llvm::any_of(op->getOperandTypes(), isOfBytes) ||
        (llvm::any_of(op->getResultTypes(), isOfBytes) && !isUnread))
      users.push_back(op);
  });
  if (users.empty() || llvm::any_of(function.getArgumentTypes(), isOfBytes) ||
      !llvm::all_of(users, canWiden))
    return;
  auto wide = IntegerType::get(function.getContext(), 32);
  bool mayBeUnsigned = llvm::any_of(users, readsAsUnsigned);
  DenseMap<Operation *, Attribute> values;
  for (Operation *op : users) {
    if (op->getName().stripDialect() != "constant")
      continue;
    DenseElementsAttr given = findDense(constantIn(op->getResult(0)));
    Type type = op->getResult(0).getType();
    if (!given ||
        (isa<ShapedType>(type) ? type : RankedTensorType::get({}, type)) != given.getType())
      return;
    bool isUnsigned = given.getElementType().isUnsignedInteger();
    if (!isUnsigned && (mayBeUnsigned || isNamedUnsigned(constantIn(op->getResult(0)))) &&
        llvm::any_of(given.getValues<APInt>(), std::mem_fn(&APInt::isNegative)))
      return;
    given =
        given.mapValues(wide, [&](const APInt &x) { return isUnsigned ? x.zext(32) : x.sext(32); });
    values[op] =
        isa<ShapedType>(op->getResult(0).getType()) ? given : given.getSplatValue<Attribute>();
  }
  auto widen = [&](ValueRange all) {
    for (Value value : all)
      if (auto shaped = dyn_cast<ShapedType>(value.getType()); isOfBytes(value.getType()))
        value.setType(shaped ? Type(shaped.clone(wide)) : wide);
  };
  function.getBody().walk([&](Block *block) { widen(block->getArguments()); });
  for (Operation *op : users) {
    widen(op->getResults());
    if (Attribute value = values.lookup(op))
      op->setAttr("value", value);
  }
  for (Operation *op : users) {
    if (isa<arith::ExtSIOp, arith::ExtUIOp>(op) &&
        op->getOperand(0).getType() == op->getResult(0).getType()) {
      op->replaceAllUsesWith(op->getOperands());
      op->erase();
    }
  }
}

} // namespace kerf::upstream
