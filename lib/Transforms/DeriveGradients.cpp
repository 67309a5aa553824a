// The backward pass is the adjoint of all ranks' functions together, in which each rank's copy of
// a value is a variable of its own. docs/architecture.md says why.
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>
#include <set>

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_DERIVEGRADIENTSPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// Null for an op that does not communicate.
const char *adjointOf(Operation *op) {
  return TypeSwitch<Operation *, const char *>(op)
      .Case([](AllReduceOp) { return "all_reduce"; })
      .Case([](AllGatherOp) { return "reduce_scatter"; })
      .Case<ReduceScatterOp, MergeAttentionOp>([](Operation *) { return "all_gather"; })
      .Case([](SendOp) { return "receive"; })
      .Case([](ReceiveOp) { return "send"; })
      .Default(nullptr);
}

/// The ops of all ranks that lie on a path of floats from a trained weight to the first result.
class GradientPaths {
public:
  GradientPaths(ArrayRef<func::FuncOp> ranks, const Mesh &mesh, ArrayAttr names) {
    DenseSet<Attribute> trained(llvm::from_range, names);
    SmallVector<Operation *> weights, results;
    for (auto [rank, function] : llvm::enumerate(ranks)) {
      addMeetings(function, static_cast<int>(rank), mesh);
      for (Operation &op : function->getRegion(0).front()) {
        if (auto weight = dyn_cast<WeightOp>(op); weight && trained.contains(weight.getNameAttr()))
          weights.push_back(&op);
        else if (isa<func::ReturnOp>(op))
          results.push_back(&op);
        addOperands(&op);
      }
    }
    depending = reachFrom(weights, readers);
    mattering = reachFrom(results, sources);
  }

  bool contains(Operation *op) const {
    return depending.contains(nodeOf(op)) && mattering.contains(nodeOf(op));
  }

private:
  using Edges = DenseMap<Operation *, SmallVector<Operation *, 2>>;

  /// The ops that meet in one collective count as the first of them.
  Operation *nodeOf(Operation *op) const { return meetings.lookup_or(op, op); }

  void addMeetings(func::FuncOp function, int rank, const Mesh &mesh) {
    std::map<std::pair<MeshAxis, int>, int> counts;
    for (Operation &op : llvm::make_filter_range(
             function.getOps(), [](Operation &any) { return adjointOf(&any) != nullptr; })) {
      auto collective = dyn_cast<CollectiveOpInterface>(op);
      MeshAxis axis =
          parseMeshAxis(collective ? collective.getAxis() : "pp").value_or(MeshAxis::Tp);
      int first = collective ? mesh.groupOf(rank, axis).front()
                             : rank - isa<ReceiveOp>(op) * mesh.stride(axis);
      meetings[&op] =
          firstOps.try_emplace({axis, first, counts[{axis, first}]++}, &op).first->second;
    }
  }

  void addOperands(Operation *op) {
    if (auto foreign = dyn_cast<ForeignOp>(op); foreign && foreign.getStopsGradient())
      return;
    for (Value operand : op->getOperands().take_front(isa<func::ReturnOp>(op) ? 1 : SIZE_MAX)) {
      if (!operand.getDefiningOp() || !hasFloats(operand))
        continue;
      readers[nodeOf(operand.getDefiningOp())].push_back(nodeOf(op));
      sources[nodeOf(op)].push_back(nodeOf(operand.getDefiningOp()));
    }
  }

  static llvm::SetVector<Operation *> reachFrom(ArrayRef<Operation *> starts, const Edges &edges) {
    llvm::SetVector<Operation *> reached(llvm::from_range, starts);
    for (size_t next = 0; next != reached.size(); ++next)
      reached.insert_range(edges.lookup(reached[next]));
    return reached;
  }

  std::map<std::tuple<MeshAxis, int, int>, Operation *> firstOps;
  DenseMap<Operation *, Operation *> meetings;
  Edges readers, sources;
  llvm::SetVector<Operation *> depending, mattering;
};

/// What each rank keeps of one weight: of each dimension, the indices that any of its ops reads.
class KeptWeight {
public:
  void add(WeightOp op, int64_t rank, bool isOnPath) {
    shape = op.getFullShape();
    hasGradient |= isOnPath;
    anyReader = anyReader.value_or(rank);
    if (op.getType().getNumElements() == 0)
      return;
    std::vector<Ranges> &box = boxes.try_emplace(rank, shape.size()).first->second;
    for (auto [dim, ranges] : llvm::enumerate(box))
      ranges = unite(ranges, op.getHeld(dim));
  }

  void describe(StringAttr name, int64_t inReplica, int64_t replicas, SmallVector<Attribute> &to) {
    widenUnsplit();
    keepUnread();
    for (const Part &part : findParts()) {
      SmallVector<int64_t> ranks;
      for (int64_t replica : llvm::seq(replicas))
        for (int64_t rank : part.ranks)
          ranks.push_back(replica * inReplica + rank);
      auto ranges = llvm::map_to_vector(
          part.box, [&](const Ranges &own) { return RangesAttr::get(name.getContext(), own); });
      to.push_back(WeightPartAttr::get(name.getContext(), name, ranks, hasGradient, ranges));
    }
  }

private:
  struct Part {
    std::vector<Ranges> box;
    std::vector<int64_t> ranks;
  };

