// Tables for a terminal.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace kerf {

using TableRow = std::vector<std::string>;

/// A line for each row, with two spaces between columns. No row is longer than the first.
inline std::string alignColumns(const std::vector<TableRow> &rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const TableRow &row : rows)
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  std::string text;
  for (const TableRow &row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column)
      line += row[column] + std::string(widths[column] - row[column].size() + 2, ' ');
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

} // namespace kerf
