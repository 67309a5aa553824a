// Measures a hardware profile with the kernels and collectives that models run on.
#pragma once

#include "format/Target.h"

#include <string>

namespace kerf::runtime {

/// The profile as JSON. Under a launcher all processes call it, and only the first gets any.
std::string calibrate(Target target);

} // namespace kerf::runtime
