// A plan as a web page.
#pragma once

#include "kerf/Planning/PlanReport.h"
#include "kerf/Target/Plan.h"

namespace kerf {

/// One file of HTML, without scripts or links.
std::string makeReport(const std::string &model, const Plan &plan, const PlanReport &planReport,
                       const std::string &command = "");

} // namespace kerf
