// Ranks as threads of one process.
#pragma once

#include "core/Team.h"

namespace kerf::runtime {

/// One Team for each rank. `spins` says that each has a core of its own.
std::vector<std::unique_ptr<Team>> createThreadTeams(int ranks, bool spins);

} // namespace kerf::runtime
