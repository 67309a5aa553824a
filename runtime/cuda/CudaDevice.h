#pragma once

#include "hal/Device.h"

namespace kerf::runtime::cuda {

struct Placement {
  int gpu = 0;
  /// The ranks on this GPU, this one included.
  int sharers = 1;
  /// Whether collectives go through device copies, because some ranks of the process share a GPU.
  bool usesCopies = false;
};

std::unique_ptr<Device> createCudaDevice(ProcessGroup &group, Placement placement,
                                         double startSeconds);

} // namespace kerf::runtime::cuda
