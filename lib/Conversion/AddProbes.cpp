#include "Lowering.h"

#include "kerf/Analysis/PerExpert.h"
#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Verify/Holdings.h"

#include "mlir/IR/Threading.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringMap.h"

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
  /// The original's value, and the part of it that the rank holds.
  Value whole;
  int64_t termCount;
  ArrayAttr ranges;
  RangesAttr terms;
  size_t rank = 0;
};

enum class Side : uint8_t { Operand, Result };

/// The sites at which the ranks see one tensor: by the place of the op's counterpart in the
/// original, the op's kind, the tensor's side of the op, and its index.
using Slot = std::tuple<int64_t, StringRef, Side, unsigned>;
using Sites = std::vector<std::pair<Slot, Site>>;
/// The ranges and the terms of holdings, each of which several ops may read.
using Stated = DenseMap<const Holding *, std::pair<ArrayAttr, RangesAttr>>;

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
std::pair<int64_t, SmallVector<int64_t>> findCuts(ArrayRef<const Site *> sites) {
  for (size_t dim : llvm::seq(sites.front()->ranges.size())) {
    Indices all;
    SmallVector<int64_t, 32> bounds;
    RangesAttr previous;
    for (const Site *site : sites) {
      auto held = cast<RangesAttr>(site->ranges[dim]);
      if (held == previous || held.getRanges().empty())
        continue;
      previous = held;
      for (auto [begin, end] : held.getRanges()) {
        all.append(begin, end);
        bounds.append({begin, end});
      }
    }
    if (!all.asSet()) {
      llvm::sort(bounds);
      return {dim, SmallVector<int64_t>(bounds.begin(), llvm::unique(bounds))};
    }
  }
  return {0, {}};
}

/// The kind of op that `op` stands for in the original.
StringRef kindOf(Operation *op) {
  if (isa<RmsScaleOp, PartialAttentionOp>(op))
    return isa<RmsScaleOp>(op) ? "rms_norm" : "attention";
  return isa<GroupScaleOp>(op) ? "group_norm" : op->getName().stripDialect();
}

/// Where a result can first be read: after its merge, and after its await.
Value readable(Value result) {
  while (result.hasOneUse() && isa<MergeAttentionOp, AwaitOp>(*result.user_begin()))
    result = result.user_begin()->getResult(0);
  return result;
}

/// Of a gathered weight, a rank records the shard that it stores, and of all replicas' tokens its
/// own.
Value recorded(Value operand) {
  Value source = operand;
  while (isa_and_present<SliceOp, AwaitOp>(source.getDefiningOp()))
    source = source.getDefiningOp()->getOperand(0);
  if (auto gather = source.getDefiningOp<AllGatherOp>();
      gather && gather.getAxis() == nameOf(MeshAxis::Dp) && isPerToken(source.getType()))
    return gather->getOperand(0);
  while (isGatheredWeight(operand))
    operand = operand.getDefiningOp()->getOperand(0);
  return operand;
}

