#include "Report.h"

#include "support/Html.h"

#include <algorithm>
#include <cmath>

namespace kerf::diff {
namespace {

constexpr double kLeft = 56, kTop = 12, kWidth = 880, kHeight = 330;
/// The plot spans errors from 10 to the power of these.
constexpr int kLowest = -9, kHighest = 1;

constexpr const char *kStyle = R"(
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; color: #222 }
svg { width: 100%; font-size: 12px }
table { border-collapse: collapse }
td, th { padding: 1px 24px 1px 0; text-align: left }
.grid { stroke: #ddd } .band { fill: #f4f4f4 }
.allowed { fill: none; stroke: #888; stroke-dasharray: 4 3 }
.fine { fill: #1f6fb2 } .beyond { fill: #c4312b } .fault { fill: none; stroke: #c4312b; stroke-width: 2 }
tr.first { color: #c4312b; font-weight: bold }
)";

double yOf(double error) {
  double power = std::clamp<double>(std::log10(error), kLowest, kHighest);
  return kTop + kHeight * (kHighest - power) / (kHighest - kLowest);
}

std::string plot(const Comparison &comparison, const std::vector<Layer> &layers) {
  const std::vector<Measurement> &ops = comparison.measurements;
  double pitch = kWidth / static_cast<double>(std::max<size_t>(ops.size(), 1));
  auto xOf = [&](const Measurement &op) {
    return kLeft + pitch * (static_cast<double>(&op - ops.data()) + 0.5);
  };
  std::ostringstream svg;
  svg << "<svg viewBox='0 0 " << kLeft + kWidth + 12 << " " << kTop + kHeight + 30
      << "' role='img' aria-label='The relative error of each op'>\n";
  for (size_t index = 1; index < layers.size(); index += 2)
    svg << "<rect class='band' x='" << xOf(layers[index].ops.front()) - pitch / 2 << "' y='" << kTop
        << "' width='" << pitch * static_cast<double>(layers[index].ops.size()) << "' height='"
        << kHeight << "'><title>" << escape(layers[index].name) << "</title></rect>\n";
  for (int power = kLowest; power <= kHighest; ++power) {
    double y = yOf(std::pow(10, power));
    svg << "<path class='grid' d='M" << kLeft << " " << y << "h" << kWidth << "'/><text x='"
        << kLeft - 6 << "' y='" << y + 4 << "' text-anchor='end'>" << (power == kLowest ? "≤" : "")
        << "1e" << power << "</text>\n";
  }
  svg << "<text x='" << kLeft + kWidth / 2 << "' y='" << kTop + kHeight + 22
      << "' text-anchor='middle'>ops in the model's order, a band for each layer</text>\n"
      << "<polyline class='allowed' points='";
  for (const Measurement &op : ops)
    svg << xOf(op) << "," << yOf(op.allowed) << " ";
  svg << "'/>\n";
  for (const Measurement &op : ops) {
    std::string centre = cat("cx='", xOf(op), "' cy='", yOf(op.error), "'");
    svg << "<circle class='" << (op.error > op.allowed ? "beyond" : "fine") << "' " << centre
        << " r='2.5'><title>" << escape(op.op.name) << " (" << escape(op.op.kind) << "), step "
        << op.step << ": " << formatError(op.error) << "</title></circle>\n";
    if (comparison.finding && comparison.finding->op == op.op)
      svg << "<circle class='fault' " << centre << " r='8'/>\n";
  }
  return svg.str() + "</svg>\n";
}

} // namespace

std::string toPage(const Comparison &comparison) {
  std::vector<Layer> layers = groupByLayer(comparison);
  std::ostringstream page;
  page << "<!doctype html>\n<html lang='en'>\n<meta "
          "charset='utf-8'>\n<title>kerf-diff</title>\n<style>"
       << kStyle << "</style>\n<h1>kerf-diff</h1>\n<p>A: " << escape(comparison.titles[0])
       << "<br>B: " << escape(comparison.titles[1]) << "</p>\n<p><b>"
       << escape(comparison.verdict()) << "</b>";
  for (const std::string &line : comparison.finding.value_or(Finding()).details)
    page << "<br>" << escape(line);
  for (const std::string &note : comparison.notes)
    page << "</p>\n<p>Note: " << escape(note) << ".";
  page << "</p>\n"
       << plot(comparison, layers)
       << "<p>Each dot is the relative error of an op's output; point at one for its name. The "
          "dashed "
          "line is the most that is allowed there.</p>\n"
       << "<table>\n<tr><th>layer<th>error<th>step<th>at\n";
  for (const Layer &layer : layers)
    page << (layer.isAtFault ? "<tr class='first'><td>" : "<tr><td>") << escape(layer.name)
         << "<td>" << formatError(layer.notable->error) << "<td>" << layer.notable->step << "<td>"
         << escape(layer.notable->op.name) << " (" << escape(layer.notable->op.kind) << ")\n";
  return page.str() + "</table>\n</html>\n";
}

} // namespace kerf::diff
