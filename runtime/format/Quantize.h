// From floats to codes, for `--quantize`: each weight goes to the nearest code.
#pragma once

#include "format/Checkpoint.h"

namespace kerf {

/// Writes the values of a rectangle of a model's weight, by its last two dimensions.
using FloatReader = std::function<void(const Area &area, float *to)>;
FloatReader floatsOf(const StoredTensor &tensor);

/// It reads all of each group that the area touches, so a code does not depend on the area.
CodeBlock quantize(const CodeReader &form, const Area &area, const FloatReader &read,
                   const std::string &name);

/// With the tensors of each weight's encoding in place of its floats. They are computed as they are
/// read, from `stored`, which must outlive the result.
Checkpoint quantized(const Checkpoint &stored, std::span<const WeightSpec> weights);

} // namespace kerf
