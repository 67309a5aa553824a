// An op that sees the query heads as groups x members would keep each group on one rank. The axes
// show which ops do, wherever they lie, and each is made again on whole heads.
#include "Patterns.h"

#include "kerf/Analysis/FunctionAxes.h"

using namespace mlir;

namespace kerf::raising {
namespace {

using Node = AxisGraph::Node;

/// Its dimensions `dim` and `dim + 1` as one.
Value join(TensorBuilder &b, Value x, int64_t dim) {
  return b.reshape(x, spliced(shapeOf(x), dim, 2, shapeOf(x)[dim] * shapeOf(x)[dim + 1]));
}

Value transposeJoined(TensorBuilder &b, TransposeOp op, int64_t dim) {
  SmallVector<int64_t> order(op.getPermutation());
  int64_t first = order[dim];
  if (order[dim + 1] != first + 1)
    return nullptr;
  order.erase(order.begin() + dim + 1);
  for (int64_t &own : order)
    own -= own > first;
  return b.transpose(join(b, op.getInput(), first), order);
}

/// An operand that lines up with the end of `result`, and may be repeated along either dimension.
Value joinOperand(TensorBuilder &b, Value x, Value result, int64_t dim) {
  dim -= rankOf(result) - rankOf(x);
  if (dim < -1)
    return x;
  if (dim == -1)
    x = b.withUnit(x, ++dim);
  ArrayRef<int64_t> both = shapeOf(result).take_back(rankOf(x) - dim).take_front(2);
  if (ArrayRef<int64_t> own = shapeOf(x).slice(dim, 2); own != both && llvm::product_of(own) != 1)
    x = BroadcastOp::create(b, withShape(x, spliced(shapeOf(x), dim, 2, both)), x, ValueRange());
  return join(b, x, dim);
}

/// Returns whether it could replace `op`, whose results have the groups in dimension `dim`.
bool joinGroups(Operation *op, int64_t dim) {
  TensorBuilder b(op);
  Value result = op->getResult(0);
  auto along = op->getAttrOfType<IntegerAttr>("dim");
  auto gather = dyn_cast<GatherOp>(op);
  bool picks = gather && gather.getIndices().size() == 1 && rankOf(gather.getIndices()[0]) == 1;
  SmallVector<Value> results;
  if (auto moved = dyn_cast<TransposeOp>(op)) {
    results.push_back(transposeJoined(b, moved, dim));
  } else if ((picks ||
              isa<ActivationOp, AddOp, ConcatOp, CumsumOp, LayerNormOp, MapOp, MulOp, ReduceOp,
                  RmsNormOp, RotateOp, ScaleOp, SliceOp, SoftmaxOp, SplitOp>(op)) &&
             dim + 2 < rankOf(result) &&
             (!along || along.getInt() < dim || along.getInt() > dim + 1)) {
    SmallVector<Value> operands(op->getOperands());
    for (Value &operand : MutableArrayRef(operands).drop_back(picks))
      operand = joinOperand(b, operand, result, dim);
    Operation *copy = b.clone(*op);
    copy->setOperands(operands);
    if (along && along.getInt() > dim)
      copy->setAttr("dim", b.getI64IntegerAttr(along.getInt() - 1));
    for (Value own : copy->getResults())
      own.setType(
          withShape(own, spliced(shapeOf(own), dim, 2, shapeOf(own)[dim] * shapeOf(own)[dim + 1])));
    llvm::append_range(results, copy->getResults());
  }
  if (results.empty() || !results[0])
    return false;
  for (auto [old, own] : llvm::zip(op->getResults(), results))
    old.replaceAllUsesWith(b.reshape(own, shapeOf(old)));
  op->erase();
  return true;
}

} // namespace

bool joinGroupsOfHeads(func::FuncOp function) {
  if (llvm::none_of(function.getOps(), llvm::IsaPred<HeadMatmulOp, SdpaOp>))
    return false;
  FunctionAxes axes(function);
  auto leavesOf = [&](Node node) {
    SmallVector<Node> leaves;
    axes.graph.forEachLeaf(node, [&](Node leaf) {
      if (axes.graph.size(leaf) != 1)
        leaves.push_back(leaf);
    });
    return leaves;
  };
  DenseMap<Node, Node> members;
  for (const RuledOp &ruled : axes.ops)
    if (ruled.rule.heads && ruled.rule.heads->queries != ruled.rule.heads->keys)
      if (auto leaves = leavesOf(ruled.factors[ruled.rule.heads->queries]); leaves.size() == 2)
        members[leaves[0]] = leaves[1];
  bool hasChanged = false;
  for (const RuledOp &ruled : axes.ops) {
    ArrayRef<Node> dims = ruled.tensors.back();
    for (int64_t dim = 0; dim + 1 < std::ssize(dims) && !members.empty(); ++dim) {
      auto first = leavesOf(dims[dim]), second = leavesOf(dims[dim + 1]);
      if (first.size() == 1 && second.size() == 1 &&
          members.lookup_or(first[0], first[0]) == second[0] && first != second) {
        hasChanged |= joinGroups(ruled.op, dim);
        break;
      }
    }
  }
  return hasChanged;
}

} // namespace kerf::raising
