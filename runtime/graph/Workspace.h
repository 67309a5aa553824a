// Memory for a graph's tensors, and the copies between layouts and to and from the host.
#pragma once

#include "graph/Tensor.h"
#include "hal/Device.h"

#include <map>

namespace kerf::runtime {

/// Shapes are known only in a run, so there is no planned arena: a tensor's memory goes back to a
/// pool, from which later ops and runs take it. It must outlive its tensors.
class Workspace {
public:
  Workspace(Device &device, bool widensFloats) : device(device), widensFloats(widensFloats) {}

  /// The type in which the device holds `type`.
  ScalarType held(ScalarType type) const;

  /// Floats get padded rows, as the kernels of Kernels.h and the all-reduce want them.
  Tensor create(ScalarType type, const Shape &shape);
  Tensor createDense(ScalarType type, const Shape &shape);

  /// Repeats `inputs` to the shape of `out`.
  void map(MapFunction function, const std::vector<Tensor> &inputs, const Tensor &out,
           bool givesTruth = false, FaultFlag fault = {});
  void copy(const Tensor &from, const Tensor &to) { map(MapFunction::Convert, {from}, to); }

  // Each gives `tensor` itself if that will do, and else a copy.
  Tensor dense(const Tensor &tensor);
  Tensor padded(const Tensor &tensor);
  Tensor withAdjacentColumns(const Tensor &tensor);
  Tensor reshape(const Tensor &tensor, const Shape &shape);

  Tensor upload(const HostTensor &host);
  HostTensor download(const Tensor &tensor);

  Device &device;

private:
  Tensor allocate(ScalarType type, const Shape &shape, int64_t rowStride);

  bool widensFloats;
  /// By size in bytes.
  std::map<int64_t, std::vector<std::byte *>> unused;
};

/// The rows of a padded tensor.
View viewOf(const Tensor &padded);
int64_t rowsOf(const Tensor &tensor);

} // namespace kerf::runtime
