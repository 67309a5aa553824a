#include "ShardExperts.h"

#include "kerf/Analysis/PerExpert.h"
#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Planning/Assignment.h"

using namespace mlir;

namespace kerf {
namespace {

class MixtureSharder {
public:
  using Parts = DenseMap<std::pair<Value, int64_t>, Value>;

  /// Mixtures may share their `weights`, which must be stored once.
  MixtureSharder(const Mixture &mixture, Range experts, Parts &weights)
      : mixture(mixture), experts(experts), weights(weights), builder(mixture.gates.getContext()) {}

  void run() {
    SmallVector<Operation *> ops(mixture.ops.getArrayRef());
    llvm::sort(ops,
               [](Operation *first, Operation *second) { return first->isBeforeInBlock(second); });
    for (Operation *op : ops) {
      builder.setInsertionPoint(op);
      for (OpOperand &operand : op->getOpOperands())
        if (!mixture.values.contains(operand.get()))
          operand.set(partOf(operand.get(), expertDimOf(operand)));
      if (auto combine = dyn_cast<CombineOp>(op))
        scatter(combine);
    }
    for (Value value : mixture.values)
      value.setType(resized(value, kExpertDim, experts.size()));
  }

private:
  static constexpr int64_t kNone = -1;

  static int64_t expertDimOf(OpOperand &operand) {
    Operation *op = operand.getOwner();
    if (isa<DispatchOp, CombineOp>(op))
      return std::array<int64_t, 3>{isa<CombineOp>(op) ? int64_t{kExpertDim} : kNone, 0,
                                    kExpertDim}[operand.getOperandNumber()];
    Value result = op->getResult(0);
    ArrayRef<int64_t> own = shapeOf(operand.get());
    int64_t dim = std::ssize(own) - std::ssize(shapeOf(result)) + int64_t{kExpertDim};
    return dim >= 0 && own[dim] == shapeOf(result)[kExpertDim] ? dim : kNone;
  }

  /// With the tokens of all replicas, and this one's experts along `dim`.
  Value partOf(Value value, int64_t dim) {
    if (Value known = parts.lookup({value, dim}))
      return known;
    Value part = value;
    if (dim != kNone)
      part = slice(partOf(value, kNone), dim);
    else if (isPerToken(value.getType()))
      part = AllGatherOp::create(builder, value.getLoc(), value.getType(), value,
                                 nameOf(MeshAxis::Dp), 0, ArrayRef<int64_t>());
    return parts[{value, dim}] = part;
  }

  Value slice(Value whole, int64_t dim) {
    Ranges own;
    appendRange(own, experts);
    if (!getMatrixWeight(whole))
      return SliceOp::create(builder, whole.getLoc(), whole, dim,
                             RangesAttr::get(builder.getContext(), own));
    OpBuilder early(builder.getContext());
    early.setInsertionPointAfterValue(whole);
    Value &part = weights[{whole, dim}];
    return part = part ? part : narrowMatrix(early, whole, dim, own);
  }

  void scatter(CombineOp terms) {
    builder.setInsertionPointAfter(terms);
    auto sum = ReduceScatterOp::create(builder, terms.getLoc(), terms.getType(), terms,
                                       nameOf(MeshAxis::Dp), 0, ArrayRef<int64_t>());
    terms.getResult().replaceAllUsesExcept(sum, sum);
  }

  const Mixture &mixture;
  Range experts;
  Parts parts, &weights;
  OpBuilder builder;
};

} // namespace

LogicalResult checkExpertsCanBeSharded(func::FuncOp rank) {
  for (const Mixture &mixture : findMixtures(rank))
    if (!mixture.canMove())
      return emitError(mixture.gates.getLoc())
             << "shard-experts needs experts that each work alone on a token's floats, from their "
                "dispatch to their combine, and those with these gates do not";
  return success();
}

void shardExperts(func::FuncOp rank, int replica, int replicas) {
  MixtureSharder::Parts weights;
  for (const Mixture &mixture : findMixtures(rank))
    MixtureSharder(mixture, assignEvenly(shapeOf(mixture.gates).back(), replicas)[replica], weights)
        .run();
  eraseUnreadWeights(rank);
}

} // namespace kerf
