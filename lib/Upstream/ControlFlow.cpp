// Runs a loop or a branch at compile time, as far as its counters go. A scan over the layers then
// leaves each layer's ops, which read their own slices of the stacked weights.
#include "ControlFlow.h"
#include "Translation.h"

#include "kerf/Analysis/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

bool isNamed(Operation *op, ArrayRef<StringRef> names) {
  return llvm::is_contained(names, op->getName().getStringRef());
}

bool isWhile(Operation *op) { return isNamed(op, {"scf.while", "stablehlo.while"}); }

class Unroller {
public:
  Unroller(Operation *op, function_ref<void(Operation *)> translate)
      : op(op), b(op), translate(translate) {}

  SmallVector<Value> run() {
    if (auto loop = dyn_cast<scf::ForOp>(op))
      return runFor(loop);
    return isWhile(op) ? runWhile() : runBranch();
  }

private:
  /// Returns the operands of the copy of its terminator.
  SmallVector<Value> copy(Region &region, ValueRange arguments) {
    expectFit(region.hasOneBlock() && !region.front().empty() &&
              region.front().back().getNumResults() == 0 &&
              region.front().back().getNumRegions() == 0 &&
              llvm::equal(region.getArgumentTypes(), arguments.getTypes()));
    IRMapping values;
    values.map(region.getArguments(), arguments);
    auto copies =
        llvm::map_to_vector(region.front(), [&](Operation &own) { return b.clone(own, values); });
    llvm::for_each(copies, translate);
    SmallVector<Value> results(copies.back()->getOperands());
    copies.back()->erase();
    return results;
  }

  int64_t decide(Value value) {
    std::optional<int64_t> number = integerOf(Translation(op).tensorOf(value));
    expect(number.has_value(), "what it runs does not follow from integer constants");
    return number.value_or(0);
  }

  /// A counter becomes a constant, so that it does not drag along the sums of all earlier trips.
  void settle(Value &value) {
    Type type = value.getType();
    if (!getElementTypeOrSelf(type).isIntOrIndex() ||
        (isa<ShapedType>(type) && !isKerfTensor(type)))
      return;
    std::optional<int64_t> number = integerOf(Translation(op).tensorOf(value));
    if (number && isKerfTensor(type))
      value = b.convert(b.integer(*number), getElementTypeOrSelf(type));
    else if (number)
      value = arith::ConstantOp::create(b, b.getIntegerAttr(type, *number));
  }

  SmallVector<Value> runWhile() {
    expectFit(op->getNumRegions() == 2);
    SmallVector<Value> carried(op->getOperands());
    while (true) {
      llvm::for_each(carried, [&](Value &own) { settle(own); });
      SmallVector<Value> test = copy(op->getRegion(0), carried);
      expectFit(!test.empty());
      if (isa<scf::WhileOp>(op))
        carried.assign(test.begin() + 1, test.end());
      if (decide(test[0]) == 0)
        return carried;
      carried = copy(op->getRegion(1), carried);
    }
  }

  SmallVector<Value> runFor(scf::ForOp loop) {
    int64_t first = decide(loop.getLowerBound()), end = decide(loop.getUpperBound()),
            step = decide(loop.getStep());
    expectFit(step > 0 && (!loop.getUnsignedCmp() || std::min(first, end) >= 0));
    SmallVector<Value> carried(loop.getInitArgs());
    for (int64_t index = first; index < end; index += step) {
      llvm::for_each(carried, [&](Value &own) { settle(own); });
      carried.insert(carried.begin(), arith::ConstantOp::create(
                                          b, b.getIntegerAttr(loop.getStep().getType(), index)));
      carried = copy(loop.getRegion(), carried);
    }
    return carried;
  }

  /// A case that is out of range takes the last branch.
  SmallVector<Value> runBranch() {
    int64_t count = op->getNumRegions();
    expectFit(op->getNumOperands() == 1 && count > 0);
    int64_t index = decide(op->getOperand(0));
    if (!isNamed(op, {"stablehlo.case"}))
      index = index == 0;
    Region &taken = op->getRegion(index >= 0 && index < count ? index : count - 1);
    return taken.empty() ? SmallVector<Value>() : copy(taken, {});
  }

  Operation *op;
  TensorBuilder b;
  function_ref<void(Operation *)> translate;
};

} // namespace

bool isControlFlow(Operation *op) {
  return isWhile(op) || isNamed(op, {"scf.for", "scf.if", "stablehlo.case", "stablehlo.if"});
}

SmallVector<Value> unroll(Operation *op, function_ref<void(Operation *)> translate) {
  SmallVector<Value> results = Unroller(op, translate).run();
  expectFit(llvm::equal(ValueRange(results).getTypes(), op->getResultTypes()));
  return results;
}

} // namespace kerf::upstream
