#include "Inlining.h"
#include "ControlFlow.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

class CallInliner {
public:
  CallInliner(ModuleOp module, function_ref<bool(Operation *)> replace)
      : symbols(module), replace(replace) {}

  /// Callees go first, so that each body is copied with its own calls inlined.
  LogicalResult visit(func::FuncOp function) {
    if (!seen.insert(function).second || !function.getBody().hasOneBlock())
      return success();
    open.insert(function);
    SmallVector<Operation *> calls;
    function.getBody().walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (calleeOf(*op))
        calls.push_back(op);
      return isControlFlow(op) ? WalkResult::advance() : WalkResult::skip();
    });
    for (Operation &op : llvm::make_pointee_range(calls)) {
      func::FuncOp callee = calleeOf(op);
      if (open.contains(callee) || open.size() > kDeepestCall)
        continue;
      inlined.insert(callee);
      if (!isa<func::CallOp>(op) && replace(&op))
        continue;
      if (failed(visit(callee)))
        return failure();
      callee.getBody().walk([&](Operation *) { ++copied; });
      if (copied > kMostOps)
        return emitError(op.getLoc()) << "inlining the calls would make more than " << kMostOps
                                      << " ops, which is the limit";
      OpBuilder builder(&op);
      IRMapping values;
      values.map(callee.getArguments(), op.getOperands());
      for (Operation &inner : callee.front().without_terminator())
        builder.clone(inner, values);
      op.replaceAllUsesWith(llvm::map_to_vector(callee.front().back().getOperands(),
                                                [&](Value own) { return values.lookup(own); }));
      op.erase();
    }
    open.erase(function);
    return success();
  }

  llvm::SetVector<func::FuncOp> inlined;

private:
  static constexpr size_t kDeepestCall = 256;
  static constexpr int64_t kMostOps = 1 << 20;

  func::FuncOp calleeOf(Operation &op) {
    bool isComposite = op.getName().getStringRef() == "stablehlo.composite";
    auto name = isComposite || isa<func::CallOp>(op)
                    ? op.getAttrOfType<FlatSymbolRefAttr>(isComposite ? "decomposition" : "callee")
                    : nullptr;
    auto callee = name ? symbols.lookup<func::FuncOp>(name.getAttr()) : nullptr;
    return callee && callee.getBody().hasOneBlock() && !callee.getNoInline() &&
                   isa<func::ReturnOp>(callee.front().back()) &&
                   llvm::equal(callee.getArgumentTypes(), op.getOperandTypes()) &&
                   llvm::equal(callee.getResultTypes(), op.getResultTypes())
               ? callee
               : nullptr;
  }

  SymbolTable symbols;
  function_ref<bool(Operation *)> replace;
  DenseSet<Operation *> seen, open;
  int64_t copied = 0;
};

} // namespace

LogicalResult inlineCalls(ModuleOp module, function_ref<bool(Operation *)> replace) {
  CallInliner inliner(module, replace);
  for (auto function : module.getOps<func::FuncOp>())
    if (failed(inliner.visit(function)))
      return failure();
  DenseSet<Attribute> used;
  module.walk([&](Operation *op) {
    for (Attribute attributes :
         {Attribute(op->getAttrDictionary()), op->getPropertiesAsAttribute()})
      if (attributes)
        attributes.walk([&](FlatSymbolRefAttr symbol) { used.insert(symbol.getAttr()); });
  });
  for (func::FuncOp callee : inliner.inlined)
    if (callee.isPrivate() && !used.contains(callee.getNameAttr()))
      callee.erase();
  return success();
}

} // namespace kerf::upstream
