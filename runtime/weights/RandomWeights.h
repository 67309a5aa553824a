// Made-up weights, which depend only on a tensor's name and the place in it. A row is a window into
// a pool, so that 8 billion weights cost no more than copying them.
#pragma once

#include "format/CodeBlock.h"

namespace kerf::runtime {

class RandomWeights {
public:
  RandomWeights();

  void writeRow(const std::string &name, int64_t row, int64_t column, int64_t count, DType type,
                void *to) const;
  /// Near 1, as a norm's weight is.
  static float vectorElement(const std::string &name, int64_t index);
  CodeBlock codes(const std::string &name, const CodeReader &form, const Area &area) const;

private:
  std::array<std::vector<std::byte>, 3> floats;
  std::array<std::vector<std::byte>, 4> codePools;
};

} // namespace kerf::runtime
