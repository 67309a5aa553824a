#include "kerf/Analysis/Blocks.h"
#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Dialect/Kerf/Quantization.h"

using namespace mlir;

namespace kerf {
namespace {

/// The same for all uses of one weight, or null for a computed value.
const void *weightBehind(Value value) {
  value = sourceOf(value);
  if (auto weight = value.getDefiningOp<WeightOp>())
    return weight.getNameAttr().getAsOpaquePointer();
  Operation *op = value.getDefiningOp();
  return !op || op->getNumOperands() == 0 ? value.getAsOpaquePointer() : nullptr;
}

int64_t scaleGroupAlong(Value value, size_t dim) {
  std::optional<Encoding> encoding = encodingOf(getMatrixWeight(value));
  size_t fromLast = shapeOf(value).size() - 1 - dim;
  if (!encoding || encoding->isReordered || fromLast > 1)
    return 1;
  int64_t size = encoding->block[(fromLast == 0) != encoding->isTransposed];
  return size == kWholeSide ? 1 : size;
}

} // namespace

Value sourceOf(Value value) {
  while (isa_and_present<ReshapeOp, ReshardOp, SliceOp, TransposeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

std::vector<BlockShape> findBlockShapes(func::FuncOp function) {
  std::vector<BlockShape> shapes;
  for (BlockAttr block :
       function->getAttrOfType<ArrayAttr>(attr::kBlocks).getAsRange<BlockAttr>()) {
    BlockShape &shape = shapes.emplace_back();
    // Shares that are gathered must be in the order of their ranks.
    shape.rotates = !function->hasAttr(attr::kReproducible);
    shape.assignsExperts = block.getStrategy() == Strategy::ExpertParallel;
    for (AxisAttr axis : block.getAxes())
      shape.axes.push_back({axis.getUnits(), axis.getUnitSize(), axis.getHeads() > 0,
                            static_cast<int>(axis.getLeader().value_or(-1))});
  }
  DenseMap<const void *, int64_t> firstReader;
  for (Operation &op : function.getOps()) {
    auto cuts = op.getAttrOfType<ArrayAttr>(attr::kCuts);
    auto block = op.getAttrOfType<IntegerAttr>(attr::kBlock);
    if (!cuts || !block)
      continue;
    // Returned heads are gathered, so their shares must stay in the order of the ranks.
    if (llvm::any_of(op.getUsers(), llvm::IsaPred<func::ReturnOp>) &&
        llvm::any_of(shapes[block.getInt()].axes, std::mem_fn(&BlockShape::Axis::hasQueryHeads)))
      shapes[block.getInt()].rotates = false;
    for (auto [operand, cut] : llvm::zip(op.getOperands(), cuts)) {
      const void *weight = isa<CutAttr>(cut) ? weightBehind(operand) : nullptr;
      if (weight)
        shapes[block.getInt()].scaleGroup =
            std::max(shapes[block.getInt()].scaleGroup,
                     scaleGroupAlong(operand, cast<CutAttr>(cut).getDim()));
      int64_t first = firstReader.try_emplace(weight, block.getInt()).first->second;
      if (weight && first != block.getInt())
        shapes[first].rotates = shapes[block.getInt()].rotates = false;
    }
  }
  return shapes;
}

} // namespace kerf
