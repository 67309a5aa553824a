#include "ChosenExperts.h"

#include "kerf/Dialect/Runtime/Runtime.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

constexpr uint64_t kExpertDim = 1, kFeatureDim = 2;

/// No collective is one of these: each rank decides for itself, and they must agree on its size.
bool treatsExpertsAlike(Operation *any) {
  return TypeSwitch<Operation *, bool>(any)
      .Case<ActivationOp, ScaleOp, AddOp, MulOp, RmsNormOp, LayerNormOp>([](auto) { return true; })
      .Case([](MapOp op) { return op.getType().getRank() > static_cast<int64_t>(kFeatureDim); })
      .Case([](ReshapeOp op) {
        return op.getType().getRank() > static_cast<int64_t>(kFeatureDim) &&
               shapeOf(op)[kExpertDim] == shapeOf(op.getInput())[kExpertDim];
      })
      .Case<SliceOp, SplitOp, ConcatOp, ReduceOp>(
          [](auto op) { return op.getDim() >= kFeatureDim; })
      .Default(false);
}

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

llvm::SetVector<Value> findPerExpert(Value gates) {
  llvm::SetVector<Value> values;
  for (Operation *user : gates.getUsers())
    if (auto dispatch = dyn_cast<DispatchOp>(user); dispatch && dispatch.getGates() == gates)
      values.insert(dispatch);
  for (size_t next = 0; next != values.size(); ++next) {
    for (Operation *user : values[next].getUsers()) {
      auto combine = dyn_cast<CombineOp>(user);
      if (isa<rt::ProbeOp>(user) || (combine && combine.getGates() == gates))
        continue;
      if (!treatsExpertsAlike(user) ||
          (!isa<ReshapeOp>(user) &&
           shapeOf(user->getResult(0)).size() != shapeOf(values[next]).size()))
        return {};
      values.insert_range(user->getResults());
    }
  }
  auto isPerExpert = [&](Value operand) { return values.contains(operand); };
  for (Value value : values)
    if (auto concat = value.getDefiningOp<ConcatOp>();
        concat && !llvm::all_of(concat.getParts(), isPerExpert))
      return {};
  return values;
}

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
