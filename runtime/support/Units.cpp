#include "support/Units.h"

#include "support/Error.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

namespace kerf {

std::string lowercase(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char any) { return std::tolower(any); });
  return lower;
}

int64_t parseSize(const std::string &text) {
  double number = 0;
  std::string unit, rest;
  std::istringstream(text) >> number >> unit >> rest;
  unit = lowercase(unit);
  size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  std::string suffix = unit.empty() ? "" : unit.substr(1);
  double bytes = power == std::string::npos ? 0 : std::ldexp(number, 10 * static_cast<int>(power));
  if (bytes < 1 || bytes > 0x1p60 || !rest.empty() ||
      !(suffix.empty() || suffix == "b" || suffix == "ib"))
    fail(ErrorCode::InvalidArgument, "'", text, "' is not a size such as 512M or 1.5G");
  return static_cast<int64_t>(bytes);
}

std::string formatNumber(double value) {
  return cat(std::fixed,
             std::setprecision(value >= 100  ? 0
                               : value >= 10 ? 1
                               : value >= 1  ? 2
                                             : 3),
             value);
}

std::string formatSeconds(double seconds) {
  if (seconds >= 1)
    return formatNumber(seconds) + " s";
  return seconds >= 1e-3 ? formatNumber(seconds * 1e3) + " ms"
                         : formatNumber(seconds * 1e6) + " us";
}

} // namespace kerf
