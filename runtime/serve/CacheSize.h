// How many pages the KV cache gets.
#pragma once

#include "exec/Options.h"
#include "format/Bundle.h"
#include "hal/Device.h"
#include "serve/Limits.h"

namespace kerf::runtime {

/// The pages that a rank can hold, up to what full batches need.
PerPool affordablePages(const EngineOptions &options, const SchedulerLimits &limits, Target target,
                        bool hasPeers, MemoryInfo memory, PerPool pageBytes);

/// Sets the pages of `limits`, and what follows from them.
void setPages(SchedulerLimits &limits, PerPool pages);

} // namespace kerf::runtime
