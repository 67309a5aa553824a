#include "ChosenExperts.h"

#include "kerf/Dialect/Runtime/Runtime.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

constexpr uint64_t kExpertDim = 1, kFeatureDim = 2;

/// No more of a token's gates than this are not 0.
int64_t mostChosen(Value gates) {
  int64_t experts = shapeOf(gates).back();
  while (auto slice = gates.getDefiningOp<SliceOp>())
    gates = slice.getInput();
  auto route = gates.getDefiningOp<RouteOp>();
  return route ? std::min(experts, static_cast<int64_t>(route.getTopK())) : experts;
}

/// No collective is one of these: each rank decides for itself, and they must agree on its size.
bool treatsExpertsAlike(Operation *any) {
  return TypeSwitch<Operation *, bool>(any)
      .Case<ActivationOp, ScaleOp, AddOp, MulOp, RmsNormOp, LayerNormOp>([](auto) { return true; })
      .Case<SliceOp, SplitOp, ConcatOp>([](auto op) { return op.getDim() == kFeatureDim; })
      .Default(false);
}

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
      if (!treatsExpertsAlike(user))
        return {};
      values.insert_range(user->getResults());
    }
  }
  auto isPerExpert = [&](Value operand) {
    return values.contains(operand) || shapeOf(operand).size() <= 1;
  };
  for (Value value : values)
    if (!value.getDefiningOp<DispatchOp>() &&
        !llvm::all_of(value.getDefiningOp()->getOperands(), isPerExpert))
      return {};
  return values;
}

DenseSet<Value> keepChosenExperts(func::FuncOp function) {
  DenseSet<Value> seen, changed;
  for (DispatchOp dispatch : function.getOps<DispatchOp>()) {
    Value gates = dispatch.getGates();
    int64_t slots = mostChosen(gates);
    if (!seen.insert(gates).second || shapeOf(gates).size() != 2 || slots == shapeOf(gates).back())
      continue;
    for (Value value : findPerExpert(gates)) {
      value.setType(resized(value, kExpertDim, slots));
      changed.insert(value);
    }
  }
  return changed;
}

} // namespace kerf
