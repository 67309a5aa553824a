#include "ChosenExperts.h"
#include "Lowering.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Verify/Holdings.h"

#include "llvm/ADT/StringMap.h"

#include <map>
#include <set>

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_ADDPROBESPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

using verifier::Holding;
using verifier::Indices;

/// One rank's view of an operand or result of an op.
struct Site {
  Operation *op;
  Value value;
  const Holding *holding;
};

/// The sites at which the ranks see one tensor: by the place of the op's counterpart in the
/// original, the op's kind, whether the tensor is a result, and its index.
using Slot = std::tuple<int64_t, StringRef, bool, unsigned>;

/// The ops that the function's results depend on.
DenseSet<Operation *> findLiveOps(func::FuncOp function) {
  DenseSet<Operation *> live;
  for (Operation &op : llvm::reverse(function.front()))
    if (op.hasTrait<OpTrait::IsTerminator>() || isa<SendOp>(op) ||
        llvm::any_of(op.getUsers(), [&](Operation *user) { return live.contains(user); }))
      live.insert(&op);
  return live;
}

/// The dimension in which some ranks' parts overlap without being equal, and all their bounds
/// there. A trace summarises each piece between them, so that every element can be counted once.
std::pair<int64_t, SmallVector<int64_t>> findCuts(ArrayRef<Site> sites) {
  for (size_t dim : llvm::seq(sites.front().holding->box.size())) {
    Indices all;
    std::set<int64_t> bounds;
    const Indices *previous = nullptr;
    for (const Site &site : sites) {
      const Indices &held = site.holding->box[dim];
      if (!previous || held != *previous)
        all.append(held);
      previous = held.empty() ? previous : &held;
      for (auto [begin, end] : held.runs())
        bounds.insert({begin, end});
    }
    if (!all.asSet())
      return {dim, llvm::to_vector(bounds)};
  }
  return {0, {}};
}

/// The kind of op that `op` stands for in the original.
StringRef kindOf(Operation *op) {
  if (isa<RmsScaleOp, PartialAttentionOp>(op))
    return isa<RmsScaleOp>(op) ? "rms_norm" : "attention";
  return op->getName().stripDialect();
}

/// Where a result can first be read: after its merge, and after its await.
Value readable(Value result) {
  while (result.hasOneUse() && isa<MergeAttentionOp, AwaitOp>(*result.user_begin()))
    result = result.user_begin()->getResult(0);
  return result;
}

/// Of a gathered weight, a rank records the shard that it stores.
Value recorded(Value operand) {
  while (isGatheredWeight(operand))
    operand = operand.getDefiningOp()->getOperand(0);
  return operand;
}

class Prober {
public:
  explicit Prober(func::FuncOp original)
      : builder(original.getContext()), holdings(verifier::deriveHoldings(original)) {
    llvm::StringMap<int> uses;
    for (Operation &op : original.getOps()) {
      if (auto dispatch = dyn_cast<DispatchOp>(op))
        perExpert.insert_range(findPerExpert(dispatch.getGates()));
      places[&op] = std::ssize(originals);
      std::string name = getDisplayName(&op);
      int count = isa<WeightOp>(op) ? 1 : ++uses[name];
      originals.push_back({&op, count > 1 ? "#" + std::to_string(count) : ""});
    }
  }

  void findSites(func::FuncOp rank) {
    DenseSet<Operation *> live = findLiveOps(rank);
    for (Operation &op : rank.getOps())
      if (live.contains(&op) && isa_and_present<KerfDialect>(op.getDialect()) &&
          op.getNumResults() > 0 && !isStored(op.getResult(0)) &&
          !isGatheredWeight(op.getResult(0)) && !isa<MergeAttentionOp>(op))
        findSites(&op);
  }

  void insertProbes() {
    for (auto &[slot, sites] : slots) {
      auto [place, kind, isResult, index] = slot;
      Value whole = sites.front().holding->of;
      Operation *counterpart = originals[place].op, *producer = whole.getDefiningOp();
      auto [cutDim, cuts] = findCuts(sites);
      rt::ProbeOp::Properties shared;
      shared.op_name = builder.getStringAttr(getDisplayName(counterpart) + originals[place].suffix);
      shared.kind = builder.getStringAttr(kind);
      shared.order = builder.getI64IntegerAttr(place);
      shared.index = builder.getI64IntegerAttr(index);
      shared.tensor = builder.getStringAttr(verifier::getValueName(whole) +
                                            (producer ? originals[places[producer]].suffix : ""));
      shared.shape = builder.getDenseI64ArrayAttr(llvm::map_to_vector(
          shapeOf(whole), [](int64_t size) { return ShapedType::isDynamic(size) ? -1 : size; }));
      shared.term_count = builder.getI64IntegerAttr(sites.front().holding->termCount);
      shared.cut_dim = builder.getI64IntegerAttr(cutDim);
      shared.cuts = builder.getDenseI64ArrayAttr(cuts);
      for (const Site &site : sites)
        insertProbe(site, isResult, index, shared);
    }
  }

private:
  struct NamedOp {
    Operation *op;
    /// Tells it from earlier ops of the same name.
    std::string suffix;
  };

