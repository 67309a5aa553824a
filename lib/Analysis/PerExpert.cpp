#include "kerf/Analysis/PerExpert.h"

#include "kerf/Dialect/Runtime/Runtime.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

constexpr uint64_t kFeatureDim = kExpertDim + 1;

/// Each rank decides for itself, and they must agree on the size of a collective. They do on a
/// gather along tp, since all of them have the same ops around it and the same gates.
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
      .Case([](AllGatherOp op) { return op.getAxis() == "tp" && op.getDim() >= kFeatureDim; })
      .Case([](AwaitOp) { return true; })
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

Mixture::Mixture(Value gates) : gates(gates), values(findPerExpert(gates)) {
  for (Value value : values)
    ops.insert(value.getDefiningOp());
  for (Value value : values)
    ops.insert_range(llvm::make_filter_range(value.getUsers(), llvm::IsaPred<CombineOp>));
}

bool Mixture::canMove() const {
  auto canTravel = [&](Value operand) {
    return values.contains(operand) || !isPerToken(operand.getType()) || hasFloats(operand);
  };
  return !ops.empty() && shapeOf(gates).size() == 2 && llvm::all_of(ops, [&](Operation *op) {
    return llvm::all_of(op->getOperands(), canTravel);
  });
}

SmallVector<Mixture, 0> findMixtures(func::FuncOp function) {
  llvm::SetVector<Value> gates;
  for (DispatchOp dispatch : function.getOps<DispatchOp>())
    gates.insert(dispatch.getGates());
  return SmallVector<Mixture, 0>(gates.begin(), gates.end());
}

} // namespace kerf