  /// Of the indices of `dim`, those that the same of `ranks` keep.
  std::map<std::vector<int64_t>, Ranges> groupIndices(size_t dim, ArrayRef<int64_t> ranks) const {
    std::set<int64_t> edges{0, shape[dim]};
    for (int64_t rank : ranks)
      for (Range range : boxes.at(rank)[dim])
        edges.insert({range.begin, range.end});
    std::map<std::vector<int64_t>, Ranges> groups;
    for (auto [begin, end] : llvm::zip(edges, llvm::drop_begin(edges))) {
      std::vector<int64_t> keepers;
      for (int64_t rank : ranks)
        if (llvm::any_of(boxes.at(rank)[dim],
                         [&](Range own) { return own.begin <= begin && begin < own.end; }))
          keepers.push_back(rank);
      appendRange(groups[keepers], {begin, end});
    }
    return groups;
  }

  std::vector<Part> findParts() const {
    std::vector<Part> parts(1);
    llvm::append_range(parts[0].ranks, llvm::make_first_range(boxes));
    for (size_t dim : llvm::seq(shape.size())) {
      for (const Part &outer : std::exchange(parts, {})) {
        for (const auto &[ranks, ranges] : groupIndices(dim, outer.ranks)) {
          parts.push_back({outer.box, ranks});
          parts.back().box.push_back(ranges);
        }
      }
    }
    return parts;
  }

  /// How much of a table of positions is read may depend on the batch, and the shares must not.
  void widenUnsplit() {
    auto all = llvm::make_second_range(boxes);
    for (size_t dim : llvm::seq(shape.size()))
      if (llvm::all_of(all, [&](const auto &box) { return box[dim] == (*all.begin())[dim]; }))
        for (std::vector<Ranges> &box : all)
          box[dim] = {{0, shape[dim]}};
  }

  /// Elements that no op reads still belong to the model, and weight decay changes them.
  void keepUnread() {
    for (const Part &part : findParts()) {
      if (!part.ranks.empty())
        continue;
      int64_t keeper = boxes.empty() ? anyReader.value_or(0) : boxes.begin()->first;
      for (auto [ranges, more] :
           llvm::zip(boxes.try_emplace(keeper, shape.size()).first->second, part.box))
        ranges = unite(ranges, more);
    }
  }

  ArrayRef<int64_t> shape;
  std::map<int64_t, std::vector<Ranges>> boxes;
  std::optional<int64_t> anyReader;
  bool hasGradient = false;
};

LogicalResult deriveGradients(func::FuncOp original, int64_t replicas) {
  SmallVector<func::FuncOp> ranks = getRankFunctions(original);
  if (ranks.empty() || llvm::is_contained(ranks, nullptr))
    return emitError(original.getLoc())
           << "gradients need the rank functions that --kerf-auto-shard makes";
  Mesh mesh = getMesh(ranks.front()).value_or(Mesh());
  if (mesh[MeshAxis::Dp] > 1)
    return emitError(original.getLoc())
           << "for training, give dp as the replicas of --kerf-derive-gradients";
  if (replicas < 1 || replicas > kMaxRanks / mesh.ranks())
    return emitError(original.getLoc())
           << "replicas must be from 1 to " << kMaxRanks / mesh.ranks() << ", not " << replicas;

  Builder builder(original);
  GradientPaths paths(ranks, mesh, original->getAttrOfType<ArrayAttr>(attr::kTrained));
  llvm::MapVector<StringAttr, KeptWeight> weights;
  for (auto [rank, function] : llvm::enumerate(ranks)) {
    for (Operation &op : function.getOps()) {
      op.removeDiscardableAttr(attr::kBackward);
      if (auto weight = dyn_cast<WeightOp>(op); weight && !weight.getValuesAttr())
        weights[weight.getNameAttr()].add(weight, static_cast<int64_t>(rank), paths.contains(&op));
      else if (const char *adjoint = adjointOf(&op); adjoint && paths.contains(&op))
        op.setDiscardableAttr(attr::kBackward, builder.getStringAttr(adjoint));
    }
  }
  SmallVector<Attribute> parts;
  for (auto &[name, weight] : weights)
    weight.describe(name, mesh.ranks(), replicas, parts);
  original->setAttr(attr::kWeightParts, builder.getArrayAttr(parts));
  original->setAttr(attr::kReplicas, builder.getI64IntegerAttr(replicas));
  return success();
}

struct DeriveGradientsPass : impl::DeriveGradientsPassBase<DeriveGradientsPass> {
  using Base::Base;

  void runOnOperation() override {
    auto functions =
        llvm::filter_to_vector(getOperation().getOps<func::FuncOp>(), [](func::FuncOp function) {
          return isOriginal(function) && function->hasAttr(attr::kTrained);
        });
    if (functions.empty())
      emitError(getOperation().getLoc())
          << "no function says which weights to train, with kerf.trained";
    if (functions.empty() || !llvm::all_of(functions, [&](func::FuncOp function) {
          return succeeded(deriveGradients(function, replicas));
        }))
      signalPassFailure();
  }
};

} // namespace
} // namespace kerf