  /// Of equal values, the one that the op was made from.
  const Holding *ownHolding(Operation *op) const {
    const Holding *best = nullptr;
    for (const Holding &holding : holdings[op->getResult(0)]) {
      Operation *source = holding.of.getDefiningOp();
      if (!source || (kindOf(source) != kindOf(op) && !isa<CollectiveOpInterface>(op)))
        continue;
      if (source->getLoc() == op->getLoc())
        return &holding;
      best = best ? best : &holding;
    }
    return best;
  }

  void addSite(Slot slot, Operation *op, Value value, Value whole) {
    if (perExpert.contains(whole))
      return;
    for (const Holding &holding : holdings[value]) {
      SmallVector<Site, 0> &sites = slots[slot];
      if (holding.of == whole && (sites.empty() || sites.front().holding->of == whole) &&
          (sites.empty() || sites.back().op->getBlock() != op->getBlock()) &&
          llvm::all_of(holding.box, [](const Indices &dim) { return dim.asSet() == dim; })) {
        sites.push_back({op, value, &holding});
        return;
      }
    }
    if (slots[slot].empty())
      slots.erase(slot);
  }

  void findSites(Operation *op) {
    const Holding *own = ownHolding(op);
    if (!own)
      return;
    Operation *counterpart = own->of.getDefiningOp();
    bool isCollective = isa<CollectiveOpInterface>(op);
    int64_t place = places[counterpart];
    StringRef kind = kindOf(op);
    SmallVector<Value> operands(op->getOperands());
    if (isa<RmsScaleOp>(op)) // The original has no value for the squares.
      operands.erase(operands.begin() + 1);
    for (auto [index, value] : llvm::enumerate(operands))
      addSite({place, kind, false, index}, op, recorded(value),
              isCollective ? own->of : counterpart->getOperand(index));
    for (auto [index, value] : llvm::enumerate(op->getResults()))
      if (index < counterpart->getNumResults())
        addSite({place, kind, true, index}, op, readable(value),
                isCollective ? own->of : counterpart->getResult(index));
  }

  RangesAttr toRanges(const Indices &set) {
    SmallVector<Range> ranges;
    for (auto [begin, end] : set.runs())
      ranges.push_back({begin, end});
    return RangesAttr::get(builder.getContext(), ranges);
  }

  void insertProbe(const Site &site, bool isResult, unsigned index, rt::ProbeOp::Properties probe) {
    SmallVector<Attribute> ranges;
    for (auto [dim, size] : llvm::zip(site.holding->box, shapeOf(site.value)))
      ranges.push_back(toRanges(ShapedType::isDynamic(size) ? Indices() : dim));
    probe.ranges = builder.getArrayAttr(ranges);
    probe.terms = toRanges(site.holding->terms);
    rt::Role operandRole = isStored(site.value) ? rt::Role::Weight : rt::Role::Input;
    probe.role = rt::RoleAttr::get(builder.getContext(), isResult ? rt::Role::Output : operandRole);
    if (!isResult &&
        (isa<LinearOp, DispatchOp, CombineOp>(site.op) ? index == 1
                                                       : isa<EmbeddingOp>(site.op) && index == 0))
      probe.is_matrix = builder.getUnitAttr();
    // Right beside the op, so that no buffer lives longer for it.
    Operation *before = isResult ? site.value.getDefiningOp()->getNextNode() : site.op;
    for (unsigned earlier = 0; isResult && earlier < index && isa<rt::ProbeOp>(before); ++earlier)
      before = before->getNextNode();
    builder.setInsertionPoint(before);
    rt::ProbeOp::create(builder, site.op->getLoc(), TypeRange(), site.value, probe);
  }

  OpBuilder builder;
  verifier::Holdings holdings;
  std::vector<NamedOp> originals;
  DenseMap<Operation *, int64_t> places;
  /// Most of these is never stored, and which part is depends on the mesh.
  DenseSet<Value> perExpert;
  std::map<Slot, SmallVector<Site, 0>> slots;
};

struct AddProbesPass : impl::AddProbesPassBase<AddProbesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!isOriginal(function))
        continue;
      // A sharding with a fault gets probes up to that fault.
      Prober prober(function);
      for (func::FuncOp rank : getRankFunctions(function))
        if (rank && !rank.isExternal())
          prober.findSites(rank);
      prober.insertProbes();
    }
  }
};

} // namespace
} // namespace kerf
