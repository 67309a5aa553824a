// Where a bundle runs.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kerf {

enum class Target : uint8_t { Cpu, Cuda };

std::string_view nameOf(Target target);
std::optional<Target> parseTarget(std::string_view name);

} // namespace kerf
