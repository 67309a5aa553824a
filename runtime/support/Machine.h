// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <string>

namespace kerf {

/// Within its affinity mask and its container's quota.
int availableCores();
bool isBoundToCores();
/// Both are within its container's limit.
int64_t totalMemory();
int64_t availableMemory();
std::string processorName();

} // namespace kerf
