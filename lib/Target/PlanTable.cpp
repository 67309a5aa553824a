#include "kerf/Target/Plan.h"

#include "support/Columns.h"
#include "support/Error.h"
#include "support/Numbers.h"

#include "llvm/ADT/StringExtras.h"

namespace kerf {
namespace {

using Row = TableRow;

std::string formatRun(Range run) {
  if (run.size() < 2)
    return run.empty() ? "-" : cat(run.begin);
  return cat(run.begin, "..", run.end - 1);
}

} // namespace

std::string describeWork(BlockAttr block) {
  int64_t heads = 0, kvHeads = 0, features = 0, headSize = 0;
  for (AxisAttr axis : block.getAxes()) {
    if (heads == 0 && axis.getHeads())
      headSize = axis.getUnits() * axis.getUnitSize() / axis.getHeads();
    heads += axis.getHeads();
    kvHeads += axis.getKvHeads();
    features += axis.getHeads() || axis.getKvHeads() ? 0 : axis.getUnits() * axis.getUnitSize();
  }
  if (heads)
    return cat(heads, " heads", headSize ? cat(" of ", headSize) : "", " on ",
               kvHeads ? cat(kvHeads, " kv") : "a latent",
               features ? cat(", ", features, " features") : "");
  if (block.getKind() == BlockKind::Moe)
    return cat(features, block.getStrategy() == Strategy::ExpertParallel
                             ? " experts"
                             : " features of each expert");
  return cat(features, block.getStrategy() == Strategy::Vocabulary ? " rows" : " features");
}

namespace {

/// A heading, and a row for each rank with its place in the mesh.
std::vector<Row> placesOf(const Plan &plan) {
  std::vector<Row> rows{{"rank"}};
  for (int rank : llvm::seq(plan.mesh.ranks()))
    rows.push_back({cat(rank)});
  auto addColumn = [&](const char *heading, MeshAxis axis, auto describe) {
    for (int rank = -1; rank < plan.mesh.ranks() && plan.mesh[axis] > 1; ++rank)
      rows[rank + 1].push_back(rank < 0 ? heading : describe(plan.mesh.indexOf(rank, axis)));
  };
  addColumn("replica", MeshAxis::Dp, cat<int>);
  addColumn(plan.stages.empty() ? "stage" : "layers", MeshAxis::Pp, [&](int stage) {
    if (plan.stages.empty())
      return cat(stage);
    int64_t first = llvm::sum_of(llvm::ArrayRef(plan.stages).take_front(stage));
    return formatRun({first, first + plan.stages[stage]});
  });
  addColumn("cp rank", MeshAxis::Cp, cat<int>);
  return rows;
}

std::string describeReproducible(const Plan &plan) {
  int64_t patterns = llvm::count_if(
      plan.blocks, [](BlockAttr block) { return block.getStrategy() == Strategy::ColumnRow; });
  return cat("reproducible: no sum is split",
             plan.mesh[MeshAxis::Tp] > 1 && patterns > 0
                 ? cat(", so each of ", patterns,
                       " column/row blocks ends in two all-gathers, not one all-reduce")
                 : "",
             "\n");
}

} // namespace

std::vector<std::vector<BlockAttr>> Plan::groupBlocks() const {
  llvm::MapVector<mlir::Attribute, std::vector<BlockAttr>> groups;
  for (BlockAttr block : blocks)
    groups[BlockAttr::get(block.getContext(), block.getKind(), block.getStrategy(), block.getAxes(),
                          {}, block.getReason())]
        .push_back(block);
  return {groups.values().begin(), groups.values().end()};
}

std::string Plan::toTable() const {
  bool rotates = false;
  std::vector<Row> kinds{{"block", "count", "strategy", "splits"}};
  std::vector<Row> shares = placesOf(*this);
  std::map<BlockKind, int> seen;
  for (const std::vector<BlockAttr> &alike : groupBlocks()) {
    BlockAttr block = alike.front();
    size_t count = alike.size();
    rotates |= !llvm::all_equal(alike);
    int number = ++seen[block.getKind()];
    std::string suffix = number > 1 ? cat(" #", number) : "";
    std::string name = stringifyBlockKind(block.getKind()).str() + suffix;
    kinds.push_back(
        {name, cat(count), stringifyStrategy(block.getStrategy()).str(), describeWork(block)});
    bool isAttention = block.getKind() == BlockKind::Attention;
    llvm::append_range(shares[0],
                       isAttention ? Row{"heads" + suffix, "kv heads" + suffix} : Row{name});
    for (size_t rank : llvm::seq(ranks.size())) {
      BlockShare share(block, rank % mesh[MeshAxis::Tp]);
      llvm::append_range(shares[rank + 1], isAttention
                                               ? Row{formatRun(share.heads.value_or(Range())),
                                                     formatRun(share.kvHeads.value_or(Range()))}
                                               : Row{share.experts    ? formatRun(*share.experts)
                                                     : share.features ? cat(share.features)
                                                                      : "-"});
    }
  }
  llvm::append_range(shares[0], Row{"weights", "KV per token"});
  for (auto [row, rank] : llvm::zip(llvm::drop_begin(shares), ranks))
    llvm::append_range(row, Row{formatBytes(rank.weightBytes), formatBytes(rank.kvBytesPerToken)});

  auto addBytes = [&](const char *heading, int64_t Rank::*bytes, auto saysMore) {
    if (llvm::none_of(ranks, saysMore))
      return;
    shares[0].emplace_back(heading);
    for (auto [row, rank] : llvm::zip(llvm::drop_begin(shares), ranks))
      row.push_back(formatBytes(rank.*bytes));
  };
  addBytes("past the windows", &Rank::growingBytesPerToken,
           [](const Rank &rank) { return rank.growingBytesPerToken < rank.kvBytesPerToken; });
  addBytes("state per request", &Rank::stateBytesPerRequest,
           [](const Rank &rank) { return rank.stateBytesPerRequest > 0; });

  // Hundreds of replicas would push everything else off the screen.
  size_t inOne = mesh.stride(MeshAxis::Dp);
  bool hidesReplicas = ranks.size() > std::max<size_t>(inOne, 32);
  shares.resize(1 + (hidesReplicas ? inOne : ranks.size()));

  Row counts;
  for (const auto &[name, count] : collectives)
    counts.push_back(cat(count, " ", name));
  std::string kept;
  for (const auto &[reason, names] : whole)
    kept += cat("whole on every rank: ", names.front(),
                names.size() > 1 ? cat(" and ", names.size() - 1, " more") : "", ", since ", reason,
                "\n");
  return cat(alignColumns(kinds), kept, "\n", alignColumns(shares),
             hidesReplicas ? cat("this is the first of ", mesh[MeshAxis::Dp], " replicas\n") : "",
             rotates ? "remainders rotate between layers; these shares are the first one's\n" : "",
             "\ncollectives per step: ", counts.empty() ? "none" : llvm::join(counts, ", "), "\n",
             isReproducible ? describeReproducible(*this) : "");
}

} // namespace kerf
