// A batched matmul with weights can only be split along its batch, as heads are. Where its batch
// cannot be, as with experts to which tokens are dispatched, each matrix gets a linear of its own.
#include "Patterns.h"

#include "kerf/Analysis/FunctionAxes.h"
#include "kerf/Dialect/Kerf/Matrices.h"

using namespace mlir;

namespace kerf::raising {
namespace {

constexpr int64_t kMostMatrices = 256;

/// The right side of a matmul, as weights that differ along one dimension of its batch.
struct Batch {
  Value weights;
  /// Of the matmul's result.
  int64_t dim;
  /// Whether each matrix has a row for each input feature.
  bool isTransposed;

  static std::optional<Batch> of(MatmulOp op) {
    ArrayRef<int64_t> shape = shapeOf(op.getRhs()), batch = shape.drop_back(2);
    auto isReal = [](int64_t size) { return size != 1; };
    if (!ShapedType::isStaticShape(shape) || llvm::count_if(batch, isReal) != 1)
      return std::nullopt;
    const auto *count = llvm::find_if(batch, isReal);
    Batch own{op.getRhs(), rankOf(op) - (shape.end() - count), /*isTransposed=*/true};
    auto flipped = beforeReshapes(own.weights).getDefiningOp<TransposeOp>();
    if (flipped && flipped.getPermutation() == ArrayRef<int64_t>{0, 2, 1} &&
        shapeOf(flipped).drop_front() == shape.take_back(2))
      own = {flipped.getInput(), own.dim, /*isTransposed=*/false};
    bool fits = rankOf(op.getLhs()) == rankOf(op) && shapeOf(op.getLhs())[own.dim] == *count;
    return fits && *count <= kMostMatrices && isGiven(own.weights) ? std::optional(own)
                                                                   : std::nullopt;
  }

  void unroll(MatmulOp op) const {
    TensorBuilder b(op);
    int64_t count = shapeOf(op)[dim];
    ArrayRef<int64_t> matrix = shapeOf(weights).take_back(2);
    Value all = b.reshape(beforeReshapes(weights), spliced(matrix, 0, 0, count));
    SmallVector<Value> results;
    for (int64_t index : llvm::seq(count))
      results.push_back(LinearOp::create(b, b.slice(op.getLhs(), dim, index, 1),
                                         b.reshape(b.slice(all, 0, index, 1), matrix), Value(),
                                         isTransposed));
    op.replaceAllUsesWith(b.concat(results, dim));
    op.erase();
  }
};

} // namespace

bool unrollBatchesOfWeights(func::FuncOp function) {
  if (!isInferenceGraph(function) || llvm::none_of(function.getOps<MatmulOp>(), [](MatmulOp op) {
        return Batch::of(op).has_value();
      }))
    return false;
  FunctionAxes axes(function);
  bool hasChanged = false;
  for (const RuledOp &ruled : axes.ops) {
    auto op = dyn_cast<MatmulOp>(ruled.op);
    std::optional<Batch> batch = op ? Batch::of(op) : std::nullopt;
    if (!batch)
      continue;
    bool isBlocked = true;
    axes.graph.forEachLeaf(ruled.tensors.back()[batch->dim], [&](AxisGraph::Node leaf) {
      isBlocked &= axes.graph.size(leaf) == 1 || axes.graph.isBlocked(leaf);
    });
    if (isBlocked)
      batch->unroll(op);
    hasChanged |= isBlocked;
  }
  return hasChanged;
}

} // namespace kerf::raising
