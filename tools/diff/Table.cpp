#include "Report.h"

#include "support/Columns.h"

#include <regex>

namespace kerf::diff {
namespace {

std::string layerOf(const std::string &op) {
  static const std::regex numbered(R"(^(.*?(^|\.)\d+)\.)");
  std::smatch match;
  return std::regex_search(op, match, numbered) ? match[1].str() : op;
}

} // namespace

std::vector<Layer> groupByLayer(const Comparison &comparison) {
  std::vector<Layer> layers;
  for (const Measurement &next : comparison.measurements) {
    if (std::string name = layerOf(next.op.name); layers.empty() || layers.back().name != name)
      layers.push_back({name, {&next, 0}, &next, false});
    Layer &layer = layers.back();
    layer.ops = {layer.ops.data(), layer.ops.size() + 1};
    bool isAtFault = comparison.finding && comparison.finding->op == next.op;
    if (isAtFault || (!layer.isAtFault && next.error > layer.notable->error))
      layer.notable = &next;
    layer.isAtFault |= isAtFault;
  }
  return layers;
}

std::string toTable(const Comparison &comparison) {
  std::vector<TableRow> rows{{"layer", "error", "step", "at", ""}};
  for (const Layer &layer : groupByLayer(comparison)) {
    const Measurement &op = *layer.notable;
    std::string inner = op.op.name.substr(std::min(layer.name.size() + 1, op.op.name.size()));
    rows.push_back({layer.name, formatError(op.error), cat(op.step),
                    inner.empty() ? op.op.kind : cat(inner, " (", op.op.kind, ")"),
                    layer.isAtFault ? "<- first difference" : ""});
  }
  std::string text = cat("A: ", comparison.titles[0], "\nB: ", comparison.titles[1], "\n\n",
                         alignColumns(rows), "\n");
  for (const std::string &note : comparison.notes)
    text += "Note: " + note + ".\n";
  text += comparison.verdict() + "\n";
  for (const std::string &line : comparison.finding.value_or(Finding()).details)
    text += "  " + line + "\n";
  return text;
}

} // namespace kerf::diff
