#include "Alignment.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::verifier {

SmallVector<int> alignmentOf(Operation *op, size_t operand) {
  ArrayRef<int64_t> shape = shapeOf(op->getOperand(operand)), result = shapeOf(op->getResult(0));
  int rank = static_cast<int>(shape.size()), shift = static_cast<int>(result.size()) - rank;
  SmallVector<int> targets(rank, kNeededWhole);
  for (int dim = std::max(-shift, 0); dim < rank; ++dim)
    if (shape[dim] == result[dim + shift])
      targets[dim] = dim + shift;

  // Dimensions before those that the op replaces keep their place, and later ones their distance
  // from the end.
  auto replaces = [&](size_t first, size_t count) {
    for (int dim = 0; dim < rank; ++dim) {
      auto index = static_cast<size_t>(dim);
      targets[dim] = index < first ? dim : index < first + count ? kNeededWhole : dim + shift;
    }
  };
  TypeSwitch<Operation *>(op)
      .Case<ReduceOp, CumsumOp, SoftmaxOp, ConcatOp, UnflattenOp>(
          [&](auto along) { replaces(along.getDim(), 1); })
      .Case([&](FlattenOp flatten) { replaces(flatten.getDim(), flatten.getFactors().size()); })
      .Case([&](GatherOp gather) {
        replaces(operand == 0 ? gather.getDim() : 0,
                 operand == 0 ? gather.getIndices().size() : rank);
      })
      .Case([&](TransposeOp transpose) {
        for (auto [to, from] : llvm::enumerate(transpose.getPermutation()))
          targets[from] = static_cast<int>(to);
      })
      .Case([&](TakeAlongOp take) { targets[take.getDim() - shift] = kNeededWhole; })
      .Case<RotateOp, RouteOp, TopKOp, ScatterOp>(
          [&](Operation *) { targets.back() = kNeededWhole; })
      .Case([&](MatmulOp) { targets[operand == 0 ? rank - 1 : rank - 2] = kNeededWhole; })
      .Case([&](HeadMatmulOp) {
        targets[operand == 0 ? rank - 1 : rank - 2] = kNeededWhole;
        if (operand == 1)
          targets[rank - 3] = kCheckedElsewhere;
      })
      .Case([&](SdpaOp) {
        for (int &target : MutableArrayRef(targets).take_back(2))
          target = kNeededWhole;
        if (operand == 1 || operand == 2)
          targets[rank - 3] = kCheckedElsewhere;
      })
      .Case<ActivationOp, AddOp, BroadcastOp, ForeignOp, LayerNormOp, MapOp, MulOp, RmsNormOp,
            ScaleOp>([](Operation *) {})
      // Equal shapes alone do not make an op elementwise: a scan has them too.
      .Default([&](Operation *) { llvm::fill(targets, kNeededWhole); });
  return targets;
}

} // namespace kerf::verifier
