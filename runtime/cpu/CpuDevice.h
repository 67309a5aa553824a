#pragma once

#include "core/Device.h"

namespace kerf::runtime {

std::unique_ptr<Device> createCpuDevice(Team &team, const DeviceOptions &options);

} // namespace kerf::runtime
