#include "kerf/Target/Plan.h"

#include "format/Json.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf {
namespace {

using OrderedJson = nlohmann::ordered_json;

int64_t elementBytes(RankedTensorType type) { return type.getElementTypeBitWidth() / 8; }

void addWeights(Plan &plan, func::FuncOp function, size_t rank) {
  DenseSet<std::tuple<Attribute, Attribute, Type>> counted;
  for (WeightOp op : function.getOps<WeightOp>()) {
    RankedTensorType type = op.getType();
    Plan::Weight &weight = plan.weights[op.getNameAttr()];
    weight.shape = op.getFullShape();
    weight.ranks.resize(plan.ranks.size());
    if (type.getNumElements() == 0 ||
        !counted.insert({op.getNameAttr(), op.getSliceAttr(), type}).second)
      continue;
    plan.ranks[rank].weightBytes += type.getNumElements() * elementBytes(type);
    std::vector<Ranges> held = weight.ranks[rank].value_or(std::vector<Ranges>());
    held.resize(type.getRank());
    for (auto [dim, ranges] : llvm::enumerate(held))
      ranges = unite(ranges, op.getHeld(dim));
    weight.ranks[rank] = std::move(held);
  }
}

OrderedJson toJson(Range range) { return {range.begin, range.end}; }

OrderedJson toJson(BlockAttr block, size_t ranks) {
  OrderedJson json = {{"kind", stringifyBlockKind(block.getKind()).str()},
                      {"strategy", stringifyStrategy(block.getStrategy()).str()},
                      {"min_local_size", getMinLocalSize(block)}};
  if (block.getReason())
    json["reason"] = block.getReason().str();
  for (size_t rank : llvm::seq(ranks)) {
    BlockShare share(block, rank);
    OrderedJson &entry = json["ranks"][rank];
    if (share.heads && share.kvHeads)
      entry = {{"heads", toJson(*share.heads)}, {"kv_heads", toJson(*share.kvHeads)}};
    else
      entry = {{"features", share.features}};
  }
  return json;
}

OrderedJson toJson(const Plan::Weight &weight) {
  OrderedJson ranks;
  for (const auto &held : weight.ranks) {
    OrderedJson &dims = ranks.emplace_back(held ? OrderedJson::array() : OrderedJson());
    for (const Ranges &ranges : held.value_or(std::vector<Ranges>())) {
      OrderedJson &list = dims.emplace_back();
      for (Range range : ranges)
        list.push_back(toJson(range));
    }
  }
  return {{"shape", weight.shape}, {"ranks", std::move(ranks)}};
}

std::string dump(const OrderedJson &json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

} // namespace

BlockShare::BlockShare(BlockAttr block, size_t rank) {
  auto share = [&](size_t axis, int64_t total) {
    ArrayRef<Range> runs = block.getDeals()[axis].getRanks()[rank].getRanges();
    int64_t scale = total / block.getAxes()[axis].getUnits();
    return runs.empty() ? Range{total, total} : Range{runs[0].begin * scale, runs[0].end * scale};
  };
  for (auto [index, axis] : llvm::enumerate(block.getAxes())) {
    if (!axis.getHeads() && !axis.getKvHeads())
      features += share(index, axis.getUnits() * axis.getUnitSize()).size();
    if (!axis.getHeads() || heads)
      continue;
    heads = share(index, axis.getHeads());
    for (auto [keys, other] : llvm::enumerate(block.getAxes()))
      if (!kvHeads && other.getKvHeads() && (keys == index || other.getLeader() == index))
        kvHeads = share(keys, other.getKvHeads());
  }
}

int64_t getMinLocalSize(BlockAttr block) {
  for (AxisAttr axis : block.getAxes())
    if (axis.getHeads())
      return axis.getUnitSize();
  return block.getAxes().front().getUnitSize();
}

Plan::Plan(func::FuncOp original) {
  SmallVector<func::FuncOp> functions = getRankFunctions(original);
  // IR that was sharded by hand has no blocks, or stale ones.
  if (auto planned = original->getAttrOfType<ArrayAttr>(attr::kBlocks))
    for (BlockAttr block : planned.getAsRange<BlockAttr>())
      if (!block.getDeals().empty() && llvm::all_of(block.getDeals(), [&](SplitAttr deal) {
            return deal.getRanks().size() == functions.size();
          }))
        blocks.push_back(block);
  ranks.resize(functions.size());
  for (auto [rank, function] : llvm::enumerate(functions)) {
    addWeights(*this, function, rank);
    for (AttentionOp op : function.getOps<AttentionOp>())
      ranks[rank].kvBytesPerToken +=
          2 * op.getKvHeads() * op.getHeadSize() * elementBytes(op.getKey().getType());
  }
  // All ranks issue the same collectives.
  for (auto op : functions.front().getOps<CollectiveOpInterface>())
    ++collectives[op->getName().stripDialect().str()];
}

std::string Plan::toJson() const {
  // One line for each block, weight and rank: compact, yet fit for grep and diff.
  std::string text;
  llvm::raw_string_ostream out(text);
  auto lines = [&](auto &&entries, auto print) {
    llvm::ListSeparator separator(",");
    for (const auto &entry : entries)
      out << separator << "\n    " << print(entry);
  };
  out << "{\n  \"version\": " << kPlanVersion << ",\n  \"mesh\": {\"tp\": " << ranks.size()
      << "},\n  \"blocks\": [";
  lines(blocks, [&](BlockAttr block) { return dump(kerf::toJson(block, ranks.size())); });
  out << "\n  ],\n  \"weights\": {";
  lines(weights, [](const auto &entry) {
    return dump(entry.first.str()) + ": " + dump(kerf::toJson(entry.second));
  });
  out << "\n  },\n  \"collectives\": " << dump(collectives) << ",\n  \"ranks\": [";
  lines(ranks, [](const Rank &rank) {
    return dump({{"weight_bytes", rank.weightBytes}, {"kv_bytes_per_token", rank.kvBytesPerToken}});
  });
  out << "\n  ]\n}\n";
  return text;
}

} // namespace kerf
