#include "kerf/Verify/Gradients.h"

#include "Collectives.h"

#include "support/Error.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

bool stopsGradient(Operation &op) {
  auto foreign = dyn_cast<ForeignOp>(op);
  return foreign && foreign.getStopsGradient();
}

/// The values that lead through floats to the first result, or to a collective with an adjoint.
DenseSet<Value> findReached(func::FuncOp function) {
  DenseSet<Value> reached;
  for (Operation &op : llvm::reverse(function.front())) {
    bool isEnd = isa<func::ReturnOp>(op);
    if (isEnd || op.hasAttr(attr::kBackward) ||
        (!stopsGradient(op) &&
         llvm::any_of(op.getResults(), [&](Value v) { return reached.contains(v); })))
      reached.insert_range(
          llvm::make_filter_range(op.getOperands().take_front(isEnd ? 1 : SIZE_MAX), hasFloats));
  }
  return reached;
}

/// Those of the original's that also depend on a trained weight.
DenseSet<Value> findDifferentiated(func::FuncOp original, const Holdings &holdings) {
  DenseSet<Attribute> trained(llvm::from_range, original->getAttrOfType<ArrayAttr>(attr::kTrained));
  DenseSet<Value> reached = findReached(original), both;
  for (Operation &op : original.getOps()) {
    auto weight = dyn_cast<WeightOp>(op);
    if (weight ? trained.contains(weight.getNameAttr())
               : !stopsGradient(op) &&
                     llvm::any_of(op.getOperands(), [&](Value v) { return both.contains(v); }))
      for (Value result : op.getResults())
        if (reached.contains(result))
          both.insert(result);
  }
  for (auto [squares, value] : llvm::zip(holdings.statistics->getArguments(), holdings.squared))
    if (llvm::any_of(value.getUsers(), [&](Operation *user) {
          return isa<RmsNormOp, GroupNormOp>(user) && both.contains(user->getResult(0)) &&
                 both.contains(value);
        }))
      both.insert(squares);
  return both;
}

StringRef transposeOf(Operation *op) {
  return llvm::StringSwitch<StringRef>(op->getName().stripDialect())
      .Case("all_reduce", "all_reduce")
      .Case("all_gather", "reduce_scatter")
      .Cases({"reduce_scatter", "merge_attention"}, "all_gather")
      .Case("send", "receive")
      .Case("receive", "send")
      .Default("an adjoint, which the verifier does not know");
}

std::string describeElements(StringAttr weight, const Box &box) {
  auto dims = llvm::map_range(box, [](const Indices &dim) { return dim.str(); });
  return cat("the gradient of ", weight.str(),
             box.empty() ? "" : "[" + llvm::join(dims, ", ") + "]");
}

Box boxOf(WeightPartAttr part) { return llvm::map_to_vector<3>(part.getRanges(), toIndices); }

Box intersect(Box box, const Box &other) {
  for (auto [own, more] : llvm::zip(box, other))
    own = own.within(more);
  return box;
}

int64_t countOf(const Box &box) {
  return llvm::product_of(llvm::map_range(box, [](const Indices &dim) { return dim.size(); }),
                          int64_t{1});
}

class GradientCheck {
public:
  GradientCheck(func::FuncOp original, const Holdings &holdings)
      : original(original), holdings(holdings), ranks(getRankFunctions(original)),
        differentiated(findDifferentiated(original, holdings)) {
    if (auto stated = original->getAttrOfType<IntegerAttr>(attr::kReplicas))
      replicas = stated.getInt();
  }

