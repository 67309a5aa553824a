// Which requests an engine takes.
#pragma once

#include "serve/Limits.h"
#include "serve/Request.h"

namespace kerf::runtime {

/// Checks a request. Throws an Error that says what would work.
std::shared_ptr<Request> makeRequest(RequestOptions options, const SchedulerLimits &limits);

} // namespace kerf::runtime
