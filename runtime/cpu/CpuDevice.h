#pragma once

#include "hal/Device.h"

namespace kerf::runtime {

std::unique_ptr<Device> createCpuDevice(ProcessGroup &group, const DeviceOptions &options);

} // namespace kerf::runtime