  std::optional<Fault> run() {
    if (getMesh(ranks.front()).value_or(Mesh())[MeshAxis::Dp] > 1)
      return Fault{original, "is trained, so its replicas must be given as kerf.replicas"};
    if (auto parts = original->getAttrOfType<ArrayAttr>(attr::kWeightParts))
      for (auto part : parts.getAsRange<WeightPartAttr>())
        if (std::string problem = part.getSummed() ? addSum(part) : ""; !problem.empty())
          return Fault{original, problem};
    for (auto [rank, function] : llvm::enumerate(ranks)) {
      DenseSet<Value> reached = findReached(function);
      for (Operation &op : function.getOps()) {
        auto weight = dyn_cast<WeightOp>(op);
        std::string problem = weight             ? checkWeight(weight, static_cast<int64_t>(rank))
                              : meetsOthers(&op) ? checkAdjoint(&op, reached)
                                                 : "";
        if (!problem.empty())
          return Fault{&op, cat("on rank ", rank, ": ", problem)};
      }
    }
    return std::nullopt;
  }

private:
  /// A value is also a term of the sums after it, which may have gradients that it has not.
  bool hasGradient(Value local) const {
    ArrayRef<Holding> all = holdings[local];
    if (llvm::none_of(all, std::mem_fn(&Holding::hasAllTerms)))
      return !all.empty() && differentiated.contains(all.front().of);
    return llvm::any_of(all, [&](const Holding &own) {
      return own.hasAllTerms() && differentiated.contains(own.of);
    });
  }

  std::string addSum(WeightPartAttr part) {
    Box box = boxOf(part);
    DenseSet<int64_t> seen;
    for (int64_t rank : part.getRanks()) {
      if (rank < 0 || rank >= replicas * std::ssize(ranks))
        return cat("sums ", describeElements(part.getWeight(), box), " over rank ", rank,
                   ", which does not exist");
      if (!seen.insert(rank).second)
        return cat("adds rank ", rank, " twice to ", describeElements(part.getWeight(), box));
    }
    for (WeightPartAttr earlier : sums[part.getWeight()])
      if (Box common = intersect(box, boxOf(earlier)); countOf(common) > 0)
        return cat("sums ", describeElements(part.getWeight(), common), " twice");
    sums[part.getWeight()].push_back(part);
    return "";
  }

  std::string checkWeight(WeightOp op, int64_t rank) {
    if (!hasGradient(op))
      return "";
    Box read;
    for (auto [dim, size] : llvm::enumerate(shapeOf(op)))
      read.push_back(op.getSliceAttr() ? toIndices(cast<RangesAttr>(op.getSliceAttr()[dim]))
                                       : Indices(0, size));
    int64_t left = countOf(read);
    for (WeightPartAttr part : sums[op.getNameAttr()]) {
      Box common = intersect(read, boxOf(part));
      if (part.getRanges().size() != read.size() || countOf(common) == 0)
        continue;
      left -= countOf(common);
      DenseSet<int64_t> members(llvm::from_range, part.getRanks());
      for (int64_t copy = rank; copy < replicas * std::ssize(ranks); copy += std::ssize(ranks))
        if (!members.contains(copy))
          return cat("the sum of ", describeElements(op.getNameAttr(), common), " lacks rank ",
                     copy);
    }
    return left == 0 ? ""
                     : cat(left, " elements of ", describeElements(op.getNameAttr(), read),
                           " are in no sum");
  }

  /// The ranks that meet have one adjoint, so a send needs no check beside its receive's.
  std::string checkAdjoint(Operation *op, const DenseSet<Value> &reached) const {
    auto given = op->getAttrOfType<StringAttr>(attr::kBackward);
    if (given ? given == transposeOf(op)
              : isa<SendOp>(op) || !reached.contains(op->getResult(0)) ||
                    !hasGradient(op->getResult(0)))
      return "";
    return cat("a gradient passes through it, so the backward pass needs ", transposeOf(op).str(),
               " here, but has ", given ? given.str() : "nothing");
  }

  func::FuncOp original;
  const Holdings &holdings;
  SmallVector<func::FuncOp> ranks;
  DenseSet<Value> differentiated;
  int64_t replicas = 1;
  DenseMap<StringAttr, SmallVector<WeightPartAttr, 2>> sums;
};

} // namespace

std::optional<Fault> checkGradients(func::FuncOp original, const Holdings &holdings) {
  return original->hasAttr(attr::kTrained) ? GradientCheck(original, holdings).run() : std::nullopt;
}

} // namespace kerf::verifier
