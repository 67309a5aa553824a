// A plan as a web page.
#pragma once

#include "kerf/Planning/Advice.h"
#include "kerf/Target/Plan.h"

namespace kerf {

/// One file of HTML, without scripts or links.
std::string makeReport(const std::string &model, const Plan &plan, const Advice &advice);

} // namespace kerf
