// Quantities as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kerf {

/// Parses "512M" or "1.5GiB". K, M, G and T are powers of 1024.
int64_t parseSize(const std::string &text);

/// To three digits, or to whole numbers from 100 on.
std::string formatNumber(double value);
/// As "1.25 s", "12.5 ms" or "125 us".
std::string formatSeconds(double seconds);

/// Of ASCII letters. The names of options' values ignore letter case.
std::string lowercase(std::string_view text);

} // namespace kerf
