#include "ChosenExperts.h"

#include "kerf/Analysis/PerExpert.h"

using namespace mlir;

namespace kerf {
namespace {

/// Whether `operand`, which is repeated to the shape of `result`, differs from expert to expert.
bool variesByExpert(Value operand, Value result) {
  size_t fromEnd = shapeOf(result).size() - kExpertDim;
  return shapeOf(operand).size() >= fromEnd && shapeOf(operand).take_back(fromEnd).front() != 1;
}

/// Picks the chosen experts' parts of other operands, such as their biases.
class ExpertPicker {
public:
  ExpertPicker(Value gates, int64_t slots, DenseMap<Value, TokenShare> &shares)
      : gates(gates), slots(slots), shares(shares) {}

  void pick(OpOperand &operand) {
    ImplicitLocOpBuilder builder(operand.getOwner()->getLoc(), operand.getOwner());
    SmallVector<int64_t> shape(shapeOf(operand.getOwner()->getResult(0)).size(), 1);
    shape[0] = ShapedType::kDynamic;
    shape[kExpertDim] = slots;
    Value indices = shared(
        ReshapeOp::create(builder, RankedTensorType::get(shape, builder.getI64Type()), chosen()));
    operand.set(shared(TakeAlongOp::create(builder, operand.get(), indices, kExpertDim)));
  }

private:
  Value shared(Value value) {
    TokenShare share = shares.lookup(gates);
    shares[value] = share;
    return value;
  }

  /// In the order of their slots, which is that of their numbers.
  Value chosen() {
    if (numbers)
      return numbers;
    ImplicitLocOpBuilder builder(gates.getLoc(), gates.getContext());
    builder.setInsertionPointAfterValue(gates);
    Value zero = ConstantOp::create(
        builder, DenseElementsAttr::get(RankedTensorType::get({}, builder.getF32Type()), 0.0F));
    Value isChosen =
        shared(MapOp::create(builder, gates.getType(), Function::Ne, ValueRange{gates, zero}));
    return numbers = shared(TopKOp::create(
               builder, resized(gates, kExpertDim, slots).clone(builder.getI64Type()), isChosen));
  }

  Value gates, numbers;
  int64_t slots;
  DenseMap<Value, TokenShare> &shares;
};

} // namespace

DenseSet<Value> keepChosenExperts(func::FuncOp function, DenseMap<Value, TokenShare> &shares) {
  DenseSet<Value> seen, changed;
  for (DispatchOp dispatch : function.getOps<DispatchOp>()) {
    Value gates = dispatch.getGates();
    int64_t slots = getMostChosen(gates);
    if (!seen.insert(gates).second || shapeOf(gates).size() != 2 ||
        slots == shapeOf(gates).back() || slots == 0)
      continue;
    llvm::SetVector<Value> values = findPerExpert(gates);
    ExpertPicker picker(gates, slots, shares);
    for (Value value : values) {
      if (isa<AddOp, MulOp, MapOp>(value.getDefiningOp()))
        for (OpOperand &operand : value.getDefiningOp()->getOpOperands())
          if (!values.contains(operand.get()) && variesByExpert(operand.get(), value))
            picker.pick(operand);
      value.setType(resized(value, kExpertDim, slots));
      changed.insert(value);
    }
  }
  return changed;
}

} // namespace kerf
