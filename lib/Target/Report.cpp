#include "kerf/Target/Report.h"

#include "support/Error.h"
#include "support/Html.h"
#include "support/Numbers.h"
#include "support/Units.h"

#include "llvm/ADT/StringExtras.h"

namespace kerf {
namespace {

constexpr size_t kMostRows = 64;
constexpr double kLeft = 64, kWidth = 780, kRight = 170, kRow = 22;

constexpr const char *kStyle = R"(
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1020px; margin: 1.5em auto; padding: 0 1em; color: #222; background: #fff }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 1.1em 0 .2em } p { margin: .3em 0 }
code { background: #f1f1f1; padding: 1px 5px; overflow-wrap: anywhere }
svg { width: 100%; font-size: 12px } rect { stroke: #fff; stroke-width: .6 }
table { border-collapse: collapse; font-size: 13px } td, th { padding: 2px 14px 2px 0; text-align: left; vertical-align: top }
td:not(:first-child, :last-child) { white-space: nowrap } td:first-child { overflow-wrap: anywhere } th { border-bottom: 1px solid #bbb }
i { display: inline-block; width: 11px; height: 11px; margin: 0 4px 0 10px }
.a { fill: #1f6fb2; background: #1f6fb2 } .b { fill: #3a9a6e; background: #3a9a6e }
.c { fill: #e69524; background: #e69524 } .d { fill: #999; background: #999 }
.free { fill: #ececec; background: #ececec } .over { fill: #c4312b } .limit { stroke: #222; stroke-width: 2 }
)";

/// Rows of bars, one for each rank.
class Chart {
public:
  Chart(std::ostream &out, size_t rows, double extent, const char *label)
      : out(out), rows(rows), scale(kWidth / std::max(extent, 1e-18)) {
    out << "<svg viewBox='0 0 " << kLeft + kWidth + kRight << " " << top(shown()) + 2
        << "' role='img' aria-label='" << label << "'>\n";
    for (size_t row = 0; row < shown(); ++row)
      out << "<text y='" << top(row) + 15 << "'>rank " << row << "</text>\n";
  }
  Chart(const Chart &) = delete;
  Chart &operator=(const Chart &) = delete;
  ~Chart() {
    out << "</svg>\n";
    if (shown() < rows)
      out << "<p>These are the first " << shown() << " of " << rows << " ranks.</p>\n";
  }

  size_t shown() const { return std::min(rows, kMostRows); }

  /// It fills the part [from, to) of the row's height.
  void bar(size_t row, double start, double length, const char *style, const std::string &title,
           double from = 0, double to = 1) {
    if (row < shown() && length > 0)
      out << "<rect class='" << style << "' x='" << kLeft + start * scale << "' y='"
          << top(row) + 2 + from * (kRow - 3) << "' width='" << length * scale << "' height='"
          << (to - from) * (kRow - 3) << "'><title>" << escape(title) << "</title></rect>\n";
  }

  void tick(size_t row, double at) {
    out << "<path class='limit' d='M" << kLeft + at * scale << " " << top(row) + 1 << "v"
        << kRow - 1 << "'/>\n";
  }

  void caption(size_t row, const std::string &text, bool isAlarm = false) {
    out << "<text" << (isAlarm ? " class='over'" : "") << " x='" << kLeft + kWidth + 10 << "' y='"
        << top(row) + 15 << "'>" << escape(text) << "</text>\n";
  }

private:
  static double top(size_t row) { return kRow * static_cast<double>(row); }

  std::ostream &out;
  size_t rows;
  double scale;
};

void addTable(std::ostream &out, const std::vector<TableRow> &rows) {
  out << "<table>\n";
  for (const TableRow &row : rows) {
    out << "<tr>";
    for (const std::string &cell : row)
      out << (&row == rows.data() ? "<th>" : "<td>") << escape(cell);
    out << "\n";
  }
  out << "</table>\n";
}

void addHeads(std::ostream &out, const std::vector<BlockAttr> &alike, size_t ranks) {
  std::vector<std::pair<Range, Range>> shares;
  int64_t heads = 1, kvHeads = 1;
  for (size_t rank : llvm::seq(ranks)) {
    BlockShare share(alike.front(), rank);
    auto [queries, keys] =
        shares.emplace_back(share.heads.value_or(Range()), share.kvHeads.value_or(Range()));
    heads = std::max(heads, queries.end);
    kvHeads = std::max(kvHeads, keys.end);
  }
  out << "<p>" << describeWork(alike.front())
      << (llvm::all_equal(alike) ? "" : ", in the first layer")
      << ":<i class='a'></i>query head<i class='b'></i>key/value head<i class='c'></i>replicated "
         "key/value head</p>\n";
  Chart chart(out, ranks, static_cast<double>(heads), "The heads of each rank");
  double group = static_cast<double>(heads) / static_cast<double>(kvHeads);
  for (size_t rank : llvm::seq(chart.shown())) {
    auto [queries, keys] = shares[rank];
    chart.bar(rank, 0, static_cast<double>(heads), "free", "");
    for (int64_t head : llvm::seq(queries.begin, queries.end))
      chart.bar(rank, static_cast<double>(head), 1, "a", cat("query head ", head), 0, 0.55);
    for (int64_t head : llvm::seq(keys.begin, keys.end)) {
      auto holders = llvm::count_if(shares, [&](const auto &other) {
        return other.second.begin <= head && head < other.second.end;
      });
      chart.bar(rank, group * static_cast<double>(head), group, holders > 1 ? "c" : "b",
                cat("key/value head ", head,
                    holders > 1 ? cat(", replicated on ", holders, " ranks") : ""),
                0.55, 1);
    }
    chart.caption(rank, queries.empty() ? "idle" : cat(queries.size(), " on ", keys.size(), " kv"));
  }
}

void addMemory(std::ostream &out, const std::vector<RankMemory> &ranks) {
  out << "<h2>Memory</h2>\n<p>Against each device's capacity:<i class='a'></i>weights<i "
         "class='b'></i>"
         "KV cache<i class='c'></i>activations<i class='d'></i>reserve</p>\n";
  double most = 0;
  for (const RankMemory &rank : ranks)
    most = std::max({most, rank.capacity, rank.needed()});
  auto bytes = [](double count) { return formatBytes(std::llround(count)); };
  Chart chart(out, ranks.size(), most, "The memory of each rank");
  for (const RankMemory &rank : llvm::ArrayRef(ranks).take_front(chart.shown())) {
    chart.bar(rank.rank, 0, rank.capacity, "free", "");
    double start = 0;
    for (auto [size, style, name] : {std::tuple(rank.weights, "a", "weights"),
                                     {rank.cache, "b", "KV cache"},
                                     {rank.arena, "c", "activations"},
                                     {rank.reserve, "d", "reserve"}})
      chart.bar(rank.rank, std::exchange(start, start + size), size, style,
                cat(name, ": ", bytes(size)));
    chart.tick(rank.rank, rank.capacity);
    chart.caption(rank.rank, cat(bytes(rank.needed()), " of ", bytes(rank.capacity)),
                  rank.load() > 1);
  }
}

void addTimeline(std::ostream &out, const char *phase, const std::vector<CostModel::Span> &spans,
                 size_t ranks) {
  if (spans.empty())
    return;
  double end = 0;
  std::vector<double> busy(ranks);
  for (const CostModel::Span &span : spans) {
    end = std::max(end, span.start + span.seconds);
    busy[span.rank] += span.isTransfer ? 0 : span.seconds;
  }
  out << "<p>A step of " << phase << ", " << formatSeconds(end)
      << ":<i class='a'></i>compute<i class='c'></i>collective<i class='free'></i>waiting</p>\n";
  Chart chart(out, ranks, end, "The time of each rank in one layer");
  for (size_t rank : llvm::seq(chart.shown())) {
    chart.bar(rank, 0, end, "free", "waiting");
    chart.caption(rank, cat("computes ", std::lround(100 * busy[rank] / end), "%"));
  }
  for (const CostModel::Span &span : spans)
    chart.bar(span.rank, span.start, span.seconds, span.isTransfer ? "c" : "a",
              cat(span.name, ": ", formatSeconds(span.seconds)));
}

std::string explain(BlockAttr block) {
  if (block.getReason() && block.getReason().getValue().ends_with("'func.return'"))
    return "it is an output, so its parts are gathered";
  if (block.getReason())
    return "fell back: " + block.getReason().str();
  bool isAlone = block.getStrategy() == Strategy::Simple || block.getStrategy() == Strategy::Row;
  return isAlone ? "as the options ask" : "";
}

} // namespace

std::string makeReport(const std::string &model, const Plan &plan, const PlanReport &planReport,
                       const std::string &command) {
  std::ostringstream out;
  size_t ranks = plan.mesh[MeshAxis::Tp];
  out << "<!DOCTYPE html>\n<html lang='en'>\n<meta charset='utf-8'>\n"
         "<meta name='viewport' content='width=device-width'>\n<title>Kerf's plan for "
      << escape(model) << "</title>\n<style>" << kStyle << "</style>\n<h1>" << escape(model)
      << "</h1>\n";
  for (std::string line : planReport.summarize()) {
    line.front() = llvm::toUpper(line.front());
    out << "<p><b>" << escape(line) << ".</b></p>\n";
  }
  out << "<p><code>" << escape(command.empty() ? planReport.entries.front().options : command)
      << (command.empty() ? "" : "<br>kerf serve model.bundle")
      << "</code></p>\n<p>Hardware: " << escape(planReport.hardware)
      << ". Workload: " << describe(planReport.workload) << ".</p>\n";
  for (const std::string &note : planReport.notes)
    out << "<p>Note: " << escape(note) << ".</p>\n";

  std::vector<TableRow> blocks{{"block", "count", "strategy", "splits", "why"}};
  bool hasHeads = false;
  for (const std::vector<BlockAttr> &alike : plan.groupBlocks()) {
    BlockAttr block = alike.front();
    blocks.push_back({stringifyBlockKind(block.getKind()).str(), cat(alike.size()),
                      stringifyStrategy(block.getStrategy()).str(), describeWork(block),
                      explain(block)});
    if (block.getKind() != BlockKind::Attention)
      continue;
    if (!std::exchange(hasHeads, true))
      out << "<h2>Heads</h2>\n";
    addHeads(out, alike, ranks);
  }
  if (hasHeads && std::cmp_greater(plan.mesh.ranks(), ranks))
    out << "<p>Rank r has the heads of rank r mod " << ranks << ", in its own stage.</p>\n";
  addMemory(out, planReport.memory);
  out << "<h2>One layer, predicted</h2>\n";
  addTimeline(out, "prefill", planReport.prefillTimeline, ranks);
  addTimeline(out, "decoding", planReport.decodeTimeline, ranks);
  out << "<h2>Alternatives</h2>\n";
  addTable(out, planReport.toRows());
  if (llvm::all_of(planReport.entries,
                   [&](const Outcome &entry) { return entry.layout.mesh == plan.mesh; }))
    out << "<p>The mesh was given. <code>--devices</code> compares others.</p>\n";
  out << "<h2>Blocks</h2>\n";
  addTable(out, blocks);
  out << "</html>\n";
  return out.str();
}

} // namespace kerf
