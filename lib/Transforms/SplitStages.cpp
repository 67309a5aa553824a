#include "OuterAxis.h"

#include "kerf/Analysis/Layers.h"
#include "kerf/Analysis/Shares.h"
#include "kerf/Planning/Stages.h"
#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_FINDLAYERSPASS
#define GEN_PASS_DEF_SPLITSTAGESPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

struct FindLayersPass : impl::FindLayersPassBase<FindLayersPass> {
  void runOnOperation() override {
    Builder builder(&getContext());
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!isOriginal(function) || !isLanguageModel(function))
        continue;
      Layers layers(function);
      int64_t next = 0;
      for (Operation &op : function.front()) {
        while (next < std::ssize(layers.starts) && layers.starts[next] == &op)
          ++next;
        op.setDiscardableAttr(attr::kLayer, builder.getI64IntegerAttr(next - 1));
      }
    }
  }
};

/// Keeps the layers [first, end) of a whole rank function.
void keepLayers(func::FuncOp function, int64_t first, int64_t end) {
  Block &body = function.front();
  DenseMap<Value, TokenShare> shares = findShares(function);
  DenseSet<Value> free = findFreeValues(function);
  auto isFree = [&](Value value) { return free.contains(value); };
  auto layerOf = [](Operation *op) { return getLayer(op).value_or(0); };
  auto crosses = [&](Value value, int64_t edge) {
    return layerOf(value.getDefiningOp()) < edge &&
           llvm::any_of(value.getUsers(), [&](Operation *user) { return layerOf(user) >= edge; });
  };
  SmallVector<Value> arriving, leaving;
  for (Operation &op : body) {
    for (Value result : llvm::make_filter_range(op.getResults(), std::not_fn(isFree))) {
      if (crosses(result, first))
        arriving.push_back(result);
      if (crosses(result, end))
        leaving.push_back(result);
    }
  }
  SmallVector<Operation *> others;
  for (Operation &op : llvm::reverse(body))
    if (layerOf(&op) < first || layerOf(&op) >= end ||
        (op.getNumResults() && isFree(op.getResult(0))))
      others.push_back(&op);

  if (Operation *result = body.getTerminator(); layerOf(result) >= end) {
    auto builder = OpBuilder::atBlockEnd(&body);
    for (Value value : leaving)
      SendOp::create(builder, value.getLoc(), value);
    func::ReturnOp::create(builder, result->getLoc());
    function.setType(builder.getFunctionType(function.getArgumentTypes(), {}));
    function.removeResAttrsAttr();
  }
  auto builder = OpBuilder::atBlockBegin(&body);
  for (Value value : arriving) {
    TokenShare share = shares.lookup(value);
    value.replaceAllUsesWith(ReceiveOp::create(builder, value.getLoc(), value.getType(),
                                               share.contextShard, share.sequenceShard));
  }
  for (Operation *op : others)
    if (op->use_empty())
      op->erase();
}

struct SplitStagesPass : impl::SplitStagesPassBase<SplitStagesPass> {
  using Base::Base;

  void runOnOperation() override {
    auto add = [&](func::FuncOp original, ArrayRef<func::FuncOp> ranks) {
      return split(original, ranks);
    };
    if (!stages.empty() && std::ssize(stages) != pp) {
      emitError(getOperation().getLoc()) << "stages has " << stages.size() << " numbers, and needs "
                                         << "one for each stage of pp=" << pp.getValue();
      signalPassFailure();
    } else if (failed(forEachModel(getOperation(), MeshAxis::Pp, pp, add))) {
      signalPassFailure();
    }
  }

  LogicalResult split(func::FuncOp original, ArrayRef<func::FuncOp> ranks) {
    Layers layers(original);
    int64_t count = std::ssize(layers.starts) - 2;
    func::FuncOp any = ranks.front();
    if (getLayer(any.front().getTerminator()) != count + 1)
      return emitError(original.getLoc())
             << "stages need --kerf-find-layers before --kerf-insert-collectives";
    std::vector<int64_t> assignment(stages.begin(), stages.end());
    if (std::optional<std::string> problem = checkStages(assignment, pp, count))
      return emitError(original.getLoc()) << *problem;
    if (assignment.empty())
      assignment = assignLayers(layers.costs, std::vector<double>(pp, 1));
    original->setAttr(attr::kStages, DenseI64ArrayAttr::get(&getContext(), assignment));

    std::vector<int64_t> edges{1};
    for (int64_t layersOfStage : assignment)
      edges.push_back(edges.back() + layersOfStage);
    edges.front() = 0;
    ++edges.back();
    llvm::for_each(ranks, fillLayers);
    return addOuterAxis(
        ranks, MeshAxis::Pp, static_cast<int>(pp),
        [&](func::FuncOp rank, int stage) { keepLayers(rank, edges[stage], edges[stage + 1]); });
  }
};

} // namespace
} // namespace kerf
