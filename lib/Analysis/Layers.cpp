#include "kerf/Analysis/Layers.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace kerf {

DenseSet<Value> findFreeValues(func::FuncOp function) {
  DenseSet<Value> free(llvm::from_range, function.getArguments());
  for (Operation &op : function.getOps()) {
    auto shardable = dyn_cast<ShardableOpInterface>(op);
    if (llvm::all_of(op.getOperands(), [&](Value operand) { return free.contains(operand); }) &&
        (shardable ? !shardable.getShardingRule().contraction() && !isa<SequenceOpInterface>(op)
                   : isa<WeightOp, ConstantOp, ShareOp>(op)))
      free.insert_range(op.getResults());
  }
  return free;
}

Layers::Layers(func::FuncOp function) {
  // Stages hand over only floats.
  constexpr int64_t kCostOfIntegers = 1 << 20;
  Block &body = function.front();
  DenseSet<Value> free = findFreeValues(function);
  DenseMap<Value, size_t> readers;
  auto costOf = [](Value value) { return hasFloats(value) ? 1 : kCostOfIntegers; };
  int64_t alive = 0, fewest = kCostOfIntegers - 1;
  // The best places since the last attention: at all, and before the last projection.
  Operation *cut = nullptr, *head = nullptr;
  bool hasProjected = false;
  starts.push_back(&body.front());
  for (Operation &op : body) {
    if (alive > 0 && alive <= fewest && (alive == 1 || hasProjected)) {
      cut = &op;
      fewest = alive;
    }
    if (isa<SequenceOpInterface>(op)) {
      if (cut || starts.size() == 1)
        starts.push_back(cut ? cut : &body.front());
      cut = head = nullptr;
      fewest = kCostOfIntegers - 1;
      hasProjected = false;
    }
    head = isa<LinearOp, CombineOp>(op) ? cut : head;
    hasProjected |= isa<LinearOp, CombineOp>(op);
    for (Value operand : op.getOperands())
      if (auto found = readers.find(operand); found != readers.end() && --found->second == 0)
        alive -= costOf(operand);
    for (Value result : op.getResults())
      if (isPerToken(result.getType()) && !free.contains(result) && !result.use_empty()) {
        readers[result] = result.getNumUses();
        alive += costOf(result);
      }
  }
  starts.push_back(head ? head : body.getTerminator());

  for (auto [layer, start] : llvm::enumerate(starts)) {
    Operation *end = layer + 1 < starts.size() ? starts[layer + 1] : nullptr;
    int64_t &cost = costs.emplace_back();
    for (Operation *op = start; op != end; op = op->getNextNode())
      for (Value operand : op->getOperands())
        if (isStored(operand) && !isStored(op->getNumResults() ? op->getResult(0) : operand))
          cost += llvm::product_of(shapeOf(operand));
  }
}

std::optional<int64_t> getLayer(Operation *op) {
  auto layer = op->getAttrOfType<IntegerAttr>(attr::kLayer);
  return layer ? std::optional(layer.getInt()) : std::nullopt;
}

void fillLayers(func::FuncOp function) {
  Attribute next;
  for (Operation &op : llvm::reverse(function.front())) {
    if (Attribute own = op.getDiscardableAttr(attr::kLayer))
      next = own;
    else if (next)
      op.setDiscardableAttr(attr::kLayer, next);
  }
}

} // namespace kerf