class Prober {
public:
  Prober(func::FuncOp original, const verifier::Holdings &holdings)
      : context(original.getContext()), holdings(holdings) {
    for (auto [number, role] : llvm::enumerate(roles))
      role = rt::RoleAttr::get(context, static_cast<rt::Role>(number));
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

  void run(ArrayRef<func::FuncOp> ranks) {
    std::vector<Sites> found(ranks.size());
    parallelFor(context, 0, ranks.size(), [&](size_t rank) {
      found[rank] = findSites(ranks[rank]);
      for (auto &[slot, site] : found[rank])
        site.rank = rank;
    });

    // A slot has one tensor, which each rank records once.
    llvm::MapVector<Slot, SmallVector<const Site *, 0>> slots;
    for (const Sites &own : found) {
      // Ranks mostly have the same slots in the same order, which saves looking them up.
      auto *entry = slots.begin();
      for (const auto &[slot, site] : own) {
        if (entry == slots.end() || entry->first != slot)
          entry = slots.try_emplace(slot).first;
        SmallVector<const Site *, 0> &sites = entry++->second;
        if (sites.empty() || (sites[0]->whole == site.whole && sites.back()->rank != site.rank))
          sites.push_back(&site);
      }
    }
    auto sorted = slots.takeVector();
    llvm::sort(sorted, llvm::less_first());
    std::vector<rt::ProbeOp::Properties> shared(sorted.size());
    parallelFor(context, 0, sorted.size(), [&](size_t index) {
      shared[index] = describe(sorted[index].first, sorted[index].second);
    });
    std::vector<std::vector<std::pair<size_t, const Site *>>> byRank(ranks.size());
    for (auto [index, entry] : llvm::enumerate(sorted))
      for (const Site *site : entry.second)
        byRank[site->rank].emplace_back(index, site);
    parallelForEach(context, byRank, [&](const auto &own) {
      for (auto [index, site] : own)
        insertProbe(*site, sorted[index].first, shared[index]);
    });
  }

private:
  struct NamedOp {
    Operation *op;
    /// Tells it from earlier ops of the same name.
    std::string suffix;
  };

  Sites findSites(func::FuncOp rank) const {
    Sites sites;
    Stated stated;
    DenseSet<Operation *> live = findLiveOps(rank);
    for (Operation &op : rank.getOps())
      if (live.contains(&op) && isa_and_present<KerfDialect>(op.getDialect()) &&
          op.getNumResults() > 0 && !isStored(op.getResult(0)) &&
          !isGatheredWeight(op.getResult(0)) && !isa<MergeAttentionOp>(op))
        addSites(&op, sites, stated);
    return sites;
  }

  /// What the probes of all ranks have in common.
  rt::ProbeOp::Properties describe(Slot slot, ArrayRef<const Site *> sites) const {
    auto [place, kind, side, index] = slot;
    Value whole = sites.front()->whole;
    Operation *counterpart = originals[place].op, *producer = whole.getDefiningOp();
    auto [cutDim, cuts] = findCuts(sites);
    Builder builder(context);
    rt::ProbeOp::Properties shared;
    shared.op_name = builder.getStringAttr(getDisplayName(counterpart) + originals[place].suffix);
    shared.kind = builder.getStringAttr(kind);
    shared.order = builder.getI64IntegerAttr(place);
    shared.index = builder.getI64IntegerAttr(index);
    shared.tensor =
        builder.getStringAttr(verifier::getValueName(whole) +
                              (producer ? originals[places.lookup(producer)].suffix : ""));
    shared.shape = builder.getDenseI64ArrayAttr(llvm::map_to_vector(
        shapeOf(whole), [](int64_t size) { return ShapedType::isDynamic(size) ? -1 : size; }));
    shared.term_count = builder.getI64IntegerAttr(sites.front()->termCount);
    shared.cut_dim = builder.getI64IntegerAttr(cutDim);
    shared.cuts = builder.getDenseI64ArrayAttr(cuts);
    return shared;
  }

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

  void addSites(Operation *op, Sites &sites, Stated &stated) const {
    auto addSite = [&](Slot slot, Value value, Value whole) {
      const Holding *holding = llvm::find_if(holdings[value], [&](const Holding &any) {
        return any.of == whole &&
               llvm::all_of(any.box, [](const Indices &dim) { return dim.asSet() == dim; });
      });
      if (holding == holdings[value].end() || perExpert.contains(whole))
        return;
      auto [known, isNew] = stated.try_emplace(holding);
      if (isNew)
        known->second = {toRanges(holding->box, shapeOf(value)), toRanges(holding->terms)};
      auto [ranges, terms] = known->second;
      sites.emplace_back(slot, Site{op, value, whole, holding->termCount, ranges, terms});
    };
    const Holding *own = ownHolding(op);
    if (!own)
      return;
    Operation *counterpart = own->of.getDefiningOp();
    bool isCollective = isa<CollectiveOpInterface>(op);
    int64_t place = places.lookup(counterpart);
    StringRef kind = kindOf(op);
    SmallVector<Value> operands(op->getOperands());
    if (isa<RmsScaleOp, GroupScaleOp>(op)) // The original has no value for the squares.
      operands.erase(operands.begin() + 1);
    for (auto [index, value] : llvm::enumerate(operands))
      addSite({place, kind, Side::Operand, index}, recorded(value),
              isCollective ? own->of : counterpart->getOperand(index));
    for (auto [index, value] : llvm::enumerate(op->getResults()))
      if (index < counterpart->getNumResults())
        addSite({place, kind, Side::Result, index}, readable(value),
                isCollective ? own->of : counterpart->getResult(index));
  }

  RangesAttr toRanges(const Indices &set) const {
    SmallVector<Range> ranges;
    for (auto [begin, end] : set.runs())
      ranges.push_back({begin, end});
    return RangesAttr::get(context, ranges);
  }

  ArrayAttr toRanges(const verifier::Box &box, ArrayRef<int64_t> shape) const {
    SmallVector<Attribute> ranges;
    for (auto [dim, size] : llvm::zip(box, shape))
      ranges.push_back(toRanges(ShapedType::isDynamic(size) ? Indices() : dim));
    return ArrayAttr::get(context, ranges);
  }

  void insertProbe(const Site &site, Slot slot, rt::ProbeOp::Properties probe) const {
    bool isResult = std::get<Side>(slot) == Side::Result;
    auto index = std::get<unsigned>(slot);
    OpBuilder builder(context);
    probe.ranges = site.ranges;
    probe.terms = site.terms;
    rt::Role operandRole = isStored(site.value) ? rt::Role::Weight : rt::Role::Input;
    probe.role = roles[static_cast<size_t>(isResult ? rt::Role::Output : operandRole)];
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

  MLIRContext *context;
  const verifier::Holdings &holdings;
  std::array<rt::RoleAttr, rt::getMaxEnumValForRole() + 1> roles;
  std::vector<NamedOp> originals;
  DenseMap<Operation *, int64_t> places;
  /// Most of these is never stored, and which part is depends on the mesh.
  DenseSet<Value> perExpert;
};

struct AddProbesPass : impl::AddProbesPassBase<AddProbesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!isOriginal(function))
        continue;
      // A sharding with a fault gets probes up to that fault.
      verifier::Holdings &holdings =
          getChildAnalysis<verifier::HoldingsAnalysis>(function).holdings;
      if (holdings.skipsReplicas)
        holdings = verifier::deriveHoldings(function);
      SmallVector<func::FuncOp> ranks = getRankFunctions(function);
      llvm::erase_if(ranks, [](func::FuncOp rank) { return !rank || rank.isExternal(); });
      Prober(function, holdings).run(ranks);
    }
  }
};

} // namespace
} // namespace kerf
