#include "kerf/Analysis/Layers.h"

using namespace mlir;

namespace kerf {

Layers::Layers(func::FuncOp function) {
  Block &body = function.front();
  DenseMap<Value, size_t> readers;
  int64_t alive = 0;
  // The last places with one value alive: at all, and before the last projection.
  Operation *cut = nullptr, *head = nullptr;
  starts.push_back(&body.front());
  for (Operation &op : body) {
    cut = alive == 1 ? &op : cut;
    if (isa<SequenceOpInterface>(op)) {
      if (cut || starts.size() == 1)
        starts.push_back(cut ? cut : &body.front());
      cut = head = nullptr;
    }
    head = isa<LinearOp, CombineOp>(op) ? cut : head;
    for (Value operand : op.getOperands())
      if (auto found = readers.find(operand); found != readers.end())
        alive -= --found->second == 0;
    for (Value result : op.getResults())
      if (isPerToken(result.getType()))
        alive += (readers[result] = result.getNumUses()) > 0;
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
