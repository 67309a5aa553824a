// Ranks as threads of one process.
#pragma once

#include "hal/ProcessGroup.h"

namespace kerf::runtime {

/// One ProcessGroup for each rank. `spins` says that each has a core of its own.
std::vector<std::unique_ptr<ProcessGroup>> createThreadGroups(int ranks, bool spins);

} // namespace kerf::runtime
